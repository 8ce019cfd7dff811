"""Turns the points of tracks into crossings of one line, or visits to one zone.

A track must get clear of a line or border, by a margin that grows with its box, before it counts.
So jitter counts nothing. An event still has the frame and time at which the border was passed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from edgedet.tracking.geometry import Line, Zone

_MARGIN = 0.25  # Of a box's extent. Several times a detector's jitter.
_NARROW_ZONE_MARGIN = 0.25  # Of a zone's thickness, so that a large box can enter a small zone.
_STEP_PARTS = 32  # A long step between two boxes is followed in this many parts.
_SETTLED_S = 1.0  # A track that stays inside a zone this long has entered, however near the border.


class Moment(NamedTuple):
    frame: int
    time: float
    utc: float | None = None  # Seconds since 1970, for a live source.

    def towards(self, later: Moment, share: float) -> Moment:
        """Return the moment that is `share` of the way to `later`."""
        seconds = share * (later.time - self.time)
        return Moment(
            frame=round(self.frame + share * (later.frame - self.frame)),
            time=self.time + seconds,
            utc=None if self.utc is None else self.utc + seconds,
        )


class Sightings(NamedTuple):
    """Where N tracks are at one moment."""

    moment: Moment
    ids: list[int]
    points: np.ndarray  # (N, 2): x, y of the point that counts.
    extents: np.ndarray  # (N, 2): width and height of the box.
    frame_size: tuple[int, int]  # Width and height.


@dataclass(frozen=True, kw_only=True)
class Happening:
    """An event, still without its class and source."""

    event: Literal["cross", "enter", "exit"]
    name: str
    id: int
    moment: Moment
    direction: Literal["in", "out"] | None = None
    seconds: float | None = None


@dataclass(slots=True, kw_only=True)
class _Approach:
    """One track, as a line sees it."""

    point: np.ndarray
    depth: float
    home_is_in: bool  # The side on which it was last clear of the line, or else first seen.
    was_clear: bool
    passed: Moment | None = None  # When it last passed the line, unless that was beyond the ends.


class LineWatcher:
    """Reports the tracks that cross `shape`."""

    def __init__(self, line: Line) -> None:
        self.shape = line
        self._tracks: dict[int, _Approach] = {}

    def see(self, seen: Sightings) -> Iterator[Happening]:
        depths = self.shape.depth(seen.points)
        clear = np.abs(depths) > _MARGIN * (seen.extents @ np.abs(self.shape.inward))
        for id_, point, depth, is_clear in zip(
            seen.ids, seen.points, depths.tolist(), clear.tolist(), strict=True
        ):
            is_in, track = depth > 0, self._tracks.get(id_)
            if track is None:
                self._tracks[id_] = _Approach(
                    point=point, depth=depth, home_is_in=is_in, was_clear=is_clear
                )
                continue
            if is_in != (track.depth > 0):
                on_line = track.point + (point - track.point) * track.depth / (track.depth - depth)
                track.passed = seen.moment if self.shape.is_between_ends(on_line) else None
            track.point, track.depth = point, depth
            if is_clear:
                if is_in != track.home_is_in:
                    yield from self._crossing(id_, track)
                track.home_is_in, track.was_clear = is_in, True

    def end(self, id_: int) -> Iterator[Happening]:
        """Forget a track. One that came from afar and ended just past the line has crossed it."""
        track = self._tracks.pop(id_, None)
        if track and track.was_clear and (track.depth > 0) != track.home_is_in:
            yield from self._crossing(id_, track)

    def _crossing(self, id_: int, track: _Approach) -> Iterator[Happening]:
        if track.passed:
            yield Happening(
                event="cross",
                name=self.shape.name,
                id=id_,
                moment=track.passed,
                direction="in" if track.depth > 0 else "out",
            )


@dataclass(slots=True, kw_only=True)
class _Visit:
    """One track in a zone."""

    began: Moment
    last_seen: Moment
    entered: bool = False  # Whether it is certain, and was reported.
    left: Moment | None = None  # Since when it is outside, but not yet clear of the border.


class _Place(NamedTuple):
    """Where a track was seen, and how deep in the zone that is."""

    point: list[float]
    depth: float
    moment: Moment


class ZoneWatcher:
    """Reports the tracks that enter and exit `shape`. Every "enter" gets its "exit"."""

    def __init__(self, zone: Zone) -> None:
        self.shape = zone
        self._visits: dict[int, _Visit] = {}
        self._places: dict[int, _Place] = {}

    @property
    def occupants(self) -> int:
        return sum(visit.entered for visit in self._visits.values())

    def see(self, seen: Sightings) -> Iterator[Happening]:
        depths = self.shape.depth(seen.points, seen.frame_size).tolist()
        margins = (_MARGIN * seen.extents.min(axis=1)).tolist()
        for id_, point, depth, margin in zip(
            seen.ids, seen.points.tolist(), depths, margins, strict=True
        ):
            place = _Place(point=point, depth=depth, moment=seen.moment)
            if last := self._places.get(id_):
                for moment, depth_then in self._between(last, place, margin, seen.frame_size):
                    yield from self._move(id_, depth_then, margin, moment)
            self._places[id_] = place
            if depth >= 0 or id_ in self._visits:
                yield from self._move(id_, depth, margin, seen.moment)

    def end(self, id_: int) -> Iterator[Happening]:
        """Forget a track, and close its visit."""
        self._places.pop(id_, None)
        return self._close(id_)

    def _between(
        self, last: _Place, now: _Place, margin: float, frame_size: tuple[int, int]
    ) -> Iterable[tuple[Moment, float]]:
        """Return moments and depths along a step so long that it may hide a visit, or a gap."""
        if math.dist(last.point, now.point) <= abs(last.depth) + abs(now.depth) + margin:
            return ()
        shares = np.arange(1, _STEP_PARTS) / _STEP_PARTS
        points = last.point + shares[:, None] * np.subtract(now.point, last.point)
        moments = [last.moment.towards(now.moment, share) for share in shares.tolist()]
        return zip(moments, self.shape.depth(points, frame_size).tolist(), strict=True)

    def _move(self, id_: int, depth: float, margin: float, now: Moment) -> Iterator[Happening]:
        visit = self._visits.get(id_)
        if depth >= 0:
            if visit is None:
                visit = self._visits[id_] = _Visit(began=now, last_seen=now)
            visit.last_seen, visit.left = now, None
            if not visit.entered and (
                depth > min(margin, _NARROW_ZONE_MARGIN * self.shape.thickness)
                or now.time - visit.began.time >= _SETTLED_S
            ):
                visit.entered = True
                yield Happening(event="enter", name=self.shape.name, id=id_, moment=visit.began)
        elif visit is not None:
            visit.left = visit.left or now
            if not visit.entered or depth < -margin:
                yield from self._close(id_)

    def _close(self, id_: int) -> Iterator[Happening]:
        """End a track's visit, at the time when it left or was last seen."""
        visit = self._visits.pop(id_, None)
        if visit and visit.entered:
            moment = visit.left or visit.last_seen
            seconds = moment.time - visit.began.time
            yield Happening(
                event="exit", name=self.shape.name, id=id_, moment=moment, seconds=seconds
            )
