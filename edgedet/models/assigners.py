"""Which anchor or point learns which box, for a whole batch at once and with no wait for the host.

B is the number of images, N of anchors or points, G of boxes and C of classes. A new assigner is
a class and a row in `ASSIGNERS`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from edgedet.config.objective import ClassLoss, MaxIouSettings
from edgedet.config.parts import PartSettings
from edgedet.models import boxes
from edgedet.models.anchors import AnchorGrid
from edgedet.models.batch import Targets
from edgedet.models.losses import CLASS_LOSSES
from edgedet.records import require
from edgedet.spec import Coder

BACKGROUND = -1
IGNORED = -2
INSIDE_MARGIN = 0.01  # Pixels by which ATSS wants an anchor's centre inside a box.
_LEAST_IOU = 1e-7  # Keeps its logarithm finite.
_LARGEST_EXPONENT = 38.0  # Of ten, in float32.


@dataclass(frozen=True, kw_only=True)
class AnchorCandidates:
    """What an assigner chooses from, and what the model now predicts there."""

    grid: AnchorGrid
    usable: Tensor  # (B, N) bool: false in a batch's padding.
    logits: Tensor  # (B, N, C).
    regression: Tensor  # (B, N, 4): deltas, or finished boxes if there is no `coder`.
    coder: Coder | None

    @cached_property
    def predicted(self) -> Tensor:
        """The (B, N, 4) float32 boxes. Only the assigners that read them pay for decoding."""
        if self.coder is None:
            return self.regression.float()
        return boxes.decode(self.coder, self.grid.boxes, self.regression)


class Pairs(NamedTuple):
    """The anchors to regress. Each is (B, M), and an anchor may be in several pairs."""

    anchor: Tensor
    box: Tensor
    weight: Tensor


@dataclass(frozen=True)
class Assignment:
    matched: Tensor  # (B, N) int64: the index of an anchor's box, or BACKGROUND, or IGNORED.
    # (B, N): the score that a matched anchor should learn, which also weights its box loss.
    quality: Tensor | None = None
    pairs: Pairs | None = None  # By default, each matched anchor with its box.


class Assigner(ABC):
    """Built from its `Settings`, and called without gradients on each batch."""

    Settings: ClassVar[type[PartSettings]]
    needs_anchors: ClassVar[bool] = False  # Whether it compares boxes with the anchors' shapes.

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def __call__(self, candidates: AnchorCandidates, targets: Targets) -> Assignment: ...

    def unmatchable(self, best_iou: Tensor, holds_centre: Tensor) -> Tensor:
        """Return which boxes can never get an anchor, for the report before training.

        Args:
            best_iou: (G,), each box's IoU with its best anchor.
            holds_centre: (G,) bool, whether any anchor's centre is inside it.
        """
        return best_iou <= 0


def resolve_by_iou(shortlist: Tensor, overlaps: Tensor, chosen: Tensor, count: int) -> Tensor:
    """Give each of `count` anchors the box of highest IoU that chose it. Inputs are (B, G, K)."""
    table = overlaps.new_full((*overlaps.shape[:2], count), -1)
    best, nearest = table.scatter_(2, shortlist, overlaps.masked_fill(~chosen, -1)).max(1)
    return nearest.masked_fill(best < 0, BACKGROUND)


def _outside_crowds(anchors: Tensor, usable: Tensor, targets: Targets, limit: float) -> Tensor:
    """Return `usable` without the anchors of which a crowd covers more than the share `limit`."""
    if limit <= 0:
        return usable
    covered = boxes.intersection(targets.boxes[:, :, None], anchors[:, None])
    covered = (covered * targets.crowd[..., None]).amax(1)
    return usable & (covered <= limit * boxes.area(anchors))


def assign_max_iou(
    rules: MaxIouSettings, anchors: Tensor, usable: Tensor, targets: Targets
) -> Tensor:
    """Match by IoU thresholds. `anchors` is (B, N, 4) or (1, N, 4), and `usable` is (B, N)."""
    usable = _outside_crowds(anchors, usable, targets, rules.ignore_iof_thr)
    overlaps = boxes.iou(targets.boxes[:, :, None], anchors[:, None])  # (B, G, N)
    overlaps.masked_fill_(~(targets.real[..., None] & usable[:, None]), -1)
    best, nearest = overlaps.max(1)
    matched = torch.where(best < rules.neg_iou_thr, BACKGROUND, IGNORED)
    matched = torch.where(best >= rules.pos_iou_thr, nearest, matched)
    if rules.match_low_quality:
        # Each box also takes its best anchors. Where two boxes want one, the later box wins.
        top = overlaps.amax(2, keepdim=True)
        wanted = (overlaps == top) & (top >= max(rules.min_pos_iou, 0))
        number = torch.arange(1, wanted.shape[1] + 1, dtype=torch.int32, device=wanted.device)
        last = (wanted * number[:, None]).amax(1)
        matched = torch.where(last > 0, last - 1, matched)
    return matched.masked_fill(~usable, IGNORED)


class MaxIouAssigner(Assigner):
    Settings = MaxIouSettings
    needs_anchors = True

    def __call__(self, candidates: AnchorCandidates, targets: Targets) -> Assignment:
        anchors = candidates.grid.boxes[None]
        return Assignment(assign_max_iou(self.settings, anchors, candidates.usable, targets))

    def unmatchable(self, best_iou: Tensor, holds_centre: Tensor) -> Tensor:
        rules = self.settings
        return best_iou < (rules.min_pos_iou if rules.match_low_quality else rules.pos_iou_thr)


@dataclass(frozen=True, kw_only=True)
class AtssAssignerSettings(PartSettings):
    topk: int
    ignore_iof_thr: float = -1.0


class AtssAssigner(Assigner):
    """Of each level's anchors nearest to a box, takes those with an IoU over their mean + std."""

    Settings = AtssAssignerSettings
    needs_anchors = True

    def __call__(self, candidates: AnchorCandidates, targets: Targets) -> Assignment:
        rules, grid, usable = self.settings, candidates.grid, candidates.usable
        usable = _outside_crowds(grid.boxes[None], usable, targets, rules.ignore_iof_thr)
        points, truth = boxes.centres(grid.boxes), targets.boxes[:, :, None]
        distance = (boxes.centres(truth) - points).square().sum(-1)
        distance.masked_fill_(~usable[:, None], torch.inf)
        nearest, start = [], 0
        for level in distance.split(list(grid.counts), 2):
            nearest.append(
                level.topk(min(rules.topk, level.shape[2]), largest=False).indices + start
            )
            start += level.shape[2]
        shortlist = torch.cat(nearest, 2)
        exists = distance.gather(2, shortlist).isfinite()
        overlaps = boxes.iou(truth, grid.boxes[shortlist])
        count = exists.sum(2, keepdim=True)
        mean = (overlaps * exists).sum(2, keepdim=True) / count
        std = (((overlaps - mean).square() * exists).sum(2, keepdim=True) / (count - 1)).sqrt()
        inside = boxes.depth_inside(points[shortlist], truth) > INSIDE_MARGIN
        chosen = exists & inside & (overlaps >= mean + std) & targets.real[..., None]
        matched = resolve_by_iou(shortlist, overlaps, chosen, len(points))
        return Assignment(matched.masked_fill(~usable, IGNORED))

    def unmatchable(self, best_iou: Tensor, holds_centre: Tensor) -> Tensor:
        return ~holds_centre


