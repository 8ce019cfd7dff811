"""Cameras and network streams: only the newest frame is kept, and a lost stream is reopened."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import TypeAlias

import av
from av.container import InputContainer

from edgedet.errors import EdgedetError
from edgedet.media import gstreamer
from edgedet.media.addresses import escape_login
from edgedet.media.decoding import (
    PATIENCE_S,
    STALL_S,
    Decoder,
    describe,
    is_recording,
    open_container,
)
from edgedet.media.frames import Frame, Picture, Timeline

log = logging.getLogger(__name__)

# One connection's pictures. None stands for a frame that was dropped without being decoded.
Connection: TypeAlias = Generator["Picture | None", None, None]

FIRST_RETRY_S, LAST_RETRY_S = 0.25, 8.0
_MAX_BACKLOG_S = 1.0
_WAITED_S = 0.002
_FEW = 5  # Frames. Until a connection has given these, its camera may just be slow.


class LiveFeed:
    """Reads one live source on its own thread, and notifies `changed` of each frame.

    Args:
        problems: Holds the reason for as long as the source has never given a frame, while it is
            tried again. With None, for a source that runs alone, that ends it with a `failure`.
    """

    def __init__(
        self,
        name: str,
        connect: Callable[[], Connection],
        changed: threading.Condition,
        problems: list[str] | None = None,
    ) -> None:
        self.name = name
        self.dropped = 0
        self.reconnects = 0
        self.failure: Exception | None = None
        self._problems = problems
        self._connect = connect
        self._changed = changed
        self._newest: tuple[Picture, int, float] | None = None
        self._timeline = Timeline()
        self._count = 0
        self._last_seen: float | None = None
        self._closed = threading.Event()
        self.thread = threading.Thread(target=self._run, name="edgedet-live", daemon=True)

    @property
    def started(self) -> bool:
        return self._last_seen is not None

    def take(self) -> Callable[[], Frame | None] | None:
        """With `changed` held, claim the newest frame. Call the result after releasing the lock."""
        if self._newest is None:
            return None
        (picture, index, stamp), self._newest = self._newest, None
        return partial(self._render, picture, index, stamp)

    def close(self) -> None:
        self._closed.set()

    def _render(self, picture: Picture, index: int, stamp: float) -> Frame | None:
        try:
            return Frame(picture.render(), index, stamp, self.name, picture.duration)
        except av.FFmpegError:  # This runs on the thread that all sources share.
            self.dropped += 1
            return None

    def _run(self) -> None:
        pause, outage = FIRST_RETRY_S, None
        while not self._closed.is_set():
            try:
                with closing(self._connect()) as pictures:
                    for picture in pictures:
                        if self._closed.is_set():
                            return
                        if outage:
                            self._recover(outage)
                        pause, outage = FIRST_RETRY_S, None
                        self._offer(picture)
                raise EdgedetError(f"{self.name} has stopped sending frames.")
            except Exception as error:
                if not self.started and self._problems is None:
                    self.failure = error  # Most likely a wrong address, so say so at once.
                    return
                if not outage and not self._closed.is_set():
                    outage = self._report(error)
            self._closed.wait(pause)
            pause = min(pause * 2, LAST_RETRY_S)

    def _report(self, error: Exception) -> str:
        reason = str(error)
        if not isinstance(error, EdgedetError):  # Its text may hold the whole address.
            reason = f"Lost {self.name}: {type(error).__name__}."
        if self.started:
            log.warning("%s Reconnecting.", reason.splitlines()[0])
        elif self._problems is not None:
            log.warning("%s\nIt will join when it comes up.", reason)
            self._problems.append(reason)
        return reason

    def _recover(self, outage: str) -> None:
        if self._last_seen is not None:
            self._timeline.resume(time.monotonic() - self._last_seen)
            self.reconnects += 1
            log.warning("%s is back.", self.name)
        elif self._problems is not None:
            self._problems.remove(outage)
            log.warning("%s has joined.", self.name)

    def _offer(self, picture: Picture | None) -> None:
        with self._changed:
            self.dropped += picture is None or self._newest is not None
            if picture is not None:
                self._newest = picture, self._count, self._timeline.place(picture)
                self._last_seen = time.monotonic()
                self._changed.notify_all()
            self._count += 1


def read_stream(address: str, name: str) -> Connection:
    """Yield the pictures of one connection to a URL or a V4L2 camera."""
    if address.startswith("rtsp") and (
        pipeline := gstreamer.hardware_pipeline(escape_login(address))
    ):
        worked = False
        with suppress(EdgedetError), closing(gstreamer.read_pipeline(pipeline)) as pictures:
            for picture in pictures:
                worked = True
                yield picture
        if worked:
            return
    # FFmpeg's timeout is set on opening, so a camera that proves slow is opened a second time.
    for timeout_s in (STALL_S, PATIENCE_S):
        with open_container(address, name, live=True, timeout_s=timeout_s) as container:
            if address.startswith(("http", "ftp")) and is_recording(container):
                raise EdgedetError(f"{name} is a file, but answered too late. Run it again.")
            decoder = Decoder(container, name, live=True)
            try:
                yield from _keep_up(_packets(container, decoder, timeout_s), decoder)
                return
            except av.FFmpegError as error:
                reason, silent = describe(error), isinstance(error, av.error.ExitError)
        if not silent or decoder.count >= _FEW:
            break
    # Raised out here, so that FFmpeg's error, which holds the password, is not its context.
    raise EdgedetError(f"Lost {name}: {reason}.")


def _packets(container: InputContainer, decoder: Decoder, timeout_s: float) -> Iterator[av.Packet]:
    """Yield the video's packets, and time out as FFmpeg does when they stop."""
    asked = time.monotonic()
    for packet in container.demux():
        # FFmpeg's own timeout is put off by sound, and once by the frame that its parser held.
        if time.monotonic() - asked > timeout_s:
            raise av.error.ExitError(0, "timed out")
        if packet.stream is decoder.stream and packet.size:
            yield packet
            asked = time.monotonic()


