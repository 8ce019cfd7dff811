"""INT8 through SiLU, Concat, Split and the like, with attention and box decoding left in float."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from support.yolo_like import IN_FLOAT, SPEC, yolo_like_graph

from edgedet import Detector
from edgedet.cli.main import main
from edgedet.graph import fitted_silu, openvino_int8, unrounded
from edgedet.graph.channel_copies import with_fewer_copies
from edgedet.graph.cpu_int8 import for_cpu
from edgedet.graph.edit import GraphEditor, GraphIndex
from edgedet.graph.half import to_float32
from edgedet.graph.nodes import with_spec
from edgedet.graph.patterns import selected_inputs, silu_of
from edgedet.graph.writer import GraphWriter
from edgedet.media.images import write_image
from edgedet.openvino_setup import load_openvino, openvino_installed
from edgedet.quantize import placement
from edgedet.quantize.api import Quantizer, to_int8
from edgedet.quantize.calibrate import calibrate
from edgedet.quantize.equalise import equalise
from edgedet.quantize.options import Int8Options, ModelOrigin
from edgedet.quantize.placement import find_layers, layers_to_quantize, total_macs
from edgedet.quantize.probe import network_input
from edgedet.quantize.sensitivity import measure_sensitivity
from edgedet.runtime import openvino_compile
from edgedet.runtime.parity.check import probe_image

GRAPH = yolo_like_graph()
LAYERS = layers_to_quantize(GRAPH)
FEED = network_input(probe_image(32, 48, 1), SPEC)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for seed in range(8):
        write_image(folder / f"{seed}.png", probe_image(32, 48, seed))
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def recipe(files):
    return calibrate(GRAPH, SPEC, files, "max", through_swish=True)


def run(model, feed=FEED, optimise=False):
    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)[0]


def error(model, expected, **options):
    return np.abs(run(model, **options) - expected).mean() / expected.std()


def kinds(model):
    return [node.op_type for node in model.graph.node]


def test_every_layer_can_give_integers(recipe):
    model = to_int8(GRAPH, SPEC, recipe)
    onnx.checker.check_model(model, full_check=True)
    index = GraphIndex(model)
    for name in ("stem", "expand", "depthwise", "to_split", "residual", "joined", "down", "neck"):
        result = silu_of(index, name)  # None, if anything stood between the layer and its SiLU.
        if step := index.only_reader(result, "Mul", "Add"):
            result = step.output[0]
        assert index.only_reader(result, "QuantizeLinear"), name
    add = index.only_reader(silu_of(index, "residual"), "Add")
    assert index.made_by(add.input[0], "DequantizeLinear")
    picks = [node for node in model.graph.node if selected_inputs(node)]
    assert {node.op_type for node in picks} == {"Concat", "Split", "Slice", "MaxPool", "Resize"}
    for node in picks:
        pairs = [index.made_by(name, "DequantizeLinear") for name in selected_inputs(node)]
        pairs += [index.only_reader(name, "QuantizeLinear") for name in node.output]
        assert len({float(index.array(pair.input[1])) for pair in pairs}) == 1


def test_attention_and_box_decoding_stay_in_float(recipe):
    assert {layer.name for layer in find_layers(GRAPH)} - recipe.ranges.keys() == IN_FLOAT
    model = to_int8(GRAPH, SPEC, recipe)
    index = GraphIndex(model)
    for node in model.graph.node:
        if node.op_type in ("MatMul", "Softmax") or node.name in IN_FLOAT:
            assert not any(index.made_by(name, "DequantizeLinear") for name in node.input)
    assert total_macs(GRAPH) == sum(layer.macs for layer in find_layers(GRAPH)) + 2 * 24 * 24 * 16


@pytest.mark.parametrize("kept", [(), ("joined",), ("down", "depthwise")])
def test_rounding_early_changes_no_value(recipe, monkeypatch, kept):
    recipe = replace(recipe, fp16_layers=kept)
    early = to_float32(to_int8(GRAPH, SPEC, recipe))
    monkeypatch.setattr(placement, "selected_inputs", lambda node: [])
    late = to_float32(to_int8(GRAPH, SPEC, recipe))
    assert kinds(early).count("QuantizeLinear") > kinds(late).count("QuantizeLinear")
    np.testing.assert_array_equal(run(early), run(late))


@pytest.mark.parametrize("hard_swish", [False, True])
def test_gains_after_a_swish_save_the_small_channels(files, hard_swish):
    graph = yolo_like_graph(hard_swish=hard_swish)
    expected, recipe = run(graph), calibrate(graph, SPEC, files, "max", through_swish=True)
    assert max(recipe.gains["expand"]) > 5
    assert error(equalise(graph, recipe.gains), expected) < 1e-5
    without = calibrate(graph, SPEC, files, "max")
    assert "expand" not in without.gains
    models = [to_int8(graph, SPEC, r) for r in (recipe, without)]
    errors = [error(to_float32(model), expected) for model in models]
    assert errors[0] < errors[1] / 3
    assert error(for_cpu(models[0]), expected, optimise=True) < 1.2 * errors[0]
    in_fp16 = to_int8(GRAPH, SPEC, replace(recipe, fp16_layers=("depthwise",)))
    assert kinds(in_fp16).count("Mul") == kinds(to_int8(GRAPH, SPEC, recipe)).count("Mul") - 1


def test_the_cpu_form_equals_the_qdq_graph_and_moves_bytes(recipe):
    model = to_int8(GRAPH, SPEC, recipe)
    integer = for_cpu(model)
    assert error(integer, run(to_float32(model)), optimise=True) < 2e-3
    assert kinds(integer).count("DequantizeLinear") == 3  # The stem, the depthwise, the skip.


def test_without_rounding_it_is_the_float_graph_again(recipe):
    model = to_int8(GRAPH, SPEC, recipe)
    plain = unrounded.without_rounding(model)
    assert kinds(model).count("Mul") > kinds(GRAPH).count("Mul")  # It has gains.
    ours, exported = (Counter(kinds(graph)) for graph in (plain, with_fewer_copies(GRAPH)))
    assert set(ours - exported) | set(exported - ours) <= {"Identity"}
    assert error(plain, run(GRAPH)) < 0.8 * error(to_float32(model), run(GRAPH))


def test_only_many_depthwise_swishes_are_slow_in_integers(recipe, monkeypatch):
    model = to_int8(GRAPH, SPEC, recipe)
    sizes = {layer.name: np.prod(GraphIndex(GRAPH).shape(layer.name)) for layer in LAYERS}
    share = sizes["depthwise"] / sum(sizes.values())
    for factor in (0.99, 1.01):
        monkeypatch.setattr(unrounded, "_MOST_DETOURS", share * factor)
        assert unrounded.is_slow_in_integers(model) == (factor < 1)


def test_a_detector_leaves_out_slow_rounding_unless_it_must_be_exact(recipe, tmp_path, monkeypatch):
    model = with_spec(to_int8(GRAPH, SPEC, recipe), replace(SPEC, precision="int8"))
    onnx.save(model, tmp_path / "int8.onnx")

    def logits(**options):
        with Detector(tmp_path / "int8.onnx", backend="onnxruntime", **options) as opened:
            found = opened.backend.run_network([probe_image(32, 48, 1)])[0]
            return found, opened.backend.name.endswith("in FP32")

    monkeypatch.setattr(unrounded, "_MOST_DETOURS", 1)
    rounded, _ = logits()
    monkeypatch.setattr(unrounded, "_MOST_DETOURS", 0)
    (exact, exact_is_float), (fast, fast_is_float) = logits(exact_int8=True), logits()
    assert fast_is_float and not exact_is_float
    np.testing.assert_array_equal(exact, rounded)
    assert np.abs(fast - run(GRAPH)).mean() < 0.8 * np.abs(exact - run(GRAPH)).mean()


def test_the_openvino_form_stays_within_the_rounding(recipe):
    model = to_int8(GRAPH, SPEC, recipe)
    fast, plain = openvino_int8.for_openvino(model), to_float32(model)
    assert kinds(fast).count("DequantizeLinear") == kinds(plain).count("DequantizeLinear") - 8
    assert 0 < kinds(fast).count("Sigmoid") < kinds(plain).count("Sigmoid") / 2
    assert error(fast, run(GRAPH)) < 1.2 * error(plain, run(GRAPH))


def test_in_openvino_a_concat_reads_the_whole_that_was_split(recipe):
    model = to_int8(GRAPH, SPEC, recipe)
    fast = openvino_int8.for_openvino(model)
    index = GraphIndex(fast)
    (part,) = (node for node in fast.graph.node if node.name.startswith("whole/"))
    assert "Split" in kinds(model) and "Split" not in kinds(fast)
    assert sorted(node.op_type for node in index.readers[part.input[0]]) == ["Concat", "Slice"]


def graph_of(op, shape):
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in "xy"]
    graph = helper.make_graph(op.nodes, "test", *ends, op.constants)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])


def in_openvino(model, x):
    if not openvino_installed() or openvino_compile.int8_saturates():
        pytest.skip("needs OpenVINO and VNNI")
    core, settings = load_openvino().Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    return core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)(x)[0]


def exact_silu(x):
    return x * (0.5 + 0.5 * np.tanh(x.astype(np.float64) / 2))


def rounded(op, tensor, step, name=""):
    pair = op.constant(np.float32(step)), op.constant(np.int8(0))
    return op("DequantizeLinear", op("QuantizeLinear", tensor, *pair), *pair, name=name)


def test_the_fitted_silu_keeps_its_stated_error():
    x = np.r_[np.linspace(-30, 30, 60_001), -6e4, -300, 100, 1e3].astype(np.float32)
    op = GraphEditor(graph_of(GraphWriter(""), x.shape))
    op("Div", *fitted_silu._fraction(op, "x"), name="y")
    assert np.abs(run(op.finish(), {"x": x}) - exact_silu(x)).max() <= fitted_silu.SILU_ERROR


@pytest.mark.parametrize("library", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("step", [0.0005, 0.001, 0.002, 0.03, 0.09, 0.1, 2])
@pytest.mark.parametrize("residual", [False, True])
def test_a_fitted_silu_rounds_and_saturates_as_int8_does(residual, step, library):
    """The channels' weights spread the inputs from far below both ends of int8 to far above."""
    op, shape = GraphWriter(""), [1, 64, 16, 16]
    gains = np.geomspace(0.001, 50, 64, dtype=np.float32)
    unit = op.constant(np.eye(64, dtype=np.int8)[..., None, None])
    given = rounded(op, "x", 1)
    summed = op("Conv", given, op("DequantizeLinear", unit, gains, axis=0))
    silu = op("Mul", summed, op("Sigmoid", summed))
    rounded(op, op("Add", given, silu) if residual else silu, step, name="y")
    fast = openvino_int8.for_openvino(graph_of(op, shape))
    assert ("Sigmoid" in kinds(fast)) == (step < 10 * fitted_silu.SILU_ERROR)

    x = np.broadcast_to(np.arange(-128, 128, dtype=np.float32).reshape(16, 16), shape).copy()
    found = in_openvino(fast, x) if library == "openvino" else run(fast, {"x": x})
    steps = ((exact_silu(x * gains[:, None, None]) + residual * x) / step).clip(-128, 127)
    assert np.abs(found / step - steps).max() <= 0.5 + fitted_silu.SILU_ERROR / step
    assert steps.max() == 127


