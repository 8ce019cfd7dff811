"""Lets a sink work on other threads while the next frames are detected."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from edgedet.media.frames import Frame, queue_depth


class BackgroundJobs:
    """Runs jobs in the background. With too many waiting, `submit` waits, so memory is bounded.

    Args:
        depth: The most jobs that wait. It is lowered for large frames.
        threads: With one, the jobs run in order.
    """

    def __init__(self, depth: int, threads: int = 1) -> None:
        self._pool = ThreadPoolExecutor(threads, "edgedet-sink")
        self._pending: deque[Future[object]] = deque()
        self._depth = depth
        self._failed = False

    def submit(self, job: Callable[[], object], frame: Frame) -> None:
        """Queue `job`, which holds `frame`, and raise the error of any that has failed."""
        depth = queue_depth(frame.height, frame.width, self._depth)
        while self._pending and (self._pending[0].done() or len(self._pending) >= depth):
            self._pending.popleft().result()
        self._pending.append(self._pool.submit(self._run, job))

    def drain(self) -> None:
        """Wait for all jobs, and raise the error of any that has failed."""
        while self._pending:
            self._pending.popleft().result()

    def shutdown(self) -> None:
        """Wait for all jobs, and end the threads."""
        self._pool.shutdown()

    def _run(self, job: Callable[[], object]) -> None:
        if not self._failed:  # Or the output would go on after a hole.
            try:
                job()
            except BaseException:
                self._failed = True
                raise
