"""Counts one source's tracks at lines and in zones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from typing import Any, Literal, get_args

import numpy as np

from edgedet.errors import EdgedetError
from edgedet.tracking.counts import Counts
from edgedet.tracking.geometry import Line, Shape, Zone
from edgedet.tracking.tracker import TrackedFrame
from edgedet.tracking.watchers import Happening, LineWatcher, Moment, Sightings, ZoneWatcher

Anchor = Literal["center", "bottom"]

EVENTS_FORMAT = 1
# A point is kept this far inside the frame, so that one of a box which the frame's edge cuts is
# still between the ends of a line, or inside a zone, that was drawn about up to that edge.
_INSET = 0.01  # Of the frame's width and height.


class Counter:
    """Gives the events of one source, and their totals. One thread at a time may use it.

        tracker, counter = Tracker(), Counter([Line("door", [620, 432, 620, 0])])
        for frame, found in detector.stream("clip.mp4"):
            tracked = tracker.step(found, frame.time)
            print(counter.update(tracked, frame.index, frame.time, (frame.width, frame.height)))
        print(counter.finish(), counter.counts)

    Args:
        shapes: Lines and zones.
        source: Its name, for the events.
        anchor: The point of a box that counts: its "center", or the middle of its "bottom" edge.
        counts: Totals to go on from.
    """

    def __init__(
        self,
        shapes: Sequence[Shape] = (),
        *,
        source: str = "",
        anchor: Anchor = "center",
        counts: Counts | None = None,
    ) -> None:
        require_anchor(anchor)
        self.counts = counts or Counts()
        self._source = source
        self._anchor = anchor
        self._watchers: dict[Shape, LineWatcher | ZoneWatcher] = {}
        self._frame_size: tuple[int, int] | None = None
        self._class_names: dict[int, str] = {}  # Of the tracks that have not ended, by id.
        # An "exit" has the class of its "enter", so that the totals of each class add up.
        self._entered_as: dict[tuple[str, int], str] = {}
        self.set_shapes(shapes)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(self._watchers)

    @property
    def occupancy(self) -> dict[str, int]:
        """How many tracks are in each zone now."""
        return {
            shape.name: watcher.occupants
            for shape, watcher in self._watchers.items()
            if isinstance(watcher, ZoneWatcher)
        }

    def set_shapes(self, shapes: Sequence[Shape]) -> list[dict[str, Any]]:
        """Count at these lines and zones from now on. Return the last events of the others.

        Those that are unchanged go on undisturbed. Totals are kept by name, also of moved ones.

        Raises:
            EdgedetError: If two have one kind and name, or one is outside the frame. Nothing is
                changed then.
        """
        require_distinct(shapes)
        if self._frame_size:
            self._require_inside(shapes, self._frame_size)
        removed = [watcher for shape, watcher in self._watchers.items() if shape not in shapes]
        self._watchers = {shape: self._watchers.get(shape) or _watcher(shape) for shape in shapes}
        return self._end(self._class_names, removed)

    def update(
        self,
        tracked: TrackedFrame,
        frame: int,
        time: float,
        frame_size: tuple[int, int],
        *,
        utc: float | None = None,
    ) -> list[dict[str, Any]]:
        """Take every result of `Tracker.step`, and return the events that are now certain.

        Args:
            frame, time: The frame's number, and its time in seconds.
            frame_size: Its width and height.
            utc: Its time in seconds since 1970, if the source is live.

        Raises:
            EdgedetError: If a line or zone is outside the frame.
        """
        if frame_size != self._frame_size:
            self._require_inside(self.shapes, frame_size)
            self._frame_size = frame_size
        events = self._end(tracked.ended, self._watchers.values())
        for id_ in tracked.ended:
            self._class_names.pop(id_, None)

        found, moment = tracked.detections, Moment(frame, time, utc)
        assert found.ids is not None
        ids = found.ids.tolist()
        new = [row for row, id_ in enumerate(ids) if id_ not in self._class_names]
        self._class_names.update(zip(ids, found.names, strict=True))
        if new:  # It may have crossed a line before it was confirmed.
            new_ids, boxes = [ids[row] for row in new], tracked.first_boxes[new]
            events += self._see(moment, new_ids, boxes, frame_size)
        if ids and self._watchers:
            events += self._see(moment, ids, found.boxes, frame_size)
        return events

    def finish(self) -> list[dict[str, Any]]:
        """End all tracks, which closes their visits, and return the last events."""
        events = self._end(self._class_names, self._watchers.values())
        self._class_names.clear()
        return events

    def _require_inside(self, shapes: Sequence[Shape], frame_size: tuple[int, int]) -> None:
        for shape in shapes:
            shape.require_inside(*frame_size, self._source or "the source")

    def _see(
        self, moment: Moment, ids: list[int], boxes: np.ndarray, frame_size: tuple[int, int]
    ) -> list[dict[str, Any]]:
        points, extents = anchor_points(boxes, frame_size, self._anchor)
        seen = Sightings(
            moment=moment, ids=ids, points=points, extents=extents, frame_size=frame_size
        )
        watchers = self._watchers.values()
        return self._record([each for watcher in watchers for each in watcher.see(seen)])

    def _end(
        self, ids: Iterable[int], watchers: Iterable[LineWatcher | ZoneWatcher]
    ) -> list[dict[str, Any]]:
        return self._record(
            [each for watcher in watchers for id_ in ids for each in watcher.end(id_)]
        )

    def _record(self, happenings: list[Happening]) -> list[dict[str, Any]]:
        events = [self._event(happening) for happening in happenings]
        if events:
            self.counts = self.counts.plus(events)
        return events

    def _event(self, happening: Happening) -> dict[str, Any]:
        class_name, moment = self._class_names[happening.id], happening.moment
        if happening.event == "enter":
            self._entered_as[happening.name, happening.id] = class_name
        elif happening.event == "exit":
            class_name = self._entered_as.pop((happening.name, happening.id))
        event = {
            "event": happening.event,
            "name": happening.name,
            "id": happening.id,
            "class": class_name,
            "direction": happening.direction,
            "seconds": None if happening.seconds is None else round(happening.seconds, 6),
            "source": self._source,
            "frame": moment.frame,
            "time": round(moment.time, 6),
            "utc": None if moment.utc is None else iso_time(moment.utc),
            "format": EVENTS_FORMAT,
        }
        return {key: value for key, value in event.items() if value is not None}


def require_distinct(shapes: Sequence[Shape]) -> None:
    named = set()
    for shape in shapes:
        if (shape.kind, shape.name) in named:
            raise EdgedetError(f"Two {shape.kind}s are named {shape.name!r}. Rename one.")
        named.add((shape.kind, shape.name))


def require_anchor(anchor: str) -> None:
    if anchor not in get_args(Anchor):
        raise EdgedetError(f"The anchor must be 'center' or 'bottom', not {anchor!r}.")


def anchor_points(
    boxes: np.ndarray, frame_size: tuple[int, int], anchor: Anchor
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 2) points that count, and the (N, 2) widths and heights, of (N, 4) boxes.

    Both are of the part that is in the frame, whose size is (width, height). So it makes no
    difference whether a detector clips its boxes.
    """
    size = np.array(frame_size, np.float64)
    visible = boxes.reshape(-1, 2, 2).clip(0, size)
    top_left, bottom_right = visible[:, 0], visible[:, 1]
    points = (top_left + bottom_right) / 2
    if anchor == "bottom":
        points[:, 1] = bottom_right[:, 1]
    return points.clip(size * _INSET, size * (1 - _INSET)), bottom_right - top_left


def iso_time(utc: float) -> str:
    """Return seconds since 1970 as ISO 8601, such as "2027-01-02T09:55:54.120+00:00"."""
    return datetime.fromtimestamp(utc, timezone.utc).isoformat(timespec="milliseconds")


def _watcher(shape: Shape) -> LineWatcher | ZoneWatcher:
    if isinstance(shape, Line):
        return LineWatcher(shape)
    assert isinstance(shape, Zone)
    return ZoneWatcher(shape)
