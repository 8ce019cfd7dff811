"""The score threshold with the best F1, over all classes together."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edgedet.analysis.scoring.matching import Matches, Outcome

_COUNT_TOLERANCE = 0.01  # A count this near to the true one is as good as any.
_F1_TOLERANCE = 0.03  # The most F1 that a truer count may cost.


@dataclass(frozen=True)
class OperatingPoint:
    """What keeping the boxes that score at least `threshold` gives."""

    threshold: float
    f1: float
    precision: float
    recall: float


def best_f1(matches: Matches, *, true_count: bool = False) -> OperatingPoint | None:
    """Return the best operating point, or None if no detection is right.

    Args:
        true_count: Give up a little F1 to keep about as many boxes as there are objects. F1's top
            is flat, and its very peak can keep a tenth too few boxes or too many.
    """
    counted = matches.outcomes != Outcome.IGNORED
    scores = matches.scores[counted].astype(np.float64)
    right = matches.outcomes[counted] == Outcome.RIGHT
    if not right.any():
        return None
    order = np.argsort(-scores)
    scores = scores[order]
    kept = np.arange(1, len(order) + 1)  # With the threshold just under each score in turn.
    hits = np.cumsum(right[order])
    total = np.count_nonzero(~matches.split.crowd)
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
