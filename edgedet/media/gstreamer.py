"""Frames from a GStreamer pipeline, which is also the way to a Jetson's decoder and CSI cameras.

The pipeline runs in gst-launch-1.0: neither PyPI's OpenCV nor a virtual environment can reach the
system's GStreamer, and a stuck driver in another process can be killed. Frames come down a pipe
in GStreamer's own packet format (GDP), which carries timestamps and size changes.
"""

from __future__ import annotations

import atexit
import os
import re
import select
import shlex
import shutil
import signal
import struct
import subprocess
import threading
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from urllib.parse import quote, unquote

import av
import numpy as np

from edgedet import yuv
from edgedet.errors import EdgedetError
from edgedet.media.addresses import redact, scrub
from edgedet.media.decoding import true_width
from edgedet.media.frames import DEFAULT_FPS, Picture
from edgedet.media.images import check_size

SILENCE_LIMIT_S = 20  # The first start after an install scans all plugins, which is slow.
STOP_LIMIT_S = 5

_HEADER = struct.Struct(">4xHIQQ36x")  # Payload type and length, timestamp and duration in ns.
_BUFFER, _CAPS = 1, 2
_NO_TIME = 2**64 - 1
_FROM_NVMM = "nvvidconv ! video/x-raw,format=NV12"  # Copies in hardware, into CPU memory.
# What may come down the pipe. YUV passes as it is, at sizes where GStreamer pads no plane's rows.
_PIPE_CAPS = (
    "video/x-raw,format=BGRx;video/x-raw,format={NV12,I420},width=[8,32768,8],height=[2,32768,2]"
)
_YUV_FORMATS = {"NV12": "nv12", "I420": "yuv420p"}
# By GstVideoColorMatrix's numbers, and by the names of whole colorimetries.
_MATRICES = {
    "2": yuv.FCC,
    "3": yuv.BT709,
    "4": yuv.BT601,
    "5": yuv.SMPTE240M,
    "6": yuv.BT2020,
    "bt601": yuv.BT601,
    "bt709": yuv.BT709,
    "smpte240m": yuv.SMPTE240M,
    "bt2020": yuv.BT2020,
    "bt2020-10": yuv.BT2020,
    "bt2100-pq": yuv.BT2020,
    "bt2100-hlg": yuv.BT2020,
}
_MAX_SD_HEIGHT = 576  # With no matrix stated, GStreamer takes BT.601 up to here, then BT.709.
_INSTALL = "sudo apt install gstreamer1.0-tools gstreamer1.0-plugins-{base,good,bad}"


def has_element(name: str) -> bool:
    """Whether GStreamer is installed and has this element, such as a Jetson's nvv4l2decoder."""
    # By default, a plugin must be as new as GStreamer. NVIDIA's declares 1.14 on GStreamer 1.20.
    command = ["gst-inspect-1.0", "--exists", "--atleast-version=1.0", name]
    try:
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


@cache
def hardware_converter() -> str | None:
    """Return the elements that take frames from a Jetson's decoder, or None on other machines."""
    is_jetson = Path("/etc/nv_tegra_release").exists()
    return _FROM_NVMM if is_jetson and has_element("nvv4l2decoder") else None


def hardware_pipeline(url: str) -> str | None:
    """Return a pipeline for a file: or rtsp: URL on a Jetson's decoder, if there is one."""
    converter = hardware_converter()
    if converter is None:
        return None
    url = quote(url, safe="%/:?=&@[]+,;$")  # Leaves nothing that is pipeline syntax.
    if url.startswith("file:"):
        return f"uridecodebin uri={url} ! {converter}"
    source = f"rtspsrc location={url} protocols=tcp latency=0 ! application/x-rtp,media=video"
    return f"{source} ! decodebin ! {converter}"


def csi_pipeline(sensor: int) -> str:
    """Return the pipeline for a Jetson's CSI camera, by its number from 0."""
    return f"nvarguscamerasrc sensor-id={sensor} ! video/x-raw(memory:NVMM) ! {_FROM_NVMM}"


def is_finite(pipeline: str) -> bool:
    """Whether it reads files or a set number of frames, so that it ends and must drop none."""
    return re.search(r"filesrc\b|uri=.?file:|num-buffers=\d", pipeline) is not None


def pipeline_files(pipeline: str) -> list[str]:
    """Return the paths that its `location` and `uri` properties name."""
    values = re.findall(r"""(?:location|uri)=(?:"([^"]*)"|'([^']*)'|(\S+))""", pipeline)
    paths = map("".join, values)
    return [
        unquote(path.removeprefix("file://")) if path.startswith("file://") else path
        for path in paths
    ]


