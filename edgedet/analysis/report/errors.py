"""The model's errors: by kind with their cost, by pair of classes, and by image."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edgedet.analysis.metrics import RECALLS
from edgedet.analysis.scoring.matching import ERRORS, Matches, Outcome

NOTHING = -1  # In the confusion matrix: no label, or no detection.


@dataclass(frozen=True, kw_only=True)
class Cost:
    """One kind of error, and what mending it alone would gain."""

    kind: Outcome
    count: int  # At the threshold.
    f1: float  # At the threshold.
    ap50: float  # Over all scores.


def error_costs(matches: Matches, threshold: float) -> list[Cost]:
    """Return the count and cost of each kind of error, in the manner of TIDE (Bolya et al., 2020).

    A false or duplicate detection is mended by dropping it, and a missed label by no longer asking
    for it. One with the wrong class or place becomes right if its label is not yet found, and is
    dropped otherwise.
    """
    counts = errors_by_image(matches, threshold).sum(axis=0)
    f1, ap50 = mended_f1(matches, None, threshold), mended_ap50(matches, None)
    return [
        Cost(
            kind=kind,
            count=int(counts[kind]),
            f1=mended_f1(matches, kind, threshold) - f1,
            ap50=mended_ap50(matches, kind) - ap50,
        )
        for kind in ERRORS
    ]


def errors_by_image(matches: Matches, threshold: float) -> np.ndarray:
    """Return (images, outcomes): how many detections have each `Outcome`, and the labels missed."""
    counts = np.zeros((len(matches.split), len(Outcome)), np.int64)
    kept = matches.scores >= threshold
    np.add.at(counts, (matches.images[kept], matches.outcomes[kept]), 1)
    missed = matches.label_outcomes(threshold) == Outcome.MISSED
    np.add.at(counts, (matches.split.box_images[missed], Outcome.MISSED), 1)
    return counts


def worst_images(counts: np.ndarray, most: int) -> list[int]:
    """Return up to `most` images with errors, given `errors_by_image`.

    The number of errors is weighted by their share, so that a crowded image which is nearly right
    comes after a plain one which is all wrong.
    """
    errors = counts[:, list(ERRORS)].sum(axis=1)
    badness = errors**2 / np.maximum(errors + counts[:, Outcome.RIGHT], 1)
    order = np.argsort(-badness, kind="stable")[:most]
    return order[errors[order] > 0].tolist()


def confusion(matches: Matches, threshold: float) -> np.ndarray:
    """Return the confusion matrix's filled cells as (K, 3): labelled class, found class, count.

    Each label counts once, and so does each detection. Either class may be `NOTHING`.
    """
    kept = matches.scores >= threshold
    right = matches.best_detections(kept & (matches.outcomes == Outcome.RIGHT))
    confused = matches.best_detections(kept & (matches.outcomes == Outcome.WRONG_CLASS))
    asked = ~matches.split.crowd
    partners = np.where(right >= 0, right, confused)[asked]
    spare = kept & (matches.outcomes != Outcome.IGNORED)
    spare[partners[partners >= 0]] = False
    labelled = np.concatenate([matches.truth[asked], np.full(spare.sum(), NOTHING)])
    labels = np.append(matches.labels, NOTHING)  # So that the partner -1 gives NOTHING.
    found = np.concatenate([labels[partners], matches.labels[spare]])
    pairs, counts = np.unique(np.column_stack([labelled, found]), axis=0, return_counts=True)
    return np.column_stack([pairs, counts])


def mended_f1(matches: Matches, kind: Outcome | None, threshold: float) -> float:
    """Return F1 at `threshold`, with the errors of `kind` mended."""
    counted, right, _, asked = _mend(matches, kind, threshold)
    return float(2 * right.sum() / max(counted.sum() + asked.sum(), 1))


def mended_ap50(matches: Matches, kind: Outcome | None) -> float:
    """Return COCO's AP50, with the errors of `kind` mended."""
    counted, right, labels, asked = _mend(matches, kind, -np.inf)
    totals = np.bincount(matches.truth[asked], minlength=len(matches.classes))
    order = np.lexsort((-matches.scores[counted], labels[counted]))
    right = right[counted][order]
    starts = np.searchsorted(labels[counted][order], np.arange(len(totals) + 1))
    precisions = []
    # A class whose labels were all missed stays in the mean, and has nothing left to get wrong.
    for label in np.unique(matches.truth[~matches.split.crowd]):
        hits = np.cumsum(right[starts[label] : starts[label + 1]])
        precision = np.append(hits / np.arange(1, len(hits) + 1), 0)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        if totals[label]:
            precisions.append(envelope[np.searchsorted(hits / totals[label], RECALLS)].mean())
        else:
            precisions.append(1.0)
    return float(np.mean(precisions)) if precisions else 0.0


def _mend(
    matches: Matches, kind: Outcome | None, threshold: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return which detections count, which are right, their classes, and which labels count."""
    kept = matches.scores >= threshold
    counted = kept & (matches.outcomes != Outcome.IGNORED)
    right = kept & (matches.outcomes == Outcome.RIGHT)
    labels, asked = matches.labels.copy(), ~matches.split.crowd
    if kind == Outcome.MISSED:
        asked &= matches.label_outcomes(threshold) != Outcome.MISSED
    elif kind is not None:
        faulty = kept & (matches.outcomes == kind)
        best = matches.best_detections(faulty)
        mended = best[(best >= 0) & (matches.best_detections(right) < 0)]
        counted &= ~faulty
        counted[mended] = right[mended] = True
        labels[mended] = matches.truth[matches.targets[mended]]
    return counted, right, labels, asked
