"""One camera while the service runs: its tracks, its lines and zones, and its state."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from edgedet.box_filter import BoxFilter
from edgedet.errors import EdgedetError
from edgedet.media.frames import SourceChange
from edgedet.pipeline.protocols import Event, FrameResult, Stage
from edgedet.pipeline.track import Track
from edgedet.serve.site import MAX_SHAPES, CameraSettings, require_name
from edgedet.serve.store import Store
from edgedet.tracking.counter import EVENTS_FORMAT, iso_time
from edgedet.tracking.geometry import Line, Shape, Zone

log = logging.getLogger(__name__)

KINDS: dict[str, type[Shape]] = {"line": Line, "zone": Zone}
_RECENT_FRAMES = 25  # Over which the rate and the delay are averaged.

# By line or zone, then by measure (in, out, visits or seconds), then by class.
Totals = Mapping[str, Mapping[str, Mapping[str, float]]]


class Camera(Stage):
    """The pipeline calls `process`, `finish` and `changed`. Any thread may use the rest.

    Attributes:
        state: "starting", "up", "down" or "ended".
        latest: The newest frame's result.
        shapes: By kind and name. It is replaced, never changed.
    """

    def __init__(self, settings: CameraSettings, box_filter: BoxFilter, store: Store) -> None:
        self.settings, self.name = settings, settings.name
        self.state, self.reason, self.since = "starting", "", time.time()
        self.latest: FrameResult | None = None
        self.size: tuple[int, int] | None = None  # Width and height.
        self._box_filter, self._store = box_filter, store
        self._last_track, self._reported_down = store.camera(self.name)
        self._in_file = {(shape.kind, shape.name): shape for shape in settings.shapes}
        self.shapes = self._with_stored_edits()
        self._editing = threading.Lock()
        self._track: Track | None = None
        self._counted: object = None  # The `shapes` that `_track` has.
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_FRAMES)  # When, delay.

    def process(self, result: FrameResult) -> FrameResult:
        size = result.frame.width, result.frame.height
        if self._track is None or size != self.size:
            result = replace(result, events=tuple(self.finish()))
            self.size, self._counted = size, None
            self._track = Track(
                self.name,
                self._box_filter,
                anchor=self.settings.anchor,
                first_id=self._last_track + 1,
            )
        if (shapes := self.shapes) is not self._counted:
            self._counted = shapes
            problems = {shape: self._problem(shape) for shape in shapes.values()}
            for problem in filter(None, problems.values()):
                log.warning("%s It is not counted.", problem)
            self._track.set_shapes([shape for shape in problems if not problems[shape]])
        self.latest = result = self._track.process(result)
        if len(result.detections) and result.detections.ids is not None:
            self._last_track = max(self._last_track, int(result.detections.ids.max()))
        return result

    def finish(self) -> list[Event]:
        track, self._track = self._track, None
        return track.finish() if track else []

    def note_delay(self, seconds: float) -> None:
        self._recent.append((time.monotonic(), seconds))

    def changed(self, change: SourceChange) -> list[Event]:
        """Take a new state, and return its event. An outage has one, even across restarts."""
        self.state, self.reason, self.since = change.state, change.reason, time.time()
        self._recent.clear()
        down = change.state == "down"
        if change.state == "ended" or down == self._reported_down:
            return []
        self._reported_down = down
        event = {"event": "camera_down", "reason": self.reason} if down else {"event": "camera_up"}
        return [{**event, "utc": iso_time(self.since), "format": EVENTS_FORMAT}]

    def set_shape(self, kind: str, name: str, points: Any) -> None:
        """Store a line or zone, and count at it from the next frame on. None deletes it.

        Raises:
            EdgedetError: If it is no such shape, lies outside the frame, or is one too many.
        """
        with self._editing:
            shapes = dict(self.shapes)
            if points is None:
                shapes.pop((kind, name), None)
            else:
                require_name(name)
                shapes[kind, name] = shape = KINDS[kind](name, points)
                if problem := self._problem(shape):
                    raise EdgedetError(problem)
                if len(shapes) > max(MAX_SHAPES, len(self.shapes)):
                    raise EdgedetError(f"A camera may have {MAX_SHAPES} lines and zones at most.")
            now, in_file = (
                _points(shapes.get((kind, name))),
                _points(self._in_file.get((kind, name))),
            )
            self._store.set_edit(self.name, kind, name, now, in_file)
            self.shapes = shapes

    @property
    def fps(self) -> float:
        """Frames a second of late. It falls once the next frame is overdue."""
        recent = list(self._recent)
        if len(recent) < 2:
            return 0.0
        first, last, now = recent[0][0], recent[-1][0], time.monotonic()
        return min((len(recent) - 1) / max(last - first, 1e-6), len(recent) / (now - first + 1e-6))

    @property
    def occupancy(self) -> Mapping[str, int]:
        latest = self.latest
        return latest.overlay.occupancy if latest and latest.overlay and self.state == "up" else {}

    def describe(self, totals: Totals, dropped: int) -> dict[str, Any]:
        """Return the camera as the API gives it."""
        delays = [delay for _, delay in list(self._recent)]
        width, height = self.size or (None, None)
        described: dict[str, Any] = {
            "name": self.name,
            "source": self.settings.shown_source,
            "state": self.state,
            "reason": self.reason,
            "since": iso_time(self.since),
            "width": width,
            "height": height,
            "fps": round(self.fps, 2),
            "delay_ms": round(1000 * sum(delays) / len(delays), 1) if delays else None,
            "dropped": dropped,
            "lines": [],
            "zones": [],
        }
        for shape in self.shapes.values():
            counts = self._counts(shape, totals.get(shape.name, {}))
            about = {"name": shape.name, "points": shape.points, "problem": self._problem(shape)}
            described[f"{shape.kind}s"].append(about | counts)
        return described

    def _counts(self, shape: Shape, totals: Mapping[str, Mapping[str, float]]) -> dict[str, Any]:
        measures = ("in", "out") if isinstance(shape, Line) else ("visits",)
        by_class = {measure: totals.get(measure, {}) for measure in measures}
        counts: dict[str, Any] = {measure: sum(by_class[measure].values()) for measure in measures}
        counts["classes"] = {
            name: {measure: by_class[measure].get(name, 0) for measure in measures}
            for name in sorted(set().union(*by_class.values()))
        }
        if isinstance(shape, Zone):
            counts["inside"] = self.occupancy.get(shape.name, 0)
            counts["seconds"] = round(sum(totals.get("seconds", {}).values()), 3)
        return counts

    def _problem(self, shape: Shape) -> str:
        try:
            if size := self.size:
                shape.require_inside(*size, self.name)
        except EdgedetError as error:
            return str(error)
        return ""

    def _with_stored_edits(self) -> dict[tuple[str, str], Shape]:
        """The later change wins: an edit holds until the file's shape of that name changes."""
        shapes = dict(self._in_file)
        for kind, name, points, in_file_then in self._store.edits(self.name):
            if in_file_then != _points(self._in_file.get((kind, name))):
                log.warning(
                    "The site file has changed the %s %r of %s, so its edit on the page (%s) ends.",
                    *(kind, name, self.name, points or "deleted"),
                )
                self._store.set_edit(self.name, kind, name, None, None)
            elif points is None:
                del shapes[kind, name]
            else:
                shapes[kind, name] = KINDS[kind](name, points)
        return shapes


def _points(shape: Shape | None) -> list[list[float]] | None:
    return None if shape is None else [list(point) for point in shape.points]
