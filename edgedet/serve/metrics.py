"""The service's figures, in Prometheus's format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edgedet.serve.live import Viewers
from edgedet.serve.state import SiteState

_DELAY_BUCKETS_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3, 0.5, 1, 2.5, 10)

# A metric's label values, followed by its value.
_Rows = Iterable[Sequence]


class Metrics(Collector):
    """Only the delay is recorded for each frame. The rest is read when it is asked for."""

    def __init__(self, state: SiteState, viewers: Viewers) -> None:
        self._state, self._viewers = state, viewers
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        delays = Histogram(
            "edgedet_frame_delay_seconds",
            "From a frame's decoding to its boxes and events. Its count is that of the frames.",
            ["camera"],
            buckets=_DELAY_BUCKETS_S,
            registry=self._registry,
        )
        by_camera = {name: delays.labels(name) for name in state.cameras}
        state.frame_listeners.append(lambda name, delay: by_camera[name].observe(delay))

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._cameras()
        yield from self._counts()
        yield from self._service()

    def _cameras(self) -> Iterator[Metric]:
        cameras, feeds = self._state.cameras.values(), self._state.feeds.by_name.values()
        rows: _Rows = [(camera.name, camera.state == "up") for camera in cameras]
        yield _gauge("camera_up", "1 while it sends frames.", "camera", rows)
        rows = [(camera.name, camera.fps) for camera in cameras]
        yield _gauge("camera_fps", "Frames a second that were looked at of late.", "camera", rows)
        rows = [(feed.name, feed.dropped) for feed in feeds]
        yield _counter("frames_dropped", "Frames passed over for a newer one.", "camera", rows)
        rows = [(feed.name, feed.reconnects) for feed in feeds]
        yield _counter("camera_reconnects", "Times that it came back.", "camera", rows)

    def _counts(self) -> Iterator[Metric]:
        totals = self._state.store.totals()
        rows: _Rows = [row for row in totals if row[2] in ("in", "out")]
        yield _counter("crossings", "Crossings of a line.", "camera line direction class", rows)
        for measure, text in (("visits", "Visits that began."), ("seconds", "Of ended visits.")):
            rows = [(*row[:2], *row[3:]) for row in totals if row[2] == measure]
            yield _counter(f"zone_{measure}", text, "camera zone class", rows)
        cameras = self._state.cameras.values()
        rows = [(camera.name, *zone) for camera in cameras for zone in camera.occupancy.items()]
        yield _gauge("zone_inside", "Tracks in a zone now.", "camera zone", rows)

    def _service(self) -> Iterator[Metric]:
        state, store = self._state, self._state.store
        rows: _Rows = [(sender.name, not sender.problem) for sender in state.senders]
        yield _gauge("output_up", "0 while sending fails.", "output", rows)
        rows = [(sender.name, sender.waiting) for sender in state.senders]
        yield _gauge("output_waiting", "Events that it has yet to confirm.", "output", rows)
        rows = [("events", store.size("main")), ("snapshots", store.size("pictures"))]
        yield _gauge("storage_bytes", "The size of a database.", "kind", rows)
        yield _counter("events", "Events that were ever stored.", "", [[store.last_seq]])
        rows = [[store.lost + state.recorder.lost]]
        yield _counter("events_lost", "Events given up for lack of room.", "", rows)
        yield _gauge("viewers", "Open live connections.", "", [[len(self._viewers)]])
        rows = [[self._viewers.encoded]]
        yield _counter("pictures_encoded", "Frames encoded for viewers.", "", rows)


def _maker(
    family: type[GaugeMetricFamily | CounterMetricFamily],
) -> Callable[[str, str, str, _Rows], Metric]:
    def make(name: str, text: str, labels: str, rows: _Rows) -> Metric:
        metric = family(f"edgedet_{name}", text, labels=labels.split())
        for *values, value in rows:
            metric.add_metric(values, float(value))
        return metric

    return make


_gauge, _counter = _maker(GaugeMetricFamily), _maker(CounterMetricFamily)
