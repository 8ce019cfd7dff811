"""ATSS's head: GroupNorm towers, a learned scale for each level, and centerness."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgedet.config.heads import DenseSettings
from edgedet.config.objective import ClassLoss, TrainRules
from edgedet.config.parts import Norm, TestRules
from edgedet.models import boxes
from edgedet.models.anchors import anchor_grid
from edgedet.models.batch import Targets
from edgedet.models.grid_loss import GridLoss
from edgedet.models.heads.base import Outputs
from edgedet.models.heads.dense import DenseHead
from edgedet.models.layers import tower
from edgedet.models.losses import normaliser
from edgedet.records import require
from edgedet.spec import Decode, Level


@dataclass(frozen=True, kw_only=True)
class AtssSettings(DenseSettings):
    stacked_convs: int = 4
    pred_kernel_size: int = 3
    norm_cfg: Norm | None = Norm(type="GN")
    reg_decoded_bbox: bool = True
    loss_centerness: ClassLoss = ClassLoss()

    def __post_init__(self) -> None:
        super().__post_init__()
        plain = self.loss_centerness.type == "CrossEntropyLoss"
        require(plain, "loss_centerness must be CrossEntropyLoss")


class _Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale


class AtssLoss(GridLoss):
    """Also teaches centerness: how near an anchor is to the middle of its box, from 0 to 1."""

    settings: AtssSettings

    def __call__(
        self, outputs: Sequence[Tensor], levels: tuple[Level, ...], targets: Targets
    ) -> dict[str, Tensor]:
        grid = anchor_grid(levels, outputs[0].device)
        match = self.match(outputs, grid, targets)
        points = boxes.centres(grid.boxes[match.pair_anchor])
        before, after = points - match.pair_box[..., :2], match.pair_box[..., 2:] - points
        balance = before.minimum(after).clamp(min=0) / before.maximum(after).clamp(min=1e-6)
        wanted = balance.prod(-1).sqrt() * match.pair_weight
        centerness = F.binary_cross_entropy_with_logits(
            outputs[2].float().gather(1, match.pair_anchor),
            wanted,
            match.pair_weight,
            reduction="sum",
        )
        divisor = normaliser(match.count.sum())
        return {
            "loss_cls": self.class_loss(outputs, match) / divisor,
            "loss_bbox": self.box_loss(outputs, grid, match, wanted) / normaliser(wanted.sum()),
            "loss_centerness": centerness * self.settings.loss_centerness.loss_weight / divisor,
        }


class AtssHead(DenseHead):
    Settings = AtssSettings
    loss_class = AtssLoss

    def __init__(self, settings: AtssSettings, channels: int, rules: TrainRules) -> None:
        super().__init__(settings, channels, rules)
        width, kernel = settings.feat_channels, settings.pred_kernel_size
        self.cls_convs = tower(channels, width, settings.stacked_convs, settings.norm_cfg)
        self.reg_convs = tower(channels, width, settings.stacked_convs, settings.norm_cfg)
        self.atss_cls, self.atss_reg, self.atss_centerness = (
            nn.Conv2d(width, self.per_cell * outputs, kernel, padding=kernel // 2)
            for outputs in (settings.num_classes, 4, 1)
        )
        self.scales = nn.ModuleList(_Scale() for _ in settings.anchor_generator.strides)
        self._init_weights(self.atss_cls)

    def level(self, x: Tensor, index: int) -> Outputs:
        logits, geometry = self.atss_cls(self.cls_convs(x)), self.reg_convs(x)
        return logits, self.scales[index](self.atss_reg(geometry)), self.atss_centerness(geometry)

    def forward(self, maps: list[Tensor]) -> Outputs:
        logits, deltas, centerness = super().forward(maps)
        return logits, deltas, centerness.flatten(1)

    def describe(self, levels: tuple[Level, ...], test: TestRules) -> Decode:
        return replace(super().describe(levels, test), centerness=True)