@dataclass(frozen=True, kw_only=True)
class UniformSettings(PartSettings):
    pos_ignore_thr: float
    neg_ignore_thr: float
    match_times: int = 4
    ignore_iof_thr: float = -1.0


class UniformAssigner(Assigner):
    """YOLOF's matching: each box takes its nearest anchors and its nearest predictions."""

    Settings = UniformSettings
    needs_anchors = True

    def __call__(self, candidates: AnchorCandidates, targets: Targets) -> Assignment:
        rules, usable = self.settings, candidates.usable
        anchors, predicted = candidates.grid.boxes, candidates.predicted

        def nearest(shortlist: Tensor) -> Tensor:
            a, b = (torch.cat([boxes.centres(x), boxes.sides(x)], -1) for x in (shortlist, truth))
            cost = (
                (a[:, :, None] - b[:, None])
                .abs()
                .sum(-1)
                .masked_fill(~usable[..., None], torch.inf)
            )
            return cost.topk(min(rules.match_times, len(anchors)), dim=1, largest=False).indices

        truth, count = targets.boxes, targets.boxes.shape[1]
        anchor = torch.cat([nearest(predicted), nearest(anchors[None])], 2).flatten(1)
        order = torch.arange(anchor.shape[1], device=anchor.device).expand_as(anchor)
        box = order % count
        real = targets.real.gather(1, box)
        good = real & (boxes.iou(anchors[anchor], boxes.pick(truth, box)) >= rules.pos_ignore_thr)

        overlaps = boxes.iou(truth[:, :, None], predicted[:, None]) * targets.real[..., None]
        matched = torch.where(overlaps.amax(1) > rules.neg_ignore_thr, IGNORED, BACKGROUND)
        clear = _outside_crowds(anchors[None], usable, targets, rules.ignore_iof_thr)
        matched = matched.masked_fill(~clear, IGNORED)
        # An anchor in several pairs takes its class from the last.
        last = torch.full_like(matched, -1).scatter_reduce(1, anchor, order.where(real, -1), "amax")
        verdict = box.masked_fill(~good, IGNORED).gather(1, last.clamp(min=0))
        matched = torch.where(last >= 0, verdict, matched).masked_fill(~usable, IGNORED)
        return Assignment(matched, pairs=Pairs(anchor=anchor, box=box, weight=good))

    def unmatchable(self, best_iou: Tensor, holds_centre: Tensor) -> Tensor:
        return best_iou < self.settings.pos_ignore_thr


