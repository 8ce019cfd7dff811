"""Chooses the frames to look at, when fewer are wanted than a source has."""

from __future__ import annotations

import math
from numbers import Real

from edgedet.errors import EdgedetError

# A frame may come this share of its duration before a tick. Just under a half, so that rounded
# timestamps do not decide between two frames that are equally near.
_EARLY = 0.45
_MIN_FPS, _MAX_FPS = 1e-6, 1e6


def check_fps(fps: object) -> float | None:
    """Return a user's rate as a float, or None for every frame."""
    if fps is None:
        return None
    if isinstance(fps, bool) or not isinstance(fps, Real) or not _MIN_FPS <= float(fps) <= _MAX_FPS:
        raise EdgedetError(
            f"The frames a second must be a number above 0, such as 5 or 0.5, not {fps!r}."
        )
    return float(fps)


class Pacer:
    """Takes the frame nearest to each tick of a clock, which starts at the source's time 0.

    The ticks are fixed, so the choice never drifts, and a gap is not followed by a burst.

    Args:
        fps: Ticks a second. With None, every frame is taken.
    """

    def __init__(self, fps: float | None) -> None:
        self.fps = fps
        self._served = -1

    def tick(self, time: float, duration: float) -> int:
        """Return the last tick that a frame shown at `time` for `duration` seconds can serve."""
        assert self.fps
        return math.floor(time * self.fps + _EARLY * min(duration * self.fps, 1))

    def take(self, time: float, duration: float) -> bool:
        """Whether to look at the next frame. Both arguments are in seconds."""
        if self.fps is None:
            return True
        tick = self.tick(time, duration)
        if tick <= self._served:
            return False
        self._served = tick
        return True

    def shown_for(self, duration: float) -> float:
        """Return the seconds that a taken frame stands for, with the skipped ones after it."""
        return max(duration, 1 / self.fps) if self.fps else duration
