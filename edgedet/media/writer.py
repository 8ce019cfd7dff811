"""Writes H.264 video that stays playable wherever it is cut off."""

from __future__ import annotations

import os
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.media.frames import DEFAULT_FPS
from edgedet.media.recording import Recording
from edgedet.output_kinds import LIVE_VIDEO_TAG, Kind, mark_text
from edgedet.yuv import BT601, FULL_RANGE, LIMITED_RANGE, Pixels, YuvImage, as_bgr, is_bgr

FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".ts": "mpegts"}
MAX_SIDE = 8192  # H.264's limit. Larger frames are scaled down.

_TICKS = 120_000  # A second. 23.976, 25, 29.97, 50, 59.94 and 60 frames a second are all exact.
_MAX_GAP_S = 3600  # MP4 holds a frame's duration in 32 bits.
_MAX_STATED_FPS = 1000  # In the header only. Each frame keeps its own time.
# The fastest preset, with its two cheapest omissions put back: the filter that hides block edges,
# and CABAC, which saves a fifth of the bytes. The next preset takes twice as long, and so does rate
# control, which analyses each frame first. Hence one fixed quantiser.
_X264 = {"preset": "ultrafast", "qp": "24", "x264-params": "deblock=0,0:cabac=1"}
_XMP = (
    '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description '
    'rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:CreatorTool="{}"/></rdf:RDF>'
)


class VideoWriter:
    """Encodes images. The video has the first one's size, with odd sides padded by a pixel.

        with VideoWriter("clip.mp4", fps=30) as video:
            video.write(image)

    Args:
        path: Its suffix chooses the container: .mp4, .m4v, .mov, .mkv or .ts.
        fps: The rate of images that are written with no time or duration.
        live: The video has its name from the start and no index, which would grow in memory.
        kind, earlier: For a command's output, as in `files.publish`. The header names the kind.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        fps: float = DEFAULT_FPS,
        live: bool = False,
        kind: Kind | None = None,
        earlier: list[Path] | None = None,
    ) -> None:
        self._format = FORMATS.get(Path(path).suffix.lower())
        if self._format is None:
            raise EdgedetError(f"Cannot write the video {path}. End it with {', '.join(FORMATS)}.")
        if not 0 < fps <= _TICKS:
            raise EdgedetError(f"The frame rate must be above 0, not {fps}.")
        self._interval = 1 / fps
        self._live = live
        self._kind = kind
        self._file = Recording(path, kind, live=live, earlier=earlier)
        self._stream: av.VideoStream | None = None
        self._outlet = _Outlet(self._file)
        self._reformatter = VideoReformatter()
        self._durations: dict[int, int] = {}  # Of the frames that are inside the encoder.
        self._origin = self._next = 0.0
        self._last_tick = -1

    def write(self, image: Pixels, time: float | None = None, duration: float = 0.0) -> None:
        """Add an (H, W, 3) uint8 BGR image to the video, or a `YuvImage`, which is faster.

        Args:
            time: When it is shown, in seconds on any clock. By default, right after the last one.
            duration: For how many seconds. By default, 1 / fps.
        """
        if self._file.closed:
            raise EdgedetError(f"The video {self._file.name} is closed. Open a new one.")
        if not is_bgr(image.shape, image.dtype):
            raise EdgedetError(f"A frame must be (H, W, 3) uint8, not {image.shape} {image.dtype}.")
        time = self._next if time is None else time
        duration = duration or self._interval
        if self._stream is None:
            self._stream, self._origin = self._start(image, duration), time
        else:
            self._origin += max(time - self._next - _MAX_GAP_S, 0)
        self._next = time + duration
        self._last_tick = max(round((time - self._origin) * _TICKS), self._last_tick + 1)
        self._durations[self._last_tick] = max(round(duration * _TICKS), 1)

        frame = self._as_frame(image, self._stream)
        frame.pts, frame.time_base = self._last_tick, Fraction(1, _TICKS)
        self._encode(self._stream, frame)

    def close(self, *, keep_earlier: bool = False) -> None:
        """Finish the video and give it its name, as `Recording.finish` does."""
        if self._file.closed:
            return
        try:
            if self._stream is not None:
                self._encode(self._stream, None)
            self._file.finish(keep_earlier=keep_earlier)
        finally:
            self._file.abandon()

    def abandon(self) -> None:
        """Save what can still be saved, under the partial name."""
        if self._stream is not None and not self._file.closed:
            with suppress(EdgedetError, OSError):
                self._encode(self._stream, None)
        self._file.abandon()

    def __enter__(self) -> VideoWriter:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self.abandon()

    def _as_frame(self, image: Pixels, stream: av.VideoStream) -> av.VideoFrame:
        """Return the image in the stream's size and colours, as a frame that is ours to stamp."""
        size = (stream.height, stream.width)
        if isinstance(image, YuvImage) and (image.shape[:2], _colors(image)) == (
            size,
            self._colors,
        ):
            return (image if image.is_copy else image.copy()).frame
        fitted = np.ascontiguousarray(_fit(as_bgr(image), *size))
        frame = av.VideoFrame.from_numpy_buffer(fitted, format="bgr24")
        frame.colorspace, color_range = self._colors  # The result takes the matrix from here.
        return self._reformatter.reformat(frame, format="yuv420p", dst_color_range=color_range)

    def _start(self, image: Pixels, duration: float) -> av.VideoStream:
        endless = self._live or self._file.direct
        options = {"flush_packets": "1"}
        if self._format == "matroska":
            options |= {"cluster_time_limit": "1000", "live": str(int(endless))}
        elif self._format != "mpegts":
            # One-second fragments each stand alone. "hybrid" makes them an ordinary MP4 at the end.
            ending = "default_base_moof+skip_trailer" if endless else "hybrid_fragmented"
            options |= {"movflags": f"empty_moov+{ending}", "frag_duration": "1000000"}
        self._container = av.open(self._outlet, "w", self._format, container_options=options)
        if self._kind:
            mark = LIVE_VIDEO_TAG if self._live else mark_text(self._kind.name)
            self._container.metadata.update(_maker_tag(self._format, mark))
        fps = min(max(1 / duration, 1), _MAX_STATED_FPS)
        rate = Fraction(fps).limit_denominator(1001)  # As in NTSC's 30000/1001.
        # With no B-frames, frames are stored in the order shown, and few wait in the encoder.
        settings = {**_X264, "bf": "0", "g": str(round(2 * rate))}
        stream = self._container.add_stream("libx264", rate, options=settings)
        shrink = min(MAX_SIDE / max(image.shape[:2]), 1)
        height, width = (max(int(side * shrink), 1) for side in image.shape[:2])
        stream.height, stream.width = height + height % 2, width + width % 2  # YUV 4:2:0 needs it.
        stream.pix_fmt = "yuv420p"
        stream.time_base = stream.codec_context.time_base = Fraction(1, _TICKS)
        self._colors = _colors(image)
        stream.codec_context.colorspace, stream.codec_context.color_range = self._colors
        stream.codec_context.thread_type = "SLICE" if self._live else "FRAME"
        return stream

    def _encode(self, stream: av.VideoStream, frame: av.VideoFrame | None) -> None:
        """Encode `frame`. None ends the video."""
        for packet in stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts or 0)
            self._container.mux(packet)
        if frame is None or self._outlet.failure:
            self._container.close()
            try:
                self._outlet.finish()
            except BaseException:
                self._file.abandon()
                raise


