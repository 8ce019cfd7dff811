"""The cross-stage partial (CSP) blocks of RTMDet, with MMDetection's parameter names."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgedet.config.parts import Activation, Norm
from edgedet.models.layers import ConvBlock

DEFAULT_NORM = Norm(eps=1e-3, momentum=0.03)  # Of each part of RTMDet whose config names none.
_WIDE_KERNEL = 5


@dataclass(frozen=True, kw_only=True)
class ConvStyle:
    """Makes convolutions that all have one kind of norm and activation."""

    norm: Norm
    activation: Activation
    depthwise: bool = False  # Whether `spatial` convolutions are separable.

    def plain(
        self, inputs: int, outputs: int, kernel: int, *, stride: int = 1, groups: int = 1
    ) -> ConvBlock:
        block = ConvBlock(
            inputs, outputs, kernel, stride=stride, groups=groups, norm=self.norm, relu=False
        )
        block.activate = nn.ReLU(inplace=True) if self.activation.type == "ReLU" else nn.SiLU(True)
        return block

    def separable(self, inputs: int, outputs: int, kernel: int, *, stride: int = 1) -> nn.Module:
        """Return a convolution of each channel by itself, and then a 1x1 that mixes them."""
        pair = nn.Sequential()
        pair.depthwise_conv = self.plain(inputs, inputs, kernel, stride=stride, groups=inputs)
        pair.pointwise_conv = self.plain(inputs, outputs, 1)
        return pair

    def spatial(self, inputs: int, outputs: int, *, stride: int = 1) -> nn.Module:
        """Return a 3x3 convolution."""
        if self.depthwise:
            return self.separable(inputs, outputs, 3, stride=stride)
        return self.plain(inputs, outputs, 3, stride=stride)


class _WideBlock(nn.Module):
    """A 3x3 convolution, and then a separable 5x5, which sees far at little cost."""

    def __init__(self, channels: int, style: ConvStyle, *, residual: bool) -> None:
        super().__init__()
        self.residual = residual
        self.conv1 = style.spatial(channels, channels)
        self.conv2 = style.separable(channels, channels, _WIDE_KERNEL)

    def forward(self, x: Tensor) -> Tensor:
        result = self.conv2(self.conv1(x))
        return result + x if self.residual else result


class _ChannelAttention(nn.Module):
    """Weights each channel by a gate that it computes from the whole map's means."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * F.hardsigmoid(self.fc(F.adaptive_avg_pool2d(x, 1)))


class CspLayer(nn.Module):
    """Two branches, of which only one runs through the `depth` blocks, joined by a 1x1.

    Args:
        branch_share: Each branch's channels, as a share of `outputs`.
        residual: Whether each block adds its input to its result.
        attention: Whether the joined channels are gated.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        style: ConvStyle,
        *,
        depth: int,
        branch_share: float,
        residual: bool = False,
        attention: bool = False,
    ) -> None:
        super().__init__()
        width = int(outputs * branch_share)
        self.main_conv = style.plain(inputs, width, 1)
        self.short_conv = style.plain(inputs, width, 1)
        self.final_conv = style.plain(2 * width, outputs, 1)
        self.blocks = nn.Sequential(
            *(_WideBlock(width, style, residual=residual) for _ in range(depth))
        )
        self.attention = _ChannelAttention(2 * width) if attention else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        joined = torch.cat([self.blocks(self.main_conv(x)), self.short_conv(x)], 1)
        return self.final_conv(self.attention(joined))


class PoolingPyramid(nn.Module):
    """Joins a map with its maxima over windows of each size in `kernels`, which are odd."""

    def __init__(self, channels: int, kernels: tuple[int, ...], style: ConvStyle) -> None:
        super().__init__()
        self.kernels = kernels
        self.conv1 = style.plain(channels, channels // 2, 1)
        self.conv2 = style.plain(channels // 2 * (len(kernels) + 1), channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        # The maximum of maxima is that of a wider window, so each pooling starts from the last.
        pooled, reached = {1: self.conv1(x)}, 1
        for kernel in sorted(set(self.kernels) - {1}):
            step = kernel - reached + 1
            pooled[kernel] = F.max_pool2d(pooled[reached], step, stride=1, padding=step // 2)
            reached = kernel
        return self.conv2(torch.cat([pooled[kernel] for kernel in (1, *self.kernels)], 1))
