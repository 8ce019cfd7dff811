"""What quantizing costs in accuracy, measured through the real runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from onnx import ModelProto

from edgedet.analysis.metrics import evaluate_detections
from edgedet.boxes import pairwise_iou
from edgedet.detections import Detections
from edgedet.detector import Detector
from edgedet.graph.edit import copy_model
from edgedet.graph.nodes import with_spec
from edgedet.quantize.samples import Samples, read_all
from edgedet.spec import ModelSpec, Precision
from edgedet.terminal import progress_bar

_CONFIDENT = 0.3  # The score from which one model's box must be found by the other.
_LOWEST_USEFUL_AP = 5.0  # Below this the labels cannot show a loss.
_MOST_SCORE_SHIFT = 0.03  # Allowed under any budget.
_SHIFT_PER_POINT = 0.1  # A large budget allows this much score shift for each of its points.
_SAME_OBJECT = 0.5  # The IoU from which two boxes of one class are partners.
_COMPARED = 500  # The most boxes of one image that need a partner.
# The standard error leaves out blocks of neighbouring images, as those may be near copies.
_JACKKNIFE_BLOCKS = 8
_OWN_ERROR = 0.2  # 1 - IoU of a typical detector's box with the true one.

Measure = Literal["AP", "AR@100", "agreement"]


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """A model's score before and after quantizing. `fp32` and `int8` are in points, of 100."""

    measure: Measure
    fp32: float
    int8: float
    error: float = 0.0  # The standard error of their difference.
    score_shift: float  # The mean change in the scores of either model's confident boxes.
    boxes: int  # How many of those there were.
    images: int

    @property
    def drop(self) -> float:
        return self.fp32 - self.int8

    def meets(self, max_drop: float) -> bool:
        """Whether the drop is within a budget, in points, and the scores have stayed in place.

        AP does not see scores that all sink together, but a user's threshold does.
        """
        allowed_shift = max(_MOST_SCORE_SHIFT, max_drop * _SHIFT_PER_POINT)
        return self.drop <= max_drop and self.score_shift <= allowed_shift

    def __str__(self) -> str:
        if not self.boxes and self.measure == "agreement":
            return f"FP32 finds nothing in {self.images} images, so INT8's boxes are NOT checked."
        name = "Agreement with FP32" if self.measure == "agreement" else self.measure
        error = f" +/- {self.error:.2f}" if self.error else ""
        return (
            f"{name} on {self.images} images held out: {self.fp32:.2f} in FP32, "
            f"{self.int8:.2f} in INT8 (drop {self.drop:.2f}{error}). "
            f"Scores moved by {self.score_shift:.3f} on average."
        )


