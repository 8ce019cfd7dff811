import queue
import struct
import threading
import time
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, count, islice
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from media.camera import free_port
from media.clips import picture_of, scenes, shows, write_clip

from edgedet.errors import EdgedetError
from edgedet.media import live, sources, v4l2
from edgedet.media.decoding import VideoDecoder
from edgedet.media.frames import make_image
from edgedet.media.sources import open_source


class Feed:
    """A live source that sends a frame, or fails, when the test says so."""

    def __init__(self):
        self.events = queue.Queue()

    def send(self, *events):
        for event in events:
            self.events.put(event)
        self.events.join()

    def connect(self):
        while (event := self.events.get()) is not None:
            try:
                if isinstance(event, Exception):
                    raise event
                yield picture_of(np.full((2, 2, 3), event, np.uint8), event / 30, 1 / 30)
            finally:
                self.events.task_done()


@pytest.fixture
def feeds(monkeypatch):
    feeds = {f"test://{name}": Feed() for name in "abc"}
    monkeypatch.setattr(sources, "read_stream", lambda address, _: feeds[address].connect())
    yield feeds
    for feed in feeds.values():
        feed.events.put(None)


def first_batch(source, size, feed):
    """Start the source's threads, which takes a frame."""
    batches = source.batches(size)
    feed.events.put(0)
    next(batches)
    return batches


def test_a_slow_detector_always_gets_the_newest_frame(feeds):
    feed = feeds["test://a"]
    with open_source("test://a") as source:
        batches = first_batch(source, 4, feed)
        for newest in range(6, 60, 6):  # 30 frames a second into 5.
            feed.send(*range(newest - 5, newest + 1))
            [frame] = next(batches)
            assert frame.index == frame.image[0, 0, 0] == newest
            assert frame.time == pytest.approx(newest / 30)
        assert source.dropped == 45
        feed.events.put(None)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_cameras_share_batches_and_take_turns(feeds, size):
    with open_source(list(feeds)) as source:
        batches, served = first_batch(source, size, feeds["test://a"]), []
        for step in range(1, 7):
            for feed in feeds.values():
                feed.send(step)
            served += [frame.source for frame in next(batches)]
        for feed in feeds.values():
            feed.events.put(None)
    assert [served.count(name) for name in feeds] == [2 * size] * 3


def test_a_file_beside_a_camera_loses_no_frame(feeds):
    feed, recorded = feeds["test://a"], []
    with open_source(["test://a", write_clip("a.mp4", scenes(20))]) as source:
        feed.events.put(0)
        for step, frame in enumerate(source):
            recorded += [frame.index] * (frame.source == "a.mp4")
            if len(recorded) == 20:
                break
            feed.send(step % 256)
        feed.events.put(None)
    assert recorded == list(range(20))


def test_retries_back_off_and_start_again_after_a_frame(monkeypatch):
    outcomes, pauses = iter([True, *[False] * 7, True, False]), []

    def connect():
        if next(outcomes):
            yield picture_of(scenes(1)[0], 0, 1)
        raise EdgedetError("Lost.")

    feed = live.LiveFeed("camera", connect, threading.Condition())
    monkeypatch.setattr(
        feed._closed, "wait", lambda s: pauses.append(s) or (len(pauses) == 10 and feed.close())
    )
    feed.thread.run()
    assert pauses == [0.25, 0.5, 1, 2, 4, 8, 8, 8, 0.25, 0.5]
    assert feed.reconnects == 1


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg4"])
def test_joining_between_keyframes_invents_no_frame(codec, monkeypatch):
    monkeypatch.setattr(live, "_WAITED_S", -1)
    options = {"g": "10", "bf": "0", "x265-params": "log-level=none:bframes=0:scenecut=0"}
    with av.open(str(write_clip("a.mkv", scenes(20), codec=codec, options=options))) as camera:
        list(islice(camera.demux(), 3))
        decoder = VideoDecoder(camera, "camera", live=True)
        pictures = list(filter(None, live._keep_up(live._packets(camera, decoder, 60), decoder)))
    assert len(pictures) >= 8
    assert all(shows(picture.render(), 10 + index) for index, picture in enumerate(pictures))


