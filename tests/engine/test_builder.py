"""Real builds. TensorRT-RTX makes them with no GPU."""

import logging
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from hashlib import sha256
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.heads import box_decode, dense_decode, head_spec
from support.toy import graph_model, toy_model

from edgedet.cuda.driver import gpu_available
from edgedet.detector import Detector, parse_device
from edgedet.engine import builder, trt
from edgedet.engine.build_progress import run_monitored
from edgedet.engine.builder import build_plan, choose_nms, load_builder
from edgedet.errors import EdgedetError
from edgedet.formats.model_file import read_spec
from edgedet.formats.plan_file import MAX_NAME_BYTES, pack_spec, read_plan_spec
from edgedet.spec import Decode, ModelSpec, Preprocess, Selection


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    if not builder.builder_available():
        pytest.skip("needs a TensorRT builder")
    folder = tmp_path_factory.mktemp("plan")
    model = toy_model(folder / "toy.onnx", classes=("人", "[b];"), precision="fp16", batch=2)
    return build_plan(model, folder / "new folder" / "toy.plan")


def test_the_plan_holds_its_spec_and_says_whether_it_was_checked(plan):
    library = load_builder()
    assert read_plan_spec(plan.path) == plan.spec
    assert plan.spec.classes == ("人", "[b];") and plan.spec.batch == 2
    assert plan.spec.built_with[library.package] == library.version
    assert plan.spec.nms == ("runtime" if library.is_rtx else "plugin")
    assert ("agrees with ONNX Runtime" if gpu_available() else "was not checked") in plan.notes[0]
    assert list(plan.path.parent.iterdir()) == [plan.path]


def test_a_graph_that_ends_in_finished_boxes_builds(plan, tmp_path):
    selection = Selection(use_nms=False)
    decode = Decode(
        num_classes=4, boxes="finished", scores="probabilities", rows=(48,), selection=selection
    )
    preprocess = Preprocess(size=(8, 8), canvas=(8, 8), padding="centred")
    spec = ModelSpec(classes=tuple("abcd"), family="toy", preprocess=preprocess, decode=decode)
    nodes = [
        onnx.helper.make_node("Reshape", ["images", "shape"], ["rows"]),
        onnx.helper.make_node("Sigmoid", ["rows"], ["probs"]),
        onnx.helper.make_node("Relu", ["rows"], ["corners"]),
    ]
    shape = numpy_helper.from_array(np.int64([1, 48, 4]), "shape")
    onnx.save(graph_model(spec, nodes, [shape]), tmp_path / "m.onnx")
    built = read_plan_spec(build_plan(tmp_path / "m.onnx", tmp_path / "m.plan").path)
    assert (built.decode, built.preprocess) == (decode, preprocess)


def test_thousands_of_class_names_fit(plan, tmp_path):
    names = tuple(sha256(bytes(number)).hexdigest()[:20] for number in range(1500))
    built = build_plan(toy_model(tmp_path / "m.onnx", classes=names), tmp_path / "m.plan")
    assert len(pack_spec(built.spec)) > MAX_NAME_BYTES
    assert read_plan_spec(built.path).classes == names


@pytest.mark.parametrize("exported", ["plugin", "onnx"])
def test_a_file_of_any_nms_mode_builds(plan, tmp_path, exported):
    model = toy_model(tmp_path / "m.onnx", nms=exported)
    assert build_plan(model, tmp_path / "m.plan", nms="runtime").spec.nms == "runtime"


def test_a_q_dq_graph_builds_and_gets_a_note_on_int8(plan, tmp_path):
    model = onnx.load(toy_model(tmp_path / "m.onnx", precision="int8"))
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.float32(1 / 127), "scale"))
    graph.initializer.append(numpy_helper.from_array(np.int8(0), "zero"))
    place, conv = next((i, node) for i, node in enumerate(graph.node) if node.op_type == "Conv")
    for slot, name in enumerate(conv.input[:]):
        conv.input[slot] = f"dq{slot}"
        for kind, source, target in (("Dequantize", f"q{slot}", "dq"), ("Quantize", name, "q")):
            inputs, outputs = [source, "scale", "zero"], [f"{target}{slot}"]
            graph.node.insert(place, onnx.helper.make_node(f"{kind}Linear", inputs, outputs))
    onnx.save(model, tmp_path / "m.onnx")
    built = build_plan(tmp_path / "m.onnx", tmp_path / "m.plan")
    assert built.spec.precision == "int8" and "INT8" in built.notes[-1]


