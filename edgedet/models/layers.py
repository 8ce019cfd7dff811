"""Small building blocks, with the parameter names of MMDetection's checkpoints."""

from __future__ import annotations

from abc import ABC, abstractmethod

from torch import nn

from edgedet.config.parts import Norm
from edgedet.errors import EdgedetError


def norm_layer(settings: Norm, channels: int) -> nn.Module:
    layer = (
        nn.GroupNorm(settings.num_groups, channels, eps=settings.eps)
        if settings.type == "GN"
        else nn.BatchNorm2d(channels, eps=settings.eps, momentum=settings.momentum)
    )
    return layer.requires_grad_(settings.requires_grad)


class ConvBlock(nn.Sequential):
    """A convolution that keeps the size but for its stride, then a norm and a ReLU if asked."""

    conv: nn.Conv2d

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 3,
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        norm: Norm | None = None,
        relu: bool = True,
    ) -> None:
        super().__init__()
        padding = kernel // 2 * dilation
        self.conv = nn.Conv2d(
            inputs, outputs, kernel, stride, padding, dilation, groups, bias=norm is None
        )
        if norm is not None:
            self.add_module("gn" if norm.type == "GN" else "bn", norm_layer(norm, outputs))
        if relu:
            self.relu = nn.ReLU(inplace=True)


class Reparameterisable(nn.Module, ABC):
    """A block that trains as several branches, and is deployed as fewer layers."""

    @abstractmethod
    def deployed(self) -> nn.Module:
        """Return a module that computes what this one does in eval mode."""


def check_channels(part: str, declared: object, actual: object) -> None:
    """Refuse a config whose `in_channels`, if it gives any, are not what the part will receive."""
    if declared and declared != actual:
        raise EdgedetError(
            f"{part}.in_channels is {declared}, but the part before it gives {actual}."
        )


def tower(inputs: int, channels: int, depth: int, norm: Norm | None) -> nn.Sequential:
    """Return `depth` 3x3 blocks in a row."""
    blocks = (ConvBlock(channels if i else inputs, channels, norm=norm) for i in range(depth))
    return nn.Sequential(*blocks)


def init_weights(module: nn.Module, std: float | None) -> None:
    """Give the convolutions and linear layers zero biases, and random weights.

    The weights are normal with a standard deviation of `std`, or Xavier's if that is None.
    """
    for layer in module.modules():
        if isinstance(layer, (nn.Conv2d, nn.Linear)):
            if std is None:
                nn.init.xavier_uniform_(layer.weight)
            else:
                nn.init.normal_(layer.weight, std=std)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
