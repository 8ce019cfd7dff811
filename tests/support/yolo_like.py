"""A small seeded graph with the patterns of YOLO, YOLOX and RTMDet. It needs no PyTorch."""

import numpy as np
from onnx import TensorProto, helper, shape_inference

from edgedet.formats.model_file import input_shapes, output_shapes
from edgedet.graph.nodes import with_spec
from edgedet.graph.writer import GraphWriter
from edgedet.spec import Decode, ModelSpec, Preprocess, Selection

SPEC = ModelSpec(
    classes=("a", "b"),
    family="Other",
    preprocess=Preprocess(size=(32, 48), canvas=(32, 48), mean=(128.0,) * 3, std=(64.0,) * 3),
    decode=Decode(num_classes=2, boxes="finished", rows=(96,), selection=Selection()),
)
IN_FLOAT = {"channel_attention", "bins"}


def yolo_like_graph(top_k=False, hard_swish=False):
    """Each convolution's node and output have the layer's name. `top_k` sorts the rows."""
    # The legacy generator's numbers never change, and a stored table belongs to these weights.
    rng, op = np.random.RandomState(0), GraphWriter("")

    def conv(x, name, outputs, inputs, kernel=1, stride=1, group=1, factors=1.0):
        shape = outputs, inputs // group, kernel, kernel
        weight = rng.normal(size=shape) * 1.5 / np.sqrt(np.prod(shape[1:]))
        weight, bias = (weight.T * factors).T, rng.normal(size=outputs) * 0.1 * factors
        settings = {"pads": [kernel // 2] * 4, "strides": [stride] * 2, "group": group}
        return op("Conv", x, weight, bias, name=name, label=name, **settings)

    def block(*arguments, **options):
        x = conv(*arguments, **options)
        return op("HardSwish", x) if hard_swish else op("Mul", x, op("Sigmoid", x))

    def rows(x, columns, name=""):
        return op("Transpose", op("Reshape", x, [1, columns, 96]), perm=[0, 2, 1], name=name)

    x = block("images", "stem", 16, 3, 3, 2)
    unlike = 2.0 ** -(np.arange(32) % 8)  # Channels of very unlike sizes, which all matter.
    x = block(x, "expand", 32, 16, factors=unlike)
    x = block(x, "depthwise", 32, 32, 3, 2, 32, factors=1 / unlike)
    left, right = op.several("Split", ["", ""], block(x, "to_split", 32, 32), [16, 16], axis=1)
    residual = op("Add", right, block(right, "residual", 16, 16, 3))
    fine = block(op("Concat", left, right, residual, axis=1), "joined", 16, 48)

    x = block(fine, "down", 16, 16, 3, 2)
    pooled = op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
    x = block(op("Concat", op.slice(x, 1, 0, 8), pooled, axis=1), "pyramid", 16, 24)
    gate = conv(op("GlobalAveragePool", x), "channel_attention", 16, 16)
    x = op("Mul", x, op("HardSigmoid", gate))
    tokens = op("Reshape", conv(x, "qkv", 16, 16), [1, 16, 24])
    likeness = op("MatMul", op("Transpose", tokens, perm=[0, 2, 1]), op("Mul", tokens, 0.1))
    attended = op("MatMul", op("Softmax", likeness), op("Transpose", tokens, perm=[0, 2, 1]))
    x = op("Reshape", op("Transpose", attended, perm=[0, 2, 1]), [1, 16, 4, 6])
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    x = op("Resize", block(x, "project", 16, 16), "", [1.0, 1, 2, 2], **nearest)
    x = block(op("Concat", x, fine, axis=1), "neck", 16, 32, 3)

    logits = rows(conv(x, "classes", 2, 16), 2)
    bins = op("Reshape", conv(x, "sides", 16, 16), [1, 4, 4, 96])
    bins = op("Softmax", op("Transpose", bins, perm=[0, 2, 1, 3]), axis=1)
    sides = op("Conv", bins, np.arange(1.0, 5).reshape(1, 4, 1, 1), name="bins", label="bins")
    centres = np.tile(np.indices((8, 12))[::-1].reshape(2, 96).T * 4.0 + 2, 2)
    corners = op("Add", op("Mul", rows(sides, 4), [-3.0, -3, 3, 3]), centres)
    if top_k:
        best = op("Reshape", op("ReduceMax", logits, [2]), [96])
        _, order = op.several("TopK", ["", ""], best, [96])
        logits, corners = (op("Gather", tensor, order, axis=1) for tensor in (logits, corners))
    op("Identity", logits, name="logits")
    op("Identity", corners, name="corners")

    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, s) for name, s in shapes.items()]
        for shapes in (input_shapes(SPEC), output_shapes(SPEC))
    )
    graph = helper.make_graph(op.nodes, "yolo_like", inputs, outputs, op.constants)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    return with_spec(shape_inference.infer_shapes(model, strict_mode=True), SPEC)
