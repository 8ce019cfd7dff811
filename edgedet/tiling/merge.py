"""Joins the boxes of a frame's tiles into one box for each object.

Two tiles can only agree on what both of them see. So two boxes show one object if they match once
both are clipped to the area that their tiles share. That holds for an object that both see whole,
for the pieces of one that a border cut, and for a piece and its box from the whole frame.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgedet.boxes import nms, pairwise_iou
from edgedet.detections import Detections
from edgedet.spec import Selection

# A piece shapes an object's box only if it has this share of the object's score.
WEAKEST_PIECE = 0.4
_SAME_OBJECT_IOU = 0.5
_BORDER = 0.02  # A side within this share of a tile's side from its border may have been cut.
_IOU_WITHOUT_NMS = 0.7  # For the merged boxes of a model that has no NMS of its own.
_OUTWARD = np.array([-1, -1, 1, 1], np.float32)  # The way in which x1, y1, x2 and y2 grow a box.


class _Pieces(NamedTuple):
    """The N boxes of all windows, best first."""

    boxes: np.ndarray  # (N, 4) in pixels of the frame.
    scores: np.ndarray
    labels: np.ndarray
    window: np.ndarray  # (N,) the index of each one's window.
    cut: np.ndarray  # (N, 4) bool: the sides at a border of the window that is not the frame's.


def merge(parts: Sequence[Detections], windows: np.ndarray, selection: Selection) -> Detections:
    """Return a frame's detections, best first, in its own pixels.

    Args:
        parts: What was found in each window, in that window's pixels.
        windows: (N, 4), as `grid.windows` gives them: the last is the whole frame.
        selection: The model's own, whose NMS is applied to the merged boxes.
    """
    if len(parts) == 1:
        return parts[0]
    windows = windows.astype(np.float32)
    pieces = _gather(parts, windows)
    groups = pieces.labels if selection.nms_group == "class" else np.zeros_like(pieces.labels)
    objects = _objects(pieces, _matches(pieces, windows))
    best = np.array([members[0] for members in objects], np.intp)
    boxes = pieces.boxes[best]
    for row in np.flatnonzero(pieces.cut[best].any(axis=1)):
        boxes[row] = _whole_box(pieces, objects[row])
    iou_thr = selection.iou_thr if selection.use_nms else _IOU_WITHOUT_NMS
    kept = _survivors(boxes, groups[best], iou_thr, windows)
    best = best[kept]
    return Detections(boxes[kept], pieces.scores[best], pieces.labels[best], parts[0].classes)


def _gather(parts: Sequence[Detections], windows: np.ndarray) -> _Pieces:
    found = Detections.join(parts)
    window = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    own = windows[window]
    corner, far_corner = np.tile(own[:, :2], 2), np.tile(own[:, 2:], 2)
    boxes = found.boxes + corner
    gap_to_border = (own - boxes) * _OUTWARD
    inner_border = own != windows[-1]
    cut = inner_border & (gap_to_border < _BORDER * (far_corner - corner))
    # Some models let boxes reach past their image. Past an inner border, that is only a guess.
    boxes = np.where(inner_border, boxes.clip(corner, far_corner), boxes)
    pieces = _Pieces(boxes, found.scores, found.labels, window, cut)
    order = np.argsort(-found.scores, kind="stable")
    order = order[~_seen_better_next_door(pieces, windows)[order]]
    return _Pieces(*(column[order] for column in pieces))


def _seen_better_next_door(pieces: _Pieces, windows: np.ndarray) -> np.ndarray:
    """Return (N,) whether a box is cut, and the tile beyond the cut sees all of it and more."""
    redundant = np.zeros(len(pieces.boxes), bool)
    sizes = windows[:, 2:] - windows[:, :2]
    for size in np.unique(sizes[:-1], axis=0):
        same_size = (sizes == size).all(axis=1)
        for side, outward in enumerate(_OUTWARD):
            rows = (same_size[pieces.window] & pieces.cut[:, side]).nonzero()[0]
            opposite = (side + 2) % 4
            # With this sign, the neighbour's border that lies within a tile is the next larger.
            borders = np.unique(windows[same_size, opposite] * outward)
            own_border = windows[pieces.window[rows], opposite] * outward
            next_border = borders[np.searchsorted(borders, own_border, "right")]
            margin = _BORDER * size[side % 2]
            redundant[rows] |= pieces.boxes[rows, opposite] * outward > next_border + margin
    return redundant


def _matches(pieces: _Pieces, windows: np.ndarray) -> list[list[int]]:
    """Return, for each box, those of other windows that may show its object, best first."""
    boxes, labels = pieces.boxes, pieces.labels
    sides = np.ascontiguousarray(boxes.T)
    # A box clipped to its own window is itself, so only the other's window is left to clip to.
    matches: list[list[int]] = [[] for _ in boxes]
    for index in np.unique(pieces.window).tolist():
        window = windows[index]
        own = (pieces.window == index).nonzero()[0]
        others = (_reach_into(window, sides) & (pieces.window > index)).nonzero()[0]
        touching = pairwise_iou(boxes[own], boxes[others]) > 0
        rows, columns = (touching & (labels[own, None] == labels[others])).nonzero()
        first, second = own[rows], others[columns]
        iou = _iou(
            _intersection(boxes[first], windows[pieces.window[second]]),
            _intersection(boxes[second], window[None]),
        )
        same = iou > _SAME_OBJECT_IOU
        for one, other in zip(first[same].tolist(), second[same].tolist(), strict=True):
            matches[one].append(other)
            matches[other].append(one)
    return [sorted(others) for others in matches]


def _objects(pieces: _Pieces, matches: list[list[int]]) -> list[list[int]]:
    """Group the boxes. Return those that shape each object, of which the first is its best."""
    scores, window = pieces.scores.tolist(), pieces.window.tolist()
    is_cut = [any(sides) for sides in pieces.cut.tolist()]
    taken = [False] * len(scores)
    objects = []
    for best in range(len(scores)):
        if taken[best]:
            continue
        taken[best] = True
        members, windows_used = [best], {window[best]}
        for member in members:  # It grows: an object may run through many tiles.
            for other in matches[member]:
                # Two boxes of one window are two objects: the model's own NMS has kept both.
                if taken[other] or window[other] in windows_used:
                    continue
                taken[other] = True
                windows_used.add(window[other])
                if is_cut[member] and scores[other] >= WEAKEST_PIECE * scores[best]:
                    members.append(other)
        objects.append(members)
    return objects


def _whole_box(pieces: _Pieces, members: list[int]) -> np.ndarray:
    """Return the best of an object's boxes that is not cut, or else the box around all pieces."""
    boxes, cut = pieces.boxes[members], pieces.cut[members]
    whole = np.flatnonzero(~cut.any(axis=1))
    if len(whole):
        return boxes[whole[0]]
    return (boxes * _OUTWARD).max(axis=0) * _OUTWARD


