"""Necks: from a backbone's feature maps to those that the head reads.

A new one is a class and a row in `NECKS`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor, nn
from torch.nn import functional as F

from edgedet.config.parts import Norm, PartSettings
from edgedet.errors import EdgedetError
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


# A neck's `type` in a config -> its class.
NECKS: dict[str, type[Neck]] = {"FPN": Fpn, "DilatedEncoder": DilatedEncoder}
