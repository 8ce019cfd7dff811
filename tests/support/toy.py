"""A hand-built ONNX detector that needs no PyTorch, and scenes for it.

It finds bright rectangles on a dark ground, from the moments of the pixels around each cell. In
the network's input they must be 6 to 40 pixels a side and 16 or more apart. Their boxes are right
to a fraction of a pixel, and they score 0.88 or more. White and red ones have label 0, green ones
label 1 and blue ones label 2, as far as there are classes.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgedet.formats.model_file import input_shapes, output_shapes
from edgedet.graph.nodes import with_nms
from edgedet.graph.writer import GraphWriter
from edgedet.spec import ONNX_KEY, Coder, Decode, Level, ModelSpec, Preprocess, Selection

WHITE, RED, GREEN, BLUE = (255, 255, 255), (0, 0, 255), (0, 255, 0), (255, 0, 0)  # BGR.
_STRIDE, _WINDOW, _ANCHOR = 8, 48, 16.0


def toy_scene(height, width, boxes=(), colours=None):
    """Return a dark BGR image with a filled rectangle at each x1, y1, x2, y2."""
    image = np.full((height, width, 3), 20, np.uint8)
    for index, (x1, y1, x2, y2) in enumerate(boxes):
        image[y1:y2, x1:x2] = colours[index] if colours else WHITE
    return image


def toy_model(
    path,
    *,
    classes=("square",),
    size=(96, 128),
    batch=1,
    precision="fp32",
    nms="runtime",
    keep_ratio=True,
    **selection,
):
    """Write the detector to `path`. `selection` sets fields of `Selection`, such as max_per_img.

    With precision "fp16" only the outputs are float16.
    """
    grid = tuple(-(-side // _STRIDE) for side in size)
    low, high = (_STRIDE - _ANCHOR) / 2, (_STRIDE + _ANCHOR) / 2
    level = Level(grid=grid, stride=(_STRIDE, _STRIDE), base_anchors=((low, low, high, high),))
    spec = ModelSpec(
        classes=tuple(classes),
        family="toy",
        precision=precision,
        batch=batch,
        preprocess=Preprocess(
            size=tuple(size),
            canvas=(grid[0] * _STRIDE, grid[1] * _STRIDE),
            keep_ratio=keep_ratio,
            mean=(0.0, 0.0, 0.0),
            std=(255.0, 255.0, 255.0),
        ),
        decode=Decode(
            num_classes=len(classes),
            coder=Coder(),
            selection=Selection(**selection),
            levels=(level,),
        ),
        built_with={"tests": "toy"},
    )
    onnx.save(with_nms(_network(spec), nms), str(path), format="protobuf")
    return Path(path)


def graph_model(spec, nodes, constants=(), inputs=None):
    """Wrap nodes as a model that carries `spec`, and has the inputs and outputs that it names."""
    half = spec.precision != "fp32" and not spec.two_stage
    kind = TensorProto.FLOAT16 if half else TensorProto.FLOAT
    inputs = inputs or input_shapes(spec)
    graph = helper.make_graph(
        nodes,
        spec.family,
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in inputs.items()],
        [helper.make_tensor_value_info(n, kind, s) for n, s in output_shapes(spec).items()],
        constants,
    )
    domains = {node.domain for node in nodes} | {""}
    opsets = [helper.make_opsetid(domain, 1 if domain else 19) for domain in sorted(domains)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    helper.set_model_props(model, {ONNX_KEY: spec.to_json()})
    return model


def _network(spec):
    op = GraphWriter("toy/")

    def around(source, *kernels):
        """Sum the window around each cell, weighted by each kernel."""
        pads = [(_WINDOW - _STRIDE) // 2] * 4
        return op("Conv", source, np.stack(kernels)[:, None], strides=[_STRIDE] * 2, pads=pads)

    def rows(source, name):
        flat = op("Transpose", op("Reshape", source, [0, 0, -1]), perm=[0, 2, 1])
        kind = TensorProto.FLOAT if spec.precision == "fp32" else TensorProto.FLOAT16
        op("Cast", flat, to=kind, name=name)

    y, x = np.indices((_WINDOW, _WINDOW)) - (_WINDOW - 1) / 2
    lit = op("Clip", op("Sub", op("Mul", "images", 2.0), 0.5), 0.0, 1.0)
    mask = op("ReduceMax", lit, [1])
    area = around(mask, np.ones_like(x))
    mass = op("Max", area, 1.0)
    centre = op("Div", around(mask, x, y), mass)
    squared = op("Mul", centre, centre)
    variance = op("Sub", op("Div", around(mask, x * x + 1 / 12, y * y + 1 / 12), mass), squared)
    sides = op("Sqrt", op("Max", op("Mul", variance, 12.0), 1.0))
    moves = op("Div", centre, _ANCHOR), op("Log", op("Div", sides, _ANCHOR))
    rows(op("Concat", *moves, axis=1), "deltas")

    # A cell scores if the pixels are centred on it, fill their box, and are more than a speck.
    centred = op("Sub", 6.0, op("Div", op("ReduceSum", squared, [1]), 8.0))
    filled = op("Mul", op("Sub", op("Div", area, op("ReduceProd", sides, [1])), 0.75), 60.0)
    shape = op("Min", centred, filled, op("Sub", area, 20.0))
    colours = np.zeros((len(spec.classes), 3, 1, 1))
    colours[:3, :, 0, 0] = [(1, 0, 0), (-1, 1, 0), (-1, 0, 1)][: len(colours)]
    if len(colours) == 1:
        rows(shape, "logits")
    else:
        window = {"kernel_shape": [_WINDOW] * 2, "pads": [(_WINDOW - _STRIDE) // 2] * 4}
        mean = op("AveragePool", lit, strides=[_STRIDE] * 2, count_include_pad=1, **window)
        share = op("Div", op("Conv", mean, colours * _WINDOW**2), mass)
        rows(op("Min", shape, op("Mul", op("Sub", share, 0.5), 30.0)), "logits")
    return graph_model(spec, op.nodes, op.constants)
