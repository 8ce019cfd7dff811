"""The region proposal network: one class, "object", and NMS within each level."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from edgedet.config.heads import DenseSettings
from edgedet.config.objective import TrainRules
from edgedet.config.parts import TestRules
from edgedet.models.batch import Targets
from edgedet.models.grid_loss import GridLoss
from edgedet.models.heads.base import Outputs
from edgedet.models.heads.dense import DenseHead
from edgedet.models.layers import init_weights, tower
from edgedet.spec import Decode, Level


@dataclass(frozen=True, kw_only=True)
class RpnSettings(DenseSettings):
    num_classes: Literal[1] = 1
    num_convs: int = 1


class RpnLoss(GridLoss):
    """Takes every box as the one class, and keeps its terms' names apart from a second stage's."""

    def __call__(
        self, outputs: Sequence[Tensor], levels: tuple[Level, ...], targets: Targets
    ) -> dict[str, Tensor]:
        objects = replace(targets, labels=torch.zeros_like(targets.labels))
        losses = super().__call__(outputs, levels, objects)
        return {name.replace("loss_", "loss_rpn_"): value for name, value in losses.items()}


class RpnHead(DenseHead):
    Settings = RpnSettings
    loss_class = RpnLoss

    def __init__(self, settings: RpnSettings, channels: int, rules: TrainRules) -> None:
        super().__init__(settings, channels, rules)
        width = settings.feat_channels
        self.rpn_conv = (
            tower(channels, width, settings.num_convs, None)
            if settings.num_convs > 1
            else nn.Conv2d(channels, width, 3, padding=1)
        )
        self.rpn_cls = nn.Conv2d(width, self.per_cell, 1)
        self.rpn_reg = nn.Conv2d(width, self.per_cell * 4, 1)
        init_weights(self, 0.01)

    def level(self, x: Tensor, index: int) -> Outputs:
        x = self.rpn_conv(x).relu()
        return self.rpn_cls(x), self.rpn_reg(x)

    def describe(self, levels: tuple[Level, ...], test: TestRules) -> Decode:
        return replace(super().describe(levels, test), selection=test.to_spec("level"))