def test_a_failed_build_keeps_the_old_plan(plan, tmp_path):
    model = onnx.load(toy_model(tmp_path / "m.onnx"))
    model.graph.node[0].op_type = "NoSuchOperator"
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "m.plan").write_bytes(plan.path.read_bytes())
    with pytest.raises(EdgedetError, match=r"cannot read .*m\.onnx") as caught:
        build_plan(tmp_path / "m.onnx", tmp_path / "m.plan")
    assert len(str(caught.value).splitlines()) <= 3
    assert (tmp_path / "m.plan").read_bytes() == plan.path.read_bytes()
    assert len(list(tmp_path.iterdir())) == 2


def test_wrong_files_are_refused(plan, tmp_path):
    model = toy_model(tmp_path / "m.onnx")
    (tmp_path / "cut.onnx").write_bytes(model.read_bytes()[:5000])
    for source, output, words in (
        (model, model, "also an input"),
        (plan.path, tmp_path / "m.plan", "already a plan"),
        (tmp_path / "cut.onnx", tmp_path / "m.plan", "cut short"),
        (tmp_path / "none.onnx", tmp_path / "m.plan", "does not exist"),
    ):
        with pytest.raises(EdgedetError, match=words):
            build_plan(source, output)
    assert len(list(tmp_path.iterdir())) == 2