class AccuracyMeter:
    """Compares graphs with the FP32 one on the guard's images: by AP, or else by agreement.

    Args:
        baseline: The FP32 graph, of batch 1, that `spec` describes.
        scratch: A folder for the file of each graph that is tried.
    """

    def __init__(
        self, baseline: ModelProto, spec: ModelSpec, samples: Samples, scratch: Path
    ) -> None:
        self._spec, self._images, self._trial_file = spec, samples.guard, scratch / "trial.onnx"
        self._labels = samples.labels
        self._expected = self._detect(baseline, "fp32")
        if self._labels:
            self._fp32, self._fp32_jackknife = self._score(self._expected)
            if self._fp32 < _LOWEST_USEFUL_AP:
                self._labels = None
                self._expected = self._detect(baseline, "fp32")  # Agreement takes more boxes.

    def measure(self, model: ModelProto) -> Accuracy:
        """Return the accuracy of an INT8 form of the baseline."""
        found = self._detect(model, "int8")
        agreement = _agreement(self._expected, found)
        if self._labels is None:
            return agreement
        int8, int8_jackknife = self._score(found)
        drops = self._fp32_jackknife - int8_jackknife
        error = float(np.sqrt((len(drops) - 1) * drops.var())) if len(drops) else 0.0
        return replace(agreement, measure=self._metric, fp32=self._fp32, int8=int8, error=error)

    @property
    def _metric(self) -> Measure:
        return "AR@100" if self._spec.family == "RPN" else "AP"

    def _detect(self, model: ModelProto, precision: Precision) -> list[Detections]:
        spec = replace(self._spec, precision=precision)
        if self._labels is None:
            # Which of two near-equal boxes or classes survives is chance, and costs no accuracy.
            rules = replace(spec.decode.selection, iou_thr=1.0, best_class_only=False)
            rules = replace(rules, max_per_img=2 * _COMPARED)
            spec = replace(spec, decode=replace(spec.decode, selection=rules))
        self._trial_file.write_bytes(with_spec(copy_model(model), spec).SerializeToString())
        # Always this back end, so that a table does not depend on which extras are installed.
        with (
            Detector(self._trial_file, backend="onnxruntime", exact_int8=True) as detector,
            progress_bar() as bar,
        ):
            images, count = read_all(self._images), len(self._images)
            return detector.batch(bar.track(images, count, description="Measuring accuracy"))

    def _score(self, found: Sequence[Detections]) -> tuple[float, np.ndarray]:
        """Return the points on all the images, and the points without each block of them."""
        rows = np.arange(len(found))
        blocks = np.array_split(rows, min(_JACKKNIFE_BLOCKS, len(rows))) if len(rows) > 1 else []
        jackknife = [self._points(found, np.delete(rows, block)) for block in blocks]
        return self._points(found, rows), np.array(jackknife)

    def _points(self, found: Sequence[Detections], rows: np.ndarray) -> float:
        assert self._labels is not None
        labels, detections = self._labels.subset(rows), [found[row] for row in rows.tolist()]
        metrics = evaluate_detections(labels, detections, proposals=self._metric != "AP")
        return 100 * float(metrics.summary[self._metric])


def _agreement(expected: Sequence[Detections], found: Sequence[Detections]) -> Accuracy:
    """Judge by how well each model's confident boxes are matched by the other's."""
    from_fp32, from_int8 = _match_all(expected, found), _match_all(found, expected)
    # A weak model's best boxes stand in for confident ones.
    confident = min(_CONFIDENT, from_fp32[:, 0].max() / 2) if len(from_fp32) else 1.0
    matches = np.concatenate([from_fp32, from_int8])
    scores, partner_scores, ious = matches[matches[:, 0] >= confident].T
    return Accuracy(
        measure="agreement",
        fp32=100.0,
        int8=100 - 100 * _mean(_share_of_ap_lost(ious)),
        score_shift=_mean(np.abs(scores - partner_scores)),
        boxes=len(scores),
        images=len(found),
    )


def _share_of_ap_lost(iou: np.ndarray) -> np.ndarray:
    """Return the share of a box's AP that is lost, if it moves to this IoU with itself.

    The move is independent of the model's own error, so the two add as squares. AP's thresholds
    span half the range of IoU, so each step of error costs twice as much AP.
    """
    added_error = np.hypot(_OWN_ERROR, 1 - iou) - _OWN_ERROR
    return np.minimum(2 * added_error, 1)


def _match_all(ours: Sequence[Detections], theirs: Sequence[Detections]) -> np.ndarray:
    """Join the rows of `_match` for the best boxes of every image."""
    return np.concatenate([_match(*both)[:_COMPARED] for both in zip(ours, theirs, strict=True)])


def _match(ours: Detections, theirs: Detections) -> np.ndarray:
    """Return (N, 3): each of our boxes' score, its partner's score (or 0), and their IoU."""
    if not len(ours) or not len(theirs):
        nothing = np.zeros_like(ours.scores)
        return np.stack([ours.scores, nothing, nothing], axis=1)
    same_class = ours.labels[:, None] == theirs.labels
    overlaps = pairwise_iou(ours.boxes, theirs.boxes) * same_class
    likeness = overlaps - np.abs(ours.scores[:, None] - theirs.scores)
    partner = np.where(overlaps >= _SAME_OBJECT, likeness, -1).argmax(axis=1)
    iou = overlaps[np.arange(len(partner)), partner]
    partner_scores = np.where(iou >= _SAME_OBJECT, theirs.scores[partner], 0)
    return np.stack([ours.scores, partner_scores, iou], axis=1)


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else 0.0
