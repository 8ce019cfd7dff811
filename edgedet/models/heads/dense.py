"""What every anchor head does with its outputs: lay them out, assign, sample and score them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from edgedet.config import objective
from edgedet.config.heads import DenseSettings
from edgedet.config.parts import TestRules
from edgedet.models import assigners, boxes
from edgedet.models.anchors import AnchorGrid, anchor_grid, anchor_levels
from edgedet.models.batch import Targets
from edgedet.models.layers import init_weights
from edgedet.models.losses import box_loss, normaliser, sigmoid_class_loss
from edgedet.models.samplers import sample
from edgedet.spec import Decode, Level, Size

Outputs = tuple[Tensor, ...]

_PRIOR = 0.01  # The score that a new head gives everything, so that background cannot swamp it.
_MAX_PAIRS = 2**25  # Of anchors and boxes, compared at once. It bounds the assigners' memory.


@dataclass(frozen=True, kw_only=True)
class Match:
    """What each anchor should learn. All are (B, N, ...) but the pairs, which are (B, M)."""

    labels: Tensor
    score: Tensor  # Of that label: 0 for background.
    used: Tensor  # Whether the anchor enters the class loss.
    pair_anchor: Tensor  # With the next two: the anchors to regress, their boxes and weights.
    pair_box: Tensor
    pair_weight: Tensor
    count: Tensor  # (B,): what each image adds to the losses' divisor.


class DenseHead(nn.Module):
    """A subclass gives `Settings`, builds its layers and defines `level`."""

    Settings: ClassVar[type[DenseSettings]]
    classifier_name: str | None = None  # Of the layer with an output for each anchor and class.

    def __init__(self, settings: Any, channels: int, rules: objective.TrainRules) -> None:
        super().__init__()
        self.settings: DenseSettings = settings
        self.rules = rules
        self.coder = self.settings.bbox_coder.to_spec()
        self.per_cell = self.settings.anchor_generator.per_cell

    def level(self, x: Tensor, index: int) -> Outputs:
        """Return a level's logits (B, A * C, H, W), deltas (B, A * 4, H, W) and any more."""
        raise NotImplementedError

    def _init_weights(self, classifier: nn.Conv2d) -> None:
        init_weights(self, 0.01)
        self.classifier_name = next(n for n, m in self.named_modules() if m is classifier)
        assert classifier.bias is not None
        nn.init.constant_(classifier.bias, math.log(_PRIOR / (1 - _PRIOR)))

    def forward(self, maps: list[Tensor]) -> Outputs:
        """Return logits (B, N, C), deltas (B, N, 4) and any more, over all levels' anchors."""
        levels = [self.level(x, index) for index, x in enumerate(maps)]
        return tuple(self.join(per_level) for per_level in zip(*levels, strict=True))

    def join(self, maps: Sequence[Tensor]) -> Tensor:
        """Lay each level's (B, A * D, H, W) map out by anchor, in one (B, N, D) tensor."""
        shape = (int(maps[0].shape[0]), -1, int(maps[0].shape[1]) // self.per_cell)
        return torch.cat([x.permute(0, 2, 3, 1).reshape(shape) for x in maps], 1)

    def levels(self, maps: Sequence[Tensor], canvas: Size) -> tuple[Level, ...]:
        grids = [(int(x.shape[2]), int(x.shape[3])) for x in maps]
        return anchor_levels(self.settings.anchor_generator, grids, canvas)

    def describe(self, levels: tuple[Level, ...], test: TestRules) -> Decode:
        """Say how this head's outputs become boxes."""
        classes = self.settings.num_classes
        return Decode(
            num_classes=classes,
            coder=self.coder,
            clip=self.settings.bbox_coder.clip,
            selection=test.to_spec(),
            levels=levels,
        )

    def loss(
        self, outputs: Outputs, levels: tuple[Level, ...], targets: Targets
    ) -> dict[str, Tensor]:
        grid = anchor_grid(levels, outputs[0].device)
        match = self.match(outputs, grid, targets)
        divisor = normaliser(match.count.sum())
        return {
            "loss_cls": self.class_loss(outputs, match) / divisor,
            "loss_bbox": self.box_loss(outputs, grid, match, match.pair_weight) / divisor,
        }

    def class_loss(self, outputs: Outputs, match: Match) -> Tensor:
        rules = self.settings.loss_cls
        return sigmoid_class_loss(rules, outputs[0], match.labels, match.score, match.used)

    def box_loss(self, outputs: Outputs, grid: AnchorGrid, match: Match, weight: Tensor) -> Tensor:
        return box_loss(
            self.settings.loss_bbox,
            self.coder,
            decoded=self.settings.reg_decoded_bbox,
            anchors=grid.boxes[match.pair_anchor],
            deltas=boxes.pick(outputs[1], match.pair_anchor),
            truth=match.pair_box,
            weight=weight,
        )

    @torch.no_grad()
    def match(self, outputs: Outputs, grid: AnchorGrid, targets: Targets) -> Match:
        step = max(_MAX_PAIRS // (targets.boxes.shape[1] * len(grid.boxes)), 1)
        chunks = [slice(start, start + step) for start in range(0, len(targets.seeds), step)]
        parts = [vars(self._match(outputs[0][c], outputs[1][c], grid, targets[c])) for c in chunks]
        return Match(**{name: torch.cat([part[name] for part in parts]) for name in parts[0]})

    def _match(self, logits: Tensor, deltas: Tensor, grid: AnchorGrid, targets: Targets) -> Match:
        rules, anchors = self.rules.assigner, grid.boxes
        usable = grid.usable(targets.sizes, targets.padded, self.rules.allowed_border)
        pairs = quality = None
        if isinstance(rules, objective.MaxIouAssigner):
            matched = assigners.assign_max_iou(rules, anchors[None], usable, targets)
        elif isinstance(rules, objective.AtssAssigner):
            matched = assigners.assign_atss(rules, grid, usable, targets)
        else:
            predicted = boxes.decode(self.coder, anchors, deltas)
            if isinstance(rules, objective.UniformAssigner):
                matched, pairs = assigners.assign_uniform(
                    rules, anchors, predicted, usable, targets
                )
            else:
                matched, quality = assigners.assign_aligned(rules, grid, logits, predicted, targets)

        positive, negative = sample(self.rules.sampler, matched, targets.seeds)
        box = matched.clamp(min=0)
        weight = positive.float() if quality is None else quality * positive
        count = positive.sum(1).clamp(min=1).float() if quality is None else weight.sum(1)
        if isinstance(self.rules.sampler, objective.RandomSampler):
            count = count + negative.sum(1).clamp(min=1)
        score = weight
        if self.settings.loss_cls.type != "QualityFocalLoss":
            score = positive.float()
        elif quality is None:
            predicted = boxes.decode(self.coder, anchors, deltas)
            score = boxes.iou(predicted, boxes.pick(targets.boxes, box)) * positive
        if pairs is None:
            every = torch.arange(len(anchors), device=box.device).expand_as(box)
            pairs = (every, box, weight)
        return Match(
            labels=targets.labels.gather(1, box),
            score=score,
            used=positive | negative,
            pair_anchor=pairs[0],
            pair_box=boxes.pick(targets.boxes, pairs[1]),
            pair_weight=pairs[2].float(),
            count=count,
        )
