"""The images on which an export or a plan is checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from edgedet.errors import EdgedetError
from edgedet.files import PathLike

REAL_IMAGES = 4  # Each costs a run of the reference, which is on the CPU.


@dataclass(frozen=True)
class RealImages:
    images: Sequence[np.ndarray] = field(repr=False)  # (H, W, 3) uint8 BGR, of any sizes.
    source: str  # Where they came from, for the user to read.


def read_real_images(source: PathLike | RealImages | None) -> RealImages | None:
    """Read a few images, spread over a video or a folder. What is not a source passes through."""
    if source is None or isinstance(source, RealImages):
        return source
    from edgedet.media.sources import sample_frames  # Only here: it needs PyAV.

    frames = list(sample_frames(source, REAL_IMAGES))
    if not frames:
        raise EdgedetError(f"{source} has no image to check on. Give --check-on another source.")
    return RealImages([frame.image for frame in frames], str(source))
