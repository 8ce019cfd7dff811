"""Which label each detection belongs to, and what is wrong with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
from faster_coco_eval.core import mask

from edgedet.data.dataset import Split
from edgedet.detections import Detections

MATCH_IOU = 0.5
NEAR_IOU = 0.1  # A box that overlaps a label less than this is not about that object.
NO_LABEL = -1


class Outcome(IntEnum):
    """What became of a detection or of a label."""

    RIGHT = 0
    MISSED = 1  # Of labels only.
    FALSE = 2
    WRONG_CLASS = 3
    BADLY_PLACED = 4
    DUPLICATE = 5
    IGNORED = 6  # A crowd, a detection in one, or one of a class that the data does not label.


ERRORS = tuple(kind for kind in Outcome if kind not in (Outcome.RIGHT, Outcome.IGNORED))


@dataclass(frozen=True, eq=False)
class Matches:
    """A split's M labels against D detections: image by image, and best first within an image."""

    split: Split
    classes: tuple[str, ...]
    truth: np.ndarray  # (M,) int64: each label's index into `classes`.
    offsets: np.ndarray  # (images + 1,) int64: where each image's detections start.
    boxes: np.ndarray  # (D, 4) float32, xyxy.
    scores: np.ndarray  # (D,) float32.
    labels: np.ndarray  # (D,) int32.
    outcomes: np.ndarray  # (D,) int8: an `Outcome`.
    targets: np.ndarray  # (D,) int64: the row of the label that it is about, or `NO_LABEL`.
    ious: np.ndarray  # (D,) float32: with that label.

    @cached_property
    def images(self) -> np.ndarray:
        """(D,) int64: the index of each detection's image."""
        return np.repeat(np.arange(len(self.split)), np.diff(self.offsets))

    def rows(self, image: int) -> tuple[slice, slice]:
        """Return the rows of an image's labels, and those of its detections."""
        return slice(*self.split.offsets[image : image + 2]), slice(
            *self.offsets[image : image + 2]
        )

    def best_detections(self, among: np.ndarray) -> np.ndarray:
        """Return (M,): each label's best detection of those in the (D,) mask, or -1."""
        rows = np.flatnonzero(among & (self.targets != NO_LABEL))
        targets, first = np.unique(self.targets[rows], return_index=True)
        best = np.full(len(self.truth), -1)
        best[targets] = rows[first]
        return best

    def label_outcomes(self, threshold: float) -> np.ndarray:
        """Return (M,): each label's `Outcome`, with the detections that reach `threshold`."""
        outcomes = np.full(len(self.truth), Outcome.MISSED, np.int8)
        kept = self.scores >= threshold
        for kind in (Outcome.BADLY_PLACED, Outcome.WRONG_CLASS, Outcome.RIGHT):  # The last wins.
            outcomes[self.targets[kept & (self.outcomes == kind)]] = kind
        outcomes[self.split.crowd] = Outcome.IGNORED
        return outcomes


def match_split(split: Split, detections: Sequence[Detections], *, any_class: bool) -> Matches:
    """Match detections to labels by COCO's greedy rule at IoU 0.5, and sort the rest by kind.

    Args:
        detections: One for each image of `split`, in order.
        any_class: Treat every label and detection as of the one class "object".
    """
    offsets = np.cumsum([0, *map(len, detections)])
    count = int(offsets[-1])
    matches = Matches(
        split=split,
        classes=("object",) if any_class else split.classes,
        truth=np.zeros_like(split.labels) if any_class else split.labels,
        offsets=offsets,
        boxes=np.zeros((count, 4), np.float32),
        scores=np.zeros(count, np.float32),
        labels=np.zeros(count, np.int32),
        outcomes=np.full(count, Outcome.FALSE, np.int8),
        targets=np.full(count, NO_LABEL),
        ious=np.zeros(count, np.float32),
    )
    for image, found in enumerate(detections):
        label_rows, rows = matches.rows(image)
        order = np.argsort(-found.scores, kind="stable")
        matches.boxes[rows], matches.scores[rows] = found.boxes[order], found.scores[order]
        if not any_class:
            matches.labels[rows] = found.labels[order]
        if len(found) and label_rows.stop > label_rows.start:
            _match_image(matches, label_rows, rows)
    if not any_class:
        unlabelled = np.array([category is None for category in split.category_ids], bool)
        left_out = unlabelled[matches.labels]
        matches.outcomes[left_out], matches.targets[left_out] = Outcome.IGNORED, NO_LABEL
    return matches


def xywh(boxes: np.ndarray) -> np.ndarray:
    """Return (N, 4) xyxy boxes as float64 x, y, width and height."""
    corners = np.asarray(boxes, np.float64).reshape(-1, 4)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def overlaps(boxes: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the (D, K) IoUs of xyxy boxes with rows of `Split.truth`. Neither may be empty.

    As in COCO, a crowd gives the share of the box that lies inside it.
    """
    crowd = (truth[:, 5] > 0).astype(int)
    return np.array(mask.iou(xywh(boxes).tolist(), truth[:, :4].tolist(), crowd.tolist()))


def _match_image(matches: Matches, label_rows: slice, rows: slice) -> None:
    """Fill in the outcomes, targets and IoUs of one image's detections."""
    truth = matches.split.truth[label_rows]
    crowd = truth[:, 5] > 0
    iou = overlaps(matches.boxes[rows], truth)
    own = np.where(matches.labels[rows, None] == matches.truth[label_rows], iou, 0)
    in_crowd = (own[:, crowd] >= MATCH_IOU).any(axis=1)
    own[:, crowd] = iou[:, crowd] = 0
    other = iou - own
    best_own = own.max(axis=1)

    outcomes = matches.outcomes[rows]  # A view. Each rule overrides those before it.
    outcomes[best_own >= NEAR_IOU] = Outcome.BADLY_PLACED
    outcomes[other.max(axis=1) >= MATCH_IOU] = Outcome.WRONG_CLASS
    outcomes[best_own >= MATCH_IOU] = Outcome.DUPLICATE
    outcomes[in_crowd] = Outcome.IGNORED
    columns = np.where(outcomes == Outcome.WRONG_CLASS, other.argmax(axis=1), own.argmax(axis=1))
    for row in np.flatnonzero(best_own >= MATCH_IOU):
        column = own[row].argmax()
        if own[row, column] >= MATCH_IOU:
            outcomes[row], columns[row] = Outcome.RIGHT, column
            own[:, column] = 0  # An object is found only once.
    aimed = (outcomes != Outcome.FALSE) & (outcomes != Outcome.IGNORED)
    matches.targets[rows] = np.where(aimed, label_rows.start + columns, NO_LABEL)
    matches.ious[rows] = iou[np.arange(len(iou)), columns] * aimed
