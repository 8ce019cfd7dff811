"""Rewrites what TensorRT is known to get wrong in transformer detectors, whoever exported them.

- Its GridSample is silently wrong in deformable attention, even in FP32. Gather samples instead.
- A LayerNorm that is spelled out in arithmetic overflows in FP16. It becomes one node, whose
  statistics `half` keeps in FP32.
- Boxes and sampling points that are refined from layer to layer lose whole pixels in FP16. Their
  arithmetic is marked to stay in FP32.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper, shape_inference
from onnx.version_converter import convert_version

from edgedet.errors import EdgedetError
from edgedet.graph.edit import GraphEditor, GraphIndex, attributes
from edgedet.graph.regions import mark_fp32

_LAYER_NORM_OPSET = 17
_REARRANGING = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Identity")


def cure(model: ModelProto, boxes: Iterable[str] = ("corners",)) -> ModelProto:
    """Return a copy that computes the same, and that TensorRT also computes rightly.

    Args:
        model: An FP32 graph with fixed shapes.
        boxes: The tensors that hold its boxes. Names that it lacks are passed over.

    Raises:
        EdgedetError: If it has a GridSample of a kind that no detector is known to use.
    """
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset < _LAYER_NORM_OPSET:
        model = convert_version(model, _LAYER_NORM_OPSET)
    model = _fuse_layer_norms(shape_inference.infer_shapes(model, data_prop=True))
    grids = [node.input[1] for node in model.graph.node if node.op_type == "GridSample"]
    mark_fp32(_coordinate_arithmetic(GraphIndex(model), [*boxes, *grids]))
    return shape_inference.infer_shapes(_sample_with_gather(model))


def _coordinate_arithmetic(index: GraphIndex, tensors: list[str]) -> list[NodeProto]:
    """Return the nodes that compute these tensors from the outputs of learned layers."""
    nodes, seen, waiting = [], set(), list(tensors)
    while waiting:
        name = waiting.pop()
        node = index.makers.get(name)
        if name in seen or node is None or index.element_type(name) != TensorProto.FLOAT:
            continue
        seen.add(name)
        if not _is_learned(index, node):
            nodes.append(node)
            waiting += node.input
    return nodes


def _is_learned(index: GraphIndex, node: NodeProto) -> bool:
    """Whether a node is a layer or its bias. Weights that sum a softmax's bins only decode."""
    if node.op_type == "Add" and any(name in index.constants for name in node.input):
        products = [index.made_by(name, "MatMul") for name in node.input]
        return any(product and _is_learned(index, product) for product in products)
    if not index.has_weights(node):
        return False
    source = node.input[0]
    while step := index.made_by(source, *_REARRANGING):
        source = step.input[0]
    return index.made_by(source, "Softmax") is None


def _sample_with_gather(model: ModelProto) -> ModelProto:
    op = GraphEditor(model, "sample/")
    for node in model.graph.node:
        if node.op_type == "GridSample":
            _write_sampling(op, node)
        else:
            op.keep(node)
    return op.finish()


