"""OpenVINO against ONNX Runtime, and how one of them is chosen."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from edgedet import Detector, EdgedetError, detector, read_image
from edgedet.data.scenes import Scene
from edgedet.demo import EXPORTED
from edgedet.formats.model_file import read_spec
from edgedet.graph.half import to_float32
from edgedet.graph.nodes import with_nms, with_spec
from edgedet.openvino_setup import is_x86, openvino_installed
from edgedet.runtime import openvino_backend, openvino_compile
from edgedet.runtime.parity.check import compare_detections

pytestmark = pytest.mark.skipif(not (is_x86() and openvino_installed()), reason="needs OpenVINO")

STORED = Path(__file__).parents[1] / "stored"
SCENE = Scene(0).frame()[0]
IMAGES = [SCENE, SCENE[:, :150], SCENE[:90], SCENE[::-1]]  # Each leaves other padding.
BYTE_PADDING = {"mean": (120.0, 115.0, 100.0), "std": (50.0, 60.0, 55.0), "pad": (2.0, 0.5, -1.0)}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "edgedet" / "openvino"


def assert_both_agree(path, **options):
    with (
        Detector(path, backend="openvino", threads=1, **options) as ours,
        Detector(path, backend="onnxruntime", threads=1, **options) as reference,
    ):
        assert "OpenVINO" in ours.backend.name and "ONNX Runtime" in reference.backend.name
        spec, expected = ours.spec, reference.batch(IMAGES)
        assert sum(map(len, expected)) > 3
        for wanted, found in zip(expected, ours.batch(IMAGES), strict=True):
            selection = spec.decode.selection
            assert not compare_detections(
                wanted, found, precision=spec.precision, selection=selection
            )


def changed(folder, **preprocess):
    spec = read_spec(EXPORTED)
    spec = replace(spec, preprocess=replace(spec.preprocess, **preprocess))
    onnx.save(with_spec(onnx.load(EXPORTED), spec), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize(
    "preprocess",
    [
        {},
        {"rgb": False, "padding": "centred", "pad": (0.5, -1.0, 2.0)},
        {"resample": "torch"},
        BYTE_PADDING,
    ],
    ids=str,
)
def test_it_gives_onnx_runtimes_boxes(preprocess, tmp_path):
    assert_both_agree(changed(tmp_path, **preprocess))


def test_padding_is_a_colour_only_where_whole_levels_give_it():
    def color(**changes):
        return openvino_compile.padding_color(replace(read_spec(EXPORTED).preprocess, **changes))

    assert color(**BYTE_PADDING).tolist() == [45, 145, 220]
    assert color(**BYTE_PADDING, rgb=False).tolist() == [220, 145, 45]
    assert color(mean=(0.0,) * 3, std=(255.0,) * 3, pad=(114 / 255,) * 3).tolist() == [114] * 3
    assert color() is None
    assert color(**{**BYTE_PADDING, "pad": (3.0, 0.0, 0.0)}) is None  # Red would be 270.


def test_a_cached_nms_node_does_not_keep_an_earlier_threshold(tmp_path):
    onnx.save(with_nms(onnx.load(EXPORTED), "plugin"), tmp_path / "model.onnx")
    Detector(tmp_path / "model.onnx", backend="openvino", threads=1, score_thr=0.99).close()
    assert_both_agree(tmp_path / "model.onnx")


def test_outputs_are_fp32_exact_and_the_callers_to_keep(tmp_path):
    path, spec = tmp_path / "fp32.onnx", replace(read_spec(EXPORTED), precision="fp32")
    onnx.save(with_spec(to_float32(onnx.load(EXPORTED)), spec), path)
    with Detector(path, backend="openvino") as ours:
        found = ours.backend.run_network([SCENE])
        ours(IMAGES[1])
        layers = ours.backend.time_layers([SCENE], 1)
    with Detector(path, backend="onnxruntime") as reference:
        expected = reference.backend.run_network([SCENE])
    np.testing.assert_allclose(found[0], expected[0], atol=1e-3)  # BF16 is far coarser.
    assert sum("Convolution" in layer.name and layer.precision == "fp32" for layer in layers) > 10


def test_the_second_start_compiles_nothing_and_a_damaged_cache_does_no_harm(cache, monkeypatch):
    def boxes():
        with Detector(EXPORTED, backend="openvino", threads=1) as opened:
            return opened(SCENE).boxes

    first = boxes()
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:1000])
    np.testing.assert_array_equal(boxes(), first)
    monkeypatch.setattr(openvino_compile, "_read", None)
    np.testing.assert_array_equal(boxes(), first)


def test_the_cache_drops_its_oldest_entries(cache, monkeypatch):
    cache.mkdir(parents=True)
    for age in range(4):
        (cache / f"{age}.v1").write_bytes(bytes(10))
        os.utime(cache / f"{age}.v1", (0, 1000 - age))
    monkeypatch.setattr(openvino_compile, "_CACHE_BYTES", 25)
    openvino_compile._trim_cache()
    assert sorted(os.listdir(cache)) == ["0.v1", "1.v1"]


def test_the_argument_goes_before_the_variable(monkeypatch):
    def name(**options):
        with Detector(EXPORTED, threads=1, **options) as opened:
            return opened.backend.name

    monkeypatch.delenv("EDGEDET_BACKEND")
    assert "OpenVINO" in name()
    monkeypatch.setenv("EDGEDET_BACKEND", "onnxruntime")
    assert "ONNX Runtime" in name() and "OpenVINO" in name(backend="auto")
    monkeypatch.setenv("EDGEDET_BACKEND", "vino")
    with pytest.raises(EdgedetError, match=r"EDGEDET_BACKEND must be .* not 'vino'"):
        name()
    monkeypatch.setattr(detector, "openvino_installed", lambda: False)
    assert "ONNX Runtime" in name(backend="auto")
    with pytest.raises(EdgedetError, match=r"\.\[openvino\]"):
        name(backend="openvino")


def test_what_it_refuses_runs_on_onnx_runtime_unless_it_was_named(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("no such operator")

    monkeypatch.setattr(openvino_backend, "compile_file", refuse)
    with Detector(EXPORTED, backend="auto") as opened:
        assert "ONNX Runtime" in opened.backend.name and len(opened(SCENE))
    with pytest.raises(EdgedetError, match="no such operator"):
        Detector(EXPORTED, backend="openvino")


@pytest.fixture
def int8_file(tmp_path):
    """A graph with a YOLO's Split, residual Add and Concat."""
    pytest.importorskip("torch")
    from support.yolo_like import SPEC, yolo_like_graph

    from edgedet.quantize.api import to_int8
    from edgedet.quantize.table import read_table

    if openvino_compile.int8_saturates():
        pytest.skip("needs VNNI")
    graph = to_int8(yolo_like_graph(), SPEC, read_table(STORED / "version2.json").recipe)
    onnx.save(with_spec(graph, replace(SPEC, precision="int8")), tmp_path / "int8.onnx")
    return tmp_path / "int8.onnx"


