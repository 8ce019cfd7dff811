"""Follows a teacher's patches through augmentation, so that each is found again in a batch.

A patch travels as an ignored box, whose label is below 0. Every transform then moves it with its
pixels, and none needs to know of it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from edgedet.data.augment import Example

_MOST_PATCHES = 576  # Of one augmented image, that are learned from.


@dataclass(frozen=True, kw_only=True)
class PatchGrid:
    """Equal patches that cover one image. They are numbered row by row, from `first`."""

    first: int
    shape: tuple[int, int]  # Rows and columns.


def with_patches(example: Example, grid: PatchGrid) -> Example:
    """Return the example with its patches after its own boxes."""
    count = math.prod(grid.shape)
    y, x = np.indices(grid.shape, np.float32).reshape(2, -1)
    side = example.corner / np.array(grid.shape[::-1] * 2, np.float32)
    return replace(
        example,
        boxes=np.concatenate([example.boxes, np.stack([x, y, x + 1, y + 1], 1) * side]),
        labels=np.concatenate([example.labels, -1 - grid.first - np.arange(count)]),
        ignore=np.concatenate([example.ignore, np.ones(count, bool)]),
    )


def take_patches(example: Example, seed: int) -> tuple[Example, np.ndarray]:
    """Return the example without its patches, and a random choice of those that still show.

    They are (P, 3) float32: the x and y of the centre, and the number. Spare rows hold -1.
    """
    rows = np.flatnonzero(example.labels < 0)
    rows = np.random.default_rng(seed).permutation(rows)[:_MOST_PATCHES]
    patches = np.full((_MOST_PATCHES, 3), -1, np.float32)
    patches[: len(rows), :2] = example.boxes[rows].reshape(-1, 2, 2).mean(1)
    patches[: len(rows), 2] = -1 - example.labels[rows]
    return example.keep(example.labels >= 0), patches
