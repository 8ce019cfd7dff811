"""Opens a site's cameras as one source, whose frames carry the cameras' names."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from edgedet.errors import EdgedetError
from edgedet.media.addresses import is_url, scrub
from edgedet.media.frames import Frame, Prepare, SourceChange
from edgedet.media.gstreamer import read_pipeline
from edgedet.media.inputs import Input, find_inputs
from edgedet.media.live import Connection, LiveFeed, read_stream
from edgedet.media.sources import Source
from edgedet.media.video import read_video
from edgedet.pipeline.frame_sizes import require_shapes_fit
from edgedet.serve.sections import blame
from edgedet.serve.site import CameraSettings

log = logging.getLogger(__name__)


class Feeds(Source):
    """All cameras, each tried until it answers. A video file is played in real time.

    Attributes:
        by_name: Each camera's feed, which counts its drops and reconnects.
        last_read: When the pipeline last asked for frames, by `time.monotonic`.
        between_batches: Called on the pipeline's thread, also while no camera sends.
    """

    def __init__(self, cameras: Sequence[CameraSettings]) -> None:
        self._cameras = {camera.name: camera for camera in cameras}
        self.by_name: dict[str, LiveFeed] = {}
        self.last_read = time.monotonic()
        self.between_batches: Callable[[], None] = lambda: None
        super().__init__([_input(camera) for camera in cameras], keep_trying=True)

    def read(self, size: int, prepare: Prepare) -> Iterator[list[Frame | SourceChange]]:
        for items in super().read(size, prepare):
            self.last_read = time.monotonic()
            yield items
            self.between_batches()

    def _feed(self, item: Input) -> LiveFeed:
        camera = self._cameras[item.name]

        def connect() -> Connection:
            try:
                if item.kind == "pipeline":
                    yield from read_pipeline(item.address)
                else:
                    yield from read_stream(item.address, item.name)
            except EdgedetError as error:
                raise EdgedetError(_discreet(error, camera)) from None

        if item.kind == "video":
            feed: LiveFeed = _Playback(item, camera, self._changed)
        else:
            feed = LiveFeed(item.name, connect, self._changed, self.problems, fps=item.fps)
        self.by_name[item.name] = feed
        return feed


class _Playback(LiveFeed):
    """Offers a file's frames when they are due, with their own numbers and times."""

    def __init__(self, item: Input, camera: CameraSettings, changed: threading.Condition) -> None:
        super().__init__(item.name, lambda: read_stream(item.address, item.name), changed)
        self._item, self._camera = item, camera

    def _run(self) -> None:
        reason = ""
        try:
            self._play()
        except Exception as error:
            reason = _discreet(error, self._camera)
            log.warning("%s", reason)
        self._announce(SourceChange(self.name, "down" if reason else "ended", reason))

    def _play(self) -> None:
        started = None
        first_index, first_time = 0, 0.0  # Of this time through the file.
        while True:
            for frame in read_video(self._item.address, self.name, self._item.fps):
                if started is None:
                    started = time.monotonic()
                    self._announce(SourceChange(self.name, "up"))
                frame.index += first_index
                frame.time += first_time
                if self._closed.wait(started + frame.time - time.monotonic()):
                    return
                frame.utc = time.time()
                with self._changed:
                    self._replace_frame(frame)
            if not self._camera.loop:
                return
            first_index, first_time = frame.index + 1, frame.time + frame.duration

    def _announce(self, change: SourceChange) -> None:
        with self._changed:
            self._waiting.append(change)
            self._changed.notify_all()


def _input(camera: CameraSettings) -> Input:
    with blame(f"cameras.{camera.name}"):
        try:
            item = _identify(camera.source)
        except EdgedetError as error:
            raise EdgedetError(_discreet(error, camera)) from None
        item = replace(item, name=camera.name, fps=camera.fps)
        require_shapes_fit(camera.shapes, [item])
    return replace(item, live=True)


def _identify(source: str) -> Input:
    try:
        item, *others = find_inputs(source)
    except EdgedetError:
        if not is_url(source) or source.startswith("file:"):
            raise
        return Input("stream", source, "", live=True)  # A web camera that is down at present.
    if others or not (item.live or item.kind == "video"):
        raise EdgedetError("The source must be a camera, a stream or one video file.")
    return item


def _discreet(error: Exception, camera: CameraSettings) -> str:
    """Return an error's message with none of the camera's secrets."""
    if not isinstance(error, EdgedetError):
        return f"Lost {camera.name}: {type(error).__name__}."
    message = scrub(str(error), camera.source)
    for secret in sorted(camera.secrets, key=len, reverse=True):
        message = message.replace(secret, "***")
    return message
