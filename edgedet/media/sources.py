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
from edgedet.media.frames import Frame, queue_depth
from edgedet.media.gstreamer import read_pipeline
from edgedet.media.inputs import Input, Sources, find_inputs
from edgedet.media.live import Connection, LiveFeed, read_stream
from edgedet.media.recorded import read_files
from edgedet.media.video import spread

__all__ = ["Frame", "Source", "open_source", "sample_frames"]

_AHEAD = 4  # Frames of a file that wait, beyond one batch.
_POLL_S = 0.1  # How soon `stop` and a failed stream are noticed.


def open_source(source: Sources) -> Source:
    """Open one source or a list of them. Use the result in a `with` block, and iterate over it."""
    return Source(find_inputs(source))


class Source:
    """Files come in order and lose no frame. Live sources run beside them, newest frame only."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.inputs = inputs
        self.live = any(item.live for item in inputs)
        counts = [item.frames for item in inputs]
        # As the files' headers state it. None if a source is live or does not say.
        self.frame_count = None if None in counts else sum(filter(None, counts))
        # A message for each file that was not read in full, and each camera that gave no frame.
        self.problems: list[str] = []
        self._changed = threading.Condition()
        self._feeds = deque(self._feed(item) for item in inputs if item.live)
        self._ready: deque[Frame] = deque()
        self._batch = 1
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
        return sum(feed.reconnects for feed in list(self._feeds))

    def __iter__(self) -> Iterator[Frame]:
        return chain.from_iterable(self.batches(1))

    def batches(self, size: int) -> Iterator[list[Frame]]:
        """Yield up to `size` frames at a time. A live frame never waits for a batch to fill."""
        self._batch = size
        if not self._threads and not self._stopped:
            files = threading.Thread(target=self._read_files, name="edgedet-files", daemon=True)
            self._threads = [files, *(feed.thread for feed in self._feeds)]
            for thread in self._threads:
                thread.start()
        while (batch := self._take(size)) is not None:
            if batch:
                yield batch

    def stop(self) -> None:
        """End the iteration. Another thread or a signal handler may call this."""
        self._stopped = True

    def close(self) -> None:
        with self._changed:
            self._stopped = True
            self._ready.clear()
            self._changed.notify_all()
        for feed in self._feeds:
            feed.close()
        deadline = time.monotonic() + 2  # One that waits on a silent network ends by its timeout.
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
        problems = self.problems if len(self.inputs) > 1 else None
        return LiveFeed(item.name, connect, self._changed, problems)

    def _take(self, size: int) -> list[Frame] | None:
        """Wait for the next batch. Return None at the end."""
        with self._changed:
            while not self._stopped:
                fresh = self._take_live(size)
                if fresh or len(self._ready) >= size or (self._ready and not self._reading):
                    count = min(size - len(fresh), len(self._ready))
                    recorded = [self._ready.popleft() for _ in range(count)]
                    self._changed.notify_all()
                    break
                if self._failure:
                    raise self._failure
                if not (self._reading or self._feeds):
                    return None
                self._changed.wait(_POLL_S)
            else:
                return None
        return [frame for finish in fresh if (frame := finish())] + recorded

    def _take_live(self, size: int) -> list[Callable[[], Frame | None]]:
        """Take the feeds' frames in turns, which files also get, so that none is starved."""
        fresh: list[Callable[[], Frame | None]] = []
        self._files_turn = bool(self._ready) and not self._files_turn
        for _ in range(len(self._feeds)):
            if len(fresh) == size - self._files_turn:
                break
            feed = self._feeds[0]
            self._feeds.rotate(-1)
            if feed.failure:
                raise feed.failure
            if finish := feed.take():
                fresh.append(finish)
        return fresh

    def _read_files(self) -> None:
        files = [item for item in self.inputs if not item.live]
        try:
            with closing(read_files(files, self.problems, has_others=self.live)) as frames:
                for frame in frames:
                    ahead = queue_depth(frame.image, _AHEAD)
                    with self._changed:
                        while len(self._ready) >= self._batch + ahead and not self._stopped:
                            self._changed.wait()
                        if self._stopped:
                            return
                        self._ready.append(frame)
                        self._changed.notify_all()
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
    end = 0
    for item in inputs:
        end += item.frames or count
        while picks and picks[0] < end:
            picks.popleft()
            shares[item] = shares.get(item, 0) + 1
    yield from read_files(list(shares), [], shares=shares)
