"""Class and box losses. They return sums, which their callers divide by a `normaliser`.

A new one is a function and a row in `CLASS_LOSSES` or `BOX_LOSSES`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from edgedet.config.objective import BoxLoss, ClassLoss
from edgedet.models import boxes
from edgedet.spec import Coder


def normaliser(count: Tensor) -> Tensor:
    """Return this process's share of the whole batch's `count`, which is taken as 1 or more.

    Gradients are averaged over processes, so they then equal one process's on the whole batch.
    """
    total = count.detach().float().clone()
    if not dist.is_initialized():
        return total.clamp(min=1)
    dist.all_reduce(total)
    return total.clamp(min=1) / dist.get_world_size()


@dataclass(frozen=True, kw_only=True)
class SigmoidLoss:
    """A loss on each logit by itself, as its two cases. Both work element by element."""

    background: Callable[[ClassLoss, Tensor], Tensor]  # Of logits that should score 0.
    foreground: Callable[[ClassLoss, Tensor, Tensor], Tensor]  # Of logits, and their targets.
    learns_quality: bool = False  # Whether a target is how well the box fits, in place of 1.


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def _focal_background(logits: Tensor, power: float) -> Tensor:
    return F.softplus(logits) * logits.sigmoid().pow(power)


def _focal_foreground(logits: Tensor, target: Tensor, power: float) -> Tensor:
    error = (target - logits.sigmoid()).abs().clamp(min=1e-12)
    return _cross_entropy(logits, target) * error.pow(power)


# A class loss's `type` in a config -> the loss.
CLASS_LOSSES = {
    "CrossEntropyLoss": SigmoidLoss(
        background=lambda rules, logits: F.softplus(logits),
        foreground=lambda rules, logits, target: _cross_entropy(logits, target),
    ),
    "FocalLoss": SigmoidLoss(
        background=lambda rules, logits: (1 - rules.alpha) * _focal_background(logits, rules.gamma),
        foreground=lambda rules, logits, target: (
            rules.alpha * _focal_foreground(logits, target, rules.gamma)
        ),
    ),
    "QualityFocalLoss": SigmoidLoss(
        background=lambda rules, logits: _focal_background(logits, rules.beta),
        foreground=lambda rules, logits, target: _focal_foreground(logits, target, rules.beta),
        learns_quality=True,
    ),
}


def sigmoid_class_loss(
    rules: ClassLoss, logits: Tensor, labels: Tensor, target: Tensor, used: Tensor
) -> Tensor:
    """Return the summed class loss of a batch.

    All entries are first taken as background, and then one for each anchor is put right. That is
    several times less work than a (B, N, C) table of targets.

    Args:
        logits: (B, N, C).
        labels: (B, N) int64, the one class of each anchor that may score above 0.
        target: (B, N), what that class should score: 0 for background.
        used: (B, N) bool, the anchors that count.
    """
    loss, logits = CLASS_LOSSES[rules.type], logits.float()
    own = logits.gather(2, labels[..., None])[..., 0]
    correction = (loss.foreground(rules, own, target) - loss.background(rules, own)) * (target > 0)
    per_anchor = loss.background(rules, logits).sum(2) + correction
    return (per_anchor * used).sum() * rules.loss_weight


def _l1(rules: BoxLoss, a: Tensor, b: Tensor) -> Tensor:
    return F.l1_loss(a, b, reduction="none").sum(-1)


def _smooth_l1(rules: BoxLoss, a: Tensor, b: Tensor) -> Tensor:
    return F.smooth_l1_loss(a, b, reduction="none", beta=rules.beta).sum(-1)


# torchvision's IoU losses make a GPU wait for the host, and its CIoU is not MMDetection's.
def _iou_and_union(a: Tensor, b: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    shared = boxes.intersection(a, b)
    union = (boxes.area(a) + boxes.area(b) - shared).clamp(min=eps)
    return shared / union, union


def _hull(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([a[..., :2].minimum(b[..., :2]), a[..., 2:].maximum(b[..., 2:])], -1)


def _log_iou(rules: BoxLoss, a: Tensor, b: Tensor) -> Tensor:
    iou, _ = _iou_and_union(a, b, rules.eps)
    return -iou.clamp(min=rules.eps).log()


def _giou(rules: BoxLoss, a: Tensor, b: Tensor) -> Tensor:
    iou, union = _iou_and_union(a, b, rules.eps)
    hull_area = boxes.area(_hull(a, b)).clamp(min=rules.eps)
    return 1 - iou + (hull_area - union) / hull_area


def _diou(rules: BoxLoss, a: Tensor, b: Tensor) -> Tensor:
    iou, _ = _iou_and_union(a, b, rules.eps)
    squared_distance = (boxes.centres(a) - boxes.centres(b)).square().sum(-1)
    squared_diagonal = boxes.sides(_hull(a, b)).square().sum(-1)
    return 1 - iou + squared_distance / (squared_diagonal + rules.eps)


def _ciou(rules: BoxLoss, a: Tensor, b: Tensor) -> Tensor:
    def aspect_angle(box: Tensor) -> Tensor:
        width, height = boxes.sides(box).unbind(-1)
        return torch.atan(width / (height + rules.eps))

    iou, _ = _iou_and_union(a, b, rules.eps)
    aspect_error = (2 / math.pi * (aspect_angle(a) - aspect_angle(b))).square()
    weight = (iou > 0.5) * aspect_error / (1 - iou + aspect_error).clamp(min=rules.eps)
    return (_diou(rules, a, b) + weight.detach() * aspect_error).clamp(0, 2)


# A box loss's `type` in a config -> the (B, N) loss of (B, N, 4) predictions and their targets.
BOX_LOSSES: dict[str, Callable[[BoxLoss, Tensor, Tensor], Tensor]] = {
    "L1Loss": _l1,
    "SmoothL1Loss": _smooth_l1,
    "IoULoss": _log_iou,
    "GIoULoss": _giou,
    "DIoULoss": _diou,
    "CIoULoss": _ciou,
}


def box_loss(
    rules: BoxLoss,
    coder: Coder | None,
    *,
    decoded: bool,
    anchors: Tensor,
    deltas: Tensor,
    truth: Tensor,
    weight: Tensor,
) -> Tensor:
    """Return the summed box loss of a batch.

    Args:
        coder: How `deltas` move `anchors`. None if they are finished boxes already.
        decoded: Compare boxes with boxes. If False, compare deltas with deltas.
        anchors, deltas, truth: (B, N, 4).
        weight: (B, N), 0 for the rows that have no box.
    """
    actual, wanted = deltas.float(), truth
    if coder is not None and decoded:
        actual = boxes.decode(coder, anchors, actual)
    elif coder is not None:
        wanted = boxes.encode(coder, anchors, truth)
    return (BOX_LOSSES[rules.type](rules, actual, wanted) * weight).sum() * rules.loss_weight
