"""A head's outputs to boxes, in NumPy. `spec.Decode` defines the result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from edgedet.boxes import apply_deltas, grid_anchors, logit_floor, nms
from edgedet.spec import Decode

# With this many times `nms_pre` values above the threshold, a sample of them raises it first.
_CROWDED = 64


class Candidates(NamedTuple):
    """What goes into NMS, best first."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    groups: np.ndarray


class Postprocessor:
    """Decodes one image at a time. A pair whose score or box is not finite is no candidate."""

    def __init__(self, decode: Decode) -> None:
        self.decode = decode
        self._anchors = grid_anchors(decode.levels) if decode.levels else None
        self._starts = np.cumsum([0] + [level.count for level in decode.levels])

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
        index, scores = self._choose(outputs[0].reshape(-1))
        rows, labels = np.divmod(index, decode.num_classes)
        if decode.centerness:
            scores = scores * _sigmoid(outputs[2].reshape(-1)[rows])

        anchors = (outputs[2] if self._anchors is None else self._anchors)[rows]
        deltas = outputs[1].reshape(-1, 4)[index if decode.class_deltas else rows]
        boxes = apply_deltas(decode.coder, anchors.astype(np.float32), deltas.astype(np.float32))
        height, width, scale_y, scale_x = geometry
        if decode.coder.clip:
            boxes = boxes.clip(0, np.array([width, height] * 2, np.float32))
        boxes /= np.array([scale_x, scale_y] * 2, np.float32)

        valid = np.isfinite(boxes).all(axis=1) & np.isfinite(scores)
        if selection.min_size is not None:
            valid &= (boxes[:, 2:] - boxes[:, :2] > selection.min_size).all(axis=1)
        order = np.flatnonzero(valid)
        order = order[np.argsort(-scores[order], kind="stable")]
        labels = labels[order].astype(np.int32)
        if selection.nms_group == "level":
            groups = np.searchsorted(self._starts, rows[order], side="right")
        else:
            groups = labels if selection.nms_group == "class" else np.zeros_like(labels)
        return Candidates(boxes[order], scores[order], labels, groups)

    def suppress(self, found: Candidates) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        selection = self.decode.selection
        kept = nms(found.boxes, found.groups, selection.iou_thr, selection.max_per_img)
        return found.boxes[kept], found.scores[kept], found.labels[kept]

    def _choose(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ascending `anchor * classes + class` of the chosen pairs, and their scores."""
        threshold, limit = self.decode.selection.score_thr, self.decode.selection.nms_pre
        if not self.decode.levels:
            index = np.flatnonzero(values > threshold)
            return _best(index, values[index].astype(np.float32), limit)

        chosen = []
        for start, end in pairwise((self._starts * self.decode.num_classes).tolist()):
            logits = values[start:end]
            passed = _may_reach(logits, threshold)
            if limit and (step := int(np.count_nonzero(passed)) // limit) >= _CROWDED:
                # The level's best `limit` score no less than those of any sample. An odd step
                # seldom divides the number of classes, so the sample covers them.
                sample = _sigmoid(logits[:: math.isqrt(step) | 1])
                sample = sample[sample > threshold]
                if len(sample) > limit:
                    passed = _may_reach(logits, float(np.partition(sample, -limit)[-limit]))
            index = np.flatnonzero(passed)
            scores = _sigmoid(logits[index])
            above = scores > threshold
            chosen.append(_best(index[above] + start, scores[above], limit))
        indices, level_scores = zip(*chosen, strict=True)
        return np.concatenate(indices), np.concatenate(level_scores)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits.astype(np.float32)))


def _may_reach(logits: np.ndarray, score: float) -> np.ndarray:
    """Mark every logit whose float32 sigmoid is at least `score`, and a few just below."""
    bound = logit_floor(score)
    if logits.dtype != np.float16:
        return logits > bound
    # NumPy compares float16 in software. As integers, positive values rise with their bits, and
    # negative ones fall with theirs and come after all the positive ones.
    half = np.nextafter(np.float16(bound), np.float16(-np.inf))
    if np.signbit(half):
        return logits.view(np.uint16) < half.view(np.uint16)
    return logits.view(np.int16) > half.view(np.int16)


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
