"""Small generated videos of a moving square, and readers that do not go through edgedet."""

import json
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from support.toy import toy_scene

from edgedet.media.frames import Picture

MILLISECOND = Fraction(1, 1000)


def square(index):
    """Return the square's box in frame `index`. It moves on every frame."""
    left = 8 + 4 * (index % 24)
    return [left, 30, left + 20, 50]


def scenes(count, height=96, width=128):
    return [toy_scene(height, width, [square(index)]) for index in range(count)]


def picture_of(image, time, duration):
    height, width = image.shape[:2]
    return Picture(time=time, duration=duration, height=height, width=width, render=image.copy)


def shows(image, index):
    """Whether the square is where frame `index` has it."""
    rows, columns = np.nonzero(image[..., 1] > 128)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == square(index)


def write_clip(path, images, *, rate=25, times_ms=None, codec="libx264", muxer=None, **settings):
    """Encode BGR images or ready frames. `settings` are attributes of the encoder."""
    frames = [
        av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="bgr24")
        if isinstance(image, np.ndarray)
        else image
        for image in images
    ]
    with av.open(f"file:{path}", "w", container_options=muxer or {}) as container:
        stream = container.add_stream(codec, rate)
        stream.height, stream.width, stream.pix_fmt = frames[0].height, frames[0].width, "yuv420p"
        if times_ms:
            stream.time_base = stream.codec_context.time_base = MILLISECOND
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for index, frame in enumerate(frames):
            frame.pts = times_ms[index] if times_ms else index
            frame.time_base = MILLISECOND if times_ms else 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return Path(path)


def tag_rotation(path, degrees):
    """Tell players to turn an MP4 clockwise, in the track's matrix, as a phone does."""
    cos, sin = {90: (0, 1), 180: (-1, 0), 270: (0, -1)}[degrees]
    data = bytearray(path.read_bytes())
    matrix = [value << 16 for value in (cos, sin, 0, -sin, cos, 0, 0, 0)]
    struct.pack_into(">8i", data, data.index(b"tkhd") + 44, *matrix)
    path.write_bytes(data)


def play(path):
    """Return a video's BGR images, their times from the first, and its stated duration."""
    with av.open(f"file:{path}") as container:
        frames = list(container.decode(video=0))
        images = [frame.to_ndarray(format="bgr24") for frame in frames]
        times = [frame.time - frames[0].time for frame in frames]
        return images, times, (container.duration or 0) / av.time_base


def read_lines(path):
    text = Path(path).read_text(encoding="utf-8")
    assert text.endswith("\n")
    return [json.loads(line) for line in text[:-1].split("\n")]


def only_box(line):
    [detection] = line["detections"]
    return detection["box"]


def difference(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()