@pytest.fixture
def server(tmp_path):
    """Serves the test's folder, with no seeking, and cameras.

    /camera sends Motion JPEG, at the interval in its query. /late does so once the file `up`
    exists. /stalling sends MPEG-TS whose video stops while its sound goes on. /garbled sends
    Motion JPEG that turns to zeros.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            if path == "/late" and not (tmp_path / "up").exists():
                return self.send_error(503)
            self.send_response(200)
            with suppress(OSError, av.FFmpegError):
                if path == "/stalling":
                    self.send_stalling()
                elif path == "/garbled":
                    self.send_jpegs(0.01, good=30)
                elif path in ("/camera", "/late"):
                    self.send_jpegs(float(query or 0.01))
                else:
                    data = (tmp_path / path[1:]).read_bytes()
                    self.send_header("Content-Length", len(data))
                    self.end_headers()
                    self.wfile.write(data)

        def send_jpegs(self, interval, good=None):
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            jpeg = cv2.imencode(".jpg", scenes(1)[0])[1].tobytes()
            head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            for index in count():
                if index == good:
                    jpeg = bytes(len(jpeg))
                self.wfile.write(head.encode() + jpeg + b"\r\n")
                time.sleep(interval)

        def send_stalling(self):
            self.end_headers()
            options = {"max_interleave_delta": "1", "flush_packets": "1"}
            with av.open(self.wfile, "w", "mpegts", container_options=options) as container:
                video = container.add_stream("mpeg2video", 25, width=128, height=96)
                sound = container.add_stream("mp2", 32000, layout="mono")
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 1280), np.int16), "s16", "mono")
                silence.rate = 32000
                for index in count():
                    if index < 60:
                        frame = av.VideoFrame.from_ndarray(scenes(1)[0], format="bgr24")
                        container.mux(video.encode(frame))
                    silence.pts = index * 1280
                    container.mux(sound.encode(silence))
                    time.sleep(0.01)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def frames_of(source):
    """Yield the source's frames, but do not hang the suite if they never come."""
    watchdog = threading.Timer(40, source.stop)
    watchdog.daemon = True
    watchdog.start()
    try:
        yield from source
    finally:
        watchdog.cancel()


def test_a_file_on_a_web_server_loses_no_frame(server):
    write_clip("a.mp4", scenes(20), muxer={"movflags": "faststart"})
    with open_source(f"{server}/a.mp4") as source:
        assert [shows(frame.image, frame.index) for frame in source] == [True] * 20
        assert not source.live and not source.problems


def test_a_motion_jpeg_camera_is_live(server):
    with open_source(f"{server}/camera") as source:
        assert [shows(frame.image, 0) for frame in islice(source, 3)] == [True] * 3
        assert source.live


def test_a_camera_that_is_down_at_the_start_joins_later(server, caplog):
    dead = f"rtsp://admin:hunter2@127.0.0.1:{free_port()}/live?sid=hunter2"
    with open_source([f"{server}/late", dead, f"{server}/camera"]) as source:
        frames = frames_of(source)
        assert next(frame for frame in frames if len(source.problems) == 2).source.endswith(
            "camera"
        )
        Path("up").touch()
        assert next(frame for frame in frames if frame.source.endswith("late")).time >= 0
        [problem] = source.problems
        assert "/live" in problem and source.reconnects == 0
    assert "has joined" in caplog.text and "hunter2" not in caplog.text


def test_a_camera_that_is_down_is_an_error_when_it_is_alone(server):
    with pytest.raises(EdgedetError, match="Cannot open"), open_source(f"{server}/late") as source:
        next(frames_of(source))


