"""Bilinear resizing that gives exactly OpenCV's bytes, or PyTorch's floats.

A detector's boxes depend on the last bit of it, so no other library's bilinear will do.
"""

from __future__ import annotations

from functools import lru_cache
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from edgedet.yuv import Pixels, Rows, YuvImage, add_spare_byte, as_bgr, as_slice, drop_spare_byte

TAP = np.dtype([("cells", np.int32, 2), ("weights", np.float32, 2)])
_BAND_VALUES = 1 << 15  # Blended at a time, so that their arrays stay in the cache.
_FEW_ROWS = 6  # From this ratio on, converting only the rows that are read beats OpenCV's speed.
_FIXED_ONE = 2048  # OpenCV's weights have 11 fractional bits.


def fill_taps(taps: np.ndarray, source: int, opencv: bool, *, blend_edges: bool) -> None:
    """Write, for each output pixel of one axis, the two source pixels and their weights.

    Args:
        taps: (output length,) of `TAP`, to be filled.
        source: The axis's length in the source image.
        opencv: Whether to round as OpenCV does, to fixed-point weights, or else as PyTorch does.
        blend_edges: Past an edge, OpenCV blends the last row with itself, which rounds differently
            from reading it. It does not do so with columns.
    """
    centres = np.arange(len(taps)) + 0.5
    scale = 1 / (len(taps) / source) if opencv else float(np.float32(source / len(taps)))
    position = (centres * scale - 0.5).astype(np.float32)
    if not blend_edges:
        position = position.clip(0, source - 1)
    first = np.floor(position)
    weights = np.stack([1 - (position - first), position - first], axis=1)
    taps["cells"] = np.stack([first, first + 1], axis=1).clip(0, source - 1)
    taps["weights"] = np.rint(weights * _FIXED_ONE) if opencv else weights


def fill_pillow_taps(taps: np.ndarray, source: int) -> None:
    """As `fill_taps`, but write the first and last pixel, and a filter's centre and radius."""
    scale = source / len(taps)
    centres, radius = (np.arange(len(taps)) + 0.5) * scale, max(scale, 1.0)
    ends = np.stack([centres - radius + 0.5, centres + radius - 0.5], axis=1)
    taps["cells"] = np.floor(ends).clip(0, source - 1)
    taps["weights"][:, 0], taps["weights"][:, 1] = centres, radius


class _Plan(NamedTuple):
    """The taps from one size to another. An axis whose second weights are all 0 has one tap."""

    source_rows: Rows  # Those that are read, in order.
    rows: np.ndarray  # (taps, height): places in `source_rows`.
    columns: np.ndarray  # (taps, width)
    row_weights: np.ndarray  # (taps, height, 1)
    column_weights: np.ndarray  # (taps, width * 4): one for each byte of a row.
    # If each output pixel is a source pixel, as at a third of the size: its rows and columns.
    picks: tuple[slice | np.ndarray, slice | np.ndarray] | None
    averages: bool  # Each is OpenCV's mean of four, as at a half or a quarter.


@lru_cache(maxsize=64)
def _plan(source: tuple[int, ...], height: int, width: int, opencv: bool) -> _Plan:
    rows, columns = np.zeros(height, TAP), np.zeros(width, TAP)
    fill_taps(rows, source[0], opencv, blend_edges=opencv)
    fill_taps(columns, source[1], opencv, blend_edges=False)
    row_taps, column_taps = (2 if axis["weights"][:, 1].any() else 1 for axis in (rows, columns))
    source_rows = np.unique(rows["cells"][:, :row_taps])
    kind = np.int32 if opencv else np.float32
    places = np.searchsorted(source_rows, rows["cells"].T[:row_taps])
    cells = columns["cells"].T[:column_taps].astype(np.intp, order="C")
    return _Plan(
        source_rows=Rows(source_rows),
        rows=places,
        columns=cells,
        row_weights=rows["weights"].T[:row_taps, :, None].astype(kind, order="C"),
        column_weights=columns["weights"].T[:column_taps].astype(kind).repeat(4, axis=1),
        picks=(as_slice(places[0]), as_slice(cells[0])) if row_taps == column_taps == 1 else None,
        averages=all((axis["weights"] == _FIXED_ONE / 2).all() for axis in (rows, columns)),
    )


