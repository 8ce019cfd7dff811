"""The loss of a head that predicts at every cell: assign, sample, and score its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from edgedet.config.heads import GridSettings
from edgedet.config.objective import RandomSampler, TrainRules
from edgedet.models import boxes
from edgedet.models.anchors import AnchorGrid, anchor_grid
from edgedet.models.assigners import AnchorCandidates, Pairs, build_assigner
from edgedet.models.batch import Targets
from edgedet.models.losses import CLASS_LOSSES, box_loss, normaliser, sigmoid_class_loss
from edgedet.models.samplers import sample
from edgedet.spec import Coder, Level

_MAX_PAIRS = 2**25  # Of anchors and boxes, compared at once. It bounds the assigners' memory.


@dataclass(frozen=True, kw_only=True)
class AnchorTargets:
    """What each anchor should learn."""

    labels: Tensor  # (B, N).
    score: Tensor  # (B, N), of that label: 0 for background.
    used: Tensor  # (B, N): whether the anchor enters the class loss.
    pair_anchor: Tensor  # (B, M): the anchors to regress,
    pair_box: Tensor  # (B, M, 4): their boxes,
    pair_weight: Tensor  # (B, M): and their weights.
    count: Tensor  # (B,): what each image adds to the losses' divisor.


class GridLoss:
    """A class loss and a box loss, on outputs that begin with (B, N, C) logits and (B, N, 4).

    Args:
        coder: How the second output moves the anchors. None if it holds finished boxes.
        decoded: Whether the box loss compares boxes, and not deltas.
    """

    def __init__(
        self,
        settings: GridSettings,
        rules: TrainRules,
        coder: Coder | None = None,
        *,
        decoded: bool = True,
    ) -> None:
        self.settings, self.rules = settings, rules
        self.coder, self.decoded = coder, decoded
        self.assigner = build_assigner(rules.assigner)

    def __call__(
        self, outputs: Sequence[Tensor], levels: tuple[Level, ...], targets: Targets
    ) -> dict[str, Tensor]:
        grid = anchor_grid(levels, outputs[0].device)
        match = self.match(outputs, grid, targets)
        divisor = normaliser(match.count.sum())
        return {
            "loss_cls": self.class_loss(outputs, match) / divisor,
            "loss_bbox": self.box_loss(outputs, grid, match, match.pair_weight) / divisor,
        }

    def class_loss(self, outputs: Sequence[Tensor], match: AnchorTargets) -> Tensor:
        rules = self.settings.loss_cls
        return sigmoid_class_loss(rules, outputs[0], match.labels, match.score, match.used)

    def box_loss(
        self, outputs: Sequence[Tensor], grid: AnchorGrid, match: AnchorTargets, weight: Tensor
    ) -> Tensor:
        return box_loss(
            self.settings.loss_bbox,
            self.coder,
            decoded=self.decoded,
            anchors=grid.boxes[match.pair_anchor],
            deltas=boxes.pick(outputs[1], match.pair_anchor),
            truth=match.pair_box,
            weight=weight,
        )

    @torch.no_grad()
    def match(self, outputs: Sequence[Tensor], grid: AnchorGrid, targets: Targets) -> AnchorTargets:
        """Assign and sample, for as many images at a time as memory allows."""
        step = max(_MAX_PAIRS // (targets.boxes.shape[1] * len(grid.boxes)), 1)
        parts = []
        for start in range(0, len(targets.seeds), step):
            images = slice(start, start + step)
            some = targets[images]
            candidates = AnchorCandidates(
                grid=grid,
                usable=grid.usable(some.sizes, some.padded, self.rules.allowed_border),
                logits=outputs[0][images],
                regression=outputs[1][images],
                coder=self.coder,
            )
            parts.append(vars(self._targets(candidates, some)))
        return AnchorTargets(
            **{name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        )

    def _targets(self, candidates: AnchorCandidates, targets: Targets) -> AnchorTargets:
        assignment = self.assigner(candidates, targets)
        positive, negative = sample(self.rules.sampler, assignment.matched, targets.seeds)
        box = assignment.matched.clamp(min=0)
        if assignment.quality is None:
            weight, count = positive.float(), positive.sum(1).clamp(min=1).float()
        else:
            weight = assignment.quality * positive
            count = weight.sum(1)
        if isinstance(self.rules.sampler, RandomSampler):
            count = count + negative.sum(1).clamp(min=1)

        if not CLASS_LOSSES[self.settings.loss_cls.type].learns_quality:
            score = positive.float()
        elif assignment.quality is None:
            score = boxes.iou(candidates.predicted, boxes.pick(targets.boxes, box)) * positive
        else:
            score = weight

        every_anchor = torch.arange(box.shape[1], device=box.device).expand_as(box)
        pairs = assignment.pairs or Pairs(anchor=every_anchor, box=box, weight=weight)
        return AnchorTargets(
            labels=targets.labels.gather(1, box),
            score=score,
            used=positive | negative,
            pair_anchor=pairs.anchor,
            pair_box=boxes.pick(targets.boxes, pairs.box),
            pair_weight=pairs.weight.float(),
            count=count,
        )
