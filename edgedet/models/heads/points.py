"""The base of the heads with no anchors, which end in logits and finished boxes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from edgedet.config.objective import TrainRules
from edgedet.config.parts import TestRules
from edgedet.models.fp32 import keep_fp32
from edgedet.models.grid_loss import GridLoss
from edgedet.models.heads.base import GridHead, Outputs
from edgedet.spec import Decode, Level, Size

_MAX_LOG_DISTANCE = 10.0  # Far beyond any image, and a box's area stays finite.


class PointHead(GridHead):
    """A subclass gives `Settings`, a `PointSettings`, builds its layers and defines `level`."""

    loss_class: ClassVar[type[GridLoss]] = GridLoss

    def __init__(self, settings: Any, channels: int, rules: TrainRules) -> None:
        super().__init__(settings, channels, rules)
        self.loss = self.loss_class(settings, rules)

    def decode(self, values: Tensor, points: Tensor, strides: Tensor) -> Tensor:
        """Return (B, N, 4) boxes in input pixels. Everything here is float32, in any export.

        Args:
            values: (B, N, 4) from `level`. Here, the logarithms of the distances from the point to
                the left, top, right and bottom sides, in strides.
            points: (N, 2), x and y in input pixels.
            strides: (N, 1).
        """
        distances = values.clamp(max=_MAX_LOG_DISTANCE).exp() * strides
        return torch.cat([points - distances[..., :2], points + distances[..., 2:]], -1)

    def forward(self, maps: list[Tensor]) -> Outputs:
        logits, values, *more = super().forward(maps)
        table = _points_and_strides(self._levels(maps), values.device)
        with keep_fp32():
            values = values.float()
            table = table.type_as(values)  # A trace fixes a constant's device: follow the input's.
            return logits, self.decode(values, table[:, :2], table[:, 2:]), *more

    def levels(self, maps: Sequence[Tensor], canvas: Size) -> tuple[Level, ...]:
        return self._levels(maps)

    def _levels(self, maps: Sequence[Tensor]) -> tuple[Level, ...]:
        """Give each point a square of one stride around it, so that assigners see one grid."""
        levels = []
        for x, stride in zip(maps, self.settings.strides, strict=True):
            low, high = ((self.settings.center_offset + side) * stride for side in (-0.5, 0.5))
            grid, square = (int(x.shape[2]), int(x.shape[3])), (low, low, high, high)
            levels.append(Level(grid=grid, stride=(stride, stride), base_anchors=(square,)))
        return tuple(levels)

    def describe(self, levels: tuple[Level, ...], test: TestRules) -> Decode:
        return Decode(
            num_classes=self.settings.num_classes,
            boxes="finished",
            rows=tuple(level.count for level in levels),
            selection=test.to_spec(),
        )


@lru_cache(maxsize=32)
def _points_and_strides(levels: tuple[Level, ...], device: torch.device) -> Tensor:
    """Return (N, 3): x, y and stride. It is made in NumPy, so that a trace holds a constant."""
    tables = []
    for level in levels:
        stride, (low, _, high, _) = level.stride[0], level.base_anchors[0]
        y, x = np.indices(level.grid).reshape(2, -1) * stride + (low + high) / 2
        tables.append(np.stack([x, y, np.full_like(x, stride)], 1))
    return torch.from_numpy(np.concatenate(tables).astype(np.float32)).to(device)
