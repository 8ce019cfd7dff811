"""The base of the heads with anchors, which end in logits and deltas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from edgedet.config.objective import TrainRules
from edgedet.config.parts import TestRules
from edgedet.models.anchors import anchor_levels
from edgedet.models.grid_loss import GridLoss
from edgedet.models.heads.base import GridHead
from edgedet.spec import Decode, Level, Size


class DenseHead(GridHead):
    """A subclass gives `Settings`, a `DenseSettings`, builds its layers and defines `level`."""

    loss_class: ClassVar[type[GridLoss]] = GridLoss

    def __init__(self, settings: Any, channels: int, rules: TrainRules) -> None:
        super().__init__(settings, channels, rules)
        self.coder = settings.bbox_coder.to_spec()
        self.per_cell = settings.anchor_generator.per_cell
        self.loss = self.loss_class(settings, rules, self.coder, decoded=settings.reg_decoded_bbox)

    def levels(self, maps: Sequence[Tensor], canvas: Size) -> tuple[Level, ...]:
        grids = [(int(x.shape[2]), int(x.shape[3])) for x in maps]
        return anchor_levels(self.settings.anchor_generator, grids, canvas)

    def describe(self, levels: tuple[Level, ...], test: TestRules) -> Decode:
        return Decode(
            num_classes=self.settings.num_classes,
            coder=self.coder,
            clip=self.settings.bbox_coder.clip,
            selection=test.to_spec(),
            levels=levels,
        )
