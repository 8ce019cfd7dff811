"""FP32 graphs without their Splits and enlarged Concats compute the same."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, shape_inference

from edgedet.graph.channel_copies import with_fewer_copies
from edgedet.graph.writer import GraphWriter

SHAPE = [2, 6, 8, 12]
NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def conv(op, x, outputs, inputs, kernel=1, bias=True, **settings):
    rng = np.random.default_rng(len(op.nodes))
    shape = outputs, inputs // settings.get("group", 1), kernel, kernel
    weights = [rng.normal(size=shape), rng.normal(size=outputs)][: 1 + bias]
    return op("Conv", x, *weights, **settings)


def rewritten(op, *outputs):
    """Return the operators of the rewritten graph, once its results are known to be the same."""
    for node in op.nodes:  # Some exporters name none, and two of one name are refused.
        node.name = ""
    given = [helper.make_tensor_value_info("x", TensorProto.FLOAT, SHAPE)]
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(op.nodes, "test", given, ends, op.constants)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    model = shape_inference.infer_shapes(model, strict_mode=True)
    fast, feed = with_fewer_copies(model), {"x": np.random.default_rng(0).random(SHAPE, "f")}
    expected, found = (
        onnxruntime.InferenceSession(each.SerializeToString()).run(None, feed)
        for each in (model, fast)
    )
    for wanted, values in zip(expected, found, strict=True):
        np.testing.assert_allclose(values, wanted, atol=1e-5 * np.abs(wanted).max())
    return [node.op_type for node in fast.graph.node]


@pytest.mark.parametrize(
    ("options", "axis", "goes"),
    [
        ({}, 1, True),
        ({"kernel": 3, "pads": [1] * 4, "bias": False}, 1, True),
        ({"group": 2}, 1, False),
        ({}, 2, False),
    ],
)
def test_a_split_after_a_convolution_goes(options, axis, goes):
    op = GraphWriter("")
    summed = conv(op, "x", 8, 6, **options)
    silu = op("Mul", summed, op("Sigmoid", summed))
    parts = op.several("Split", ["a", "b", "c"], silu, [1, 5, 2], axis=axis)
    assert ("Split" not in rewritten(op, *parts)) == goes
    assert "Split" in rewritten(op, silu, *parts)  # The whole would be computed twice.


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(
    ("options", "resizing", "goes"),
    [
        ({}, NEAREST, True),
        ({"bias": False}, {}, True),
        ({}, {"mode": "linear"}, False),
        ({"kernel": 3}, NEAREST, False),
        ({"pads": [1] * 4}, NEAREST, False),
        ({"strides": [2, 2]}, NEAREST, False),
        ({"group": 2}, NEAREST, False),
    ],
)
def test_a_pointwise_convolution_comes_before_the_enlarging(options, resizing, goes, place):
    op = GraphWriter("")
    small = conv(op, "x", 5, 6, strides=[2, 2])
    parts = ["x", conv(op, "x", 3, 6)]
    parts.insert(place, op("Resize", small, "", [1.0, 1, 2, 2], **resizing))
    joined = op("Concat", *parts, axis=1)
    results = [conv(op, joined, outputs, 14, **options) for outputs in (4, 2)]
    assert ("Concat" not in rewritten(op, *results)) == goes