def resize_by_taps(image: Pixels, height: int, width: int, opencv: bool) -> np.ndarray:
    """Resize an (H, W, 3) uint8 image, as letterbox.cu does. It converts only the rows it reads.

    Returns:
        (height, width, 3): OpenCV's uint8 if `opencv`, or else PyTorch's float32.
    """
    plan = _plan(image.shape, height, width, opencv)
    # With four bytes to a pixel, one gather moves all its channels.
    if isinstance(image, YuvImage):
        bgrx = image.bgrx_rows(plan.source_rows)
    else:
        bgrx = add_spare_byte(image[plan.source_rows.indices])
    pixels = bgrx.view(np.uint32)[..., 0]
    kind = np.uint8 if opencv else np.float32
    if plan.picks:
        picked = pixels[plan.picks[0]][:, plan.picks[1]]
        resized = np.ascontiguousarray(picked).view(np.uint8).astype(kind, copy=False)
    else:
        resized = np.empty((height, width * 4), kind)
        step = max(_BAND_VALUES // resized.shape[1], 1)
        for top in range(0, height, step):
            resized[top : top + step] = _blend(pixels, plan, slice(top, top + step), opencv)
    result = resized.reshape(height, width, 4)
    return drop_spare_byte(result) if opencv else result[..., :3]


def _blend(pixels: np.ndarray, plan: _Plan, band: slice, opencv: bool) -> np.ndarray:
    """Return a band of output rows. First blend along their source rows, then between those."""
    rows = plan.rows[:, band]
    first = rows[0, 0]
    # Each source row is blended once, though in a mild shrink two output rows read it.
    lines, rows = pixels[first : rows[-1, -1] + 1], rows - first
    taps = [lines.take(cells, axis=1, mode="wrap").view(np.uint8) for cells in plan.columns]
    if plan.averages:
        sums = np.add(taps[0], taps[1], dtype=np.uint16)[rows]
        return (sums[0] + sums[1] + 2) >> 2
    along = taps[0].astype(plan.column_weights.dtype)
    along *= plan.column_weights[0]
    if len(taps) == 2:
        second = taps[1].astype(along.dtype)
        second *= plan.column_weights[1]
        along += second
    # The weights add 22 fractional bits. OpenCV drops 4, then 16, and rounds the last 2.
    if opencv:
        along >>= 4
    along = along[rows]
    along *= plan.row_weights[:, band]
    if opencv:
        along >>= 16
    total = along[0]
    if len(along) == 2:
        total += along[1]
    if opencv:
        total += 2
        total >>= 2
    return total


def _resize_by_opencv(image: Pixels, height: int, width: int, opencv: bool) -> np.ndarray:
    if isinstance(image, YuvImage):
        shrink = image.shape[0] / height
        if shrink >= _FEW_ROWS or not opencv or _plan(image.shape, height, width, opencv).picks:
            return resize_by_taps(image, height, width, opencv)
        image = image.to_bgr()
    import cv2

    if image.strides[1:] != (3, 1) or image.strides[0] < 3 * image.shape[1]:
        image = np.ascontiguousarray(image)  # OpenCV reads crops and padded rows in place.
    source = image if opencv else image.astype(np.float32)
    return cv2.resize(source, (width, height), interpolation=cv2.INTER_LINEAR)


def resize_by_pillow(image: Pixels, height: int, width: int) -> np.ndarray:
    """Return (height, width, 3) uint8, by Pillow's bilinear filter, which widens as it shrinks."""
    from PIL import Image

    picture = Image.fromarray(np.ascontiguousarray(as_bgr(image)))
    return np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR))


# OpenCV is several times as fast, but would add 170 MB to the plain install.
resize = _resize_by_opencv if find_spec("cv2") else resize_by_taps