def _survivors(
    boxes: np.ndarray, groups: np.ndarray, iou_thr: float, windows: np.ndarray
) -> np.ndarray:
    """Return (N,) whether boxes survive NMS. It runs tile by tile, as far boxes cannot meet."""
    alive, sides = np.ones(len(boxes), bool), np.ascontiguousarray(boxes.T)
    sizes = windows[:, 2:] - windows[:, :2]
    for tile in windows[(sizes == sizes[0]).all(axis=1)]:
        rows = np.flatnonzero(alive & _reach_into(tile, sides))
        alive[rows] = False
        alive[rows[nms(boxes[rows], groups[rows], iou_thr, len(rows))]] = True
    return alive


def _reach_into(window: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Return (N,) whether boxes, given as (4, N) sides, have a part in a window."""
    (left, top, right, bottom), (x1, y1, x2, y2) = window, sides
    return (x1 < right) & (x2 > left) & (y1 < bottom) & (y2 > top)


def _intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.minimum(first * _OUTWARD, second * _OUTWARD) * _OUTWARD


def _area(boxes: np.ndarray) -> np.ndarray:
    return np.maximum(boxes[:, 2:] - boxes[:, :2], 0).prod(axis=1)


def _iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N,) IoUs of two lists of N boxes, row by row."""
    shared = _area(_intersection(first, second))
    return shared / np.maximum(_area(first) + _area(second) - shared, 1e-9)
