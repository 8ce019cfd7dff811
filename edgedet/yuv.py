"""A video frame as decoders and encoders hold it: a luma plane, and colour at half the size."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import av

# FFmpeg's tags, which are those of ITU-T H.273.
BT709, UNSPECIFIED, FCC, BT470BG, BT601, SMPTE240M, BT2020 = 1, 2, 4, 5, 6, 7, 9
LIMITED_RANGE, FULL_RANGE = 1, 2

# The shares of red and blue in luma. FFmpeg takes a frame with no tag for BT.601.
_LUMA_SHARES = {
    BT709: (0.2126, 0.0722),
    UNSPECIFIED: (0.299, 0.114),
    FCC: (0.30, 0.11),
    BT470BG: (0.299, 0.114),
    BT601: (0.299, 0.114),
    SMPTE240M: (0.212, 0.087),
    BT2020: (0.2627, 0.0593),
}
_FORMATS = ("yuv420p", "yuvj420p", "nv12")
_BLOCK = 16  # Pixels. With PyAV 17, FFmpeg may leave a row's last, partial block unconverted.
_converters = threading.local()  # Setting one up costs more than using it, and none may be shared.


class Rows:
    """Some rows of an image, and the fastest way to pick them from its planes.

    Attributes:
        alternate: For every other row from the first, and from the second, where their luma and
            their colour are. At the usual ratios these are evenly spaced. An odd last row repeats.
    """

    def __init__(self, indices: np.ndarray) -> None:
        self.indices = indices
        even = np.append(indices, indices[-1]) if len(indices) % 2 else indices
        self.alternate = [(as_slice(rows), as_slice(rows // 2)) for rows in (even[::2], even[1::2])]


class YuvImage:
    """An 8-bit I420 or NV12 frame with even sides. It stands for the BGR image of `to_bgr`.

    A decoder builds later frames on the planes of earlier ones, so change only those of a `copy`.

    Attributes:
        planes: Y as (H, W) uint8, and U and V as (H / 2, W / 2). In NV12 those two interleave.
        stored_planes: The same as they lie in memory: NV12 has Y, and U with V as (H / 2, W).
        matrix: FFmpeg's tag for the colour matrix, such as `BT709`.
        full_range: Whether luma runs from 0 to 255, and not from 16 to 235.
        is_copy: Whether `copy` made it, so that no decoder shares its frame.
        shape, dtype: Those of the BGR image.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, frame: av.VideoFrame, *, is_copy: bool = False) -> None:
        self.frame = frame
        self.is_copy = is_copy
        self.shape = (frame.height, frame.width, 3)
        self.matrix = int(frame.colorspace)
        self.full_range = frame.color_range == FULL_RANGE or frame.format.name == "yuvj420p"
        self.planes = _planes(frame)
        self.stored_planes = _stored_planes(frame)
        self._converting = threading.Lock()  # PyAV changes a frame's tags while it converts it.

    @classmethod
    def of(cls, frame: av.VideoFrame) -> YuvImage | None:
        """Wrap a frame with no copy, or return None if it is of any other kind."""
        fits = frame.format.name in _FORMATS and frame.colorspace in _LUMA_SHARES
        if not fits or frame.height % 2 or frame.width % 2:
            return None
        return cls(frame) if all(plane.line_size > 0 for plane in frame.planes) else None

    def copy(self) -> YuvImage:
        """Return an I420 copy, whose planes may be changed."""
        frame = self._blank(*self.shape[:2], "yuv420p")
        for target, plane in zip(_planes(frame), self.planes, strict=True):
            target[:] = plane
        return YuvImage(frame, is_copy=True)

    def to_bgr(self) -> np.ndarray:
        """Return a new (H, W, 3) uint8 BGR array."""
        if self.frame.format.name == "nv12":  # FFmpeg would be slower, and place colour otherwise.
            return self.copy().to_bgr()
        with self._converting:
            return np.ascontiguousarray(convert(self.frame, "bgr24").to_ndarray())

    def bgrx_rows(self, rows: Rows) -> np.ndarray:
        """Convert only the given rows of `to_bgr`, to (len(rows), W, 4) uint8 with a spare byte."""
        count, width = len(rows.indices), self.shape[1]
        # In 4:2:2 each row has its own colour. FFmpeg's fast path needs an even number of them.
        frame = self._blank(count + count % 2, width + -width % _BLOCK, "yuv422p")
        targets = _planes(frame)
        for parity, (luma, colour) in enumerate(rows.alternate):
            wanted = (luma, colour, colour)
            for target, plane, indices in zip(targets, self.planes, wanted, strict=True):
                target[parity::2, : plane.shape[1]] = plane[indices]
        return convert(frame, "bgra").to_ndarray()[:count, :width]

    def from_bgr(self, color: Sequence[int]) -> tuple[int, int, int]:
        """Return the Y, U and V that show a BGR colour in this image."""
        black, luma_gain, chroma_gain = self._levels()
        red_share, blue_share = _LUMA_SHARES[self.matrix]
        blue, green, red = color
        luma = red_share * red + blue_share * blue + (1 - red_share - blue_share) * green
        u, v = (blue - luma) / (2 - 2 * blue_share), (red - luma) / (2 - 2 * red_share)
        return (
            round(black + luma / luma_gain),
            min(round(128 + u / chroma_gain), 255),
            min(round(128 + v / chroma_gain), 255),
        )

    def coefficients(self) -> tuple[int, tuple[float, float, float, float, float]]:
        """Return black's luma, and the gains: of Y, U in blue, U and V in green, and V in red."""
        black, luma_gain, chroma_gain = self._levels()
        red_share, blue_share = _LUMA_SHARES[self.matrix]
        green_share = 1 - red_share - blue_share
        blue_u, red_v = (2 - 2 * blue_share) * chroma_gain, (2 - 2 * red_share) * chroma_gain
        green_u, green_v = -blue_u * blue_share / green_share, -red_v * red_share / green_share
        return black, (luma_gain, blue_u, green_u, green_v, red_v)

    def _levels(self) -> tuple[int, float, float]:
        """Return black's luma, and what stretches luma and chroma to 255 levels."""
        return (0, 1.0, 1.0) if self.full_range else (16, 255 / 219, 255 / 224)

    def _blank(self, height: int, width: int, layout: str) -> av.VideoFrame:
        import av

        frame = av.VideoFrame(width, height, layout)
        frame.colorspace = self.matrix
        frame.color_range = FULL_RANGE if self.full_range else LIMITED_RANGE
        return frame


