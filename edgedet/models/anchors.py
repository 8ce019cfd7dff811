"""Anchors: from their settings to a spec's levels, and from those to tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from edgedet.config.parts import Anchors
from edgedet.spec import Level, Quad, Size


def anchor_levels(settings: Anchors, grids: Sequence[Size], canvas: Size) -> tuple[Level, ...]:
    """Describe the anchors of feature maps with the sizes `grids`."""
    levels = []
    for index, (grid, step) in enumerate(zip(grids, settings.strides, strict=True)):
        stride = (step, step)
        if settings.type == "TorchvisionAnchorGenerator":
            stride = (canvas[0] // grid[0], canvas[1] // grid[1])
        levels.append(Level(grid=grid, stride=stride, base_anchors=base_anchors(settings, index)))
    return tuple(levels)


def base_anchors(settings: Anchors, level: int) -> tuple[Quad, ...]:
    """Return the anchors of a level's first cell, computed in float32 as MMDetection does."""
    size = (settings.base_sizes or settings.strides)[level]
    centre = settings.centers[level] if settings.centers else (settings.center_offset * size,) * 2
    tall = torch.tensor(settings.ratios).sqrt()[:, None]
    scales = torch.tensor(settings.all_scales)
    if settings.type == "TorchvisionAnchorGenerator":
        whole = (size * scales).floor()
        half = (torch.stack([1 / tall * whole, tall * whole], -1) / 2).round()
    else:
        half = torch.stack([size * (1 / tall) * scales, size * tall * scales], -1) / 2
    half = (half if settings.scale_major else half.transpose(0, 1)).reshape(-1, 2)
    corners = torch.cat([torch.tensor(centre) - half, torch.tensor(centre) + half], 1)
    return tuple(map(tuple, corners.tolist()))


@dataclass(frozen=True)
class AnchorGrid:
    """All of an image's anchors. A head with none has a square of one stride around each point."""

    boxes: Tensor  # (N, 4).
    strides: Tensor  # (N,): of each anchor's level.
    origins: Tensor  # (N, 2): the y and x of each anchor's cell.
    counts: tuple[int, ...]  # Anchors in each level.
    finest_stride: int

    def usable(self, sizes: Tensor, padded: Tensor, border: float) -> Tensor:
        """Return (B, N): whether an anchor's cell is on its image's own canvas and, unless
        `border` is negative, the anchor is no further than that outside the image."""
        usable = (self.origins < padded[:, None]).all(-1)
        if border >= 0:
            usable &= (self.boxes[:, :2] >= -border).all(-1)
            usable &= (self.boxes[:, 2:] < sizes.flip(-1)[:, None] + border).all(-1)
        return usable


@lru_cache(maxsize=32)
def anchor_grid(levels: tuple[Level, ...], device: torch.device) -> AnchorGrid:
    """Return the anchors of these levels. The result is shared: do not change it."""
    boxes, origins, strides = [], [], []
    for level in levels:
        rows, columns = (torch.arange(level.grid[i]) * float(level.stride[i]) for i in (0, 1))
        cells = torch.cartesian_prod(rows, columns)
        base = torch.tensor(level.base_anchors)
        boxes.append((cells[:, None, [1, 0, 1, 0]] + base).reshape(-1, 4))
        origins.append(cells.repeat_interleave(len(base), 0))
        strides.append(torch.full((level.count,), float(min(level.stride))))
    return AnchorGrid(
        boxes=torch.cat(boxes).to(device),
        strides=torch.cat(strides).to(device),
        origins=torch.cat(origins).to(device),
        counts=tuple(level.count for level in levels),
        finest_stride=min(min(level.stride) for level in levels),
    )
