"""Frames from videos, images, folders, cameras and streams, read ahead on other threads."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice

from edgedet.errors import EdgedetError
from edgedet.media.frames import Frame, Prepare, SourceChange, make_image, queue_depth
from edgedet.media.gstreamer import read_pipeline
from edgedet.media.inputs import Input, Rates, Sources, find_inputs
from edgedet.media.live import Connection, LiveFeed, read_stream
from edgedet.media.recorded import read_files
from edgedet.media.video import spread

__all__ = ["Frame", "Source", "open_source", "sample_frames"]

_AHEAD = 4  # Frames of a file that wait, beyond one batch.
_POLL_S = 0.1  # How soon `stop` and a failed stream are noticed.
_CLOSE_S = 2  # How long `close` waits. A thread on a silent network ends later, by its timeout.

_FromFeeds = list[tuple[LiveFeed, Frame | SourceChange]]


def open_source(source: Sources, *, fps: Rates = None) -> Source:
    """Open one source or a list of them. Use the result in a `with` block, and iterate over it.

    Args:
        source: A video, image, folder, camera number, address or GStreamer pipeline.
        fps: Look at only this many frames a second of each video or camera, chosen by their times.
            A list gives each source its own rate, where None is every frame. A frame keeps its
            `index` and `time`, and its `duration` covers the skipped frames.

    Raises:
        EdgedetError: If a source does not exist, or a folder holds no image or video.
    """
    return Source(find_inputs(source, fps))


class Source:
    """Files come in order and lose no frame. Live sources run beside them, newest frame only.

    Args:
        inputs: From `find_inputs`. Frames carry their input's `name`.
        keep_trying: Also wait for a camera that runs alone and is down at the start.
    """

    def __init__(self, inputs: Sequence[Input], *, keep_trying: bool = False) -> None:
        self._keep_trying = keep_trying or len(inputs) > 1
        self.inputs = inputs
        self.live = any(item.live for item in inputs)
        counts = [item.frames for item in inputs]
        # As the files' headers state it. None if a source is live or does not say.
        self.frame_count = None if None in counts else sum(filter(None, counts))
        # A message for each file that was not read in full, and each camera that gave no frame.
        self.problems: list[str] = []
        self._changed = threading.Condition()
        self._feeds = deque(self._feed(item) for item in inputs if item.live)
        self._ready: deque[Frame | SourceChange] = deque()  # Of the files.
        self._ready_frames = 0
        self._batch = 1
        self._prepare: Prepare = make_image
        self._reading = True
        self._files_turn = False
        self._stopped = False
        self._failure: Exception | None = None
        self._threads: list[threading.Thread] = []

    @property
    def dropped(self) -> int:
        """Live frames that were passed over for a newer one."""
        return sum(feed.dropped for feed in list(self._feeds))

    @property
    def reconnects(self) -> int:
        """How often a live source came back after it was lost."""
        return sum(feed.reconnects for feed in list(self._feeds))

    @property
    def complete(self) -> bool:
        """Whether nothing has been missed so far: it was not stopped, and has no problems."""
        return not (self._stopped or self.problems)

    def __iter__(self) -> Iterator[Frame]:
        return chain.from_iterable(self.batches(1))

    def batches(self, size: int, prepare: Prepare = make_image) -> Iterator[list[Frame]]:
        """Yield up to `size` frames at a time. A live frame never waits for a batch to fill."""
        for items in self.read(size, prepare):
            if frames := [item for item in items if isinstance(item, Frame)]:
                yield frames

    def read(self, size: int, prepare: Prepare) -> Iterator[list[Frame | SourceChange]]:
        """Yield up to `size` frames at a time, with the sources' changes in their places.

        An empty list says that it is about to wait for a camera. It repeats while none sends.

        Args:
            prepare: Called with each frame that will be yielded: for a file, ahead of time on the
                reading thread. Nothing else converts a frame.
        """
        self._batch, self._prepare = size, prepare
        if not self._threads and not self._stopped:
            files = threading.Thread(target=self._read_files, name="edgedet-files", daemon=True)
            self._threads = [files, *(feed.thread for feed in self._feeds)]
            for thread in self._threads:
                thread.start()
        idle = False
        while (items := self._take(size, wait=idle or not self.live)) is not None:
            idle = not items
            if items or self.live:
                yield items

    def stop(self) -> None:
        """End the iteration. Another thread or a signal handler may call this."""
        self._stopped = True

    def close(self) -> None:
        """Stop reading, and release the files and cameras."""
        with self._changed:
            self._stopped = True
            self._ready.clear()
            self._ready_frames = 0
            self._changed.notify_all()
        for feed in self._feeds:
            feed.close()
        deadline = time.monotonic() + _CLOSE_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def __enter__(self) -> Source:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _feed(self, item: Input) -> LiveFeed:
        connect: Callable[[], Connection] = partial(read_stream, item.address, item.name)
        if item.kind == "pipeline":
            connect = partial(read_pipeline, item.address)
        problems = self.problems if self._keep_trying else None
        return LiveFeed(item.name, connect, self._changed, problems, fps=item.fps)

    def _take(self, size: int, *, wait: bool) -> list[Frame | SourceChange] | None:
        """Return the next batch, which is empty if none is ready yet, or None at the end."""
        with self._changed:
            live, recorded = self._take_ready(size)
            if not (live or recorded):
                if self._stopped:
                    return None
                if self._failure:
                    raise self._failure
                if not (self._reading or self._feeds):
                    return None
                if wait:
                    self._changed.wait(_POLL_S)
                    live, recorded = self._take_ready(size)
        # Outside the lock, so that the cameras' threads do not wait for a conversion.
        usable = [
            item
            for feed, item in live
            if isinstance(item, SourceChange) or feed.try_prepare(item, self._prepare)
        ]
        return usable + recorded

    def _take_ready(self, size: int) -> tuple[_FromFeeds, list[Frame | SourceChange]]:
        if self._stopped:
            return [], []
        live, live_frames = self._take_live(size)
        if live_frames or self._ready_frames >= size or not self._reading:
            return live, self._take_recorded(size - live_frames)
        return live, []

    def _take_live(self, size: int) -> tuple[_FromFeeds, int]:
        """Take from the feeds in turns, and count the frames. Files get every other turn."""
        self._files_turn = self._ready_frames > 0 and not self._files_turn
        room = size - 1 if self._files_turn else size
        taken: _FromFeeds = []
        frames = 0
        for _ in range(len(self._feeds)):
            if frames == room:
                break
            feed = self._feeds[0]
            self._feeds.rotate(-1)
            if feed.failure:
                raise feed.failure
            for item in feed.take():
                taken.append((feed, item))
                if isinstance(item, Frame):
                    frames += 1
        return taken, frames

    def _take_recorded(self, room: int) -> list[Frame | SourceChange]:
        taken = []
        while self._ready and (room or isinstance(self._ready[0], SourceChange)):
            taken.append(self._ready.popleft())
            if isinstance(taken[-1], Frame):
                room -= 1
                self._ready_frames -= 1
        if taken:
            self._changed.notify_all()
        return taken

    def _queue(self, item: Frame | SourceChange) -> None:
        """Hand over a file's frame once there is room for it, or its end at once."""
        with self._changed:
            if isinstance(item, Frame):
                limit = self._batch + queue_depth(item.height, item.width, _AHEAD)
                self._changed.wait_for(lambda: self._ready_frames < limit or self._stopped)
            if self._stopped:
                return
            self._ready.append(item)
            if isinstance(item, Frame):
                self._ready_frames += 1
            self._changed.notify_all()

    def _read_files(self) -> None:
        files = [item for item in self.inputs if not item.live]
        items = read_files(files, self.problems, has_others=self.live, prepare=self._prepare)
        try:
            with closing(items):
                for item in items:
                    self._queue(item)
                    if self._stopped:
                        return
        except Exception as error:
            self._failure = error
        finally:
            with self._changed:
                self._reading = False
                self._changed.notify_all()


def sample_frames(source: Sources, count: int) -> Iterator[Frame]:
    """Yield `count` frames spread evenly over videos or images, or all if there are fewer.

    A live source, a pipe or a pipeline gives its first `count`. Memory does not grow with `count`.
    """
    if count < 1:
        raise EdgedetError(f"The number of frames must be at least 1, not {count}.")
    inputs = find_inputs(source)
    if any(item.kind not in ("image", "animation", "video") for item in inputs):
        with Source(inputs) as opened:
            yield from islice(opened, count)
        return
    picks = deque(spread(sum(item.frames or count for item in inputs), count))
    shares: dict[Input, int] = {}
    end = 0  # Of this input, with the frames of all inputs numbered in a row.
    for item in inputs:
        end += item.frames or count
        while picks and picks[0] < end:
            picks.popleft()
            shares[item] = shares.get(item, 0) + 1
    for read in read_files(list(shares), [], shares=shares):
        if isinstance(read, Frame):
            yield read