def test_int8_gives_onnx_runtimes_outputs(int8_file):
    images, outputs = [read_image(STORED / "scene.png")], []
    for backend in ("onnxruntime", "openvino"):
        with Detector(int8_file, backend=backend, threads=1) as opened:
            outputs.append(opened.backend.run_network(images)[0].astype(np.float32))
    assert np.abs(outputs[1] - outputs[0]).mean() < 0.1 * outputs[0].std()


def test_int8_is_the_same_with_the_channel_swap_in_its_weights(int8_file, monkeypatch):
    from edgedet.graph import openvino_int8

    spec = read_spec(int8_file)
    levels = {"mean": (100.0, 110.0, 130.0), "std": (50.0, 60.0, 70.0), "pad": (0.5, -1.0, 2.0)}
    spec = replace(spec, preprocess=replace(spec.preprocess, rgb=True, **levels))
    image, outputs = read_image(STORED / "scene.png")[:20], []
    assert openvino_int8.reverse_input_channels(openvino_int8.for_openvino(onnx.load(int8_file)))
    for _ in range(2):
        backend = openvino_backend.OpenVinoBackend(int8_file, spec, threads=1)
        outputs.append(backend.run_network([image])[0])
        monkeypatch.setattr(openvino_int8, "reverse_input_channels", lambda _: False)
        monkeypatch.setattr(openvino_compile, "_CACHE_FORMAT", 0)
    np.testing.assert_allclose(*outputs, atol=1e-4)


def test_int8_that_it_computes_wrongly_runs_on_onnx_runtime(int8_file, monkeypatch):
    forward = openvino_backend.OpenVinoBackend._forward
    with monkeypatch.context() as patch:
        patch.setattr(
            openvino_backend.OpenVinoBackend, "_forward", lambda self: [2 * forward(self)[0]]
        )
        with Detector(int8_file, backend="auto", threads=1) as opened:
            assert "ONNX Runtime" in opened.backend.name
    with pytest.raises(EdgedetError, match="scores differ"):  # The answer was stored.
        Detector(int8_file, backend="openvino", threads=1)


def test_overflowing_int8_is_noticed():
    program = "from edgedet.runtime.openvino_compile import int8_saturates as s; print(s())"
    without_vnni = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.check_output([sys.executable, "-c", program], env=without_vnni) == b"True\n"