def _keep_up(packets: Iterator[av.Packet], decoder: Decoder) -> Connection:
    """Decode a stream's packets as they come, and leave out those that would add to the delay."""
    kind = decoder.stream.container.format.name
    opened = due = idle_since = time.monotonic()
    previous, shift, backlog, current = None, None, 0.0, False
    # Some decoders paint on grey until the first keyframe. H.264's does not, and may never get one.
    skipping = decoder.stream.codec_context.name != "h264"
    for packet in packets:
        gap = decoder.interval
        if previous is not None and packet.dts is not None and packet.dts > previous:
            gap = decoder.seconds(packet.dts - previous)
        previous = packet.dts
        if kind == "hls":  # It arrives in bursts of seconds, which would all be dropped.
            due = max(due + min(gap, 1.0), time.monotonic() - _MAX_BACKLOG_S)
            time.sleep(max(due - time.monotonic(), 0))
        # A CPU that cannot decode in real time lets delay pile up in the network's buffers.
        # Decoding can only be picked up again at a keyframe.
        backlog = max(backlog - gap, 0.0)
        skipping = backlog > _MAX_BACKLOG_S or (skipping and not packet.is_keyframe)
        if skipping:
            if current:
                yield None
            continue
        arrived = time.monotonic()
        # The first packets piled up while the stream was opened. They end when we have to wait.
        current |= arrived - idle_since > _WAITED_S or arrived - opened > _MAX_BACKLOG_S
        decoded = decoder.decode(packet)
        idle_since = time.monotonic()
        if current:
            backlog += idle_since - arrived
        elif decoder.count > 1 or not (kind == "rtsp" or "jpeg" in kind):
            continue  # Those two open on their first frame, and the next may be seconds away.
        for picture in decoded:
            # Motion JPEG carries no times: FFmpeg would make up 25 frames a second.
            if picture.time is None or "jpeg" in kind:
                yield picture._replace(time=arrived)
                continue
            if shift is None:  # So that the times of a second opening go on from the first's.
                shift = arrived - picture.time
            yield picture._replace(time=picture.time + shift)