def read_pipeline(pipeline: str) -> Generator[Picture, None, None]:
    """Yield the pictures that reach the pipeline's end. A closing `appsink` is left out."""
    if os.name != "posix":  # Only there can a program inherit the pipe by its number.
        raise EdgedetError("GStreamer pipelines need Linux or macOS. Give a file or an address.")
    import fcntl

    if not shutil.which("gst-launch-1.0"):
        raise EdgedetError(f"This source needs GStreamer. Run: {_INSTALL}")
    try:
        words = shlex.split(re.sub(r"!\s*appsink\b[^!]*$", "", pipeline))
    except ValueError:
        raise EdgedetError(f"A quote is not closed in the pipeline {redact(pipeline)}") from None
    # Not stdout: NVIDIA's elements print to it.
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe:
        with open(writer, "wb"):
            with suppress(AttributeError, OSError):  # Fewer wake-ups a frame, on Linux.
                fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 1 << 20)
            sink = f"! videoconvert ! {_PIPE_CAPS} ! gdppay ! fdsink fd={writer}"
            process = subprocess.Popen(
                ["gst-launch-1.0", "--quiet", "--no-fault", *words, *sink.split(), "sync=false"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[writer],
                start_new_session=True,  # Ctrl-C is ours to handle. It ends when the pipe closes.
                restore_signals=False,  # SIGPIPE stays ignored, or a closed pipe would kill it.
                env={**os.environ, "LC_ALL": "C.UTF-8"},
            )
        messages: deque[bytes] = deque(maxlen=50)
        listener = threading.Thread(target=messages.extend, args=[process.stderr], daemon=True)
        listener.start()
        stop = atexit.register(partial(_stop, process))  # Python does not wait for our thread.
        with process:
            try:
                yield from _pictures(pipe.fileno())
                failed = process.wait(SILENCE_LIMIT_S) != 0
            except (TimeoutError, subprocess.TimeoutExpired):
                messages.append(b"ERROR: no frames arrive")
                failed = True
            finally:
                pipe.close()  # First, or it may be stuck in writing a frame.
                stop()
                atexit.unregister(stop)
                listener.join(1)
    if failed:
        raise _failure(pipeline, b"".join(messages).decode(errors="replace"))


def _failure(pipeline: str, text: str) -> EdgedetError:
    """Return the first error in gst-launch's output `text`, without secrets, and a next step."""
    found = re.search(r"(?:ERROR|WARNING): (?:from element \S+ )?(.*)", text)
    reason = scrub(found[1], pipeline).rstrip(". ") if found else "it stopped"
    reason = re.sub(r'\w+://[^\s"]+', lambda url: redact(url[0]), reason)  # As of a redirect.
    step = "Try it in gst-launch-1.0, ending in `! videoconvert ! fakesink`."
    if 'no element "nv' in reason:
        step = "It needs a Jetson. There, run: sudo apt install nvidia-l4t-gstreamer"
    elif "no element" in reason:
        step = f"Check the name, or run: {_INSTALL}"
    return EdgedetError(f"GStreamer cannot run {redact(pipeline)}: {reason}.\n{step}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Let gst-launch release its devices. A CSI camera's daemon can hang if it does not."""
    process.send_signal(signal.SIGINT)  # The only one on which it goes to the NULL state.
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_LIMIT_S)
    process.kill()


def _pictures(pipe: int) -> Generator[Picture, None, None]:
    height = width = shown_width = 0
    layout = colorimetry = ""
    while (header := _read(pipe, _HEADER.size)) is not None:
        kind, length, time, duration = _HEADER.unpack(header.data)
        if (payload := _read(pipe, length)) is None:
            return
        if kind == _CAPS:
            sides = dict(re.findall(rb"\b(height|width)=\(int\)(\d+)", payload.tobytes()))
            height, width = int(sides[b"height"]), int(sides[b"width"])
            check_size(height, width, "The pipeline's frame")
            aspect = re.search(rb"pixel-aspect-ratio=\(fraction\)(\d+/\d+)", payload.tobytes())
            shown_width = true_width(width, height, Fraction(aspect[1].decode() if aspect else 1))
            texts = dict(re.findall(rb'([\w-]+)=\(string\)"?([\w:-]+)', payload.tobytes()))
            layout, colorimetry = (
                texts.get(key, b"").decode() for key in (b"format", b"colorimetry")
            )
        elif kind == _BUFFER:
            if layout in _YUV_FORMATS:
                planes = payload[: height * width * 3 // 2].reshape(-1, width)
                decoded = av.VideoFrame.from_numpy_buffer(planes, format=_YUV_FORMATS[layout])
                decoded.colorspace, decoded.color_range = _colors(colorimetry, height)
            else:
                pixels = payload[: height * width * 4].reshape(height, width, 4)
                decoded = av.VideoFrame.from_numpy_buffer(pixels, format="bgra")
            yield Picture(
                time=None if time == _NO_TIME else time / 1e9,
                duration=1 / DEFAULT_FPS if duration in (0, _NO_TIME) else duration / 1e9,
                height=height,
                width=shown_width,
                render=partial(_to_bgr, decoded, shown_width),
                decoded=decoded,
            )


def _colors(colorimetry: str, height: int) -> tuple[int, int]:
    """Return FFmpeg's matrix and range for a name, or for "range:matrix:transfer:primaries"."""
    levels, matrix = colorimetry.split(":")[:2] if ":" in colorimetry else ("", colorimetry)
    default = yuv.BT709 if height > _MAX_SD_HEIGHT else yuv.BT601
    return _MATRICES.get(matrix, default), yuv.FULL_RANGE if levels == "1" else yuv.LIMITED_RANGE


def _read(pipe: int, length: int) -> np.ndarray | None:
    """Return `length` bytes, or None at the end."""
    data, filled = np.empty(length, np.uint8), 0
    waiter = select.poll()
    waiter.register(pipe, select.POLLIN)
    while filled < length:
        if not waiter.poll(SILENCE_LIMIT_S * 1000):
            raise TimeoutError
        count = os.readv(pipe, [data[filled:].data])
        if count == 0:
            return None
        filled += count
    return data


def _to_bgr(frame: av.VideoFrame, width: int) -> np.ndarray:
    if width == frame.width and (planes := yuv.YuvImage.of(frame)):
        return planes.to_bgr()
    return np.ascontiguousarray(frame.to_ndarray(width=width, format="bgr24"))
