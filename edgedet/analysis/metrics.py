"""COCO metrics of detections against a split's boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from edgedet.analysis.scoring.matching import Matches, match_split, xywh
from edgedet.analysis.scoring.threshold import OperatingPoint, best_f1
from edgedet.data.dataset import Split
from edgedet.detections import Detections
from edgedet.errors import EdgedetError

FORMAT = 1
UNDEFINED = -1.0  # A metric with no boxes to measure it on, as in pycocotools.
RECALLS = np.linspace(0, 1, 101)

_IOU50, _IOU75 = 0, 5  # Among the IoU thresholds 0.50, 0.55, ..., 0.95.
_SIZES = {"s": 1, "m": 2, "l": 3}  # Indices of COCO's area ranges.
_ANY_SIZE = 0
_USUAL_THRESHOLD = 0.3  # For a model that has no best one, as none of its boxes is right.


@dataclass(frozen=True, eq=False)
class Metrics:
    """Values are from 0 to 1, or `UNDEFINED`. Classes with no boxes to find are left out."""

    summary: dict[str, float]
    per_class: dict[str, dict[str, float]]  # Class name: its boxes, AP, AP50, AP75 and AR@100.
    curves: dict[str, np.ndarray]  # Class name: (10, 101) precision, by IoU and at `RECALLS`.
    proposals: bool
    split: Split = field(repr=False)
    detections: Sequence[Detections] = field(repr=False)

    @cached_property
    def matches(self) -> Matches:
        """Each detection's label and outcome at IoU 0.5."""
        return match_split(self.split, self.detections, any_class=self.proposals)

    @cached_property
    def best_f1(self) -> OperatingPoint | None:
        """The best score threshold at IoU 0.5, or None if no detection is right."""
        return best_f1(self.matches)

    @cached_property
    def best_threshold(self) -> float | None:
        """What a trained model carries: near the best F1, the threshold with the truest count."""
        point = best_f1(self.matches, true_count=True)
        return round(point.threshold, 3) if point else None

    @property
    def shown_threshold(self) -> float:
        """The score from which pictures show a box, and the report counts it."""
        return self.best_f1.threshold if self.best_f1 else _USUAL_THRESHOLD

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            **self.summary,
            "images": len(self.split),
            "best_f1": self.best_f1 and asdict(self.best_f1),
            "best_threshold": self.best_threshold,
            "per_class": self.per_class,
        }


def evaluate_detections(
    split: Split, detections: Sequence[Detections], *, proposals: bool = False
) -> Metrics:
    """Return COCO's metrics of a model's detections on a split.

    Args:
        split: Loaded with the model's classes.
        detections: One for each image of `split`, in order, with boxes in its pixels.
        proposals: Disregard classes, and measure recall at up to 1,000 boxes.

    Raises:
        EdgedetError: The counts or classes differ, or a box or score is not finite.
    """
    _check(split, detections, proposals)
    # The most detections of an image that count.
    limits = [100, 300, 1000] if proposals else [1, 10, 100]
    at_100 = limits.index(100)
    crowded = not proposals and _most_of_one_class(split) > 100
    if crowded:  # COCO's limit would cap even a perfect detector's AP, so all its boxes count.
        limits.append(max(101, *map(len, detections)))
    labels = np.unique(split.labels).tolist()
    precision, recall = _accumulate(split, detections, labels, limits, proposals)
    precision = precision[..., -1 if crowded else at_100]
    summary = _average_precisions(precision[..., _ANY_SIZE])
    summary |= {f"AP{size}": _mean(precision[..., area]) for size, area in _SIZES.items()}
    summary |= {
        f"AR@{limit}": _mean(recall[..., _ANY_SIZE, at]) for at, limit in enumerate(limits[:3])
    }
    summary |= {f"AR{size}": _mean(recall[..., area, -1]) for size, area in _SIZES.items()}
    if proposals:
        summary["recall50@100"] = _mean(recall[_IOU50, :, _ANY_SIZE, at_100])
    counts = np.bincount(split.labels[~split.crowd], minlength=len(split.classes))
    groups = [(split.classes[label], int(counts[label])) for label in labels]
    if proposals:
        groups = [("object", int(counts.sum()))]
    per_class, curves = {}, {}
    for at, (name, count) in enumerate(groups):
        if count:
            curves[name] = precision[:, :, at, _ANY_SIZE].copy()
            scores = _average_precisions(curves[name])
            per_class[name] = {
                "boxes": count,
                **scores,
                "AR@100": _mean(recall[:, at, _ANY_SIZE, at_100]),
            }
    return Metrics(summary, per_class, curves, proposals, split, tuple(detections))


def coco_results(split: Split, detections: Sequence[Detections]) -> list[dict[str, Any]]:
    """Return COCO's results format, with the data's own ids. Classes it lacks are left out."""
    _check(split, detections, proposals=False)
    return [
        {"image_id": image_id, "category_id": category, "bbox": bbox, "score": score}
        for image_id, found in zip(split.image_ids.tolist(), detections, strict=True)
        for bbox, score, label in _rows(found)
        if (category := split.category_ids[label]) is not None
    ]


