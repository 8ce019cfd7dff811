"""RetinaNet's head: a class tower and a box tower, shared by all levels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from edgedet.config.heads import DenseSettings
from edgedet.config.objective import TrainRules
from edgedet.config.parts import Norm
from edgedet.models.heads.base import Outputs
from edgedet.models.heads.dense import DenseHead
from edgedet.models.layers import tower
from edgedet.records import require


@dataclass(frozen=True, kw_only=True)
class RetinaSettings(DenseSettings):
    stacked_convs: int = 4
    norm_cfg: Norm | None = None
    num_ins: object = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.stacked_convs >= 1, "stacked_convs must be 1 or more")


class RetinaHead(DenseHead):
    Settings = RetinaSettings

    def __init__(self, settings: RetinaSettings, channels: int, rules: TrainRules) -> None:
        super().__init__(settings, channels, rules)
        width = settings.feat_channels
        self.cls_convs = self._tower(settings, channels)
        self.reg_convs = self._tower(settings, channels)
        self.retina_cls = nn.Conv2d(width, self.per_cell * settings.num_classes, 3, padding=1)
        self.retina_reg = nn.Conv2d(width, self.per_cell * 4, 3, padding=1)
        self._init_weights(self.retina_cls)

    def _tower(self, settings: RetinaSettings, channels: int) -> Any:
        return tower(channels, settings.feat_channels, settings.stacked_convs, settings.norm_cfg)

    def level(self, x: Tensor, index: int) -> Outputs:
        return self.retina_cls(self.cls_convs(x)), self.retina_reg(self.reg_convs(x))


class RetinaSepBnHead(RetinaHead):
    """The levels share the towers' weights, but each has batch norms of its own.

    It learns in fewer steps than bare towers, and once the norms are fused it costs no more.
    """

    def _tower(self, settings: RetinaSettings, channels: int) -> Any:
        towers = []
        for _ in settings.anchor_generator.strides:
            towers.append(super()._tower(settings, channels))
            for block, first in zip(towers[-1], towers[0], strict=True):
                block.conv.weight, block.conv.bias = first.conv.weight, first.conv.bias
        return nn.ModuleList(towers)

    def level(self, x: Tensor, index: int) -> Outputs:
        return self.retina_cls(self.cls_convs[index](x)), self.retina_reg(self.reg_convs[index](x))