def test_any_failure_of_one_camera_leaves_the_others_running(feeds, caplog):
    def unconvertible():
        raise av.error.InvalidDataError(1, "Invalid data")

    with open_source(list(feeds)) as source:
        batches = first_batch(source, 3, feeds["test://a"])
        feeds["test://a"].send(ValueError("test://admin:hunter2@a"))
        feeds["test://a"].send(1)
        next(feed for feed in source._feeds if feed.name == "test://c")._offer(
            replace(picture_of(scenes(1)[0], 0, 1), render=unconvertible)
        )
        feeds["test://b"].send(1)
        assert {frame.source for frame in next(batches)} == {"test://a", "test://b"}
        for feed in feeds.values():
            feed.events.put(None)
    assert "Reconnecting" in caplog.text and "hunter2" not in caplog.text


def test_a_cameras_state_is_told_in_order_with_its_frames(feeds):
    feed, told = feeds["test://a"], []
    feed.events.put(EdgedetError("Not yet."))
    steps = {"down": [1], "frame": [EdgedetError("Gone.")]}
    with sources.Source(sources.find_inputs("test://a"), keep_trying=True) as source:
        for item in chain.from_iterable(source.read(1, make_image)):
            told.append(getattr(item, "state", "frame"))
            if len(told) == 4:
                break
            for event in steps.get(told[-1], []):
                feed.events.put(event)
    assert told == ["down", "up", "frame", "down"] and item.reason == "Gone."


def test_video_that_can_no_longer_be_decoded_is_reopened(server, monkeypatch):
    monkeypatch.setattr(live, "_UNDECODABLE_S", 0.2)
    with open_source(f"{server}/garbled") as source:
        assert any(source.reconnects for _ in frames_of(source))


def test_cameras_that_differ_only_in_their_query_are_told_apart(server):
    with open_source([f"{server}/camera?0.01", f"{server}/camera?0.02"]) as source:
        assert [item.name for item in source.inputs] == [f"{server}/camera", f"{server}/camera#2"]


def test_a_missing_file_on_a_server_is_not_waited_for():
    missing = f"http://127.0.0.1:{free_port()}/b.mp4?sid=1"
    with open_source([missing, write_clip("a.mp4", scenes(3))]) as source:
        assert len(list(frames_of(source))) == 3 and len(source.problems) == 1
        assert not source.live


def test_video_that_stalls_while_its_sound_goes_on_is_reopened(server, monkeypatch):
    monkeypatch.setattr(live, "STALL_S", 1)
    with open_source(f"{server}/stalling") as source:
        assert any(source.reconnects for _ in frames_of(source))


def test_a_camera_whose_frames_are_further_apart_than_a_stall_works(server, monkeypatch):
    monkeypatch.setattr(live, "STALL_S", 0.1)
    with open_source(f"{server}/camera?0.4") as source:
        assert len(list(islice(frames_of(source), 4))) == 4 and source.reconnects == 0


def test_a_server_that_cannot_seek_is_named_as_the_cause(server):
    noise = np.random.default_rng(0).integers(0, 256, (40, 96, 128, 3), np.uint8)
    write_clip("a.mp4", list(noise), options={"qp": "0", "preset": "ultrafast"})
    with pytest.raises(EdgedetError, match="cannot seek"), open_source(f"{server}/a.mp4") as source:
        list(source)


def test_a_usb_camera_is_opened_in_its_current_mode(monkeypatch):
    def driver(_file, request, query):
        """Answers at the offsets of linux/videodev2.h. The request holds the structure's size."""
        assert len(query) == request >> 16 & 0x3FFF and query[0] == 1
        answer = bytearray(query)
        if request & 0xFF == 4:
            struct.pack_into("=II4s", answer, 8, 1920, 1080, b"MJPG")
        else:
            struct.pack_into("=II", answer, 12, 1, 30)
        return bytes(answer)

    Path("video0").touch()
    assert v4l2.current_mode("video0") == {}
    monkeypatch.setattr("fcntl.ioctl", driver)
    monkeypatch.setattr(av, "open", lambda _, container_options, **__: container_options)
    options = live.open_container("video0", "video0", live=True)
    assert (options["input_format"], options["framerate"]) == ("mjpeg", "30/1")
