"""What a model needs of a head, and the layout that most heads share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from edgedet.config.heads import HeadSettings
from edgedet.config.objective import TrainRules
from edgedet.config.parts import TestRules
from edgedet.models.batch import Targets
from edgedet.models.layers import init_weights
from edgedet.spec import Decode, Level, Size

Outputs = tuple[Tensor, ...]
# From a head's outputs and `levels` to named scalars. Those with "loss" in the name are minimised.
Loss = Callable[[Outputs, tuple[Level, ...], Targets], dict[str, Tensor]]

_PRIOR = 0.01  # The score that a new head gives everything, so that background cannot swamp it.


class ClassLayer(NamedTuple):
    """A layer whose output channels are laid out as (groups, classes, width)."""

    layer: nn.Module
    groups: int = 1
    width: int = 1


class Head(nn.Module, ABC):
    """All that training and export ask of a head.

    Args:
        settings: An instance of `Settings`, read from the config.
        channels: Of each map that the head will read.
        rules: The config's assigner and sampler, for the head's loss.
    """

    Settings: ClassVar[type[HeadSettings]]
    loss: Loss  # Set by the constructor. Only training calls it.

    def __init__(self, settings: Any, channels: int, rules: TrainRules) -> None:
        super().__init__()
        self.settings = settings

    @abstractmethod
    def forward(self, maps: list[Tensor]) -> Outputs:
        """Return the tensors that `describe` names, the same in training and in an export."""

    @abstractmethod
    def describe(self, levels: tuple[Level, ...], test: TestRules) -> Decode:
        """Say how the outputs become boxes, given `self.levels` and the config's `test_cfg`."""

    def levels(self, maps: Sequence[Tensor], canvas: Size) -> tuple[Level, ...]:
        """Return the grids that the head predicts on, if any, for an input of size `canvas`."""
        return ()

    def class_layers(self) -> list[ClassLayer]:
        """Return the layers with outputs for each class, which --init and --classes rearrange."""
        return []


class GridHead(Head):
    """A head that makes `per_cell` predictions at every cell of every map."""

    per_cell = 1
    _classifier_names: tuple[str, ...] = ()

    @abstractmethod
    def level(self, x: Tensor, index: int) -> Outputs:
        """Return one map's logits (B, per_cell * C, H, W), box values (4 for C) and any more."""

    def forward(self, maps: list[Tensor]) -> Outputs:
        """Return the outputs of `level` as (B, N, C), (B, N, 4) and so on, over all the maps."""
        levels = [self.level(x, index) for index, x in enumerate(maps)]
        return tuple(self.join(per_level) for per_level in zip(*levels, strict=True))

    def join(self, maps: Sequence[Tensor]) -> Tensor:
        """Lay each level's (B, per_cell * D, H, W) map out in one (B, N, D) tensor."""
        shape = (int(maps[0].shape[0]), -1, int(maps[0].shape[1]) // self.per_cell)
        return torch.cat([x.permute(0, 2, 3, 1).reshape(shape) for x in maps], 1)

    def class_layers(self) -> list[ClassLayer]:
        layers = map(self.get_submodule, self._classifier_names)
        return [ClassLayer(layer, groups=self.per_cell) for layer in layers]

    def _init_weights(self, *classifiers: nn.Conv2d) -> None:
        """Initialise every layer. `classifiers` are those that give the class logits."""
        init_weights(self, 0.01)
        self._classifier_names = tuple(
            name for name, layer in self.named_modules() if layer in classifiers
        )
        for layer in classifiers:
            assert layer.bias is not None
            nn.init.constant_(layer.bias, math.log(_PRIOR / (1 - _PRIOR)))