@dataclass(frozen=True, kw_only=True)
class AlignedSettings(PartSettings):
    topk: int = 13
    alpha: float = 1.0
    beta: float = 6.0


class AlignedAssigner(Assigner):
    """Gives each box the `topk` anchors inside it with the best score**alpha * IoU**beta.

    A box's best anchor learns that box's best IoU as its score, and the others less. So scores
    rank boxes by how well they fit, which is what NMS needs.
    """

    Settings = AlignedSettings

    def __call__(self, candidates: AnchorCandidates, targets: Targets) -> Assignment:
        rules, grid = self.settings, candidates.grid
        logits, predicted = candidates.logits, candidates.predicted
        points, truth = boxes.centres(grid.boxes), targets.boxes[:, :, None]
        # A box thinner than the finest stride could fall between the cells, so widen its reach.
        reach = boxes.sides(truth).clamp(min=1.5 * grid.finest_stride) / 2
        middle = boxes.centres(truth)
        inside = boxes.depth_inside(points, torch.cat([middle - reach, middle + reach], -1)) > 0
        overlaps = boxes.iou(truth, predicted[:, None])
        scores = boxes.pick(logits.float().sigmoid().transpose(1, 2), targets.labels)
        fit = (scores.pow(rules.alpha) * overlaps.pow(rules.beta)).masked_fill_(~inside, -1)
        fit, shortlist = fit.topk(min(rules.topk, len(points)), 2)
        overlaps = overlaps.gather(2, shortlist)
        chosen = (fit >= 0) & targets.real[..., None]
        matched = resolve_by_iou(shortlist, overlaps, chosen, len(points))

        owner = matched.gather(1, shortlist.flatten(1)).view_as(shortlist)
        chosen &= owner == torch.arange(owner.shape[1], device=owner.device)[:, None]
        fit = fit * chosen
        share = fit / fit.amax(2, keepdim=True).clamp(min=1e-30)
        wanted = (share * (overlaps * chosen).amax(2, keepdim=True)).flatten(1)
        quality = wanted.new_zeros(matched.shape).scatter_add_(1, shortlist.flatten(1), wanted)
        crowded = (inside & targets.crowd[..., None]).any(1) & (matched == BACKGROUND)
        return Assignment(matched.masked_fill(crowded, IGNORED), quality=quality)