def test_cut_foreign_and_damaged_plans_are_named(plan, tmp_path):
    whole, file = plan.path.read_bytes(), tmp_path / "bad.plan"
    start = whole.index(b"edgedet.spec.v1:")
    cases = [(whole[:size], "cut short") for size in (4, 40, len(whole) // 2, len(whole) - 1)]
    cases.append((whole.replace(b"edgedet.spec", b"another.tool"), "another tool built it"))
    cases.append((whole[: start + 40] + b"AAAAAAAA" + whole[start + 48 :], "damaged"))
    for content, words in cases:
        file.write_bytes(content)
        with pytest.raises(EdgedetError, match=words):
            read_plan_spec(file)


def test_a_plan_does_not_fall_back_to_the_cpu(plan):
    if gpu_available():
        pytest.skip("needs a machine with no GPU")
    with pytest.raises(EdgedetError, match=r"toy\.plan needs an NVIDIA GPU"):
        Detector(plan.path)


def test_building_imports_no_pytorch(plan, tmp_path):
    script = (
        "import sys; from edgedet.engine.builder import build_plan; build_plan(*sys.argv[1:]);"
        "assert 'torch' not in sys.modules"
    )
    files = [toy_model(tmp_path / "m.onnx"), tmp_path / "m.plan"]
    subprocess.run([sys.executable, "-c", script, *files], check=True)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_cancels_a_build(plan):
    config, answers = SimpleNamespace(), []

    def build():
        config.progress_monitor.phase_start("Building", None, 2)
        answers.append(config.progress_monitor.step_complete("Building", 0))
        time.sleep(0.05)  # Until the main thread waits.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        for _ in range(3000):
            if not config.progress_monitor.step_complete("Building", 1):
                return answers.append(False)
            time.sleep(0.01)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    try:
        with pytest.raises(KeyboardInterrupt):
            run_monitored(load_builder().api, config, build, show=False)
    finally:
        signal.signal(signal.SIGINT, before)
    assert answers == [True, False]


def test_each_library_has_its_default_nms_mode_and_its_limits():
    rtx, classic = SimpleNamespace(is_rtx=True), SimpleNamespace(is_rtx=False)
    dense, two_stage = head_spec(dense_decode()), head_spec(box_decode())
    assert choose_nms(classic, dense, None) == choose_nms(classic, two_stage, None) == "plugin"
    assert choose_nms(classic, replace(dense, nms="onnx"), None) == "onnx"
    assert choose_nms(classic, dense, "runtime") == "runtime"
    assert choose_nms(rtx, replace(dense, nms="plugin"), None) == "runtime"
    for spec, asked, words in (
        (dense, "plugin", "takes no plugins"),
        (dense, "onnx", "has no NMS layer"),
        (replace(dense, nms="onnx"), None, "has no NMS layer"),
        (two_stage, None, "no RoIAlign"),
        (dense, "soft", "must be plugin, runtime or onnx"),
    ):
        with pytest.raises(EdgedetError, match=words):
            choose_nms(rtx, spec, asked)


@pytest.mark.parametrize(
    ("packages", "words"), [([], r"pip install '\.\["), (["tensorrt"], "needs an NVIDIA GPU")]
)
def test_a_missing_builder_is_explained(monkeypatch, tmp_path, packages, words):
    if packages and gpu_available():
        pytest.skip("needs a machine with no GPU")
    monkeypatch.setattr(trt, "installed_packages", lambda: packages)
    monkeypatch.setattr(trt, "read_jetson", lambda: None)
    assert not builder.builder_available()
    with pytest.raises(EdgedetError, match=words):
        build_plan(toy_model(tmp_path / "m.onnx"), tmp_path / "m.plan")


@pytest.mark.parametrize(
    ("package", "version"),
    [
        ("tensorrt", "8.6.2"),
        ("tensorrt", "10.2.0"),
        ("tensorrt", "12.0.0.1"),
        ("tensorrt-rtx", "1.1.1"),
    ],
)
def test_an_unsupported_version_is_named(package, version):
    with pytest.raises(EdgedetError, match=f"{version} is not supported: edgedet needs"):
        trt.TensorRT(package, SimpleNamespace(__version__=version))


def test_tensorrt_rtx_builds_for_stream_capture(plan, monkeypatch, tmp_path):
    if not load_builder().is_rtx:
        pytest.skip("needs TensorRT-RTX")
    flags = []

    def spy(api, config, *rest):
        flags.append(config.get_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION))
        return run_monitored(api, config, *rest)

    monkeypatch.setattr(builder, "run_monitored", spy)
    build_plan(toy_model(tmp_path / "m.onnx"), tmp_path / "m.plan")
    assert flags == [True]


def test_tensorrt_rtx_does_not_drop_the_nms_of_a_file_unasked(plan, tmp_path):
    if not load_builder().is_rtx:
        pytest.skip("needs TensorRT-RTX")
    with pytest.raises(EdgedetError, match=r"has no NMS layer.*\nUse --nms runtime"):
        build_plan(toy_model(tmp_path / "m.onnx", nms="onnx"), tmp_path / "m.plan")
    assert not (tmp_path / "m.plan").exists()


@pytest.mark.parametrize("exported", ["runtime", "plugin", "onnx"])
def test_a_plugin_plan_also_gives_the_heads_outputs(tmp_path, exported):
    source = toy_model(tmp_path / "m.onnx", nms=exported)
    results, head = ["count", "boxes", "scores", "labels"], ["logits", "deltas"]
    for nms, names in (("plugin", results + head), ("onnx", results), ("runtime", head)):
        model = builder._graph(source, replace(read_spec(source), nms=nms))
        assert [output.name for output in model.graph.output] == names


def test_tensorrts_warnings_are_shown_only_while_a_plan_loads(plan, monkeypatch):
    library, shown = load_builder(), []
    monkeypatch.setattr(trt._log, "log", lambda level, *parts: shown.append((level, parts[-1])))
    with library.showing_warnings():
        library.logger.log(library.api.ILogger.WARNING, "A deadlock is likely")
        library.logger.log(library.api.ILogger.INFO, "Loaded")
    library.logger.log(library.api.ILogger.WARNING, "Skipping a tactic")
    assert [text for level, text in shown if level >= logging.WARNING] == ["A deadlock is likely"]


def test_a_gpu_can_be_named(plan, tmp_path):
    assert parse_device("cuda:1") == ("cuda", 1) and parse_device("cuda") == ("cuda", None)
    with pytest.raises(EdgedetError, match="an ONNX file, which runs on the CPU"):
        Detector(toy_model(tmp_path / "m.onnx"), device="cuda:1")
    with pytest.raises(EdgedetError, match=r"cuda:9999 needs an NVIDIA GPU|no GPU cuda:9999"):
        Detector(plan.path, device="cuda:9999")


@pytest.mark.parametrize("device", ["cuda:", "cuda:-1", "cpu:0", "gpu", "cuda:1\n", 1, None])
def test_any_other_device_is_refused(device):
    with pytest.raises(EdgedetError, match="such as 'cuda:1'"):
        parse_device(device)
