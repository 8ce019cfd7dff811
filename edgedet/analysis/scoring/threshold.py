"""The score threshold with the best F1, over all classes together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from faster_coco_eval.core import mask

from edgedet.data.dataset import Split
from edgedet.detections import Detections

MATCH_IOU = 0.5
_COUNT_TOLERANCE = 0.01  # A count this near to the true one is as good as any.
_F1_TOLERANCE = 0.03  # The most F1 that a truer count may cost.


@dataclass(frozen=True)
class OperatingPoint:
    """What keeping the boxes that score at least `threshold` gives."""

    threshold: float
    f1: float
    precision: float
    recall: float


def best_f1(
    split: Split, detections: Sequence[Detections], *, any_class: bool, true_count: bool = False
) -> OperatingPoint | None:
    """Return the best operating point, or None if no detection is right.

    Args:
        detections: One for each image of `split`, in order.
        any_class: Whether a detection may match a box of another class.
        true_count: Give up a little F1 to keep about as many boxes as there are objects. F1's top
            is flat, and its very peak can keep a tenth too few boxes or too many.
    """
    crowds = split.crowd
    outcomes = [
        _match(split, index, found, crowds, any_class) for index, found in enumerate(detections)
    ]
    scores, right = np.concatenate([np.zeros((2, 0)), *outcomes], axis=1)
    if not right.any():
        return None
    order = np.argsort(-scores)
    scores = scores[order]
    kept = np.arange(1, len(order) + 1)  # With the threshold just under each score in turn.
    hits = np.cumsum(right[order])
    total = np.count_nonzero(~crowds)
    f1 = 2 * hits / (kept + total)
    f1[:-1][scores[:-1] == scores[1:]] = -1  # No threshold parts equal scores.
    best = int(f1.argmax())
    if true_count:
        miscount = np.maximum(np.abs(kept - total), _COUNT_TOLERANCE * total)
        miscount[f1 < f1[best] - _F1_TOLERANCE] = np.inf
        best = int(np.where(miscount == miscount.min(), f1, -1).argmax())
    # Halfway to the next score down, so that the threshold survives rounding.
    threshold = scores[best : best + 2].mean() if best + 1 < len(scores) else scores[best] * 0.99
    return OperatingPoint(
        threshold=float(threshold),
        f1=float(f1[best]),
        precision=float(hits[best] / kept[best]),
        recall=float(hits[best] / total),
    )


def xywh(boxes: np.ndarray) -> np.ndarray:
    """Return (N, 4) xyxy boxes as float64 x, y, width and height."""
    corners = np.asarray(boxes, np.float64).reshape(-1, 4)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def _match(
    split: Split, index: int, found: Detections, crowds: np.ndarray, any_class: bool
) -> np.ndarray:
    """Return (2, K): each detection's score and whether it is right, by COCO's greedy rule.

    Detections that only a crowd explains are left out, and so are those of a class that the data
    does not label.
    """
    order = np.argsort(-found.scores, kind="stable")
    if not any_class:
        order = order[[split.category_ids[k] is not None for k in found.labels[order].tolist()]]
    rows = slice(split.offsets[index], split.offsets[index + 1])
    truth, crowd = split.truth[rows, :4], crowds[rows]
    right, counted = np.zeros(len(order), bool), np.ones(len(order), bool)
    if len(order) and len(truth):
        boxes = xywh(found.boxes[order]).tolist()
        iou = np.array(mask.iou(boxes, truth.tolist(), crowd.astype(int).tolist()))
        if not any_class:
            iou[found.labels[order, None] != split.labels[rows]] = 0
        in_crowd = (iou[:, crowd] >= MATCH_IOU).any(axis=1)
        iou[:, crowd] = 0
        for row in np.flatnonzero(iou.max(axis=1) >= MATCH_IOU):
            column = iou[row].argmax()
            if iou[row, column] >= MATCH_IOU:
                right[row] = True
                iou[:, column] = 0  # An object is found only once.
        counted = right | ~in_crowd
    return np.stack([found.scores[order], right])[:, counted]
