"""The whole service as a process: counting, restarts, kills and outages."""

import csv
import io
import shutil
import time

import pytest
from benchmarks.site_parts import RtspCameras, Service, wait_for
from serve.receivers import Hook, Mosquitto, as_sent, first_copies, needs_mosquitto
from serve.sites import MIDDLE, walk
from support.toy import toy_model

import edgedet

needs_mediamtx = pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs MediaMTX")


def toy_site(folder, source, **camera):
    toy_model(folder / "m.onnx")
    door = {"source": source, "lines": {"gate": MIDDLE}, **camera}
    return {"model": "m.onnx", "backend": "onnxruntime", "cameras": {"door": door}}


def stored(service, query=""):
    return service.get(f"/api/events?order=oldest&limit=10000&{query}")


def play_to_the_end(service, crossings, seconds=90):
    wait_for(lambda: service.camera("door")["state"] == "ended", seconds)
    wait_for(lambda: len(stored(service, "event=cross")) >= crossings)


def assert_the_same_everywhere(service, broker, crossings):
    events = stored(service)
    assert [(e["camera"], e["event"], e["direction"]) for e in events] == [
        ("door", "cross", "in")
    ] * crossings
    assert len({each["id"] for each in events}) == crossings
    assert service.camera("door")["lines"][0]["in"] == crossings
    rows = csv.DictReader(io.StringIO(service.ask("/api/events.csv")[1].decode()))
    assert [(r["event_id"], r["utc"]) for r in rows] == [(e["event_id"], e["utc"]) for e in events]
    wait_for(lambda: len(first_copies(broker.events)) >= crossings)
    assert first_copies(broker.events) == as_sent(events)


@needs_mosquitto
def test_a_clip_is_counted_and_all_goes_on_after_a_kill(tmp_path):
    site = toy_site(tmp_path, walk(tmp_path / "a.mp4"))
    with Mosquitto(tmp_path) as broker:
        site["mqtt"] = {"host": "127.0.0.1", "port": broker.port}
        broker.stop()
        with Service(tmp_path, site) as service:
            play_to_the_end(service, 1)
            service.ask("/api/cameras/door/lines/drawn", "PUT", {"points": [2, 90, 20, 90]})
            service.kill()
            broker.start()
            service.start()
            play_to_the_end(service, 2)
            assert_the_same_everywhere(service, broker, 2)
            assert service.camera("door")["lines"][1]["points"] == [[2, 90], [20, 90]]
            assert service.stop() == 0


@needs_mediamtx
def test_with_no_site_file_a_camera_joins_late_and_an_outage_or_sigterm_ends_visits(tmp_path):
    toy_model(tmp_path / "m.onnx")
    clip = walk(tmp_path / "a.mp4", back=True)
    with RtspCameras(tmp_path) as cameras:
        arguments = [str(tmp_path / "m.onnx"), cameras.url("a"), "--data", str(tmp_path / "data")]
        arguments += ["--zone", "all=0,0,128,0,128,96,0,96", "--line", "far=900,0,900,500"]
        with Service(tmp_path, {}, arguments) as service:
            wait_for(lambda: stored(service))
            cameras.start("a", clip)
            wait_for(lambda: stored(service, "event=enter"))
            camera = service.camera(cameras.url("a"))
            assert "outside the 128x96 frame" in camera["lines"][0]["problem"]
            cameras.stop("a")
            wait_for(lambda: stored(service)[-1]["event"] == "exit" and len(stored(service)) > 4)
            cameras.start("a", clip)
            wait_for(lambda: stored(service)[-1]["event"] == "enter")
            assert service.stop() == 0
            cameras.stop("a")
            service.start()
            wait_for(lambda: len(stored(service, "event=camera_down")) == 3)
            events = stored(service)
    kinds = [each["event"] for each in events]
    assert kinds[:3] + kinds[-2:] == ["camera_down", "camera_up", "enter", "exit", "camera_down"]
    assert "frame" in events[-2]  # The exit was written at the stop, not made up for at the start.


@pytest.mark.exhaustive
@needs_mosquitto
def test_the_person_clip_gives_its_six_crossings(tmp_path, test_data):
    edgedet.export_model(test_data / "models/yolox_nano.onnx", tmp_path / "m.onnx", names="coco")
    door = {
        "source": (test_data / "data/videos/one-by-one-person-detection.mp4").absolute(),
        "classes": "person",
        "lines": {"entrance": [620, 432, 620, 0]},
    }
    with Mosquitto(tmp_path) as broker:
        site = {"model": "m.onnx", "cameras": {"door": door}}
        site["mqtt"] = {"host": "127.0.0.1", "port": broker.port}
        with Service(tmp_path, site) as service:
            play_to_the_end(service, 6, seconds=300)
            assert_the_same_everywhere(service, broker, 6)


@pytest.mark.exhaustive
@needs_mosquitto
@needs_mediamtx
def test_no_stored_event_is_lost_in_a_minutes_outage_with_two_kills(tmp_path):
    with RtspCameras(tmp_path) as cameras, Mosquitto(tmp_path) as broker, Hook() as hook:
        cameras.start("door", walk(tmp_path / "a.mp4", back=True))
        site = toy_site(tmp_path, cameras.url("door"), zones={"left": [0, 0, 50, 0, 50, 96, 0, 96]})
        site |= {"mqtt": {"host": "127.0.0.1", "port": broker.port}, "webhook": hook.url}
        with Service(tmp_path, site) as service:
            wait_for(lambda: broker.events and hook.events)
            broker.stop()
            hook.status = 503
            for _ in range(2):
                time.sleep(20)
                before = stored(service)
                service.kill()
                service.start()
                assert stored(service)[: len(before)] == before
            time.sleep(20)
            events = as_sent(stored(service))
            assert len(events) > len(broker.events) + 20
            broker.start()
            hook.status = 204
            for receiver in (broker, hook):
                wait_for(lambda r=receiver: len(first_copies(r.events)) >= len(events))
                assert first_copies(receiver.events)[: len(events)] == events
            assert [each["seq"] for each in events] == list(range(1, len(events) + 1))
