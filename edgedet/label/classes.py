"""The dataset's classes, and which of the teacher's answers become labels or ignore regions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from edgedet.box_filter import BoxFilter, Thresholds
from edgedet.boxes import nms, pairwise_iou
from edgedet.detections import Detections
from edgedet.errors import EdgedetError

# "person,vehicle=car+bus", or ["person", "vehicle=car+bus"], or {"vehicle": ["car", "bus"]}.
Classes: TypeAlias = str | Sequence[str] | Mapping[str, str | Sequence[str]]
ClassMap: TypeAlias = dict[str, list[str]]  # The teacher's names for each of the dataset's classes.

DOUBT_SHARE = 0.5  # A box is doubtful from this share of its class's threshold.
_SAME_OBJECT_IOU = 0.65  # Within one of the dataset's classes.
_SAME_BOX_IOU = 0.9  # Between classes, where a rider and a bicycle must both stay.
_INSIDE_SHARE = 0.8
_MIN_SIDE = 1.0  # Pixels.


def read_classes(classes: Classes) -> ClassMap:
    """Return the teacher's names by the dataset's, in the order given."""
    if isinstance(classes, Mapping):
        pairs = [(k, [v] if isinstance(v, str) else list(v)) for k, v in classes.items()]
    else:
        entries = classes.split(",") if isinstance(classes, str) else classes
        pairs = [_read_entry(entry) for entry in entries if entry.strip()]
    if not pairs:
        raise EdgedetError("The list of classes is empty. Write person, or vehicle=car+bus.")
    mapping: ClassMap = {}
    taken: set[str] = set()
    for name, theirs in pairs:
        if not (name and theirs and all(theirs)):
            raise EdgedetError(f"A name is missing in the class {name!r}. Write vehicle=car+bus.")
        if name in mapping:
            raise EdgedetError(f"The class {name!r} is given twice. Join its names with +.")
        mapping[name] = list(dict.fromkeys(theirs))
        if shared := taken.intersection(theirs):
            raise EdgedetError(f"The teacher's {min(shared)!r} is in two classes. Keep it in one.")
        taken.update(theirs)
    return mapping


def _read_entry(entry: str) -> tuple[str, list[str]]:
    name, equals, theirs = (part.strip() for part in entry.partition("="))
    return name, [part.strip() for part in theirs.split("+")] if equals else [name]


def teacher_names(mapping: ClassMap) -> list[str]:
    return [name for theirs in mapping.values() for name in theirs]


@dataclass(frozen=True, kw_only=True)
class Labels:
    """What the dataset says of one image. Both parts have the dataset's classes."""

    sure: Detections
    doubtful: Detections  # Neither objects nor background.


class Judge:
    """Turns a teacher's boxes into labels.

    Args:
        known: The teacher's classes, in its order.
        score_thr: The lowest score of a label, also by the dataset's class.
        default: The threshold of the classes to which `score_thr` gives none.

    Attributes:
        lowest: The lowest score that matters.

    Raises:
        EdgedetError: If the teacher lacks a class, or a threshold is unusable.
    """

    def __init__(
        self, mapping: ClassMap, known: Sequence[str], score_thr: Thresholds | None, default: float
    ) -> None:
        BoxFilter(known, classes=teacher_names(mapping))  # It suggests the name that was meant.
        self.classes = tuple(mapping)
        self.filter = BoxFilter(self.classes, score_thr=score_thr, default=default)
        self.lowest = self.filter.lowest * DOUBT_SHARE
        ours = {name: label for label, theirs in enumerate(mapping.values()) for name in theirs}
        self._labels = np.array([ours.get(name, -1) for name in known])

    def __call__(self, found: Detections, height: int, width: int) -> Labels:
        """Rename the boxes of an image of this size, clip them, and merge the duplicates."""
        labels = self._labels[found.labels]
        boxes = found.boxes.clip(0, [width, height] * 2)
        thresholds = self.filter.thresholds[labels]
        has_area = (boxes[:, 2:] - boxes[:, :2] >= _MIN_SIDE).all(axis=1)
        wanted = (labels >= 0) & has_area & (found.scores >= thresholds * DOUBT_SHARE)
        found = Detections(boxes[wanted], found.scores[wanted], labels[wanted], self.classes)

        is_doubtful = found.scores < thresholds[wanted]
        found = found[np.lexsort((-found.scores, is_doubtful))]  # Labels first, then by score.
        found = found[nms(found.boxes, found.labels, _SAME_OBJECT_IOU, len(found))]
        found = found[nms(found.boxes, np.zeros(len(found)), _SAME_BOX_IOU, len(found))]

        is_sure = found.scores >= self.filter.thresholds[found.labels]
        sure, doubtful = found[is_sure], found[~is_sure]
        return Labels(sure=sure, doubtful=doubtful[~_repeats(doubtful, sure)])


def _repeats(doubtful: Detections, sure: Detections) -> np.ndarray:
    """Return an (N,) mask of the doubtful boxes that are a part or a second view of a label.

    As ignore regions, they would keep training from the very object that is labelled.
    """
    ours, theirs = doubtful.boxes[:, None], sure.boxes[None]
    sides = np.minimum(ours[..., 2:], theirs[..., 2:]) - np.maximum(ours[..., :2], theirs[..., :2])
    area = (ours[..., 2:] - ours[..., :2]).prod(axis=-1)
    inside = sides.clip(min=0).prod(axis=-1) > _INSIDE_SHARE * area
    alike = pairwise_iou(doubtful.boxes, sure.boxes) > 0.5
    same_class = doubtful.labels[:, None] == sure.labels
    return np.asarray((alike | (inside & same_class)).any(axis=1))
