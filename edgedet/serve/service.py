"""The job behind `edgedet serve`: it puts the parts together, and runs them until a signal."""

from __future__ import annotations

import os
import ssl
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import cast

from edgedet.box_filter import BoxFilter
from edgedet.detector import Detector, Device
from edgedet.errors import EdgedetError
from edgedet.formats.model_file import read_spec
from edgedet.pipeline.runner import Pipeline
from edgedet.pipeline.stages import Detect
from edgedet.resolve import resolve_model
from edgedet.serve.camera import Camera
from edgedet.serve.delivery import Receiver, Sender
from edgedet.serve.feeds import Feeds
from edgedet.serve.mqtt import Broker
from edgedet.serve.recorder import Recorder
from edgedet.serve.sections import blame
from edgedet.serve.server import listen, serving
from edgedet.serve.site import CameraSettings, Site
from edgedet.serve.state import SiteState
from edgedet.serve.store import Store
from edgedet.serve.webhook import Webhook
from edgedet.signals import on_first_signal
from edgedet.spec import ModelSpec
from edgedet.tracking.tracker import lowest_useful_score


def run_site(site: Site, on_ready: Callable[[str], None] = lambda _: None) -> None:
    """Run a site until Ctrl-C or SIGTERM. Open visits then end, and all events are stored.

    Args:
        on_ready: Called with the page's address, once it answers.

    Raises:
        EdgedetError: If the model, a video file, the port or the storage folder is unusable.
    """
    with ExitStack() as stack:
        with blame("model"):
            model = resolve_model(site.model, device=site.device)
            spec = read_spec(model)
        filters = {camera.name: _box_filter(camera, spec) for camera in site.cameras}
        feeds = stack.enter_context(closing(Feeds(site.cameras)))
        listener = stack.enter_context(listen(site.web))
        store = stack.enter_context(closing(Store(site.storage)))
        lowest = float(lowest_useful_score(min(each.lowest for each in filters.values())))
        device = cast("Device", site.device)
        detector = Detector(model, score_thr=lowest, device=device, backend=site.backend)
        stack.enter_context(detector)

        stack.enter_context(on_first_signal(feeds.stop))
        receivers = _receivers(site, store.site_id)
        senders = [stack.enter_context(closing(Sender(each, store))) for each in receivers]
        recorder = stack.enter_context(closing(Recorder(store)))

        def wake_senders(_events: object) -> None:
            for sender in senders:
                sender.wake()

        recorder.listeners.append(wake_senders)
        state = SiteState(
            site=site,
            model={
                "name": os.path.basename(site.model),
                "backend": detector.backend.name,
                "classes": spec.classes,
            },
            cameras={each.name: Camera(each, filters[each.name], store) for each in site.cameras},
            feeds=feeds,
            store=store,
            recorder=recorder,
            senders=senders,
        )
        feeds.between_batches = state.end_stale_tracks
        host, port = listener.getsockname()[:2]
        stack.enter_context(serving(state, listener))
        on_ready(f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/")
        Pipeline(feeds, Detect(detector), [state], stages=lambda name: [state.cameras[name]]).run()


def _box_filter(camera: CameraSettings, spec: ModelSpec) -> BoxFilter:
    with blame(f"cameras.{camera.name}.classes"):
        BoxFilter(spec.classes, classes=camera.classes)
    with blame(f"cameras.{camera.name}.score_thr"):
        return BoxFilter(
            spec.classes, classes=camera.classes, score_thr=camera.score_thr, default=spec.threshold
        )


def _receivers(site: Site, site_id: str) -> list[Receiver]:
    receivers: list[Receiver] = []
    try:
        if site.mqtt:
            receivers.append(Broker(site.mqtt, site_id))
        if site.webhook:
            receivers.append(Webhook(site.webhook))
    except ssl.SSLError:
        raise EdgedetError("A ca_file holds no certificate. Give one in PEM format.") from None
    return receivers
