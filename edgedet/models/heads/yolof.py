"""YOLOF's head: one level, whose class scores are gated by an implicit objectness."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from edgedet.config.heads import DenseSettings
from edgedet.config.objective import TrainRules
from edgedet.config.parts import Norm
from edgedet.models.heads.base import Outputs
from edgedet.models.heads.dense import DenseHead
from edgedet.models.layers import tower


@dataclass(frozen=True, kw_only=True)
class YolofSettings(DenseSettings):
    num_cls_convs: int = 2
    num_reg_convs: int = 4
    norm_cfg: Norm | None = Norm()


def merge_objectness(x: Tensor, y: Tensor) -> Tensor:
    """Return x + y - log(1 + e^x + e^y). No exponent is above 0, so it is finite in FP16."""
    low, high = torch.minimum(x, y), torch.maximum(x, y)
    top = high.relu()
    high = high - top  # Exact, so a large logit cannot swallow the digits of a small one.
    return low + high - ((-top).exp() + high.exp() + (low - top).exp()).log()


class YolofHead(DenseHead):
    Settings = YolofSettings

    def __init__(self, settings: YolofSettings, channels: int, rules: TrainRules) -> None:
        super().__init__(settings, channels, rules)
        self.cls_subnet = tower(channels, channels, settings.num_cls_convs, settings.norm_cfg)
        self.bbox_subnet = tower(channels, channels, settings.num_reg_convs, settings.norm_cfg)
        self.cls_score, self.bbox_pred, self.object_pred = (
            nn.Conv2d(channels, self.per_cell * outputs, 3, padding=1)
            for outputs in (settings.num_classes, 4, 1)
        )
        self._init_weights(self.cls_score)

    def level(self, x: Tensor, index: int) -> Outputs:
        batch, _, height, width = (int(side) for side in x.shape)
        logits, geometry = self.cls_score(self.cls_subnet(x)), self.bbox_subnet(x)
        by_anchor = (batch, self.per_cell, -1, height * width)
        objectness = self.object_pred(geometry).reshape(by_anchor)
        merged = merge_objectness(logits.reshape(by_anchor), objectness)
        return merged.reshape(batch, -1, height, width), self.bbox_pred(geometry)