@dataclass(frozen=True, kw_only=True)
class IouCalculator:
    type: Literal["BboxOverlaps2D"] = "BboxOverlaps2D"


@dataclass(frozen=True, kw_only=True)
class SoftLabelSettings(PartSettings):
    topk: int = 13
    soft_center_radius: float = 3.0  # In strides.
    iou_weight: float = 3.0
    iou_calculator: IouCalculator = IouCalculator()
    ignore_iof_thr: float = -1.0  # edgedet's own: in MMDetection, a crowd is background.

    def __post_init__(self) -> None:
        require(self.topk >= 1, "topk must be 1 or more")


class SoftLabelAssigner(Assigner):
    """RTMDet's matching: each box takes its cheapest points, which learn their IoU as a score.

    It takes as many as its `topk` best IoUs sum to. Any point inside any box may be taken.
    """

    Settings = SoftLabelSettings

    def __call__(self, candidates: AnchorCandidates, targets: Targets) -> Assignment:
        rules, grid, usable = self.settings, candidates.grid, candidates.usable
        truth, real = targets.boxes[:, :, None], targets.real[..., None]
        inside = boxes.depth_inside(boxes.centres(grid.boxes), truth) > 0
        allowed = real & ((inside & real).any(1) & usable)[:, None]  # (B, G, N)
        overlaps = boxes.iou(truth, candidates.predicted[:, None]).masked_fill_(~allowed, 0)
        cost = self._cost(candidates, targets, overlaps).masked_fill_(~allowed, torch.inf)

        most = min(rules.topk, len(grid.boxes))
        wanted = overlaps.topk(most, 2).values.sum(2, keepdim=True).floor().clamp(min=1)
        price, shortlist = cost.topk(most, 2, largest=False)
        chosen = (torch.arange(most, device=cost.device) < wanted) & price.isfinite()
        taken = torch.zeros_like(allowed).scatter_(2, shortlist, chosen)
        claims = taken.sum(1)
        # A point that several boxes take goes to its cheapest box, even one that did not take it.
        box = torch.where(claims > 1, cost.min(1).indices, taken.max(1).indices)
        clear = _outside_crowds(grid.boxes[None], usable, targets, rules.ignore_iof_thr)
        matched = torch.where(claims > 0, box, torch.where(clear, BACKGROUND, IGNORED))
        return Assignment(matched, quality=overlaps.gather(1, box[:, None])[:, 0])

    def _cost(self, candidates: AnchorCandidates, targets: Targets, overlaps: Tensor) -> Tensor:
        """Return (B, G, N): the finite cost of each pair of a box and a point."""
        rules, grid, logits = self.settings, candidates.grid, candidates.logits.float()
        focal, focal_rules = CLASS_LOSSES["QualityFocalLoss"], ClassLoss(beta=2.0)
        # The class loss that the point would have: that of background, but for the box's class.
        background = focal.background(focal_rules, logits)
        own, own_background = (
            boxes.pick(x.transpose(1, 2), targets.labels) for x in (logits, background)
        )
        class_cost = background.sum(2)[:, None] - own_background
        class_cost += focal.foreground(focal_rules, own, overlaps)
        iou_cost = -(overlaps + _LEAST_IOU).log() * rules.iou_weight
        offset = boxes.centres(targets.boxes[:, :, None]) - boxes.centres(grid.boxes)
        beyond = torch.hypot(*offset.unbind(-1)) / grid.strides - rules.soft_center_radius
        return class_cost + iou_cost + 10 ** beyond.clamp(max=_LARGEST_EXPONENT)


# An assigner's `type` in a config -> its class.
ASSIGNERS: dict[str, type[Assigner]] = {
    "MaxIoUAssigner": MaxIouAssigner,
    "ATSSAssigner": AtssAssigner,
    "UniformAssigner": UniformAssigner,
    "DynamicSoftLabelAssigner": SoftLabelAssigner,
    "AlignedAssigner": AlignedAssigner,
}


def build_assigner(settings: PartSettings) -> Assigner:
    return ASSIGNERS[settings.type](settings)
