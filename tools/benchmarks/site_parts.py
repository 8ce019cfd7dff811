"""A site on loopback, for the service's tests and load figures: its process, and RTSP cameras."""

from __future__ import annotations

import json
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from fractions import Fraction
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import av
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

T = TypeVar("T")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition: Callable[[], T], seconds: float = 90) -> T:
    """Return the first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited for {seconds} s in vain.")
        time.sleep(0.1)
    return result


def is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


class Service:
    """`edgedet serve` as a process, on a free port. Use it in a `with` block.

    Args:
        site: What its site file says. It is written to `folder` at each start.
        arguments: For the command, in place of the site file.
    """

    def __init__(self, folder: Path, site: dict[str, Any], arguments: Iterable[str] = ()) -> None:
        self.site, self.port = site, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.headers: dict[str, str] = {}  # Sent with each request.
        self.file, self.log = folder / "site.yaml", folder / "serve.log"
        self._arguments = [*arguments, "--port", str(self.port)] if arguments else [str(self.file)]

    def __enter__(self) -> Service:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def start(self) -> None:
        web = {**self.site.get("web", {}), "port": self.port}
        self.file.write_text(json.dumps({**self.site, "web": web}, default=str))
        with self.log.open("ab") as log:
            earlier = log.tell()
            command = [sys.executable, "-m", "edgedet", "serve", *self._arguments]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

        def ready() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(self.log.read_text())
            return bool(re.search(b"Serving at", self.log.read_bytes()[earlier:]))

        try:
            wait_for(ready)
        except BaseException:
            self.kill()
            raise

    def stop(self) -> int:
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.process.wait(60)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def ask(
        self, path: str, method: str = "GET", body: object = None, **headers: str
    ) -> tuple[int, bytes, dict[str, str]]:
        """Return the status, body and headers of an answer."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        try:
            sent = None if body is None else json.dumps(body)
            connection.request(method, path, sent, self.headers | named)
            answer = connection.getresponse()
            return answer.status, answer.read(), dict(answer.headers)
        finally:
            connection.close()

    def get(self, path: str) -> Any:
        status, body, _ = self.ask(path)
        if status != 200:
            raise RuntimeError(f"{path} gave {status}: {body!r}")
        return json.loads(body)

    def camera(self, name: str) -> dict[str, Any]:
        return next(each for each in self.get("/api/site")["cameras"] if each["name"] == name)

    def samples(self) -> list[Any]:
        families = text_string_to_metric_families(self.ask("/metrics")[1].decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name: str, **labels: str) -> float:
        """Return the sum of the samples that have this name and these labels."""
        found = [s for s in self.samples() if s.name == name and labels.items() <= s.labels.items()]
        if not found:
            raise KeyError(name)
        return sum(sample.value for sample in found)


def write_clip(path: Path, images: Iterable[np.ndarray], fps: int) -> Path:
    """Encode BGR images as a camera would: H.264 with no B-frames, and a keyframe each second."""
    with av.open(str(path), "w") as container:
        options = {"tune": "zerolatency", "preset": "veryfast", "g": str(fps)}
        stream = container.add_stream("libx264", fps, options)
        for index, image in enumerate(images):
            if not index:
                stream.height, stream.width = image.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="bgr24")))
        container.mux(stream.encode())
    return path


class RtspCameras:
    """MediaMTX, and threads that publish clips to it over and over. Use it in a `with` block.

    Attributes:
        sent_at: By camera and the frame's number in its clip, when it was last sent.
    """

    def __init__(self, folder: Path) -> None:
        self.port = free_port()
        self.sent_at: dict[tuple[str, int], float] = {}
        self._publishers: dict[str, tuple[threading.Thread, threading.Event]] = {}
        self._config = folder / "mediamtx.yml"
        settings = {
            **dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False),
            "logLevel": "error",
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "paths": {"all_others": {}},
        }
        self._config.write_text(json.dumps(settings))

    def __enter__(self) -> RtspCameras:
        self._server = subprocess.Popen(["mediamtx", self._config])
        wait_for(lambda: is_listening(self.port))
        return self

    def __exit__(self, *exception: object) -> None:
        for _, stop in self._publishers.values():
            stop.set()
        for thread, _ in self._publishers.values():
            thread.join()
        self._server.kill()
        self._server.wait()

    def url(self, name: str) -> str:
        return f"rtsp://127.0.0.1:{self.port}/{name}"

    def start(self, name: str, clip: Path) -> None:
        """Publish a clip from `write_clip`. Nothing is encoded, so it costs little CPU."""
        stop = threading.Event()
        thread = threading.Thread(target=self._publish, args=[name, clip, stop], daemon=True)
        self._publishers[name] = thread, stop
        self.sent_at.pop((name, 0), None)
        thread.start()
        wait_for(lambda: (name, 0) in self.sent_at)

    def stop(self, name: str) -> None:
        thread, stop = self._publishers.pop(name)
        stop.set()
        thread.join()

    def _publish(self, name: str, clip: Path, stop: threading.Event) -> None:
        options = {"rtsp_transport": "tcp"}
        with av.open(str(clip)) as source, av.open(self.url(name), "w", "rtsp", options) as sink:
            video = source.streams.video[0]
            stream = sink.add_stream_from_template(video)
            frames = [(bytes(p), p.is_keyframe) for p in source.demux(video) if p.size]
            interval, started = 1 / Fraction(video.guessed_rate or 25), time.monotonic()
            for index in count():
                if stop.wait(started + float(index * interval) - time.monotonic()):
                    return
                data, is_keyframe = frames[index % len(frames)]
                packet = av.Packet(data)
                packet.stream, packet.is_keyframe, packet.time_base = stream, is_keyframe, interval
                packet.pts = packet.dts = index
                now = time.time()
                sink.mux(packet)
                self.sent_at[name, index % len(frames)] = now
