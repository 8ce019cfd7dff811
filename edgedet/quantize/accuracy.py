"""What quantizing costs in accuracy, measured through the real runtime."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from onnx import ModelProto

from edgedet.analysis.metrics import evaluate_detections
from edgedet.boxes import pairwise_iou
from edgedet.detections import Detections
from edgedet.detector import Detector
from edgedet.graph.nodes import with_spec
from edgedet.quantize.samples import Samples, read_all
from edgedet.spec import ModelSpec, Precision
from edgedet.terminal import progress_bar

_CONFIDENT = 0.3  # The score from which one model's box must be found by the other.
_LOWEST_USEFUL_AP = 5.0  # Below this the labels cannot show a loss.
_MOST_SCORE_SHIFT = 0.03
_COMPARED = 500  # The most boxes of one image that need a partner.
_RUNS = 8  # Of neighbouring images, which may be near copies, for the standard error.
_OWN_ERROR = 0.2  # 1 - IoU of a typical detector's box with the true one.

Measure = Literal["AP", "AR@100", "agreement"]


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """`fp32` and `int8` are in points, of 100."""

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
        """AP does not see scores that all sink together, but a user's threshold does."""
        return self.drop <= max_drop and self.score_shift <= max(_MOST_SCORE_SHIFT, max_drop / 10)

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


class Judge:
    """Compares graphs with the FP32 one on the guard's images: by AP, or else by agreement."""

    def __init__(
        self, baseline: ModelProto, spec: ModelSpec, samples: Samples, scratch: Path
    ) -> None:
        self._spec, self._files, self._file = spec, samples.guard, scratch / "trial.onnx"
        self._labels = samples.labels
        self._expected = self._detect(baseline, "fp32")
        self._fp32 = self._scores(self._expected) if self._labels else np.zeros(1)
        if self._labels and self._fp32[0] < _LOWEST_USEFUL_AP:
            self._labels = None
            self._expected = self._detect(baseline, "fp32")

    def __call__(self, model: ModelProto) -> Accuracy:
        found = self._detect(model, "int8")
        forth, back = _pairs(self._expected, found), _pairs(found, self._expected)
        # A weak model's best boxes stand in for confident ones.
        floor = min(_CONFIDENT, forth[:, 0].max() / 2) if len(forth) else 1.0
        pairs = np.concatenate([forth[forth[:, 0] >= floor], back[back[:, 0] >= floor]])
        accuracy = Accuracy(
            measure="agreement",
            fp32=100.0,
            int8=100 - 100 * _mean(_cost(pairs[:, 2])),
            score_shift=_mean(np.abs(pairs[:, 0] - pairs[:, 1])),
            boxes=len(pairs),
            images=len(found),
        )
        if self._labels is None:
            return accuracy
        scores = self._scores(found)
        drops = (self._fp32 - scores)[1:]
        error = np.sqrt((len(drops) - 1) * drops.var()) if len(drops) else 0  # The jackknife's.
        return replace(
            accuracy,
            measure=self._measure,
            fp32=float(self._fp32[0]),
            int8=float(scores[0]),
            error=float(error),
        )

    @property
    def _measure(self) -> Measure:
        return "AR@100" if self._spec.family == "RPN" else "AP"

    def _detect(self, model: ModelProto, precision: Precision) -> list[Detections]:
        spec = replace(self._spec, precision=precision)
        if self._labels is None:
            # Which of two near-equal boxes survives NMS is chance, and costs no accuracy.
            rules = replace(spec.decode.selection, iou_thr=1.0, max_per_img=2 * _COMPARED)
            spec = replace(spec, decode=replace(spec.decode, selection=rules))
        self._file.write_bytes(with_spec(copy(model), spec).SerializeToString())
        with Detector(self._file) as detector, progress_bar() as bar:
            images = bar.track(
                read_all(self._files), len(self._files), description="Measuring accuracy"
            )
            return detector.batch(images)

    def _scores(self, found: Sequence[Detections]) -> np.ndarray:
        """Return the score on all the images, and then without each run of them in turn."""
        assert self._labels is not None
        rows, scores = np.arange(len(found)), []
        for left_out in (rows[:0], *np.array_split(rows, min(_RUNS, len(rows)))):
            if len(kept := np.delete(rows, left_out)):
                subset = self._labels.subset(kept), [found[row] for row in kept.tolist()]
                metrics = evaluate_detections(*subset, proposals=self._measure != "AP")
                scores.append(metrics.summary[self._measure])
        return 100 * np.array(scores)


def _cost(iou: np.ndarray) -> np.ndarray:
    """Return the share of a box's AP that is lost, if it moves to this IoU with itself.

    The move is independent of the model's own error, so the two add as squares. AP's thresholds
    span half the range of IoU, so each step of error costs twice as much AP.
    """
    return np.minimum(2 * (np.hypot(_OWN_ERROR, 1 - iou) - _OWN_ERROR), 1)


def _pairs(expected: Sequence[Detections], found: Sequence[Detections]) -> np.ndarray:
    return np.concatenate([_pair(*both)[:_COMPARED] for both in zip(expected, found, strict=True)])


def _pair(expected: Detections, found: Detections) -> np.ndarray:
    """Return each expected box's score, and the score and IoU of the nearest found box."""
    if not len(found) or not len(expected):
        return np.pad(expected.scores[:, None], ((0, 0), (0, 2)))
    alike = expected.labels[:, None] == found.labels
    overlaps = pairwise_iou(expected.boxes, found.boxes) * alike
    fit = overlaps - np.abs(expected.scores[:, None] - found.scores)
    best = np.where(overlaps >= 0.5, fit, -1).argmax(1)
    iou = overlaps[np.arange(len(best)), best]
    return np.stack([expected.scores, found.scores[best] * (iou >= 0.5), iou], 1)


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else 0.0
