"""Asks a Linux camera for its current mode."""

from __future__ import annotations

import struct
from contextlib import suppress

# From linux/videodev2.h, on 64-bit machines. Both structures start with the buffer's type.
_GET_FORMAT, _FORMAT = 0xC0D05604, struct.Struct("=I12x4s188x")  # Type, pixel format.
_GET_RATE, _RATE = 0xC0CC5615, struct.Struct("=I8xII184x")  # Type, seconds a frame as a fraction.
_CAPTURE = 1
_FFMPEG_NAMES = {
    b"MJPG": "mjpeg",
    b"JPEG": "mjpeg",
    b"H264": "h264",
    b"YUYV": "yuyv422",
    b"UYVY": "uyvy422",
    b"NV12": "nv12",
    b"YU12": "yuv420p",
    b"RGB3": "rgb24",
    b"BGR3": "bgr24",
    b"GREY": "gray",
    b"Y16 ": "gray16le",
}


def current_mode(device: str) -> dict[str, str]:
    """Return the FFmpeg options that keep the camera's pixel format and rate, as far as known.

    By itself FFmpeg keeps only the size, and prefers raw pixels, for which USB 2 is too slow.
    """
    options = {}
    with suppress(ImportError, OSError), open(device, "rb", buffering=0) as camera:
        from fcntl import ioctl

        _, pixels = _FORMAT.unpack(ioctl(camera, _GET_FORMAT, _FORMAT.pack(_CAPTURE, b"")))
        if pixels in _FFMPEG_NAMES:
            options["input_format"] = _FFMPEG_NAMES[pixels]
        _, seconds, frames = _RATE.unpack(ioctl(camera, _GET_RATE, _RATE.pack(_CAPTURE, 0, 0)))
        if seconds and frames:
            options["framerate"] = f"{frames}/{seconds}"
    return options
