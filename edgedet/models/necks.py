"""Necks: from a backbone's feature maps to those that the head reads.

A new one is a class and a row in `NECKS`.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgedet.config.parts import Activation, Norm, PartSettings
from edgedet.errors import EdgedetError
from edgedet.models.csp_blocks import DEFAULT_NORM, ConvStyle, CspLayer
from edgedet.models.layers import ConvBlock, check_channels, init_weights
from edgedet.records import require


class Neck(nn.Module):
    """Built from its `Settings` and the backbone's channels. Takes and returns a list of maps."""

    Settings: ClassVar[type[PartSettings]]
    channels: list[int]  # Of each map that it returns, finest first.


@dataclass(frozen=True, kw_only=True)
class Upsample:
    mode: Literal["nearest"] = "nearest"


@dataclass(frozen=True, kw_only=True)
class FpnSettings(PartSettings):
    in_channels: tuple[int, ...] | None = None  # The backbone's, if left out.
    out_channels: int
    num_outs: int
    start_level: int = 0
    end_level: int = -1
    add_extra_convs: Literal[False, True, "on_input", "on_lateral", "on_output"] = False
    relu_before_extra_convs: bool = False
    no_norm_on_lateral: bool = False
    norm_cfg: Norm | None = None
    upsample_cfg: Upsample = Upsample()
    conv_cfg: None = None
    act_cfg: None = None


class Fpn(Neck):
    Settings = FpnSettings

    def __init__(self, settings: FpnSettings, inputs: list[int]) -> None:
        super().__init__()
        # MMDetection builds nothing from the entries before start_level, so they may be anything.
        declared = settings.in_channels and list(settings.in_channels[settings.start_level :])
        check_channels("model.neck", declared, inputs[settings.start_level :])
        end = len(inputs) if settings.end_level == -1 else settings.end_level + 1
        self.used = slice(settings.start_level, end)
        self.extra = "on_input" if settings.add_extra_convs is True else settings.add_extra_convs
        self.count, self.relu_between = settings.num_outs, settings.relu_before_extra_convs
        inputs, width, norm = inputs[self.used], settings.out_channels, settings.norm_cfg
        if not 0 < len(inputs) <= self.count:
            raise EdgedetError(
                f"model.neck takes {len(inputs)} of the backbone's maps, and has "
                f"num_outs={self.count}. Check start_level, end_level and num_outs."
            )
        lateral_norm = None if settings.no_norm_on_lateral else norm
        self.lateral_convs = nn.ModuleList(
            ConvBlock(channels, width, 1, norm=lateral_norm, relu=False) for channels in inputs
        )
        self.fpn_convs = nn.ModuleList(
            ConvBlock(width, width, norm=norm, relu=False) for _ in inputs
        )
        for index in range(self.count - len(inputs) if self.extra else 0):
            channels = inputs[-1] if index == 0 and self.extra == "on_input" else width
            self.fpn_convs.append(ConvBlock(channels, width, stride=2, norm=norm, relu=False))
        self.channels = [width] * self.count
        init_weights(self, None)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        maps = maps[self.used]
        laterals = [conv(x) for conv, x in zip(self.lateral_convs, maps, strict=True)]
        for index in reversed(range(len(laterals) - 1)):
            size = [int(side) for side in laterals[index].shape[2:]]
            laterals[index] = laterals[index] + F.interpolate(laterals[index + 1], size)
        outputs = [conv(x) for conv, x in zip(self.fpn_convs, laterals, strict=False)]
        if self.extra == "on_input":
            x = maps[-1]
        else:
            x = laterals[-1] if self.extra == "on_lateral" else outputs[-1]
        for index in range(len(outputs), self.count):
            if self.relu_between and self.extra and index > len(laterals):
                x = F.relu(x)
            x = self.fpn_convs[index](x) if self.extra else F.max_pool2d(x, 1, 2)
            outputs.append(x)
        return outputs


@dataclass(frozen=True, kw_only=True)
class DilatedEncoderSettings(PartSettings):
    in_channels: int | None = None
    out_channels: int
    block_mid_channels: int
    num_residual_blocks: int
    block_dilations: tuple[int, ...] = (2, 4, 6, 8)  # Fixed at these in early releases.

    def __post_init__(self) -> None:
        enough = len(self.block_dilations) >= self.num_residual_blocks
        require(enough, "block_dilations needs one value for each block")


