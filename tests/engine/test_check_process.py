"""Only a verdict costs a plan. The plans are real, and the checks are stand-ins."""

import sys
from types import SimpleNamespace

import pytest
from support.toy import toy_model

from edgedet.cli.main import main
from edgedet.cuda.driver import Device
from edgedet.engine import builder, check_process
from edgedet.engine.check_process import run_check
from edgedet.errors import EdgedetError
from edgedet.formats.plan_file import read_plan_spec

CHECKS = """
import atexit, os, signal, sys, time
from edgedet.engine.check_process import CannotCheckError
from edgedet.errors import EdgedetError
from edgedet.cuda.driver import GpuMemoryError

def passes(plan, spec, source, real):
    print("A library's chatter")
    return [f"{plan.read_bytes()[1:4].decode()} {spec.classes} {source.name} {real}"]

def fails(*_):
    atexit.register(os._exit, 9)
    raise EdgedetError("The boxes differ.")

def dies(*_):
    print("Assertion '__n < this->size()' failed.", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGTERM)

def lacks_a_module(*_):
    import no_such_runtime

def lacks_memory(*_):
    raise GpuMemoryError("The GPU is full.\\nFree some.")

def lacks_a_reference(*_):
    raise CannotCheckError("ONNX Runtime does not load.")

def hangs(*_):
    time.sleep(600)
"""


@pytest.fixture
def use_check(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checks")
    (folder / "stand_in_checks.py").write_text(CHECKS)
    monkeypatch.syspath_prepend(folder)
    return lambda name: monkeypatch.setattr(check_process, "CHECK", f"stand_in_checks:{name}")


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Builds m.plan as on a machine with a GPU, so that the check is called."""
    if not builder.builder_available():
        pytest.skip("needs a TensorRT builder")
    if not builder.gpu_available():
        device = Device(ordinal=None, name="Orin", arch=87, integrated=True, multiprocessors=16)
        real_build = builder._build
        monkeypatch.setattr(builder, "gpu_available", lambda: True)
        monkeypatch.setattr(builder, "Gpu", lambda: SimpleNamespace(device=device))
        monkeypatch.setattr(
            builder, "_build", lambda library, gpu, *a, **k: real_build(library, None, *a, **k)
        )
    return lambda: builder.build_plan(toy_model(tmp_path / "m.onnx"), tmp_path / "m.plan")


def test_the_check_gets_the_whole_plan_and_its_notes_come_back(use_check, build):
    use_check("passes")
    built = build()
    assert built.notes == ("trt ('square',) m.onnx None",)
    assert int(read_plan_spec(built.path).built_with["multiprocessors"]) > 0


def test_real_images_reach_the_check_and_a_wrong_source_stops_the_build_early(
    use_check, build, scenes, tmp_path, capsys
):
    pytest.importorskip("torch")
    use_check("passes")
    command = ["build", str(toy_model(tmp_path / "m.onnx")), "-o", str(tmp_path / "m.plan")]
    assert main([*command, "--check-on", str(tmp_path / "none.mp4")]) != 0
    assert not (tmp_path / "m.plan").exists()
    assert main([*command, "--check-on", str(scenes)]) == 0
    assert "RealImages(" in "".join(capsys.readouterr())


def test_a_check_whose_process_dies_costs_no_plan(use_check, build):
    use_check("dies")
    built = build()
    (note,) = built.notes
    assert note.startswith("The plan was not checked") and "this->size()" in note
    assert read_plan_spec(built.path) == built.spec


def test_a_failed_check_writes_nothing_even_if_its_process_then_crashes(use_check, build, tmp_path):
    use_check("fails")
    with pytest.raises(EdgedetError, match="The boxes differ"):
        build()
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.parametrize(
    ("check", "reason"),
    [
        ("lacks_a_module", "No module named 'no_such_runtime')."),
        ("lacks_memory", ": The GPU is full."),
        ("lacks_a_reference", ": ONNX Runtime does not load."),
    ],
)
def test_a_check_that_cannot_run_says_why(use_check, check, reason):
    use_check(check)
    (note,) = run_check([])
    assert note.startswith("The plan was not checked") and note.endswith(reason)


def test_a_gpu_that_the_check_cannot_open_is_no_verdict(use_check):
    use_check("fails")
    (note,) = run_check([], gpu_index=9999)
    assert note.startswith("The plan was not checked") and "cuda:9999" in note


def test_a_check_that_hangs_or_cannot_start_is_a_note(use_check, monkeypatch, tmp_path):
    use_check("hangs")
    monkeypatch.setattr(check_process, "_TIMEOUT_S", 0.1)
    assert "not checked: the check did not end" in run_check([])[0]
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no python"))
    assert "not checked: the check could not start" in run_check([])[0]


def test_a_module_in_the_current_folder_does_not_hide_a_library(use_check, monkeypatch, tmp_path):
    (tmp_path / "numpy.py").write_text("raise SystemExit(3)")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    monkeypatch.chdir(tmp_path)
    use_check("fails")
    with pytest.raises(EdgedetError, match="The boxes differ"):
        run_check([])
