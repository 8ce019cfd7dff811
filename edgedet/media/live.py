"""Cameras and network streams: only the newest frame is kept, and a lost stream is reopened."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import TypeAlias

import av
from av.container import InputContainer

from edgedet.errors import EdgedetError
from edgedet.media import gstreamer
from edgedet.media.addresses import escape_login
from edgedet.media.decoding import (
    PATIENCE_S,
    STALL_S,
    VideoDecoder,
    describe,
    is_recording,
    open_container,
)
from edgedet.media.frames import Frame, Picture, Prepare, SourceChange, Timeline
from edgedet.media.pacing import Pacer

log = logging.getLogger(__name__)

# One connection's pictures. None stands for a frame that was dropped without being decoded.
Connection: TypeAlias = Generator["Picture | None", None, None]

FIRST_RETRY_S, LAST_RETRY_S = 0.25, 8.0
_MAX_BACKLOG_S = 1.0  # How far decoding may fall behind before it skips to a keyframe.
_WAITED_S = 0.002  # A packet that took longer than this to read was not waiting in a buffer.
_FEW = 5  # Frames. Until a connection has given these, its camera may just be slow.
_UNDECODABLE_S = 60  # Packets with no picture for this long. Keyframes may be half of it apart.


class _UndecodableError(Exception):
    """Packets keep coming, but give no picture, as when a camera has changed its codec."""


class LiveFeed:
    """Reads one live source on its own thread, and notifies `changed` of each frame.

    Args:
        name: What frames and messages call it.
        connect: Opens the source, each time that it is lost.
        problems: Holds the reason for as long as the source has never given a frame, while it is
            tried again. With None, for a source that runs alone, that ends it with a `failure`.
        fps: How many frames a second to offer. The others do not count as dropped.
    """

    def __init__(
        self,
        name: str,
        connect: Callable[[], Connection],
        changed: threading.Condition,
        problems: list[str] | None = None,
        *,
        fps: float | None = None,
    ) -> None:
        self.name = name
        self.dropped = 0
        self.reconnects = 0
        self.failure: Exception | None = None
        self._problems = problems
        self._connect = connect
        self._changed = changed
        self._waiting: list[Frame | SourceChange] = []  # In order, with at most one frame.
        self._up = False
        self._timeline = Timeline()
        self._pacer = Pacer(fps)
        self._count = 0
        self._last_seen: float | None = None
        self._closed = threading.Event()
        self.thread = threading.Thread(target=self._run, name="edgedet-live", daemon=True)

    @property
    def started(self) -> bool:
        """Whether it has ever given a frame."""
        return self._last_seen is not None

    def take(self) -> list[Frame | SourceChange]:
        """With `changed` held, claim the newest frame, if any, and the changes around it."""
        taken, self._waiting = self._waiting, []
        return taken

    def try_prepare(self, frame: Frame, prepare: Prepare) -> bool:
        """Prepare a frame that was taken. If it cannot be converted, count it as dropped."""
        try:
            prepare(frame)
        except av.FFmpegError:  # This runs on the thread that all sources share.
            self.dropped += 1
            return False
        return True

    def close(self) -> None:
        """Let the thread end, at its next picture or timeout."""
        self._closed.set()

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
        with self._changed:
            self._up = False
            self._waiting.append(SourceChange(self.name, "down", reason))
            self._changed.notify_all()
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
            if picture is None:
                self.dropped += 1
            else:
                if not self._up:
                    self._up = True
                    self._waiting.append(SourceChange(self.name, "up"))
                    self._changed.notify_all()
                self._last_seen = time.monotonic()
                stamp = self._timeline.place(picture)
                if self._pacer.take(stamp, picture.duration):
                    duration = self._pacer.shown_for(picture.duration)
                    frame = Frame(picture, self._count, stamp, self.name, duration, time.time())
                    self._replace_frame(frame)
            self._count += 1

    def _replace_frame(self, frame: Frame) -> None:
        changes = [item for item in self._waiting if isinstance(item, SourceChange)]
        if len(changes) < len(self._waiting):  # The last frame was not taken.
            self.dropped += 1
        self._waiting = [*changes, frame]
        self._changed.notify_all()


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
            decoder = VideoDecoder(container, name, live=True)
            try:
                yield from _keep_up(_packets(container, decoder, timeout_s), decoder)
                return
            except _UndecodableError:
                reason = "its video cannot be decoded"
                break
            except av.FFmpegError as error:
                reason, silent = describe(error), isinstance(error, av.error.ExitError)
        if not silent or decoder.count >= _FEW:
            break
    # Raised out here, so that FFmpeg's error, which holds the password, is not its context.
    raise EdgedetError(f"Lost {name}: {reason}.")


def _packets(
    container: InputContainer, decoder: VideoDecoder, timeout_s: float
) -> Iterator[av.Packet]:
    """Yield the video's packets, and raise when they stop or `decoder` makes nothing of them."""
    asked = last_decoded = time.monotonic()
    for packet in container.demux():
        # FFmpeg's own timeout is put off by sound, and once by the frame that its parser held.
        if time.monotonic() - asked > timeout_s:
            raise av.error.ExitError(0, "timed out")
        if packet.stream is decoder.stream and packet.size:
            pictures_before = decoder.count
            yield packet
            asked = time.monotonic()
            if decoder.count > pictures_before:
                last_decoded = asked
            elif asked - last_decoded > _UNDECODABLE_S:
                raise _UndecodableError


