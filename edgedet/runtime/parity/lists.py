"""Compares two lists of boxes, where there are no raw outputs for the parity check to read."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edgedet.boxes import pairwise_iou
from edgedet.detections import Detections
from edgedet.runtime.parity.boxes import describe_box
from edgedet.runtime.parity.outputs import CONFIDENT, TOLERANCES, median_shift
from edgedet.spec import Precision, Selection


@dataclass(frozen=True, kw_only=True)
class _ListTolerance:
    pixels: float  # A partner's corners are this near, plus `relative` times the box's long side.
    relative: float
    score: float  # And its score is this near.
    iou: float  # An IoU this near the NMS threshold can fall on either side of it.
    # The share of boxes that may lack a partner with no reason in sight, if they are weak: the
    # cuts at `nms_pre` and among the proposals leave no trace in the result.
    unexplained: float
    # The share, and the number in any case, that NMS near-ties may account for. There is a
    # limit because a box that has merely moved looks like one that lost a tie to its neighbour.
    tied: float
    always_tied: int


_TOLERANCES = {
    "fp32": _ListTolerance(
        pixels=0.05, relative=1e-4, score=5e-4, iou=2e-3, unexplained=0.005, tied=0.2, always_tied=0
    ),
    "fp16": _ListTolerance(
        pixels=2.0, relative=5e-3, score=0.05, iou=0.03, unexplained=0.1, tied=0.4, always_tied=3
    ),
    "int8": _ListTolerance(
        pixels=4.0, relative=0.08, score=0.15, iou=0.1, unexplained=0.2, tied=0.6, always_tied=5
    ),
}
_FEWEST_FOR_SHIFT = 10  # In the median of fewer boxes, noise does not cancel.


def compare_detections(
    expected: Detections,
    actual: Detections,
    *,
    precision: Precision,
    selection: Selection,
) -> str | None:
    """Describe how `actual` differs from `expected`, or return None if rounding explains it.

    Boxes are paired one to one, by label and position. A box with no partner is forgiven if it
    is at the score threshold, at `min_size`, at the `max_per_img` cut or in an NMS near-tie.
    """
    for side, found in (("expected", expected), ("actual", actual)):
        if not (np.isfinite(found.boxes).all() and np.isfinite(found.scores).all()):
            return f"the {side} boxes or scores are not finite"
    tolerance = _TOLERANCES[precision]
    partners = _find_partners(expected, actual, tolerance)
    lone_expected, lone_actual = partners < 0, ~np.isin(np.arange(len(actual)), partners)
    if np.count_nonzero(~lone_expected) >= _FEWEST_FOR_SHIFT:
        shift = median_shift(expected.boxes[~lone_expected], actual.boxes[partners[~lone_expected]])
        if shift > 2 * TOLERANCES[precision].shift:  # Sources are often twice the input's size.
            return f"the boxes have moved by {shift:.2f} pixels"
    for verdict, ours, our_lone, theirs, their_lone in (
        ("expected boxes are missing", expected, lone_expected, actual, lone_actual),
        ("boxes were not expected", actual, lone_actual, expected, lone_expected),
    ):
        doubtful = np.flatnonzero(our_lone & ~_at_a_cut(ours, theirs, selection, tolerance))
        tied = np.array(
            [_near_tie(ours, i, theirs, their_lone, selection, tolerance) for i in doubtful], bool
        )
        most_tied = max(tolerance.always_tied, int(tolerance.tied * len(ours)))
        unexplained = doubtful[~tied] if tied.sum() <= most_tied else doubtful
        # A weak box is not confident, and is in the worse half of its list.
        weak = (ours.scores[unexplained] < CONFIDENT) & (unexplained >= len(ours) / 2)
        if not weak.all() or len(unexplained) > tolerance.unexplained * len(ours):
            worst = unexplained[ours.scores[unexplained].argmax()]
            text = f"{len(doubtful)} of {len(ours)} {verdict}, such as {_describe(ours, worst)}"
            if not len(theirs):
                return f"{text}; the other run found none"
            nearest = np.abs(theirs.boxes - ours.boxes[worst]).max(axis=1).argmin()
            return f"{text}; the nearest in the other run is {_describe(theirs, nearest)}"
    return None


def _find_partners(first: Detections, second: Detections, tolerance: _ListTolerance) -> np.ndarray:
    """Return the row in `second` of each box's nearest free partner, or -1."""
    partners, lone_second = np.full(len(first), -1), np.ones(len(second), bool)
    for row, box in enumerate(first.boxes):
        alike = np.abs(second.scores - first.scores[row]) <= tolerance.score
        free = np.flatnonzero(lone_second & alike & (second.labels == first.labels[row]))
        distance = np.abs(second.boxes[free] - box).max(axis=1)
        reach = tolerance.pixels + tolerance.relative * (box[2:] - box[:2]).max()
        if len(free) and distance.min() <= reach:
            partners[row] = free[distance.argmin()]
            lone_second[partners[row]] = False
    return partners


def _wobble(scores: np.ndarray, tolerance: _ListTolerance) -> np.ndarray:
    """How far rounding moves a score. It acts on the logit, so it is most at a score of 0.5."""
    return tolerance.score * (4 * scores * (1 - scores) + 0.01)


def _at_a_cut(
    ours: Detections, theirs: Detections, selection: Selection, tolerance: _ListTolerance
) -> np.ndarray:
    full = len(theirs) >= selection.max_per_img
    floor = theirs.scores.min() if full else selection.score_thr
    marginal = ours.scores - _wobble(ours.scores, tolerance) <= floor
    if selection.min_size is not None:
        short_side = (ours.boxes[:, 2:] - ours.boxes[:, :2]).min(axis=1)
        marginal |= short_side <= selection.min_size + tolerance.pixels
    return marginal


def _near_tie(
    ours: Detections,
    row: int | np.integer,
    theirs: Detections,
    their_lone: np.ndarray,
    selection: Selection,
    tolerance: _ListTolerance,
) -> bool:
    """Whether the other run may have suppressed this box: narrowly, or by a box that we lack."""
    if not selection.use_nms:
        return False
    iou = pairwise_iou(ours.boxes[row : row + 1], theirs.boxes)[0]
    rivals = iou > selection.iou_thr - tolerance.iou
    rivals &= theirs.scores >= ours.scores[row] - _wobble(ours.scores[row], tolerance)
    if selection.nms_group == "class":
        rivals &= theirs.labels == ours.labels[row]
    return bool((rivals & (their_lone | (iou < selection.iou_thr + tolerance.iou))).any())


def _describe(found: Detections, row: int | np.integer) -> str:
    return describe_box(found.classes[found.labels[row]], found.scores[row], found.boxes[row])
