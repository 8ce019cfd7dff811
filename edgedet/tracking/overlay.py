"""What a picture of the tracks needs, beyond a frame's boxes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from edgedet.tracking.counts import Counts
from edgedet.tracking.geometry import Line, Point, Zone

_TRAIL_S = 2.0
_TRAIL_POINTS = 64  # At a high frame rate, this ends a trail sooner.


@dataclass(frozen=True, kw_only=True)
class Overlay:
    """One source's state after a frame. Later frames do not change it."""

    trails: Mapping[int, tuple[Point, ...]]  # By id, of the tracks in the frame. Oldest first.
    lines: tuple[Line, ...]
    zones: tuple[Zone, ...]
    counts: Counts
    occupancy: Mapping[str, int]  # How many tracks are in each zone.


class Trails:
    """Remembers where each track was in the last two seconds."""

    def __init__(self) -> None:
        self._trails: dict[int, tuple[deque[float], deque[Point]]] = {}

    def extend(
        self, ids: Iterable[int], points: Iterable[Iterable[float]], time: float
    ) -> dict[int, tuple[Point, ...]]:
        """Add each track's (x, y), and return these tracks' trails."""
        trails = {}
        for id_, (x, y) in zip(ids, points, strict=True):
            if id_ not in self._trails:
                self._trails[id_] = deque(), deque()
            times, trail = self._trails[id_]
            times.append(time)
            trail.append((x, y))
            while times[0] < time - _TRAIL_S or len(times) > _TRAIL_POINTS:
                times.popleft()
                trail.popleft()
            trails[id_] = tuple(trail)
        return trails

    def forget(self, ids: Iterable[int]) -> None:
        for id_ in ids:
            self._trails.pop(id_, None)
