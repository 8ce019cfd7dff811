"""The stages that choose, track and count boxes. Each source needs a `Track` of its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgedet.box_filter import BoxFilter
from edgedet.detections import NO_ID, Detections
from edgedet.pipeline.protocols import Event, FrameResult, Stage
from edgedet.tracking.counter import Anchor, Counter, anchor_points, require_distinct
from edgedet.tracking.counts import Counts
from edgedet.tracking.geometry import Line, Shape, Zone
from edgedet.tracking.overlay import Overlay, Trails
from edgedet.tracking.tracker import TrackedFrame, Tracker


@dataclass(frozen=True)
class Choose(Stage):
    """Keeps the boxes that pass `box_filter`."""

    box_filter: BoxFilter

    def process(self, result: FrameResult) -> FrameResult:
        return replace(result, detections=self.box_filter(result.detections))


class Track(Stage):
    """Gives one source's boxes their ids, and adds its events and its `FrameResult.overlay`.

    It passes on the detector's own boxes: those that pass `box_filter`, and the weaker ones that
    continue a track. Those of confirmed tracks get their track's id and majority class.

    Args:
        source: The source's name, for the events.
        box_filter: The classes to track, and the scores from which tracks start. The detector
            should give all boxes from `lowest_useful_score(box_filter.lowest)` up.
        shapes, anchor, counts: As in `Counter`.
        first_id: As in `Tracker`.
    """

    def __init__(
        self,
        source: str,
        box_filter: BoxFilter,
        shapes: Sequence[Shape] = (),
        *,
        anchor: Anchor = "center",
        counts: Counts | None = None,
        first_id: int = 1,
    ) -> None:
        self._thresholds = box_filter.thresholds
        self._anchor = anchor
        self._tracker = Tracker(score_thr=box_filter.by_name, first_id=first_id)
        self._counter = Counter(shapes, source=source, anchor=anchor, counts=counts)
        self._trails = Trails()
        self._source = source
        self._frame_size: tuple[int, int] | None = None
        self._new_shapes: deque[tuple[Shape, ...]] = deque(maxlen=1)

    @property
    def counts(self) -> Counts:
        """The totals so far. Any thread may read them."""
        return self._counter.counts

    def set_shapes(self, shapes: Sequence[Shape]) -> None:
        """Count at these lines and zones from the next frame on. Any thread may call.

        Raises:
            EdgedetError: As `Counter.set_shapes` does, here and not in the pipeline.
        """
        require_distinct(shapes)
        if frame_size := self._frame_size:
            for shape in shapes:
                shape.require_inside(*frame_size, self._source)
        self._new_shapes.append(tuple(shapes))

    def process(self, result: FrameResult) -> FrameResult:
        frame, counter, found = result.frame, self._counter, result.detections
        self._frame_size = size = frame.width, frame.height
        events = counter.set_shapes(self._new_shapes.pop()) if self._new_shapes else []
        chosen = np.isfinite(self._thresholds[found.labels])
        if not chosen.all():
            found = found[chosen]
        tracked = self._tracker.step(found, frame.time)
        events += counter.update(tracked, frame.index, frame.time, size, utc=frame.utc)
        return replace(
            result,
            detections=self._with_ids(found, tracked),
            events=(*result.events, *events),
            overlay=self._overlay(tracked, frame.time, size),
        )

    def finish(self) -> list[Event]:
        return list(self._counter.finish())

    def _with_ids(self, found: Detections, tracked: TrackedFrame) -> Detections:
        ids, labels = np.full(len(found), NO_ID), found.labels.copy()
        ids[tracked.rows], labels[tracked.rows] = tracked.detections.ids, tracked.detections.labels
        shown = (ids != NO_ID) | (found.scores >= self._thresholds[found.labels])
        return Detections(found.boxes, found.scores, labels, found.classes, ids)[shown]

    def _overlay(self, tracked: TrackedFrame, time: float, size: tuple[int, int]) -> Overlay:
        found, counter = tracked.detections, self._counter
        assert found.ids is not None
        points, _ = anchor_points(found.boxes, size, self._anchor)
        self._trails.forget(tracked.ended)
        return Overlay(
            trails=self._trails.extend(found.ids.tolist(), points.tolist(), time),
            lines=tuple(shape for shape in counter.shapes if isinstance(shape, Line)),
            zones=tuple(shape for shape in counter.shapes if isinstance(shape, Zone)),
            counts=counter.counts,
            occupancy=counter.occupancy,
        )
