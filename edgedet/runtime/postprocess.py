"""A head's outputs to boxes, in NumPy. `spec.Decode` defines the result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from edgedet.boxes import apply_deltas, grid_anchors, logit_floor, nms
from edgedet.spec import Decode

# With this many times `nms_pre` values above the threshold, a sample of them raises it first.
_CROWDED = 64
# Picks each (y, x) pair of an image's geometry as x, y, x, y.
_AS_CORNERS = np.array([[1, 0, 1, 0], [3, 2, 3, 2], [5, 4, 5, 4]])


class Candidates(NamedTuple):
    """What goes into NMS, best first."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    reported: np.ndarray  # `boxes` as the result gives them: clipped, if that comes after NMS.


class Postprocessor:
    """Decodes one image at a time. A pair whose score or box is not finite is no candidate."""

    def __init__(self, decode: Decode) -> None:
        self.decode = decode
        self._anchors = grid_anchors(decode.levels) if decode.levels else None
        self._starts = (0, *accumulate(decode.level_rows)) if decode.level_rows else ()
        threshold = decode.selection.score_thr
        self._floor = logit_floor(threshold) if decode.scores == "logits" else threshold

    def __call__(
        self, outputs: Sequence[np.ndarray], geometry: Sequence[float] | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return float32 boxes (K, 4) and scores (K,), and int32 labels (K,), best first.

        Args:
            outputs: `decode.tensors` without their batch axis, in float32 or float16.
            geometry: The image's `Preprocess.geometry`. For proposals, give scales of 1.
        """
        return self.suppress(self.candidates(outputs, geometry))

    @np.errstate(all="ignore")
    def candidates(
        self, outputs: Sequence[np.ndarray], geometry: Sequence[float] | np.ndarray
    ) -> Candidates:
        """Threshold the scores, then decode only the pairs that passed."""
        decode, selection = self.decode, self.decode.selection
        starts = self._starts or (0, len(outputs[0]))
        index, scores = self._choose(outputs[0], starts)
        if decode.centerness:
            scores = scores * _sigmoid(outputs[2].take(index // decode.num_classes))
        order = (-scores).argsort(kind="stable")
        index, scores = index[order], scores[order]
        rows, labels = np.divmod(index, decode.num_classes)

        boxes = _rows(outputs[1], index if decode.class_deltas else rows)
        if decode.coder is not None:
            anchors = _rows(outputs[2] if self._anchors is None else self._anchors, rows)
            boxes = apply_deltas(decode.coder, anchors, boxes)
        geometry = np.asarray(geometry, np.float32)
        limits, scales, *offset = geometry[_AS_CORNERS[: len(geometry) // 2]]
        if offset:
            boxes -= offset[0]
        clipped = np.minimum(np.maximum(boxes, 0), limits) / scales
        boxes = clipped if decode.clip == "before_nms" else boxes / scales
        reported = boxes if decode.clip == "never" else clipped

        labels = labels.astype(np.int32)
        if selection.nms_group == "level":
            groups = np.searchsorted(starts, rows, side="right")
        else:
            groups = labels if selection.nms_group == "class" else np.zeros(len(rows), np.int32)
        found = Candidates(boxes, scores, labels, groups, reported)
        checks = [np.isfinite(boxes), np.isfinite(scores[:, None])]
        if selection.min_size is not None:
            checks.append(boxes[:, 2:] - boxes[:, :2] > selection.min_size)
        passed = np.concatenate(checks, axis=1)
        if np.count_nonzero(passed) == passed.size:
            return found
        valid = passed.all(axis=1)
        return Candidates(*(column[valid] for column in found))

    def suppress(self, found: Candidates) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the boxes, scores and labels that NMS, if it runs, and `max_per_img` leave."""
        selection = self.decode.selection
        if selection.use_nms:
            kept = nms(found.boxes, found.groups, selection.iou_thr, selection.max_per_img)
        else:
            kept = np.arange(min(len(found.scores), selection.max_per_img))
        return found.reported.take(kept, axis=0), found.scores[kept], found.labels[kept]

    def _choose(self, values: np.ndarray, starts: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the rising `row * classes + class` of the chosen pairs, and their scores.

        Args:
            values: (N, C) logits or probabilities.
            starts: The first row of each level, and then N.
        """
        selection, classes = self.decode.selection, self.decode.num_classes
        values = values.reshape(-1, classes)
        passed = _may_exceed(values, self._floor)
        if selection.nms_pre is None or np.count_nonzero(passed) <= selection.nms_pre:
            return self._scored(values, self._shortlist(values, passed))  # No level is cut.
        chosen = []
        for start, end in pairwise(starts):
            level = values[start:end]
            shortlist = self._shortlist(level, self._thinned(level, passed[start:end]))
            index, scores = self._scored(level, shortlist)
            chosen.append(_best(index + start * classes, scores, selection.nms_pre))
        indices, level_scores = zip(*chosen, strict=True)
        return np.concatenate(indices), np.concatenate(level_scores)

    def _scored(self, level: np.ndarray, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return those flat indices into (n, C) values that score enough, and their scores."""
        scores = level.take(index).astype(np.float32, copy=False)
        if self.decode.scores == "logits":
            scores = _sigmoid(scores)
        above = scores > self.decode.selection.score_thr
        if self.decode.rest_column:
            above &= index % level.shape[1] != level.shape[1] - 1
        return index[above], scores[above]

    def _shortlist(self, level: np.ndarray, passed: np.ndarray) -> np.ndarray:
        """Return flat, rising indices into (n, C) values: those that passed, or each row's best."""
        index = passed.ravel().nonzero()[0]
        if not self.decode.selection.best_class_only:
            return index
        has_one = np.zeros(len(level), bool)  # Much faster than `any` along short rows.
        has_one[index // level.shape[1]] = True
        rows = has_one.nonzero()[0]
        ranked = np.fmax(level[rows].astype(np.float32, copy=False), -np.inf)  # NaN ranks last.
        return rows * level.shape[1] + ranked.argmax(axis=1)

    def _thinned(self, level: np.ndarray, passed: np.ndarray) -> np.ndarray:
        """In a crowded level, unmark most of the values that are not among its `nms_pre` best."""
        selection = self.decode.selection
        limit = selection.nms_pre
        plain = not (selection.best_class_only or self.decode.rest_column)
        crowding = int(np.count_nonzero(passed)) // limit if limit and plain else 0
        if limit and self.decode.scores == "logits" and crowding >= _CROWDED:
            # The level's best `limit` score no less than those of any sample. An odd step
            # seldom divides the number of classes, so the sample covers them.
            sample = _sigmoid(level.reshape(-1)[:: math.isqrt(crowding) | 1])
            sample = sample[sample > selection.score_thr]
            if len(sample) > limit:
                lowest = float(np.partition(sample, -limit)[-limit])
                return _may_exceed(level, logit_floor(lowest))
        return passed


def _rows(boxes: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Return a float32 copy of some boxes. For a few, `take` is twice as fast as indexing."""
    return boxes.reshape(-1, 4).take(index, axis=0).astype(np.float32, copy=False)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits.astype(np.float32, copy=False)))


def _may_exceed(values: np.ndarray, bound: float) -> np.ndarray:
    """Mark every value above `bound`, and in float16 perhaps a few just below."""
    if values.dtype != np.float16:
        return values > bound
    # NumPy compares float16 in software. As integers, positive values rise with their bits, and
    # negative ones fall with theirs and come after all the positive ones.
    half = np.nextafter(np.float16(bound), np.float16(-np.inf))
    if np.signbit(half):
        return values.view(np.uint16) < half.view(np.uint16)
    return values.view(np.int16) > half.view(np.int16)


def _best(
    index: np.ndarray, scores: np.ndarray, limit: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Keep the `limit` best scores, in their order. Of tied ones, the first stay."""
    if limit is None or len(scores) <= limit:
        return index, scores
    last = np.partition(scores, -limit)[-limit]
    keep = scores > last
    keep[np.flatnonzero(scores == last)[: limit - np.count_nonzero(keep)]] = True
    return index[keep], scores[keep]
