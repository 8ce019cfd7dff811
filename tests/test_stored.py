"""Files of each format version, which every later release must open. Never write them again."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.toy import GREEN, RED, toy_scene

from edgedet import Detector
from edgedet.analysis.profiling.report import read_report
from edgedet.media.images import read_image
from edgedet.runtime.model_info import describe_model, format_description

STORED = Path(__file__).parent / "stored"
CHECKPOINT = ("retinanet-nano", STORED / "version1.pth")


def assert_stored_boxes(detect, pixels, score):
    expected = json.loads((STORED / "version1.jsonl").read_text())["detections"]
    found = detect(read_image(STORED / "scene.png"))
    assert expected
    for box in expected:
        near = (np.abs(found.boxes - box["box"]).max(1) <= pixels) & (
            np.abs(found.scores - box["score"]) <= score
        )
        assert box["name"] in np.array(found.names)[near]


def test_an_onnx_file():
    assert_stored_boxes(Detector(STORED / "version1.onnx"), 2, 0.05)


def test_a_torchscript_file():
    pytest.importorskip("torch")
    assert_stored_boxes(Detector(STORED / "version1.torchscript", device="cpu"), 0.05, 1e-3)


def test_a_profile_report():
    (profile,) = read_report(STORED / "version1.profile.json")
    assert (profile.model, profile.precision, profile.size) == ("version1.onnx", "int8", (96, 128))
    assert list(profile.stages_ms) == ["letterbox", "network", "decode", "nms"]
    assert profile.layers[0].name == "cpu/QuantizeLinear0 (QuantizeLinear)"


def test_a_checkpoint():
    pytest.importorskip("torch")
    from edgedet.models.checkpoint import load_model

    assert_stored_boxes(load_model(*CHECKPOINT), 0.05, 1e-3)


def test_a_calibration_table(tmp_path):
    pytest.importorskip("torch")
    from edgedet.export.api import export_model
    from edgedet.quantize.options import Int8Options

    table = Int8Options(table=STORED / "version1.json")
    result = export_model(*CHECKPOINT, tmp_path / "m.onnx", precision="int8", int8=table)
    assert_stored_boxes(Detector(result.path), 2, 0.05)


def test_a_format_2_calibration_table():
    from support.yolo_like import SPEC, yolo_like_graph

    from edgedet.quantize.api import to_int8
    from edgedet.quantize.probe import Probe, network_input
    from edgedet.quantize.table import read_table

    graph, recipe = yolo_like_graph(), read_table(STORED / "version2.json").recipe
    assert "expand" in recipe.gains and "residual+skip" in recipe.ranges
    feed = network_input(read_image(STORED / "scene.png"), SPEC)
    expected = Probe(graph, SPEC, ["logits"])(feed)["logits"]
    int8 = Probe(to_int8(graph, SPEC, recipe), replace(SPEC, precision="int8"), ["logits"])
    assert np.abs(int8(feed)["logits"] - expected).mean() < 0.1 * expected.std()


def test_a_log():
    from edgedet.analysis.log_reader import read_log

    curve = read_log(STORED / "version1.log.json").curve("bbox_mAP")
    assert list(curve.x) == [8, 16] and 0 < curve.y[0] < curve.y[1]


@pytest.mark.parametrize("name", ["version2-finished.onnx", "version2-finished-plugin.onnx"])
def test_finished_boxes_in_a_centred_canvas(name):
    detector = Detector(STORED / name)
    boxes = [(20, 12, 60, 50), (150, 40, 200, 95)]
    found = detector(toy_scene(101, 250, boxes, [RED, GREEN]))
    order = found.labels.argsort()
    assert np.array(found.names)[order].tolist() == ["red", "green"]
    np.testing.assert_allclose(found.boxes[order], boxes, atol=1)
    text = format_description(describe_model(STORED / name))
    assert "Licence     Apache-2.0" in text and "Origin      The tests' toy detector" in text


def test_a_format_2_onnx_file():
    detector = Detector(STORED / "version2.onnx")
    assert (detector.spec.threshold, detector.spec.holdout) == (0.25, 2)
    assert_stored_boxes(detector, 2, 0.05)


def test_a_format_2_checkpoint():
    pytest.importorskip("torch")
    from edgedet.models.checkpoint import load_model
    from edgedet.models.weights_file import read_checkpoint

    stored = read_checkpoint(STORED / "version2.pth")
    assert (stored.best_threshold, stored.holdout, stored.dataset) == (0.25, 2, "/data/shapes")
    assert_stored_boxes(load_model("retinanet-nano", STORED / "version2.pth"), 0.05, 1e-3)
