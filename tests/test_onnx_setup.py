"""`make test-jetson` shows the same on ARM's real wheels."""

import os
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from edgedet import Detector, EdgedetError, onnx_setup
from edgedet.data.scenes import Scene
from edgedet.runtime import onnx_runtime

DEMO = Path(onnx_setup.__file__).parent / "assets" / "demo.onnx"


@pytest.mark.parametrize(
    ("version", "machine", "online", "refused"),
    [
        ("1.18.1", "aarch64", "0-7", False),
        ("1.19.0", "aarch64", "0-7", True),
        ("1.26.0", "aarch64", "0-3", True),
        ("1.27.0", "aarch64", "0-7", False),
        ("1.23.2", "aarch64", "0-11", False),
        ("1.23.2", "x86_64", "0-7", False),
    ],
)
def test_a_release_that_would_abort_is_not_imported(
    tmp_path, monkeypatch, version, machine, online, refused
):
    (tmp_path / "onnxruntime.py").write_text(
        f'__version__ = "{version}"\ndef disable_telemetry_events(): pass\n'
    )
    (tmp_path / "online").write_text(online)
    (tmp_path / "present").write_text("0-11")
    onnx_setup.load_onnxruntime()  # So that the real one is put back afterwards.
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(onnx_setup, "_CPUS", tmp_path)
    monkeypatch.setattr(onnx_setup.platform, "machine", lambda: machine)
    load = onnx_setup.load_onnxruntime.__wrapped__
    if refused:
        with pytest.raises(EdgedetError, match="pip install 'onnxruntime"):
            load()
        assert "onnxruntime" not in sys.modules
    else:
        assert load().__version__ == version


@pytest.mark.parametrize(
    ("allowed", "quota", "threads"),
    [
        (range(8), "max 100000", 4),
        ([0, 1, 4], "", 2),
        (range(8), "300000 100000", 3),
        (range(8), "10000 100000", 1),
        (range(8, 14), "", 6),  # Their topology is unknown.
    ],
)
def test_there_is_a_thread_for_each_usable_core(tmp_path, monkeypatch, allowed, quota, threads):
    for number in range(8):
        topology = tmp_path / f"cpu{number}" / "topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{number % 4},{number % 4 + 4}\n")
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(onnx_setup, "_CPUS", tmp_path)
    monkeypatch.setattr(onnx_setup, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert onnx_setup.default_threads() == threads


def test_telemetry_is_turned_off_in_a_library_that_was_loaded_first(monkeypatch):
    loaded = Mock()
    monkeypatch.setitem(sys.modules, "onnxruntime", loaded)
    onnx_setup.load_onnxruntime.__wrapped__()
    loaded.disable_telemetry_events.assert_called_once()


def test_a_widened_fp16_graph_gives_the_same_boxes(monkeypatch):
    image = Scene(3, count=6).frame()[0]
    with Detector(DEMO, score_thr=0.5) as detector:
        expected = detector(image)
    monkeypatch.setattr(onnx_runtime, "fp16_is_wrong", lambda: True)
    with Detector(DEMO, score_thr=0.5) as detector:
        found = detector(image)
        assert detector.backend.run_network([image])[0].dtype == np.float32
    assert len(found) == len(expected) >= 5
    np.testing.assert_allclose(np.sort(found.boxes, 0), np.sort(expected.boxes, 0), atol=0.25)


def test_only_one_module_imports_onnx_runtime():
    importers = [
        file.name
        for file in DEMO.parents[1].rglob("*.py")
        if "import onnxruntime" in file.read_text(encoding="utf-8")
    ]
    assert importers == ["onnx_setup.py"]
