"""The rewrites for TensorRT keep a graph's answers, and its coordinates survive FP16."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, checker, helper

from edgedet.errors import EdgedetError
from edgedet.graph.cures import cure
from edgedet.graph.edit import GraphIndex
from edgedet.graph.half import to_half
from edgedet.graph.regions import is_fp32
from edgedet.graph.writer import GraphWriter


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def model_of(op, feeds, opset=16):
    inputs = [
        helper.make_tensor_value_info(k, TensorProto.FLOAT, v.shape) for k, v in feeds.items()
    ]
    output = helper.make_tensor_value_info(op.nodes[-1].output[0], TensorProto.FLOAT, None)
    graph = helper.make_graph(op.nodes, "test", inputs, [output], op.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def run(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


def kinds(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("align", [0, 1])
def test_gather_samples_as_grid_sample_does_on_and_off_the_map(mode, padding, align):
    feeds = {"maps": noise(3, 4, 5, 7), "grid": noise(3, 40, 6, 2, seed=1)}
    feeds["grid"][0, 0, :3] = [[-1, 1], [1, -1], [1e6, 0.1]]
    op = GraphWriter("t/")
    op("GridSample", "maps", "grid", mode=mode, padding_mode=padding, align_corners=align)
    model = model_of(op, feeds)
    cured = cure(model)
    checker.check_model(cured, full_check=True)
    assert "GridSample" not in kinds(cured)
    np.testing.assert_allclose(run(cured, feeds), run(model, feeds), atol=1e-5)


def test_sampling_that_has_no_cure_is_refused():
    op = GraphWriter("t/")
    op("GridSample", "maps", "grid", mode="bicubic")
    with pytest.raises(EdgedetError, match="bicubic"):
        cure(model_of(op, {"maps": noise(1, 1, 5, 5), "grid": noise(1, 2, 2, 2)}))


def spelled_out_norm(op, axes, affine_shape, power=2.0):
    centred = op("Sub", "x", op("ReduceMean", "x", axes=axes))
    square = op("Pow", centred, power) if power else op("Mul", centred, centred)
    result = op("Div", centred, op("Sqrt", op("Add", op("ReduceMean", square, axes=axes), 0.1)))
    if affine_shape:
        op("Add", op("Mul", noise(*affine_shape, seed=1), result), noise(*affine_shape, seed=2))


@pytest.mark.parametrize(
    ("axes", "affine_shape", "power", "nodes"),
    [
        ([-1], (4,), 2.0, 1),
        ([-1], None, None, 1),
        ([2, 3], (4, 4), 2.0, 1),
        ([1], (4, 1, 1), 2.0, 3),
        ([-1], (4, 1), 2.0, 3),  # This scale is along another axis, so it stays outside.
    ],
)
def test_a_spelled_out_layer_norm_becomes_one_node(axes, affine_shape, power, nodes):
    feeds, op = {"x": noise(2, 4, 4, 4)}, GraphWriter("t/")
    spelled_out_norm(op, axes, affine_shape, power)
    model = model_of(op, feeds, opset=13)
    cured = cure(model)
    assert kinds(cured).count("LayerNormalization") == 1 and len(kinds(cured)) == nodes
    np.testing.assert_allclose(run(cured, feeds), run(model, feeds), atol=1e-5)


def test_what_only_resembles_a_layer_norm_is_left():
    op = GraphWriter("t/")
    spelled_out_norm(op, [-1], None, power=4.0)
    assert "LayerNormalization" not in kinds(cure(model_of(op, {"x": noise(2, 4)})))


def test_refined_boxes_and_sampling_points_stay_in_fp32_and_the_layers_do_not():
    feeds, op = {"x": noise(1, 2, 4, 4)}, GraphWriter("t/")
    maps = op("Conv", "x", noise(2, 2, 1, 1), name="maps")
    bins = op("Softmax", op("Add", op("MatMul", maps, noise(4, 4)), noise(4), name="layer"))
    points = op("Sigmoid", op("MatMul", bins, noise(4, 2), name="summed"), name="points")
    sampled = op("GridSample", maps, points)
    op("MatMul", sampled, noise(4, 4), name="corners")
    half = GraphIndex(to_half(cure(model_of(op, feeds)), finished_boxes=True))
    assert {half.element_type(name) for name in ("maps", "layer")} == {TensorProto.FLOAT16}
    assert {half.element_type(name) for name in ("summed", "points")} == {TensorProto.FLOAT}
    assert all(is_fp32(node) for node in half.makers.values() if node.op_type == "Floor")


def test_an_fp32_mask_does_not_take_attention_out_of_fp16():
    feeds, op = {"x": noise(4, 4), "hidden": np.float32([[0, 0, 0, 1]])}, GraphWriter("t/")
    values = op("MatMul", "x", noise(4, 4))
    mask = op("Mul", "hidden", np.finfo(np.float32).min)
    weights = op("Softmax", op("Add", op("MatMul", values, values), mask))
    op("MatMul", op("MatMul", weights, values, name="attended"), noise(4, 4))
    model = cure(model_of(op, feeds))
    half = to_half(model, finished_boxes=True)
    assert GraphIndex(half).element_type("attended") == TensorProto.FLOAT16
    np.testing.assert_allclose(run(half, feeds), run(model, feeds), atol=0.02)
