"""One ranking of likely label mistakes: wrong classes, missing labels and bad boxes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edgedet.analysis.report.class_check import check_classes
from edgedet.analysis.report.odds import fit_choice, logit, suspicion
from edgedet.analysis.scoring.matching import MATCH_IOU, NO_LABEL, Matches, Outcome, overlaps
from edgedet.boxes import nms

KINDS = ("wrong_class", "missing_label", "bad_box")
WRONG_CLASS, MISSING_LABEL, BAD_BOX = range(len(KINDS))

_LEAST_MISSING = 0.01  # Below this suspicion a stray detection is not listed. There are millions.
_FIT_DETECTIONS = 100_000
_BAND_LABELS, _MOST_BANDS = 50, 8  # For the usual fit of boxes, by band of scores.
_USUAL_FIT, _USUAL_SPREAD = 1.7, 0.4  # As logit(IoU), assumed where there are few labels.
_BAD_FIT, _BAD_SPREAD = -0.2, 0.5  # The same for a box that was drawn badly: IoU near 0.45.
_PSEUDO_LABELS = 5


@dataclass(frozen=True, eq=False)
class Suspects:
    """S suspects, likeliest first: each label once, and the detections that may lack one."""

    kinds: np.ndarray  # (S,) indices into `KINDS`.
    chances: np.ndarray  # (S,) from 0 to 1.
    images: np.ndarray  # (S,) indices into the split.
    labels: np.ndarray  # (S,) rows of the split's labels, or `NO_LABEL`.
    classes: np.ndarray  # (S,) the class that the object seems to have.
    detections: np.ndarray  # (S,) rows of the matches with a better box, or -1.

    def __len__(self) -> int:
        return len(self.kinds)


def rank_suspects(matches: Matches) -> Suspects:
    """Rank the likely mistakes in a split's labels. Crowd and ignore regions are never suspects."""
    class_chances, suggestions = check_classes(matches)
    box_chances, better_boxes = _check_boxes(matches)
    labels = np.flatnonzero(~matches.split.crowd)
    bad_box = (box_chances >= class_chances)[labels]
    strays, stray_chances = _find_unlabelled(matches, better_boxes[box_chances >= 0.5])
    columns = {
        "kinds": (np.where(bad_box, BAD_BOX, WRONG_CLASS), np.full(len(strays), MISSING_LABEL)),
        "chances": (np.maximum(class_chances, box_chances)[labels], stray_chances),
        "images": (matches.split.box_images[labels], matches.images[strays]),
        "labels": (labels, np.full(len(strays), NO_LABEL)),
        "classes": (
            np.where(bad_box, matches.truth[labels], suggestions[labels]),
            matches.labels[strays],
        ),
        "detections": (np.where(bad_box, better_boxes[labels], -1), strays),
    }
    joined = {name: np.concatenate(parts) for name, parts in columns.items()}
    order = np.argsort(-joined["chances"], kind="stable")
    return Suspects(**{name: column[order] for name, column in joined.items()})


def _check_boxes(matches: Matches) -> tuple[np.ndarray, np.ndarray]:
    """Return (M,) each: the chance that a label's box is bad, and the model's box for it, or -1.

    A box is suspect if it fits much worse than the model's boxes of a like score usually do.
    """
    best = matches.best_detections(np.isin(matches.outcomes, [Outcome.RIGHT, Outcome.BADLY_PLACED]))
    right = matches.best_detections(matches.outcomes == Outcome.RIGHT)
    # A box that the model itself matches is not made bad by a second, larger or smaller, detection.
    best = np.where(right >= 0, right, best)
    chances = np.zeros(len(best))
    labels = np.flatnonzero(best >= 0)
    labels = labels[np.argsort(matches.scores[best[labels]], kind="stable")]
    for band in np.array_split(labels, np.clip(len(labels) // _BAND_LABELS, 1, _MOST_BANDS)):
        fits = logit(matches.ious[best[band]])
        usual = np.median(np.append(fits, [_USUAL_FIT] * _PSEUDO_LABELS))
        deviations = np.append(np.abs(fits - usual), [_USUAL_SPREAD] * _PSEUDO_LABELS)
        spread = max(float(np.median(deviations)), _USUAL_SPREAD)
        # Past either centre the evidence grows no more: a closer fit is no cause for doubt.
        if_bad = _log_density(np.maximum(fits, _BAD_FIT), _BAD_FIT, _BAD_SPREAD)
        if_good = _log_density(np.minimum(fits, usual), usual, spread)
        chances[band] = suspicion(if_bad - if_good)
    # It is a mistake only if the model's box is on a real object.
    chances[labels] *= matches.scores[best[labels]].clip(0, 1)
    return chances, best


def _log_density(values: np.ndarray, centre: float, spread: float) -> np.ndarray:
    """Of Student's t with 4 degrees of freedom, less a constant. Its tails forgive outliers."""
    return -2.5 * np.log1p(((values - centre) / spread) ** 2 / 4) - np.log(spread)


def _find_unlabelled(matches: Matches, explained: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of detections that may be objects without a label, and the chance of each.

    Args:
        explained: Rows of detections that a bad box already accounts for.
    """
    right = matches.outcomes == Outcome.RIGHT
    stray = matches.outcomes == Outcome.FALSE
    # One that only brushes a label which has its own detection may well be the next object.
    beside = np.flatnonzero(matches.outcomes == Outcome.BADLY_PLACED)
    stray[beside[matches.best_detections(right)[matches.targets[beside]] >= 0]] = True
    stray[explained] = False

    # The odds that a detection of this score is a labelled object, and not a stray one.
    sample = np.flatnonzero(right | stray)
    sample = sample[:: len(sample) // _FIT_DETECTIONS + 1]
    cues = np.zeros((len(sample), 2, 2))
    cues[:, 1, 0], cues[:, 1, 1] = logit(matches.scores[sample]), 1
    slope, offset = fit_choice(cues, right[sample].astype(int), np.array([1.0, 0.0]))
    rows = np.flatnonzero(stray)
    chances = suspicion(slope * logit(matches.scores[rows]) + offset)
    rows, chances = rows[chances >= _LEAST_MISSING], chances[chances >= _LEAST_MISSING]

    listed = np.zeros(len(rows), bool)
    images, starts = np.unique(matches.images[rows], return_index=True)
    for image, places in zip(images, np.split(np.arange(len(rows)), starts[1:]), strict=False):
        listed[places[_new_objects(matches, image, matches.boxes[rows[places]])]] = True
    return rows[listed], chances[listed]


def _new_objects(matches: Matches, image: int, boxes: np.ndarray) -> np.ndarray:
    """Return the indices of `boxes` that are on no label, in no crowd, and on no better box."""
    kept = nms(boxes, np.zeros(len(boxes), int), MATCH_IOU, len(boxes))
    truth = matches.split.truth[matches.rows(image)[0]]
    if not len(truth):
        return kept
    return kept[overlaps(boxes[kept], truth).max(axis=1) < MATCH_IOU]