def metrics_table(metrics: Metrics) -> Group:
    """Return the summary, the classes and the best score threshold, for a rich console."""
    parts: list[Table | Text] = []
    precisions = {key: value for key, value in metrics.summary.items() if key.startswith("AP")}
    recalls = {key: value for key, value in metrics.summary.items() if key not in precisions}
    for values in (precisions, recalls):
        parts.append(_table(list(values), [list(map(_cell, values.values()))]))
    if not metrics.proposals and metrics.per_class:
        rows = [[name, *map(_cell, row.values())] for name, row in metrics.per_class.items()]
        parts.append(_table(["class", *next(iter(metrics.per_class.values()))], rows))
    if best := metrics.best_f1:
        parts.append(
            Text(
                f"Best F1 {best.f1:.3f} at score threshold {best.threshold:.3f}: "
                f"precision {best.precision:.3f}, recall {best.recall:.3f} (IoU 0.5).\n"
                f"Best threshold for counting: {metrics.best_threshold:.3f}."
            )
        )
    return Group(*parts)


def _check(split: Split, detections: Sequence[Detections], proposals: bool) -> None:
    if len(detections) != len(split):
        raise EdgedetError(
            f"Got detections for {len(detections)} images, but the split has {len(split)}. "
            "Give one result for each image, in order."
        )
    for index, found in enumerate(detections):
        if not proposals and tuple(found.classes) != split.classes:
            raise EdgedetError(
                "The model's classes are not those of the split. "
                "Load the split with classes= set to the model's."
            )
        if not (np.isfinite(found.boxes).all() and np.isfinite(found.scores).all()):
            raise EdgedetError(
                f"The model gave a box or score that is not finite for {split[index].path}. "
                "Check its weights, and try it in FP32."
            )


def _most_of_one_class(split: Split) -> int:
    """Return the most objects of one class that an image has."""
    pairs = (split.box_images * len(split.classes) + split.labels)[~split.crowd]
    return int(np.unique(pairs, return_counts=True)[1].max(initial=0))


def _rows(found: Detections) -> zip[tuple[list[float], float, int]]:
    boxes = xywh(found.boxes).tolist()
    return zip(boxes, found.scores.tolist(), found.labels.tolist(), strict=True)


def _accumulate(
    split: Split,
    detections: Sequence[Detections],
    labels: list[int],
    limits: list[int],
    proposals: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return precision by (IoU, recall, class, area, limit), and recall by all but recall."""
    if not labels:
        return np.full((10, 101, 1, 4, 3), UNDEFINED), np.full((10, 1, 4, 3), UNDEFINED)
    # Equal scores are taken in the order of image ids, so these ranks keep that order.
    ranks = np.argsort(np.argsort(split.image_ids, kind="stable"))
    truth_images = ranks[split.box_images]
    found_images = np.repeat(ranks, [len(found) for found in detections])
    boxes = np.concatenate([found.boxes for found in detections])
    scores = np.concatenate([found.scores for found in detections])
    found_labels = np.concatenate([found.labels for found in detections])
    if proposals:
        found_labels[:] = labels[0]
    # The evaluator takes a kilobyte for each pair of an image and a class, even an empty one. So
    # it gets one class at a time, with only the images in which that is labelled or found.
    precisions, recalls = [], []
    for group in [labels] if proposals else [[label] for label in labels]:
        rows = np.flatnonzero(np.isin(split.labels, group))
        columns = (truth_images[rows], split.labels[rows], split.truth[rows])
        truth = [
            {"image_id": image, "category_id": k, "bbox": bbox, "area": area, "iscrowd": int(crowd)}
            for image, k, (*bbox, area, crowd) in zip(*(c.tolist() for c in columns), strict=True)
        ]
        rows = np.flatnonzero(found_labels == group[0])
        columns = (found_images[rows], xywh(boxes[rows]), scores[rows])
        found = [
            {
                "image_id": image,
                "category_id": group[0],
                "bbox": bbox,
                "area": bbox[2] * bbox[3],
                "score": score,
            }
            for image, bbox, score in zip(*(c.tolist() for c in columns), strict=True)
        ]
        images = sorted({annotation["image_id"] for annotation in truth + found})
        evaluator = COCOeval_faster(
            _coco(truth, images, group), _coco(found, images, group), "bbox"
        )
        evaluator.params.maxDets, evaluator.params.useCats = limits, int(not proposals)
        evaluator.evaluate()
        evaluator.accumulate()
        precisions.append(evaluator.eval["precision"])
        recalls.append(evaluator.eval["recall"])
    return np.concatenate(precisions, axis=2), np.concatenate(recalls, axis=1)


def _coco(annotations: list[Any], images: list[int], labels: list[int]) -> COCO:
    for count, annotation in enumerate(annotations, 1):  # An id of 0 would mean "unmatched".
        annotation["id"] = count
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in images],
        "categories": [{"id": label} for label in labels],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _average_precisions(precision: np.ndarray) -> dict[str, float]:
    at_50, at_75 = precision[_IOU50], precision[_IOU75]
    return {"AP": _mean(precision), "AP50": _mean(at_50), "AP75": _mean(at_75)}


def _mean(values: np.ndarray) -> float:
    defined = values[values > UNDEFINED]
    return float(defined.mean()) if defined.size else UNDEFINED


def _cell(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value == UNDEFINED else f"{value:.3f}"


def _table(headers: list[str], rows: list[list[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for header in headers:
        table.add_column(header, justify="left" if header == "class" else "right")
    for row in rows:
        table.add_row(*map(Text, row))
    table.add_row()
    return table