class _DilatedBlock(nn.Module):
    def __init__(self, channels: int, middle: int, dilation: int) -> None:
        super().__init__()
        self.conv1 = ConvBlock(channels, middle, 1, norm=Norm())
        self.conv2 = ConvBlock(middle, middle, dilation=dilation, norm=Norm())
        self.conv3 = ConvBlock(middle, channels, 1, norm=Norm())

    def forward(self, x: Tensor) -> Tensor:
        return self.conv3(self.conv2(self.conv1(x))) + x


class DilatedEncoder(Neck):
    """YOLOF's neck: one map, whose residual blocks see ever further."""

    Settings = DilatedEncoderSettings

    def __init__(self, settings: DilatedEncoderSettings, inputs: list[int]) -> None:
        super().__init__()
        check_channels("model.neck", settings.in_channels, inputs[-1])
        width = settings.out_channels
        self.lateral_conv = nn.Conv2d(inputs[-1], width, 1)
        self.lateral_norm = nn.BatchNorm2d(width)
        self.fpn_conv = nn.Conv2d(width, width, 3, padding=1)
        self.fpn_norm = nn.BatchNorm2d(width)
        dilations = settings.block_dilations[: settings.num_residual_blocks]
        self.dilated_encoder_blocks = nn.Sequential(
            *(_DilatedBlock(width, settings.block_mid_channels, step) for step in dilations)
        )
        self.channels = [width]
        init_weights(self, None)
        init_weights(self.dilated_encoder_blocks, 0.01)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        x = self.lateral_norm(self.lateral_conv(maps[-1]))
        return [self.dilated_encoder_blocks(self.fpn_norm(self.fpn_conv(x)))]


@dataclass(frozen=True, kw_only=True)
class DoublingUpsample(Upsample):
    scale_factor: Literal[2] = 2


@dataclass(frozen=True, kw_only=True)
class CspPafpnSettings(PartSettings):
    in_channels: tuple[int, ...] | None = None  # The backbone's, if left out.
    out_channels: int
    num_csp_blocks: int = 3
    use_depthwise: bool = False
    expand_ratio: float = 0.5
    upsample_cfg: DoublingUpsample = DoublingUpsample()
    norm_cfg: Norm = DEFAULT_NORM
    act_cfg: Activation = Activation()
    conv_cfg: None = None

    def __post_init__(self) -> None:
        positive = self.out_channels > 0 and self.expand_ratio > 0
        require(positive, "out_channels and expand_ratio must be above 0")


class CspPafpn(Neck):
    """RTMDet's neck: a path from the coarsest map to the finest, and then one back.

    Each map must be exactly twice the size of the next.
    """

    Settings = CspPafpnSettings

    def __init__(self, settings: CspPafpnSettings, inputs: list[int]) -> None:
        super().__init__()
        check_channels("model.neck", settings.in_channels and list(settings.in_channels), inputs)
        style = ConvStyle(
            norm=settings.norm_cfg, activation=settings.act_cfg, depthwise=settings.use_depthwise
        )

        def merger(each: int, outputs: int) -> CspLayer:
            depth, share = settings.num_csp_blocks, settings.expand_ratio
            return CspLayer(2 * each, outputs, style, depth=depth, branch_share=share)

        up = list(pairwise(inputs))  # The channels of each map, and of the next coarser one.
        down = up[::-1]
        self.reduce_layers = nn.ModuleList(style.plain(coarse, fine, 1) for fine, coarse in down)
        self.top_down_blocks = nn.ModuleList(merger(fine, fine) for fine, _ in down)
        self.downsamples = nn.ModuleList(style.spatial(fine, fine, stride=2) for fine, _ in up)
        self.bottom_up_blocks = nn.ModuleList(merger(fine, coarse) for fine, coarse in up)
        self.out_convs = nn.ModuleList(style.spatial(n, settings.out_channels) for n in inputs)
        self.channels = [settings.out_channels] * len(inputs)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        *finer, x = maps
        reduced = []
        for reduce, merge in zip(self.reduce_layers, self.top_down_blocks, strict=True):
            reduced.append(reduce(x))
            x = merge(torch.cat([F.interpolate(reduced[-1], scale_factor=2), finer.pop()], 1))
        merged = [x]
        for shrink, merge in zip(self.downsamples, self.bottom_up_blocks, strict=True):
            merged.append(merge(torch.cat([shrink(merged[-1]), reduced.pop()], 1)))
        return [conv(x) for conv, x in zip(self.out_convs, merged, strict=True)]


# A neck's `type` in a config -> its class.
NECKS: dict[str, type[Neck]] = {
    "FPN": Fpn,
    "DilatedEncoder": DilatedEncoder,
    "CSPNeXtPAFPN": CspPafpn,
}