def _keep_up(packets: Iterator[av.Packet], decoder: VideoDecoder) -> Connection:
    """Decode a stream's packets as they come, and leave out those that would add to the delay."""
    kind = decoder.stream.container.format.name
    opened = due = idle_since = time.monotonic()
    previous_dts = None
    shift = None  # From the stream's clock to ours.
    backlog = 0.0  # Seconds by which decoding has fallen behind the stream.
    caught_up = False  # Whether the packets that piled up while it was opened are behind us.
    # Some decoders paint on grey until the first keyframe. H.264's does not, and may never get one.
    skipping = decoder.stream.codec_context.name != "h264"
    for packet in packets:
        gap = decoder.interval
        if previous_dts is not None and packet.dts is not None and packet.dts > previous_dts:
            gap = decoder.seconds(packet.dts - previous_dts)
        previous_dts = packet.dts
        if kind == "hls":  # It arrives in bursts of seconds, which would all be dropped.
            due = max(due + min(gap, 1.0), time.monotonic() - _MAX_BACKLOG_S)
            time.sleep(max(due - time.monotonic(), 0))
        # A CPU that cannot decode in real time lets delay pile up in the network's buffers.
        # Decoding can only be picked up again at a keyframe.
        backlog = max(backlog - gap, 0.0)
        skipping = backlog > _MAX_BACKLOG_S or (skipping and not packet.is_keyframe)
        if skipping:
            if caught_up:
                yield None
            continue
        arrived = time.monotonic()
        had_to_wait = arrived - idle_since > _WAITED_S
        if had_to_wait or arrived - opened > _MAX_BACKLOG_S:
            caught_up = True
        decoded = decoder.decode(packet)
        idle_since = time.monotonic()
        if caught_up:
            backlog += idle_since - arrived
        elif decoder.count > 1 or not (kind == "rtsp" or "jpeg" in kind):
            continue  # Those two open on their first frame, and the next may be seconds away.
        for picture in decoded:
            # Motion JPEG carries no times: FFmpeg would make up 25 frames a second.
            if picture.time is None or "jpeg" in kind:
                yield replace(picture, time=arrived)
                continue
            if shift is None:  # So that the times of a second opening go on from the first's.
                shift = arrived - picture.time
            yield replace(picture, time=picture.time + shift)
