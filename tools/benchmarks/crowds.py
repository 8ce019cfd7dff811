"""Generated scenes with known paths, as a poor detector would report them."""

from __future__ import annotations

import numpy as np

from edgedet import Detections

CLASSES = ("person", "car")


def observe(
    rng: np.random.Generator,
    centres: np.ndarray,
    sizes: np.ndarray,
    *,
    missing: float = 0.2,
    jitter: float = 0.04,
) -> Detections:
    """Return boxes for (N, 2) centres and (N, 2) sizes, in a random order.

    Args:
        missing: The chance that an object gets no box.
        jitter: The standard deviation of each edge, as a share of the box's width or height.
    """
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
    boxes += rng.normal(0, jitter, boxes.shape) * np.tile(sizes, 2)
    boxes = rng.permutation(boxes[rng.random(len(boxes)) >= missing])
    return Detections(boxes, rng.uniform(0.55, 0.95, len(boxes)), [0] * len(boxes), CLASSES)


def crowd(objects: int, frames: int, *, fps: float = 30, seed: int = 0) -> list[Detections]:
    """Return the frames of `objects` people who walk straight through each other, in 4K."""
    rng = np.random.default_rng(seed)
    starts = rng.uniform((0, 0), (3840, 2160), (objects, 2))
    sizes = rng.uniform(0.7, 1.3, (objects, 1)) * (40, 100)
    velocities = rng.normal(0, 50, (objects, 2))
    return [
        observe(rng, starts + velocities * frame / fps, sizes, missing=0.02)
        for frame in range(frames)
    ]