# What detection, drawing and encoding all take. The array is (H, W, 3) uint8 BGR.
Pixels: TypeAlias = np.ndarray | YuvImage


def is_bgr(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether an array of this shape and type is an image: (H, W, 3) uint8, and not empty."""
    return dtype == np.uint8 and shape[2:] == (3,) and 0 not in shape


def as_bgr(pixels: Pixels) -> np.ndarray:
    """Return a BGR array as it is, and a `YuvImage` converted."""
    return pixels.to_bgr() if isinstance(pixels, YuvImage) else pixels


def as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """Return evenly rising indices as a slice, which NumPy reads with no copy, and others as is."""
    places = indices.tolist()
    first, last = places[0], places[-1]
    step = places[1] - first if len(places) > 1 else 1
    is_even = step > 0 and places == list(range(first, last + 1, step))
    return slice(first, last + 1, step) if is_even else indices


def convert(frame: av.VideoFrame, layout: str) -> av.VideoFrame:
    """Convert a frame by its own matrix and range, on this thread alone and without the GIL."""
    from av.video.reformatter import VideoReformatter

    converters, key = vars(_converters), f"{frame.format.name} to {layout}"
    if key not in converters:
        converters[key] = VideoReformatter()
    return converters[key].reformat(frame, format=layout, threads=1)


def add_spare_byte(bgr: np.ndarray) -> np.ndarray:
    """From (H, W, 3) uint8 to (H, W, 4). FFmpeg is several times as fast as NumPy."""
    return _repack(bgr, "bgr24", "bgra")


def drop_spare_byte(bgrx: np.ndarray) -> np.ndarray:
    """From (H, W, 4) uint8 to (H, W, 3)."""
    return _repack(bgrx, "bgra", "bgr24")


def _repack(pixels: np.ndarray, layout: str, new_layout: str) -> np.ndarray:
    import av

    frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), format=layout)
    return convert(frame, new_layout).to_ndarray()


def _stored_planes(frame: av.VideoFrame) -> list[np.ndarray]:
    planes = frame.planes
    colour_bytes = frame.width if frame.format.name == "nv12" else frame.width // 2
    return [
        np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)[:, :row_bytes]
        for plane, row_bytes in zip(planes, (frame.width, colour_bytes, colour_bytes), strict=False)
    ]


def _planes(frame: av.VideoFrame) -> list[np.ndarray]:
    luma, *colour = _stored_planes(frame)
    return [luma, *colour] if len(colour) == 2 else [luma, colour[0][:, 0::2], colour[0][:, 1::2]]