@pytest.mark.parametrize(("gain", "stays_exact"), [(32.0, False), (64.0, True)])
def test_a_silu_stays_exact_where_a_gain_would_magnify_its_error(gain, stays_exact):
    op = GraphWriter("")
    summed = op("Conv", rounded(op, "x", 1), np.eye(2)[..., None, None])
    silu = op("Mul", summed, op("Sigmoid", summed))
    rounded(op, op("Mul", silu, np.reshape([1, gain], (1, 2, 1, 1))), 0.03, name="y")
    fast = openvino_int8.for_openvino(graph_of(op, [1, 2, 4, 4]))
    assert ("Sigmoid" in kinds(fast)) == stays_exact


def test_in_openvino_a_relu_starts_from_0_and_still_stops_at_127():
    op, shape = GraphWriter(""), [1, 16, 4, 4]
    unit = op("DequantizeLinear", op.constant(np.eye(16, dtype=np.int8)[..., None, None]), 1.0)
    op("Conv", rounded(op, op("Relu", "x"), 0.5), unit, name="y")
    fast = openvino_int8.for_openvino(graph_of(op, shape))
    (quantise,) = (node for node in fast.graph.node if node.op_type == "QuantizeLinear")
    assert GraphIndex(fast).array(quantise.input[2]) == 0
    x = np.arange(-100, 156, dtype=np.float32).reshape(shape)
    np.testing.assert_array_equal(in_openvino(fast, x), x.clip(0, 63.5))


