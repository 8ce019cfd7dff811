"""Whole commands: how soon they start, and how fast `infer` gets through a video."""

from __future__ import annotations

import math
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from benchmarks.bench import FRAME_SIZE, Bench
from benchmarks.measure import Row
from edgedet.files import atomic_write
from edgedet.spec import Size

_FIRST_RESULT = "import sys, cv2, edgedet; edgedet.Detector(sys.argv[1])(cv2.imread(sys.argv[2]))"
_VIDEO_FRAMES = 300
_BT601 = 6  # FFmpeg's number for the matrix with which it encodes BGR.


def start_up(bench: Bench) -> Iterator[Row]:
    """Each is a new Python process, timed from outside."""
    model, image = bench.export("nano", "onnx", "fp32"), bench.images / "0.jpg"
    commands: dict[str, tuple[float, list[str | Path]]] = {
        "edgedet --help": (300, ["-m", "edgedet", "--help"]),
        "edgedet info": (300, ["-m", "edgedet", "info", model]),
        "nano ONNX: a first result in Python": (1000, ["-c", _FIRST_RESULT, model, image]),
        "nano ONNX: infer on an image": (
            1000,
            ["-m", "edgedet", "infer", model, image, "--json=-"],
        ),
    }
    for name, (limit_ms, words) in commands.items():
        (ours_ms,) = bench.time(
            lambda command: subprocess.run(command, check=True, capture_output=True),
            inputs=[[sys.executable, *words]],
        )
        yield Row(name=name, ours_ms=ours_ms, target=("<", limit_ms))


def video(bench: Bench, name: str) -> Iterator[Row]:
    """The peer is the slower of PyAV decoding to BGR with all its threads, and the detector."""
    import av  # Here, so that the other groups run on a machine without it.

    from edgedet.media.infer import infer

    count = _frame_count(bench)
    file, lines = clip(bench), bench.folder / "video.jsonl"

    def decode(_: object) -> None:
        with av.open(str(file)) as container:
            container.streams.video[0].thread_type = "AUTO"
            for frame in container.decode(video=0):
                frame.to_ndarray(format="bgr24")

    with bench.open(bench.file(name)) as ours:
        infer_ms, decode_ms, engine_ms = bench.time(
            lambda _: infer(ours, file, json_path=lines, score_thr=0.3, progress=False),
            decode,
            lambda frame: ours.batch([frame] * count),
        )
    written = len(lines.read_bytes().splitlines())
    parts = f"decoding {decode_ms / count:.2f} ms, engine {engine_ms / count:.2f} ms"
    yield Row(
        name=f"{name}: infer on 1080p H.264, JSON out, a frame / the slower of {parts}",
        ours_ms=infer_ms / count,
        peer_ms=max(decode_ms, engine_ms) / count,
        target=(">=", 0.9) if bench.on_gpu else None,
        checked=f"{written} lines",
        problem=None if written == count else f"{written} lines for {count} frames",
    )


def _frame_count(bench: Bench) -> int:
    return max(round(_VIDEO_FRAMES * bench.scale), 10)


def clip(bench: Bench, size: Size = FRAME_SIZE, frames: int | None = None) -> Path:
    """Return H.264 video of a camera that pans over the first frame. At 1080p it has 6 Mbit/s."""
    import av

    frames = frames or _frame_count(bench)
    file = bench.folder / f"clip-{size[0]}p-{frames}.mp4"
    if file.exists():
        return file
    scene: np.ndarray = cv2.resize(cv2.blur(bench.frames[0], (3, 3)), size[::-1])
    with atomic_write(file) as temporary, av.open(str(temporary), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"})
        stream.height, stream.width = size
        stream.bit_rate = round(6_000_000 * math.prod(size) / math.prod(FRAME_SIZE))
        stream.codec_context.colorspace = _BT601  # Said outright, so every decoder reads it alike.
        for index in range(frames):
            frame = av.VideoFrame.from_ndarray(np.roll(scene, 3 * index, 1), format="bgr24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file
