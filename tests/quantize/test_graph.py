"""The Q/DQ graph itself, as no builder's success proves that TensorRT will fuse it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from support.models import FAMILIES, tiny_checkpoint

from edgedet import Detector
from edgedet.export.api import export_model
from edgedet.graph import cpu_int8
from edgedet.graph.edit import GraphIndex, attributes
from edgedet.graph.nodes import lower
from edgedet.media.images import write_image
from edgedet.quantize.api import to_int8
from edgedet.quantize.calibrate import calibrate
from edgedet.quantize.equalise import equalise
from edgedet.quantize.placement import LIMIT, find_layers, insert_qdq, int8_share
from edgedet.quantize.probe import Probe, network_input
from edgedet.quantize.ranges import Histogram
from edgedet.runtime.parity.check import probe_image

MOBILE = {"model.backbone.model_name": "mobilenetv4_conv_small_035"}
IMAGE = probe_image(96, 128, 1)


@pytest.fixture(scope="module", params=[*FAMILIES, "depthwise"])
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    choice = ("retinanet", MOBILE) if request.param == "depthwise" else (request.param,)
    result = export_model(*tiny_checkpoint(folder, *choice), folder / "m.onnx")
    files = [folder / f"{seed}.png" for seed in range(4)]
    for seed, file in enumerate(files):
        write_image(file, probe_image(96, 128, seed))
    graph, spec = onnx.load(result.path), result.spec
    return SimpleNamespace(
        path=result.path, graph=graph, spec=spec, recipe=calibrate(graph, spec, files, "max")
    )


def test_placement_follows_tensorrt(case):
    model = to_int8(case.graph, case.spec, case.recipe)
    onnx.checker.check_model(model, full_check=True)
    index, layers = (
        GraphIndex(model),
        [n for n in model.graph.node if n.op_type in ("Conv", "Gemm")],
    )
    assert int8_share(find_layers(case.graph), case.recipe) == 1
    for node in model.graph.node:
        if node.op_type.endswith("uantizeLinear"):
            scale, zero = map(index.array, node.input[1:])
            assert scale.dtype == np.float16 and (scale > 0).all()
            assert zero.dtype == np.int8 and not zero.any()
    residuals = 0
    for layer in layers:
        data, weight = (index.made_by(name, "DequantizeLinear") for name in layer.input[:2])
        assert (
            index.made_by(data.input[0], "QuantizeLinear") and index.array(data.input[1]).ndim == 0
        )
        values = index.array(weight.input[0])
        assert values.dtype == np.int8 and attributes(weight) == {"axis": 0}
        assert index.array(weight.input[1]).shape == values.shape[:1]
        assert index.array(layer.input[2]).dtype == np.float16
        if (add := index.only_reader(layer.output[0], "Add")) and add.input[
            1
        ] not in index.constants:
            residuals += bool(index.made_by(add.input[1], "DequantizeLinear"))
            assert index.made_by(add.input[1], "DequantizeLinear")
    assert residuals >= 3
    for relu in (node for node in model.graph.node if node.op_type == "Relu"):
        assert not index.made_by(relu.input[0], "DequantizeLinear")


def test_a_shared_layer_has_a_range_for_each_level(case):
    shared = [name for name in case.recipe.ranges if name.endswith("#1")]
    assert bool(shared) == (case.spec.family != "YOLOF")
    assert all(case.recipe.ranges[name] != case.recipe.ranges[name[:-2]] for name in shared)


def test_a_layer_kept_in_fp16_reads_no_rounded_tensor(case):
    layer = find_layers(case.graph)[4]
    model = to_int8(case.graph, case.spec, replace(case.recipe, fp16_layers=(layer.name,)))
    index = GraphIndex(model)
    data, weight = index.makers[layer.node.output[0]].input[:2]
    assert not index.made_by(data, "DequantizeLinear") and index.array(weight).dtype == np.float16


def test_equalising_changes_no_output(case):
    assert any(map(any, case.recipe.gains.values()))
    feed, names = network_input(IMAGE, case.spec), case.spec.decode.tensors
    before, after = (
        Probe(g, case.spec, names)(feed)
        for g in (case.graph, equalise(case.graph, case.recipe.gains))
    )
    for name in names:
        np.testing.assert_allclose(after[name], before[name], atol=1e-5)


def run(model, feed, optimise):
    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(
        zip((value.name for value in model.graph.output), session.run(None, feed), strict=True)
    )


@pytest.mark.parametrize("unsigned", [False, True])
def test_each_integer_layer_equals_the_qdq_graph(case, monkeypatch, unsigned):
    """One at a time, as a last bit that tips a rounding spreads through the layers after it.

    Halved ranges drive many values to their limits, where products can saturate.
    """
    if unsigned:
        monkeypatch.setattr(cpu_int8, "_saturates", lambda: True)
    layers, feed = find_layers(case.graph), network_input(IMAGE, case.spec)
    ranges = {name: value / 2 for name, value in case.recipe.ranges.items()}
    for start in range(0, len(layers), 7):
        others = tuple(layer.name for layer in layers[:start] + layers[start + 2 :])
        model = insert_qdq(case.graph, replace(case.recipe, ranges=ranges, fp16_layers=others))
        name = layers[start : start + 2][-1].node.output[0]
        model.graph.output.extend(value for value in model.graph.value_info if value.name == name)
        integer = cpu_int8.for_cpu(model)
        assert {"QLinearConv", "MatMulIntegerToFloat"} & {
            node.op_type for node in integer.graph.node
        }
        expected = run(lower(model, case.spec), feed, optimise=False)[name]
        actual = run(lower(integer, case.spec), feed, optimise=True)[name]
        assert np.abs(actual - expected).mean() < 2e-3 * expected.std(), name


def test_calibration_and_inference_see_the_same_tensor(case):
    image = probe_image(77, 201)
    with Detector(case.path) as detector:
        detector(image)
        np.testing.assert_array_equal(
            network_input(image, case.spec)["images"], detector.backend._images, strict=True
        )


@pytest.mark.parametrize("seed", range(3))
def test_ranges(seed):
    values = np.random.default_rng(seed).laplace(size=400_000).astype(np.float32) * 10.0 ** (
        seed - 1
    )
    histogram = Histogram()
    for part in np.split(values[np.abs(values).argsort()], 8):  # The span must widen each time.
        histogram.add(part)

    def error(limit):
        return np.square(
            np.rint(values / limit * LIMIT).clip(-LIMIT, LIMIT) * limit / LIMIT - values
        ).mean()

    peak = np.abs(values).max()
    assert histogram.choose("max") == peak
    assert histogram.choose("percentile") == pytest.approx(
        np.quantile(np.abs(values), 0.9999), rel=0.01
    )
    assert error(histogram.choose("mse")) < 1.02 * min(map(error, np.linspace(peak / 2, peak, 20)))
    assert peak / 3 < histogram.choose("entropy") <= peak
