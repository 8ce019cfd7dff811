"""Bilinear resizing that gives exactly OpenCV's bytes, or PyTorch's floats.

A detector's boxes depend on the last bit of it, so no other library's bilinear will do.
"""

from __future__ import annotations

from importlib.util import find_spec

import numpy as np

TAP = np.dtype([("cells", np.int32, 2), ("weights", np.float32, 2)])
_BAND = 16  # Rows resized at a time, so that their arrays stay in the cache.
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


def resize_by_taps(image: np.ndarray, height: int, width: int, opencv: bool) -> np.ndarray:
    """Resize an (H, W, 3) uint8 image, as letterbox.cu does.

    Returns:
        (height, width, 3): OpenCV's uint8 if `opencv`, or else PyTorch's float32.
    """
    rows, columns = np.zeros(height, TAP), np.zeros(width, TAP)
    fill_taps(rows, image.shape[0], opencv, blend_edges=opencv)
    fill_taps(columns, image.shape[1], opencv, blend_edges=False)
    kind = np.int32 if opencv else np.float32
    line = image.shape[1] * 3  # Bytes in a source row.
    left, right = np.ascontiguousarray(columns["weights"].T, kind)
    planes = np.empty((3, height, width), np.uint8 if opencv else np.float32)
    lines = np.zeros((2, _BAND, line + 8), np.uint8)
    # Eight bytes from each pixel on hold it and its neighbour, so one gather fetches both.
    pairs: np.ndarray = np.ndarray(
        (2, _BAND, image.shape[1]), "u8", lines, 0, (*lines.strides[:2], 3)
    )
    for top in range(0, height, _BAND):
        band = rows[top : top + _BAND]
        lines[:, : len(band), :line] = image[band["cells"].T].reshape(2, len(band), line)
        gathered = np.ascontiguousarray(pairs[:, : len(band), columns["cells"][:, 0]])
        values = gathered.view(np.uint8).reshape(2, len(band), width, 8).transpose(3, 0, 1, 2)
        values = values[:6].astype(kind, order="C")
        # Each output row has two source rows. First blend along them, then between them.
        along = values[:3] * left + values[3:] * right
        weights = band["weights"].T[..., None].astype(kind)
        if opencv:
            # The weights added 22 fractional bits. OpenCV drops 4, then 16, and rounds the last 2.
            weighted = ((along >> 4) * weights) >> 16
            planes[:, top : top + _BAND] = (weighted[:, 0] + weighted[:, 1] + 2) >> 2
        else:
            weighted = along * weights
            planes[:, top : top + _BAND] = weighted[:, 0] + weighted[:, 1]
    return planes.transpose(1, 2, 0)


def _resize_by_opencv(image: np.ndarray, height: int, width: int, opencv: bool) -> np.ndarray:
    import cv2

    if image.strides[1:] != (3, 1) or image.strides[0] < 3 * image.shape[1]:
        image = np.ascontiguousarray(image)  # OpenCV reads crops and padded rows in place.
    source = image if opencv else image.astype(np.float32)
    return cv2.resize(source, (width, height), interpolation=cv2.INTER_LINEAR)


# OpenCV is several times as fast, but would add 170 MB to the plain install.
resize = _resize_by_opencv if find_spec("cv2") else resize_by_taps
