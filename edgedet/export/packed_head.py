"""Runs a head that all levels share once over the coarse levels, instead of once for each.

A convolution on a few hundred cells leaves most of a GPU idle, and costs a launch all the same.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgedet.models.heads.base import Head, Outputs
from edgedet.models.heads.retina import RetinaHead
from edgedet.spec import Level


def can_pack(head: Head, levels: tuple[Level, ...]) -> bool:
    """A GroupNorm would mix the levels' statistics, and a head's subclass may tell them apart."""
    mixes = any(isinstance(layer, nn.GroupNorm) for layer in head.modules())
    return type(head) is RetinaHead and not mixes and len(levels) > 2


class PackedHead(nn.Module):
    """The second level lies on the left of one map, and the coarser ones in a column beside it.

    Gaps of one cell, zeroed after each layer, are to a 3x3 convolution what its padding was.
    """

    mask: Tensor

    def __init__(self, head: RetinaHead, levels: tuple[Level, ...]) -> None:
        super().__init__()
        self.head = head
        (height, width), *column = (level.grid for level in levels[1:])
        self.places, top = [(slice(0, height), slice(0, width))], 0
        for rows, columns in column:
            self.places.append((slice(top, top + rows), slice(width + 1, width + 1 + columns)))
            top += rows + 1
        self.height, self.column_width = max(height, top - 1), 1 + column[0][1]
        mask = torch.zeros(1, 1, self.height, width + self.column_width)
        for place in self.places:
            mask[0, 0][place] = 1
        self.register_buffer("mask", mask)

    def forward(self, maps: list[Tensor]) -> Outputs:
        head, packed = self.head, self._pack(maps[1:])
        results = []
        for tower, last in ((head.cls_convs, head.retina_cls), (head.reg_convs, head.retina_reg)):
            x = packed
            for block in tower:
                x = block(x) * self.mask
            x = last(x)
            results.append(
                [last(tower(maps[0])), *(x[..., rows, cols] for rows, cols in self.places)]
            )
        return tuple(head.join(per_level) for per_level in results)

    def _pack(self, maps: list[Tensor]) -> Tensor:
        left, *column = maps
        left = F.pad(left, (0, 0, 0, self.height - self.places[0][0].stop))
        # Each map of the column is padded down to where the next begins, and has a gap on its left.
        ends = [*(rows.start for rows, _ in self.places[2:]), self.height]
        padded = []
        for x, (rows, columns), end in zip(column, self.places[1:], ends, strict=True):
            right = self.column_width - 1 - (columns.stop - columns.start)
            padded.append(F.pad(x, (1, right, 0, end - rows.stop)))
        return torch.cat([left, torch.cat(padded, 2)], 3)
