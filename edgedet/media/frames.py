"""What a source yields, and the clock that times it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from edgedet.yuv import Pixels, YuvImage

if TYPE_CHECKING:
    import av

DEFAULT_FPS = 25  # For pictures that state no rate.
_QUEUE_BYTES = 128 << 20  # Five 4K frames in BGR.


@dataclass(frozen=True, kw_only=True)
class Picture:
    """A frame as its decoder gave it, and the way to turn it into BGR."""

    time: float | None  # Seconds on the source's own clock, if it has one.
    duration: float  # Seconds.
    height: int  # Of the image that `render` gives: upright, with square pixels.
    width: int
    render: Callable[[], np.ndarray]  # Makes a new (H, W, 3) uint8 BGR array, on any thread.
    # The stored pixels, neither turned nor resized. Only read them: a decoder may still need them.
    decoded: av.VideoFrame | None = None
    orientation: int = 1  # The EXIF orientation, 1 to 8, that turns `decoded` upright.

    def as_yuv(self) -> YuvImage | None:
        """Return the stored planes, if they are 8-bit 4:2:0 and need no turning or stretching."""
        stored = self.decoded
        if stored is None or self.orientation != 1 or stored.width != self.width:
            return None
        return YuvImage.of(stored)


@dataclass(frozen=True)
class Undecoded:
    """Stands in for a picture that nobody wanted, so that the later ones keep their numbers."""

    time: float
    duration: float


class Frame:
    """One picture of a source. Its size and time cost nothing; `image` is made on first use.

    Args:
        pixels: A decoder's picture, or an upright (H, W, 3) uint8 BGR array.
        index: From 0 in each video and stream, and through all image files. Drops leave gaps.
        time: Seconds since its video's first frame. 0 for an image file.
        source: The file, or the stream's address without its password.
        duration: Seconds for which it is shown. 0 for an image file.
        utc: When a live frame arrived, as `time.time()` gives it. None for a file.

    Attributes:
        height, width: The size of `image`.
        picture: The decoder's picture, or None if it was made from an array or by `make_image`.
    """

    def __init__(
        self,
        pixels: Picture | np.ndarray,
        index: int,
        time: float,
        source: str,
        duration: float = 0.0,
        utc: float | None = None,
    ) -> None:
        self.utc = utc
        self.index = index
        self.time = time
        self.source = source
        self.duration = duration
        self.picture = pixels if isinstance(pixels, Picture) else None
        if isinstance(pixels, Picture):
            self.height, self.width = pixels.height, pixels.width
        else:
            self.height, self.width = pixels.shape[:2]
        self._pixels = pixels
        self._yuv: YuvImage | None = None
        self._converting = threading.Lock()

    @property
    def image(self) -> np.ndarray:
        """(H, W, 3) uint8 BGR, upright. It is one array, the receiver's to keep or change."""
        with self._converting:
            if isinstance(self._pixels, Picture):
                self._pixels, self._yuv = self._pixels.render(), None
            return self._pixels

    @property
    def pixels(self) -> Pixels:
        """The picture in its cheapest form, only to be read: the decoder's planes, or `image`.

        Once `image` was asked for, it is that, with any changes that were made to it.
        """
        with self._converting:
            if self._yuv is None and isinstance(self._pixels, Picture):
                self._yuv = self._pixels.as_yuv()
            yuv = self._yuv
        return yuv or self.image

    def __reduce__(self) -> tuple[type[Frame], tuple[object, ...]]:
        """Copy and pickle it as its image, since a decoder's picture cannot leave the process."""
        return Frame, (self.image, self.index, self.time, self.source, self.duration, self.utc)

    def __repr__(self) -> str:
        return f"<Frame {self.index} of {self.source}: {self.width}x{self.height}, {self.time:g} s>"


@dataclass(frozen=True)
class SourceChange:
    """A camera came "up" or went "down", or a source has "ended" and gives no more frames."""

    source: str  # As in `Frame.source`.
    state: Literal["up", "down", "ended"]
    reason: str = ""  # Why it is down, or was not read in full. It holds no password.


# Work on a frame that is done as soon as the frame is known to be wanted.
Prepare: TypeAlias = Callable[[Frame], object]


def make_image(frame: Frame) -> np.ndarray:
    """Convert the frame now, and let its picture go: the `Prepare` of those who need only BGR.

    The decoder can then use the picture's memory again. `frame.image` alone keeps both.
    """
    image = frame.image
    frame.picture = None
    return image


def make_pixels(frame: Frame) -> Pixels:
    """The `Prepare` of those who read `frame.pixels`. It converts only what cannot stay YUV."""
    pixels = frame.pixels
    return pixels if isinstance(pixels, YuvImage) else make_image(frame)


def queue_depth(height: int, width: int, most: int) -> int:
    """Return how many frames of this size may wait between two threads: from 1 to `most`."""
    return min(max(_QUEUE_BYTES // (height * width * 3), 1), most)


class Timeline:
    """Makes times start at 0 and always rise, and otherwise keeps the gaps between them.

    Raw H.264 has no timestamps, and those of joined recordings or a restarted camera start again.
    """

    def __init__(self) -> None:
        self._offset: float | None = None
        self._last = -1.0
        self._next = 0.0

    def place(self, picture: Picture | Undecoded) -> float:
        """Return the next picture's time, in seconds since the first."""
        time = self._next
        if picture.time is not None:
            if self._offset is None or picture.time + self._offset <= self._last:
                self._offset = self._next - picture.time
            time = picture.time + self._offset
        self._last, self._next = time, time + picture.duration
        return time

    @property
    def offset(self) -> float | None:
        """What is added to the source's own times at present. None until a picture had one."""
        return self._offset

    def resume(self, pause: float) -> None:
        """Start on a new clock, `pause` seconds after the last picture."""
        self._offset, self._next = None, max(self._next, self._last + pause)
