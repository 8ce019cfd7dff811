"""Works on several batches at once, for sources where only the total time counts.

A small network scales badly over cores, and they idle while Python letterboxes and decodes. So
on a CPU each core gets a batch of its own. On a GPU, the next batch is uploaded during this one.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Any

from edgedet.detections import Detections
from edgedet.runtime.backend import Backend
from edgedet.runtime.cpu_backend import CpuBackend

# Opening lanes loads the model a second time, which a handful of images would not pay back.
_BATCHES_BEFORE_LANES = 8
_MAX_LANES = 16  # More would only wait for Python's lock.
# Each lane has its own activations. This many input pixels in all take about 1 GB with a ResNet.
_MAX_PIXELS = 4_400_000


class Lanes:
    """Copies of a CPU back end that share its threads out, each working on one batch.

    Like the back end, it is for one thread at a time.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.count = 0  # Stays 0 where overlapping cannot be faster.
        if isinstance(backend, CpuBackend):
            height, width = backend.spec.preprocess.canvas
            most = min(_MAX_LANES, _MAX_PIXELS // (backend.spec.batch * height * width))
            if min(backend.threads, most) > 1:
                threads_each = -(-backend.threads // most)
                self.count = backend.threads // threads_each
        self._offered = 0
        self._idle: SimpleQueue[CpuBackend] = SimpleQueue()
        self._pool: ThreadPoolExecutor | None = None
        self.opening: Future[bool] | None = None  # Gives whether the back end has lanes.

    def start(self, images: Sequence[Any]) -> Future[list[Detections]] | None:
        """Start on a batch, or return None if the caller should run it on the back end itself."""
        self._offered += 1
        if self.count < 2 or self._offered <= _BATCHES_BEFORE_LANES:
            return None
        if self._pool is None or self.opening is None:
            self._pool = ThreadPoolExecutor(self.count, "edgedet-lane")
            self.opening = self._pool.submit(self._open)
        if not (self.opening.done() and self.opening.result()):
            return None  # Loading takes as long as dozens of batches, which need not wait for it.
        return self._pool.submit(self._detect, images)

    def close(self) -> None:
        """Finish the batches that were started, and free the lanes."""
        if self._pool is not None:
            self._pool.shutdown()
        while not self._idle.empty():
            self._idle.get().close()

    def _open(self) -> bool:
        assert isinstance(self._backend, CpuBackend)
        lanes = self._backend.open_lanes(self.count)
        for lane in lanes:
            self._idle.put(lane)
        return bool(lanes)

    def _detect(self, images: Sequence[Any]) -> list[Detections]:
        lane = self._idle.get()
        try:
            return lane.detect(images)
        finally:
            self._idle.put(lane)


class Overlap:
    """One caller's batches in progress. Between them, `submit` and `drain` answer each in order.

    Args:
        exclusive_use: Gives the turn to use `backend` and `lanes`, which others may share.
        refine: Applied to each image's detections.
    """

    def __init__(
        self,
        backend: Backend,
        lanes: Lanes,
        exclusive_use: Callable[[], AbstractContextManager[None]],
        refine: Callable[[Detections], Detections],
    ) -> None:
        self._backend, self._lanes = backend, lanes
        self._exclusive_use, self._refine = exclusive_use, refine
        self._running: deque[Future[list[Detections]]] = deque()
        self._uploaded: Sequence[Any] = ()  # On a GPU, the batch that runs next.

    def submit(self, images: Sequence[Any]) -> list[Detections]:
        """Start on a batch, whose pixels must not change until it is answered. Return what is done.

        It waits once each lane has a batch in work and one to follow.
        """
        found: list[Detections] = []
        with self._exclusive_use():
            if self._backend.on_gpu:
                due, self._uploaded = self._uploaded, images
                if due:
                    self._backend.prefetch(images)
                    found = self._backend.detect(due)
            elif future := self._lanes.start(images):
                self._running.append(future)
            else:
                found = self._backend.detect(images)
        running = self._running
        while running and (running[0].done() or len(running) > 2 * self._lanes.count):
            found += running.popleft().result()
        return list(map(self._refine, found))

    def drain(self) -> list[Detections]:
        """Wait for the remaining answers, and return them. More batches may follow."""
        found: list[Detections] = []
        if self._uploaded:
            due, self._uploaded = self._uploaded, ()
            with self._exclusive_use():
                found = self._backend.detect(due)
        while self._running:
            found += self._running.popleft().result()
        return list(map(self._refine, found))
