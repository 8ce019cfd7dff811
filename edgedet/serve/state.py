"""The running site: it takes the pipeline's results, and describes itself to the web side."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from edgedet import __version__
from edgedet.media.frames import SourceChange
from edgedet.pipeline.protocols import Event, FrameResult, Sink
from edgedet.serve.camera import Camera, Totals
from edgedet.serve.delivery import Sender
from edgedet.serve.feeds import Feeds
from edgedet.serve.recorder import Recorder
from edgedet.serve.site import Site
from edgedet.serve.store import Store
from edgedet.tracking.counter import iso_time

_STALLED_S = 30  # The pipeline asks for frames ten times a second, even while none come.

_OUTAGE_S = 5  # Tracks may go on through a shorter one.


@dataclass(kw_only=True)
class SiteState(Sink):
    """Methods that give totals read the store, so they may wait for the disk."""

    site: Site
    model: dict[str, Any]  # As the API gives it.
    cameras: dict[str, Camera]
    feeds: Feeds
    store: Store
    recorder: Recorder
    senders: Sequence[Sender]
    # Called on the pipeline's thread, with a camera's name and its newest frame's delay in seconds.
    frame_listeners: list[Callable[[str, float], None]] = field(default_factory=list)

    def write(self, result: FrameResult) -> None:
        frame = result.frame
        assert frame.utc is not None
        delay = max(time.time() - frame.utc, 0)
        self.cameras[frame.source].note_delay(delay)
        for listener in self.frame_listeners:
            listener(frame.source, delay)

    def write_events(self, events: Sequence[Event]) -> None:
        camera = self.cameras[events[0]["source"]]
        self._record(camera, events, camera.latest)

    def source_changed(self, change: SourceChange) -> None:
        camera = self.cameras[change.source]
        if events := camera.changed(change):
            self._record(camera, events, None)

    def end_stale_tracks(self) -> None:
        """End the visits at cameras that stay down, whose next frame may be days away."""
        for camera in self.cameras.values():
            is_stale = camera.state == "down" and time.time() - camera.since > _OUTAGE_S
            if is_stale and (events := camera.finish()):
                self.write_events(events)

    def totals(self) -> dict[str, Totals]:
        """Return the stored totals by camera."""
        totals: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
        for camera, name, measure, class_name, total in self.store.totals():
            totals[camera][name][measure][class_name] = total
        return totals

    def describe(self) -> dict[str, Any]:
        """Return the site as the API gives it."""
        totals = self.totals()
        return {
            "name": self.site.name,
            "version": __version__,
            "utc": iso_time(time.time()),
            "model": self.model,
            "outputs": self._outputs(),
            "cameras": [
                camera.describe(totals[name], self.feeds.by_name[name].dropped)
                for name, camera in self.cameras.items()
            ],
        }

    def health(self) -> dict[str, Any]:
        """`status` is "failing" if the service itself is, and "degraded" if what it uses is."""
        stalled = time.monotonic() - self.feeds.last_read > _STALLED_S
        states = {name: camera.state for name, camera in self.cameras.items()}
        if stalled or self.recorder.problem:
            status = "failing"
        elif "down" in states.values() or any(sender.problem for sender in self.senders):
            status = "degraded"
        else:
            status = "ok"
        return {
            "status": status,
            "detector": "stalled" if stalled else "ok",
            "storage": self.recorder.problem or "ok",
            "cameras": states,
            "outputs": self._outputs(),
        }

    def _outputs(self) -> list[dict[str, Any]]:
        return [
            {"name": sender.name, "connected": not sender.problem, "waiting": sender.waiting}
            for sender in self.senders
        ]

    def _record(self, camera: Camera, events: Sequence[Event], result: FrameResult | None) -> None:
        source = camera.settings.shown_source
        self.recorder.add([{"camera": camera.name, **e, "source": source} for e in events], result)
