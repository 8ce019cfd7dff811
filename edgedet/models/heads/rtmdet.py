"""RTMDet's head: towers that the levels share, and a box as four distances from a point."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from edgedet.config.heads import PointSettings
from edgedet.config.objective import TrainRules
from edgedet.config.parts import Activation, Norm, TestRules
from edgedet.models.csp_blocks import DEFAULT_NORM, ConvStyle
from edgedet.models.heads.base import Outputs
from edgedet.models.heads.points import PointHead
from edgedet.records import require
from edgedet.spec import Decode, Level


@dataclass(frozen=True, kw_only=True)
class Points:
    type: Literal["MlvlPointGenerator"]
    strides: tuple[int, ...]
    offset: float = 0.5


@dataclass(frozen=True, kw_only=True)
class DistanceCoder:
    type: Literal["DistancePointBBoxCoder"] = "DistancePointBBoxCoder"
    clip_border: bool = True
    use_box_type: object = None


@dataclass(frozen=True, kw_only=True)
class RtmDetSettings(PointSettings):
    # MMDetection gives the points as a section, from which `strides` and `center_offset` follow.
    anchor_generator: Points  # type: ignore[assignment]
    strides: tuple[int, ...] = ()
    bbox_coder: DistanceCoder = DistanceCoder()  # type: ignore[assignment]
    stacked_convs: int = 4
    pred_kernel_size: Literal[1, 3, 5] = 1
    share_conv: bool = True
    use_depthwise: bool = False
    exp_on_reg: bool = False
    with_objectness: Literal[False]  # It has no default, because MMDetection's is True.
    norm_cfg: Norm = DEFAULT_NORM
    act_cfg: Activation = Activation()

    def __post_init__(self) -> None:
        points = self.anchor_generator
        require(self.strides in ((), points.strides), "give the strides in anchor_generator")
        object.__setattr__(self, "strides", points.strides)
        object.__setattr__(self, "center_offset", points.offset)
        super().__post_init__()
        require(self.stacked_convs >= 1, "stacked_convs must be 1 or more")
        require(not (self.use_depthwise and self.share_conv), "use_depthwise needs no share_conv")


class RtmDetHead(PointHead):
    """Each level has its own norms and output layers."""

    Settings = RtmDetSettings

    def __init__(self, settings: RtmDetSettings, channels: int, rules: TrainRules) -> None:
        super().__init__(settings, channels, rules)
        self.cls_convs, self.reg_convs = _towers(settings, channels), _towers(settings, channels)
        width, kernel = settings.feat_channels, settings.pred_kernel_size
        classifiers, regressors = (
            [nn.Conv2d(width, outputs, kernel, padding=kernel // 2) for _ in settings.strides]
            for outputs in (settings.num_classes, 4)
        )
        self.rtm_cls, self.rtm_reg = nn.ModuleList(classifiers), nn.ModuleList(regressors)
        self._init_weights(*classifiers)

    def level(self, x: Tensor, index: int) -> Outputs:
        logits = self.rtm_cls[index](self.cls_convs[index](x))
        return logits, self.rtm_reg[index](self.reg_convs[index](x))

    def decode(self, values: Tensor, points: Tensor, strides: Tensor) -> Tensor:
        """Without `exp_on_reg` the values are the distances themselves, and may be negative."""
        if self.settings.exp_on_reg:
            return super().decode(values, points, strides)
        distances = values * strides
        return torch.cat([points - distances[..., :2], points + distances[..., 2:]], -1)

    def describe(self, levels: tuple[Level, ...], test: TestRules) -> Decode:
        decode = super().describe(levels, test)
        return decode if self.settings.bbox_coder.clip_border else replace(decode, clip="never")


def _towers(settings: RtmDetSettings, channels: int) -> nn.ModuleList:
    """Return a tower for each level. Only weights are shared, so that each can fuse its norms."""
    style = ConvStyle(
        norm=settings.norm_cfg, activation=settings.act_cfg, depthwise=settings.use_depthwise
    )
    width = settings.feat_channels
    inputs = [channels] + [width] * (settings.stacked_convs - 1)
    towers = [
        nn.Sequential(*(style.spatial(count, width) for count in inputs)) for _ in settings.strides
    ]
    if settings.share_conv:
        for tower in towers[1:]:
            for block, first in zip(tower, towers[0], strict=True):
                block.get_submodule("conv").weight = first.get_parameter("conv.weight")
    return nn.ModuleList(towers)