def _write_sampling(op: GraphEditor, node: NodeProto) -> None:
    """Write a GridSample of (N, C, H, W) maps at (N, P, Q, 2) points, which gives (N, C, P, Q)."""
    maps, grid = node.input
    settings, shape = attributes(node), op.index.shape(maps)
    mode = settings.get("mode", b"linear").decode()
    padding = settings.get("padding_mode", b"zeros").decode()
    if len(shape) != 4 or not all(shape) or "cubic" in mode or padding == "reflection":
        raise EdgedetError(
            f"TensorRT computes GridSample wrongly, and edgedet cannot replace {node.name!r} "
            f"({mode}, {padding} padding, maps of shape {shape or 'unknown'}).\n"
            "It replaces linear and nearest sampling of 2D maps that have a fixed shape."
        )
    count, channels, height, width = shape
    first_node = len(op.nodes)

    # Each point's neighbours go on a new axis before (x, y): (N, P, Q, neighbours, 2).
    sides = np.array([width, height], np.float32)
    span = sides - 1 if settings.get("align_corners") else sides
    points = op("Add", op("Mul", op("Unsqueeze", grid, [3]), span / 2), (sides - 1) / 2)
    if padding == "border":
        points = op("Min", op("Max", points, 0.0), sides - 1)
    if mode == "nearest":
        points = cells = op("Round", points)
    else:
        cells = op("Add", op("Floor", points), [[0.0, 0.0], [1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
    inside = op("Min", op("Max", cells, 0.0), sides - 1)
    # A cell off the map is at least 1 from `inside`, which takes its share to 0.
    distance = op("Add", op("Abs", op("Sub", points, cells)), op("Abs", op("Sub", cells, inside)))
    shares = op("Relu", op("Sub", 1.0, distance))
    weights = op("Mul", op.slice(shares, 4, 0, 1), op.slice(shares, 4, 1, 2))
    places = op("ReduceSum", op("Mul", inside, [1.0, float(width)]), [4], keepdims=0)
    mark_fp32(op.nodes[first_node:])  # FP16 cannot count past 2048.

    starts = np.arange(count, dtype=np.int32).reshape(-1, 1, 1, 1) * np.int32(height * width)
    rows = op("Add", op("Cast", places, to=TensorProto.INT32), op.constant(starts))
    table = op("Reshape", op("Transpose", maps, perm=[0, 2, 3, 1]), [-1, channels])
    samples = op("ReduceSum", op("Mul", op("Gather", table, rows), weights), [3], keepdims=0)
    op("Transpose", samples, perm=[0, 3, 1, 2], name=node.output[0])


def _fuse_layer_norms(model: ModelProto) -> ModelProto:
    op = GraphEditor(model, "layer_norm/")
    replaced: set[str] = set()
    for node in model.graph.node:
        if node.output[0] in replaced:
            continue
        if norm := _match_layer_norm(op.index, node):
            replaced.add(_write_layer_norm(op, node, *norm))
        # The old nodes stay for any other reader. `finish` drops those that have none.
        if node.output[0] not in replaced:
            op.keep(node)
    return op.finish()


def _match_layer_norm(index: GraphIndex, node: NodeProto) -> tuple[str, list[int], float] | None:
    """Return x, the axes and epsilon if `node` gives (x - mean) / sqrt(variance + epsilon)."""
    if node.op_type != "Div":
        return None
    root = _maker(index, node.input[1], "Sqrt")
    padded = root and _maker(index, root.input[0], "Add")
    if not padded or not (operands := _with_constant(index, padded)) or operands[1].size != 1:
        return None
    variance = _maker(index, operands[0], "ReduceMean")
    square = variance and _maker(index, variance.input[0], "Pow", "Mul")
    if not variance or not square:
        return None
    if square.op_type == "Pow":
        exponent = _constant(index, square.input[1])
        if exponent is None or not (exponent == 2).all():
            return None
    factors = square.input[:1] if square.op_type == "Pow" else square.input
    axes = _reduced_axes(index, variance)
    sources = {_centred_from(index, name, axes) for name in (node.input[0], *factors)}
    if not axes or len(sources) != 1 or not (source := sources.pop()):
        return None
    if not all(index.shape(source)[axis] for axis in axes):
        return None
    return source, axes, float(operands[1].item())


def _centred_from(index: GraphIndex, name: str, axes: list[int]) -> str | None:
    """Return x, if a tensor is x less its mean over `axes`."""
    difference = _maker(index, name, "Sub")
    mean = difference and _maker(index, difference.input[1], "ReduceMean")
    if not difference or not mean or _reduced_axes(index, mean) != axes:
        return None
    return mean.input[0] if mean.input[0] == difference.input[0] else None


def _write_layer_norm(
    op: GraphEditor, division: NodeProto, source: str, axes: list[int], epsilon: float
) -> str:
    """Write one norm, with the scale and bias that follow it. Return the tensor that it gives."""
    shape = op.index.shape(source)
    sides = [shape[axis] for axis in axes]
    spread = [side if axis in axes else 1 for axis, side in enumerate(shape)]
    result = division.output[0]
    affine = {"Mul": np.ones(sides, np.float32), "Add": np.zeros(sides, np.float32)}
    for kind in affine:
        step = op.index.only_reader(result, kind)
        if not step or not (operands := _with_constant(op.index, step)):
            continue
        values = operands[1]
        if [1] * (len(shape) - values.ndim) + list(values.shape) == spread:
            affine[kind], result = values.reshape(sides), step.output[0]
    # The operator takes only the last axes, and a convolution's channels come first.
    order = [axis for axis in range(len(shape)) if axis not in axes] + axes
    moved = order != sorted(order)
    normalised = op(
        "LayerNormalization",
        op("Transpose", source, perm=order) if moved else source,
        *affine.values(),
        axis=-len(axes),
        epsilon=epsilon,
        name="" if moved else result,
    )
    if moved:
        op("Transpose", normalised, perm=np.argsort(order).tolist(), name=result)
    return result


def _reduced_axes(index: GraphIndex, mean: NodeProto) -> list[int]:
    """Return a ReduceMean's axes, in order. They are empty if it drops them or they are unknown."""
    settings, rank = attributes(mean), len(index.shape(mean.input[0]))
    axes = _constant(index, mean.input[1]) if len(mean.input) > 1 else settings.get("axes")
    if axes is None or not rank or not settings.get("keepdims", 1):
        return []
    return sorted(int(axis) % rank for axis in axes)


def _maker(index: GraphIndex, name: str, *kinds: str) -> NodeProto | None:
    """`made_by`, which looks through the casts to FP32 that exporters leave in FP32 graphs."""
    while (cast := index.made_by(name, "Cast")) and attributes(cast)["to"] == TensorProto.FLOAT:
        name = cast.input[0]
    return index.made_by(name, *kinds)


def _with_constant(index: GraphIndex, node: NodeProto) -> tuple[str, np.ndarray] | None:
    """Return the variable's name and the constant's values, of a node that has one of each."""
    for variable, other in (node.input[:], node.input[::-1]):
        if (values := _constant(index, other)) is not None:
            return variable, values
    return None


def _constant(index: GraphIndex, name: str) -> np.ndarray | None:
    if name in index.constants:
        return index.array(name)
    if alias := index.made_by(name, "Identity"):  # PyTorch stores equal weights only once.
        return _constant(index, alias.input[0])
    node = index.made_by(name, "Constant")
    if node is None:
        return None
    (value,) = attributes(node).values()
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)
