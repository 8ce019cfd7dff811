"""How likely it is that each label has the wrong class.

Several cues say what an object is, without a look at its own label. How far to trust each cue is
fitted to the labels themselves, so a weak model's opinion counts for little, and a strong one's
for much.
"""

from __future__ import annotations

import numpy as np

from edgedet.analysis.report.odds import MISTAKE_RATE, fit_choice, posterior, softmax
from edgedet.analysis.scoring.matching import Matches, overlaps

# In the order of `_Cues.of`. With few labels to learn from, only the model's scores count.
_START = np.array([1.0, 3.0, 0.0, 0.0, 0.0, 0.0, 0.0])
_FAINT = 0.01  # The score of a class that the model did not report: below any usual cut-off.
_PSEUDO_LABELS = 2.0  # A class's statistics start as if it had this many average labels.
_FIT_CELLS = 500_000  # Labels times classes. A few weights need no more.


def check_classes(matches: Matches) -> tuple[np.ndarray, np.ndarray]:
    """Return (M,) each: the chance that a label's class is wrong, and the likeliest other class."""
    chances, suggestions = np.zeros(len(matches.truth)), matches.truth.copy()
    images = np.unique(matches.split.box_images[~matches.split.crowd])
    if len(matches.classes) < 2 or not len(images):
        return chances, suggestions
    cues = _Cues(matches, images)
    weights = _fit(cues, images)
    for image in images.tolist():
        rows, values = cues.of(image)
        given = matches.truth[rows]
        belief = posterior(softmax(values @ weights), given, MISTAKE_RATE)
        belief[np.arange(len(rows)), given] = 0
        chances[rows], suggestions[rows] = belief.sum(axis=1), belief.argmax(axis=1)
    return chances, suggestions


def _fit(cues: _Cues, images: np.ndarray) -> np.ndarray:
    samples, given, cells = [], [], 0
    for image in np.random.default_rng(0).permutation(images).tolist():
        rows, values = cues.of(image)
        samples.append(values)
        given.append(cues.matches.truth[rows])
        cells += values[..., 0].size
        if cells >= _FIT_CELLS:
            break
    return fit_choice(np.concatenate(samples), np.concatenate(given), _START, MISTAKE_RATE)


class _Cues:
    """The split's statistics, and from them the cues for one image at a time."""

    def __init__(self, matches: Matches, images: np.ndarray) -> None:
        self.matches = matches
        self.asked = asked = ~matches.split.crowd
        self.count = count = len(matches.classes)
        labels = matches.truth[asked]
        self.totals = np.bincount(labels, minlength=count)

        # How often each class is the label, by the class that the model saw there, or by none.
        self.seen = np.full(len(asked), count)
        for image in images.tolist():
            rows, scores = self._scores(image)
            self.seen[rows] = np.where(scores.max(axis=1) > _FAINT, scores.argmax(axis=1), count)
        self.habits = np.zeros((count + 1, count), np.float32)
        np.add.at(self.habits, (self.seen[asked], labels), 1)

        # A box's log size within its image and its log aspect, as a bell curve for each class.
        split = matches.split
        width, height = np.log(np.maximum(split.truth[:, 2:4], 1)).T
        image_area = np.log(split.sizes.prod(axis=1))[split.box_images]
        self.shapes = np.column_stack([(width + height - image_area) / 2, width - height])
        shapes = self.shapes[asked]
        weight = self.totals[:, None] + _PSEUDO_LABELS
        self.means = np.tile(_PSEUDO_LABELS * shapes.mean(axis=0), (count, 1))
        np.add.at(self.means, labels, shapes)
        self.means /= weight
        self.variances = np.tile(_PSEUDO_LABELS * (shapes.var(axis=0) + 0.01), (count, 1))
        np.add.at(self.variances, labels, (shapes - self.means[labels]) ** 2)
        self.variances /= weight

    def of(self, image: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the image's K labels, and (K, classes, 7) cues, each a logarithm."""
        rows, scores = self._scores(image)
        own = np.zeros_like(scores)  # Taken out of each count, so that no label vouches for itself.
        own[np.arange(len(rows)), self.matches.truth[rows]] = 1
        common = _shares(self.totals - own + 0.5)
        habit = _shares(self.habits[self.seen[rows]] - own + _PSEUDO_LABELS * common)

        shapes = self.shapes[rows]
        alike = np.exp(-np.abs(shapes[:, None, 0] - shapes[:, 0]))  # By size, from 0 to 1.
        np.fill_diagonal(alike, 0)
        company = _shares(alike @ own + common / _PSEUDO_LABELS)

        _, found = self.matches.rows(image)
        scene = np.full(self.count, _FAINT, np.float32)
        np.maximum.at(scene, self.matches.labels[found], self.matches.scores[found])

        distances = (shapes[:, None] - self.means) ** 2 / self.variances
        # Heavy tails: an odd shape alone is weak evidence.
        shape = 1 / (1 + distances.sum(axis=2) / 4) ** 3 / np.sqrt(self.variances.prod(axis=1))
        # The two halves of a score's odds: one tells faint from none, the other sure from fair.
        faint, sure = scores + _FAINT, 1 / (1 + _FAINT - scores.clip(max=1))
        cues = np.broadcast_arrays(faint, sure, common, habit, company, scene, shape)
        return rows, np.log(np.stack(cues, axis=-1))

    def _scores(self, image: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the image's labels, and the model's (K, classes) scores for them."""
        matches = self.matches
        label_rows, found = matches.rows(image)
        rows = label_rows.start + np.flatnonzero(self.asked[label_rows])
        scores = np.zeros((len(rows), self.count))
        if found.stop > found.start:
            iou = overlaps(matches.boxes[found], matches.split.truth[rows])
            boxes, labels = np.nonzero(iou > 0)
            fit = iou[boxes, labels]
            # A box speaks for a label as far as it fits, and less if it fits a neighbour better.
            say = fit**2 * (fit / iou.max(axis=1)[boxes]) ** 2
            classes = matches.labels[found][boxes]
            np.maximum.at(scores, (labels, classes), say * matches.scores[found][boxes])
        return rows, scores


def _shares(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(axis=-1, keepdims=True)