@pytest.mark.parametrize("attention", [False, True])
def test_a_transformers_linear_layers_stay_in_float(attention):
    op = GraphWriter("")
    x = op("MatMul", op("Softmax", "x"), "x") if attention else "x"
    op("Gemm", x, np.eye(4), name="y", transB=1)
    assert len(layers_to_quantize(graph_of(op, [4, 4]))) == (0 if attention else 1)


def test_rows_that_change_places_are_no_harm(recipe, files):
    plain, with_top_k = (
        measure_sensitivity(equalise(graph, recipe.gains), SPEC, LAYERS, recipe, files[:2])
        for graph in (GRAPH, yolo_like_graph(top_k=True))
    )
    assert with_top_k == pytest.approx(plain, rel=0.01)


@pytest.mark.parametrize("use_nms", [True, False])
def test_the_guard_finds_a_spoilt_layer(recipe, files, monkeypatch, use_nms):
    spoilt = replace(recipe, ranges=recipe.ranges | {"project": 6e4})
    monkeypatch.setattr("edgedet.quantize.api.calibrate", lambda *arguments, **options: spoilt)
    selection = replace(SPEC.decode.selection, use_nms=use_nms)
    spec = replace(SPEC, decode=replace(SPEC.decode, selection=selection))
    options, origin = Int8Options(calib=files[0].parent), ModelOrigin(label="m", digest="0")
    found, notes = Quantizer(GRAPH, spec, origin, options).find_recipe()
    assert found.fp16_layers == ("project",) and "Agreement with FP32" in notes[1]


@pytest.mark.builder
def test_the_graph_builds_into_a_plan(recipe):
    onnx.save(to_int8(GRAPH, SPEC, recipe), "m.onnx")
    assert main(["build", "m.onnx"]) == 0 and Path("engines/m.plan").stat().st_size
