import shutil
import threading
import traceback
from itertools import islice
from pathlib import Path

import pytest
from media.camera import PASSWORD, Camera
from media.clips import play, read_lines
from support.toy import toy_model

from edgedet.cli.main import main
from edgedet.detector import Detector
from edgedet.errors import EdgedetError
from edgedet.media import gstreamer
from edgedet.media.sources import open_source

pytestmark = pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs mediamtx")


@pytest.fixture
def camera(tmp_path):
    camera = Camera(tmp_path)
    camera.start()
    yield camera
    camera.kill()


@pytest.fixture
def source(camera):
    with open_source(camera.url) as source:
        watchdog = threading.Timer(60, source.stop)
        watchdog.start()
        yield source
        watchdog.cancel()


def test_detections_resume_after_a_restart_at_a_new_size(camera, source, detector, caplog):
    results = detector.stream(source)
    before = list(islice(results, 5))
    camera.kill()
    camera.start(scale=2)
    after = list(islice(results, 8))
    assert source.reconnects == 1 and after[-1][0].image.shape == (192, 256, 3)
    for frame, found in before + after:  # So no frame is blank.
        [(left, top, right, bottom)] = found.boxes / (len(frame.image) / 96)
        assert (top, bottom, right - left) == pytest.approx((30, 50, 20), abs=1)
    for field in ("index", "time"):
        values = [getattr(frame, field) for frame, _ in before + after]
        assert values == sorted(set(values))
    assert "Reconnecting" in caplog.text and "is back" in caplog.text
    assert "s3cr" not in caplog.text


def test_the_command_records_two_cameras_and_hides_the_password(camera, capfd):
    model = str(toy_model("toy.onnx", batch=2))
    words = [model, camera.url, camera.url, "--json", "b.jsonl", "-o", "out", "--max-frames", "40"]
    assert main(["infer", *words]) == 0
    name = f"rtsp://127.0.0.1:{camera.port}/cam"
    lines = read_lines("b.jsonl")
    assert {line["source"] for line in lines} == {name, f"{name}#2"}
    assert all(len(line["detections"]) == 1 for line in lines)
    videos = list(Path("out").iterdir())
    assert len(videos) == 2 and sum(len(play(video)[0]) for video in videos) == 40
    assert "s3cr" not in f"{capfd.readouterr()}{videos}"


def test_a_wrong_password_is_named_as_the_cause_but_not_shown(camera):
    url = camera.url.replace(PASSWORD, "hunter2")
    with pytest.raises(EdgedetError, match="401") as caught, open_source(url) as source:
        next(iter(source))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value, limit=0))


@pytest.mark.skipif(not shutil.which("gst-launch-1.0"), reason="needs GStreamer")
def test_the_jetson_pipeline_with_software_elements(camera, model, monkeypatch):
    monkeypatch.setattr(gstreamer, "hardware_converter", lambda: "videocrop top=16")
    with Detector(model) as detector:
        [(_, found)] = islice(detector.stream(camera.url), 1)
    assert found.boxes[0, [1, 3]] == pytest.approx([14, 34], abs=1)  # The crop shows who decoded.
