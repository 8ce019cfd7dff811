"""The second half of the parity check: are the boxes those of a run's own raw outputs?

No rounding in the network enters this question, so every precision gets the same, tight limits.
Two decoders may still settle a tie differently, and in NMS one tie changes the boxes after it. So
the boxes are not compared with one right answer. They are tested against the rules that define it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgedet.boxes import pairwise_iou
from edgedet.detections import Detections
from edgedet.runtime.postprocess import Candidates, Postprocessor
from edgedet.spec import Decode, Geometry

# What float32's rounding, and different `exp` functions, can do to a decoded box.
_SCORE = 1e-5  # A share of the score.
_PIXELS = 0.02
_RELATIVE = 1e-5  # A share of the box's largest coordinate.
_IOU = 1e-3
_RANKS = 0.05  # The share of `nms_pre` by which ties at that cut may move a candidate.


def check_boxes(
    decode: Decode, outputs: Sequence[np.ndarray], geometry: Geometry, found: Detections
) -> str | None:
    """Say how `found` breaks the rules of `decode`, or return None if it keeps them.

    Args:
        outputs: One image's `decode.tensors`, from the run that gave `found`.
        geometry: That image's `Preprocess.geometry`.
    """
    rules = decode.selection
    if not (np.isfinite(found.boxes).all() and np.isfinite(found.scores).all()):
        return "its boxes or scores are not finite"
    if len(found) > rules.max_per_img:
        return f"it gives {len(found)} boxes, and the limit is {rules.max_per_img}"
    if (found.scores[1:] > found.scores[:-1] * (1 + _SCORE)).any():
        return "its boxes are not in the order of their scores"

    possible = _candidates(decode, outputs, geometry, margin=-1)
    sources = _find_sources(found, possible, rules.iou_thr if rules.use_nms else np.inf)
    if (sources < 0).any():
        row = int(sources.argmin())
        box = describe_box(found.classes[found.labels[row]], found.scores[row], found.boxes[row])
        return f"it gives {box}, which is not in its raw outputs"

    certain = _candidates(decode, outputs, geometry, margin=1)
    # A full list has no room for what scores no more than its last box.
    floor = found.scores[-1] * (1 + _SCORE) if len(found) == rules.max_per_img else -np.inf
    waiting = np.flatnonzero(certain.scores > floor)
    # NMS judged the candidates' boxes, which may have been clipped only afterwards.
    judged, groups = possible.boxes[sources], possible.groups[sources]
    for row, (box, score) in enumerate(zip(judged, found.scores, strict=True)):
        boxes = certain.boxes[waiting]
        covered = _same_place(box, boxes)  # A box with no area has no IoU, even with itself.
        if rules.use_nms:
            rivals = judged[:row][groups[:row] == groups[row]]
            if (pairwise_iou(box[None], rivals) > rules.iou_thr + _IOU).any():
                text = describe_box(found.classes[found.labels[row]], score, found.boxes[row])
                return f"it gives {text}, which NMS should have removed"
            covered |= pairwise_iou(box[None], boxes)[0] > rules.iou_thr - _IOU
        else:
            covered &= certain.labels[waiting] == found.labels[row]
        covered &= certain.groups[waiting] == groups[row]
        covered &= certain.scores[waiting] <= score * (1 + _SCORE)
        waiting = waiting[~covered]
    if len(waiting):
        row = waiting[0]
        name = found.classes[certain.labels[row]]
        text = describe_box(name, certain.scores[row], certain.reported[row])
        return f"it lacks {text}, which is in its raw outputs"
    return None


def describe_box(name: str, score: float, box: np.ndarray) -> str:
    """Return a detection as text for an error message."""
    corners = ", ".join(f"{value:.2f}" for value in box)
    return f"{name} {score:.4f} at ({corners})"


def _candidates(
    decode: Decode, outputs: Sequence[np.ndarray], geometry: Geometry, margin: int
) -> Candidates:
    """Return what surely passes the cuts before NMS (`margin` 1), or what may pass them (-1)."""
    rules = decode.selection
    rules = replace(rules, score_thr=min(rules.score_thr * (1 + margin * _SCORE), 1.0))
    if rules.nms_pre is not None:
        rules = replace(rules, nms_pre=rules.nms_pre - margin * int(_RANKS * rules.nms_pre))
    if rules.min_size is not None:
        rules = replace(rules, min_size=rules.min_size + margin * _PIXELS)
    return Postprocessor(replace(decode, selection=rules)).candidates(outputs, geometry)


def _find_sources(found: Detections, candidates: Candidates, iou_thr: float) -> np.ndarray:
    """Return the row of each box among the candidates, or -1. No row is given twice."""
    sources = np.full(len(found), -1)
    free = np.ones(len(candidates.scores), bool)
    rising = -candidates.scores
    starts = np.searchsorted(rising, -found.scores * np.float32(1 + _SCORE), side="left")
    ends = np.searchsorted(rising, -found.scores * np.float32(1 - _SCORE), side="right")
    for row, alike in enumerate(map(slice, starts, ends)):
        fits = free[alike] & (candidates.labels[alike] == found.labels[row])
        fits &= _same_place(found.boxes[row], candidates.reported[alike])
        if fits.sum() > 1:  # Tied boxes can differ only before clipping. NMS kept a clear one.
            kept = sources[sources >= 0]
            overlaps = pairwise_iou(candidates.boxes[alike], candidates.boxes[kept]) > iou_thr
            overlaps &= candidates.groups[alike, None] == candidates.groups[kept]
            clear = fits & ~overlaps.any(axis=1)
            fits = clear if clear.any() else fits
        if fits.any():
            sources[row] = alike.start + fits.argmax()
            free[sources[row]] = False
    return sources


def _same_place(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    return np.abs(boxes - box).max(axis=1) <= _PIXELS + _RELATIVE * np.abs(box).max()
