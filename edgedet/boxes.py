"""Box arithmetic in NumPy. Boxes are (N, 4) float32: x1, y1, x2, y2."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from edgedet.spec import Coder, Level

# NMS settles this many candidates at a time, which bounds its memory and the work past its limit.
_BLOCK = 192
_KEPT_BLOCK = 1024
_IS_EARLIER = ~np.tri(_BLOCK, dtype=bool)  # Whether the row comes before the column.


def grid_anchors(levels: Sequence[Level]) -> np.ndarray:
    """Return every anchor, in the order level, row, column, base anchor."""
    anchors = []
    for level in levels:
        y, x = np.indices(level.grid, np.float32)
        shifts = np.stack([x * level.stride[1], y * level.stride[0]] * 2, axis=-1)
        anchors.append(
            (shifts[:, :, None] + np.array(level.base_anchors, np.float32)).reshape(-1, 4)
        )
    return np.concatenate(anchors)


def apply_deltas(coder: Coder, anchors: np.ndarray, deltas: np.ndarray) -> np.ndarray:
    """Return the boxes that (N, 4) `deltas` make of `anchors`, not clipped."""
    deltas = deltas * np.array(coder.stds, np.float32) + np.array(coder.means, np.float32)
    low, high = anchors[:, :2], anchors[:, 2:]
    size = high - low
    shift = deltas[:, :2] * size
    if coder.max_shift is not None:
        shift = shift.clip(-coder.max_shift, coder.max_shift)
    log_scale = np.minimum(deltas[:, 2:], coder.max_log_scale)
    if coder.limit_shrink:
        log_scale = np.maximum(log_scale, -coder.max_log_scale)
    half = size * np.exp(log_scale) * 0.5
    centre = (low + high) * 0.5 + shift
    return np.concatenate([centre - half, centre + half], axis=1)


def pairwise_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N, M) IoUs. That of two boxes with no area is NaN, which is above nothing."""
    ax1, ay1, ax2, ay2 = np.ascontiguousarray(first.T)[:, :, None]
    bx1, by1, bx2, by2 = np.ascontiguousarray(second.T)
    with np.errstate(all="ignore"):
        overlap = np.maximum(np.minimum(ax2, bx2) - np.maximum(ax1, bx1), 0)
        overlap *= np.maximum(np.minimum(ay2, by2) - np.maximum(ay1, by1), 0)
        return overlap / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - overlap)


def nms(boxes: np.ndarray, groups: np.ndarray, iou_thr: float, limit: int) -> np.ndarray:
    """Return the rows of the first `limit` boxes that survive greedy NMS. `boxes` are best first.

    Only boxes of one group suppress each other.

    Args:
        groups: (N,) integers.
        iou_thr: A kept box suppresses the later ones whose IoU with it is above this.
    """

    def overlapping(rows: np.ndarray | slice, columns: np.ndarray | slice) -> np.ndarray:
        same = groups[rows, None] == groups[columns]
        return same & (pairwise_iou(boxes[rows], boxes[columns]) > iou_thr)

    if len(boxes) <= 1:
        return np.arange(min(len(boxes), limit))
    kept = _survivors(overlapping(np.s_[:_BLOCK], np.s_[:_BLOCK]))
    for start in range(_BLOCK, len(boxes), _BLOCK):
        if len(kept) >= limit:
            break
        block = np.arange(start, min(start + _BLOCK, len(boxes)))
        rivals = kept[np.isin(groups[kept], groups[block])] if len(kept) > _BLOCK else kept
        for first in range(0, len(rivals), _KEPT_BLOCK):
            block = block[~overlapping(rivals[first : first + _KEPT_BLOCK], block).any(axis=0)]
        kept = np.concatenate([kept, block[_survivors(overlapping(block, block))]])
    return kept[:limit]


def _survivors(overlaps: np.ndarray) -> np.ndarray:
    """Return the boxes that no surviving, earlier box overlaps, given (N, N) marks of overlap.

    Each pass settles at least one more box for good, and a few passes usually settle all of them.
    """
    beats = overlaps & _IS_EARLIER[: len(overlaps), : len(overlaps)]
    beaten = beats.any(axis=0)
    while (again := beats[~beaten].any(axis=0)).tobytes() != beaten.tobytes():
        beaten = again
    return (~beaten).nonzero()[0]


def logit_floor(score: float) -> float:
    """Return a logit a little below any whose float32 sigmoid is at least `score`."""
    low = score * (1 - 1e-5)
    return math.log(low / (1 - low)) if low > 1e-30 else -math.inf
