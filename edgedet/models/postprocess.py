"""From a head's outputs to boxes, in PyTorch: the reference that every back end must match."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import nms

from edgedet.models import boxes as geometry_ops
from edgedet.models.anchors import anchor_grid
from edgedet.spec import Decode, Selection

Boxes = tuple[Tensor, Tensor, Tensor]  # Boxes (N, 4), scores (N,) and labels (N,), best first.


@torch.no_grad()
def postprocess(decode: Decode, outputs: Sequence[Tensor], geometry: Tensor) -> list[Boxes]:
    """Return each image's detections, in source pixels.

    Args:
        outputs: The batch's `decode.tensors`, in any float type.
        geometry: (B, 4 or 6) float32, each image's `Preprocess.geometry`.
    """
    return [
        _one_image(decode, [output[index].float() for output in outputs], row)
        for index, row in enumerate(geometry)
    ]


def _one_image(decode: Decode, outputs: list[Tensor], geometry: Tensor) -> Boxes:
    rules, classes = decode.selection, decode.num_classes
    index, levels, scores = _candidates(decode, outputs[0])
    rows, labels = index // classes, index % classes
    if decode.centerness:
        scores = scores * outputs[2][rows].sigmoid()

    boxes = outputs[1].reshape(-1, 4)[index if decode.class_deltas else rows]
    if decode.coder is not None:
        from_rois = decode.boxes == "roi_deltas"
        anchors = outputs[2] if from_rois else anchor_grid(decode.levels, geometry.device).boxes
        boxes = geometry_ops.decode(decode.coder, anchors[rows], boxes)
    if len(geometry) > 4:
        boxes = boxes - geometry[[5, 4, 5, 4]]
    scales = geometry[[3, 2, 3, 2]]
    clipped = geometry_ops.clip(boxes, geometry[:2]) / scales
    boxes = clipped if decode.clip == "before_nms" else boxes / scales

    order = scores.argsort(descending=True, stable=True)
    if rules.min_size is not None:
        order = order[(geometry_ops.sides(boxes[order]) > rules.min_size).all(1)]
    if rules.use_nms:
        groups = {"class": labels, "level": levels, "all": torch.zeros_like(labels)}
        order = order[_suppress(boxes[order], groups[rules.nms_group][order], rules.iou_thr)]
    keep = order[: rules.max_per_img]
    return (boxes if decode.clip == "never" else clipped)[keep], scores[keep], labels[keep]


def _candidates(decode: Decode, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rising `row * classes + class` of the pairs that pass, their levels and scores."""
    scores = values.sigmoid() if decode.scores == "logits" else values
    if decode.selection.best_class_only:
        best = values.masked_fill(values.isnan(), -torch.inf).argmax(1, keepdim=True)
        scores = torch.zeros_like(scores).scatter(1, best, scores.gather(1, best))
    if decode.rest_column:
        scores = torch.cat([scores[:, :-1], torch.zeros_like(scores[:, -1:])], dim=1)
    chosen, levels, start = [], [], 0
    for level, level_scores in enumerate(scores.split(decode.level_rows or len(scores))):
        chosen.append(_best(level_scores.flatten(), decode.selection) + start)
        levels.append(torch.full_like(chosen[-1], level))
        start += level_scores.numel()
    index = torch.cat(chosen)
    return index, torch.cat(levels), scores.flatten()[index]


def _best(scores: Tensor, rules: Selection) -> Tensor:
    """Return the indices of a level's candidates, in rising order."""
    index = (scores > rules.score_thr).nonzero()[:, 0]
    if rules.nms_pre is not None and len(index) > rules.nms_pre:
        index = index[scores[index] >= scores[index].topk(rules.nms_pre).values[-1]]
        best = scores[index].argsort(descending=True, stable=True)[: rules.nms_pre]
        index = index[best.sort().values]
    return index


def _suppress(boxes: Tensor, groups: Tensor, iou_thr: float) -> Tensor:
    """Return the rows that survive NMS in their group. The rows are sorted, best first."""
    rank = -torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)  # Breaks ties.
    keep = torch.zeros_like(groups, dtype=torch.bool)
    for group in groups.unique():
        members = (groups == group).nonzero()[:, 0]
        keep[members[nms(boxes[members], rank[members], iou_thr)]] = True
    return keep.nonzero()[:, 0]


def propose(decode: Decode, outputs: Sequence[Tensor], geometry: Tensor) -> tuple[Tensor, Tensor]:
    """Return the number of proposals (B,), and their boxes (B, R, 4) in network pixels.

    The arguments are those of `postprocess`. R is `max_per_img`, and unused rows are zero.
    """
    unscaled = torch.cat([geometry[:, :2], torch.ones_like(geometry[:, 2:])], 1)
    found = [boxes for boxes, _, _ in postprocess(decode, outputs, unscaled)]
    rois = geometry.new_zeros(len(found), decode.selection.max_per_img, 4)
    for row, boxes in zip(rois, found, strict=True):
        row[: len(boxes)] = boxes
    return geometry.new_tensor([len(boxes) for boxes in found], dtype=torch.int32), rois