class _Outlet:
    """The file as FFmpeg sees it.

    An error waits for `finish`, since PyAV may crash if a write raises. So do changes to earlier
    bytes: they hide the fragments, which is safe only once the whole index is written.
    """

    def __init__(self, file: Recording) -> None:
        self.failure: Exception | None = None
        self._file = file
        self._position = self._size = 0
        self._changes: list[tuple[int, bytes]] = []

    def write(self, data: bytes) -> int:
        earlier = min(self._size - self._position, len(data))
        if earlier:
            self._changes.append((self._position, data[:earlier]))
        self._position += len(data)
        self._size = max(self._size, self._position)
        if self.failure is None:
            try:
                self._file.write(data[earlier:])
            except (EdgedetError, OSError) as error:
                self.failure = error
        return len(data)

    def seekable(self) -> bool:
        return not self._file.direct

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position

    def finish(self) -> None:
        if self.failure:
            raise self.failure
        self._file.overwrite(self._changes)


def _colors(image: Pixels) -> tuple[int, int]:
    """Return the matrix and range to encode it in. Readers that ignore tags assume BT.601."""
    if isinstance(image, YuvImage):
        return image.matrix, FULL_RANGE if image.full_range else LIMITED_RANGE
    return BT601, LIMITED_RANGE


def _maker_tag(container: str | None, text: str) -> dict[str, str]:
    """Return the header's tag for the program that made a video.

    Except in MPEG-TS, FFmpeg drops it when it converts the video, so the copy is the user's own.
    """
    if container == "mov":  # FFmpeg keeps the tag for software to itself.
        return {"xmp": _XMP.format(text)}
    return {"service_provider" if container == "mpegts" else "encoding_tool": text}


def _fit(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Pad an odd side, or centre a frame of another size between black bars."""
    lacks = height - image.shape[0], width - image.shape[1]
    if lacks == (0, 0):
        return image
    if set(lacks) <= {0, 1}:
        return np.pad(image, ((0, lacks[0]), (0, lacks[1]), (0, 0)), "edge")
    scale = min(height / image.shape[0], width / image.shape[1])
    rows, columns = (max(round(side * scale), 1) for side in image.shape[:2])
    top, left = (height - rows) // 2, (width - columns) // 2
    canvas = np.zeros((height, width, 3), np.uint8)
    scaled = Image.fromarray(image).resize((columns, rows), Image.Resampling.BILINEAR)
    canvas[top : top + rows, left : left + columns] = np.asarray(scaled)
    return canvas
