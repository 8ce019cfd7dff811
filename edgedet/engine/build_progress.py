"""Runs a TensorRT build with a progress bar, in such a way that Ctrl-C can stop it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from edgedet.terminal import progress_bar

T = TypeVar("T")


def run_monitored(api: Any, config: Any, build: Callable[[], T], show: bool) -> T:
    """Return `build()`, which must build with `config`.

    It runs in another thread. In this one, Python would raise KeyboardInterrupt inside one of
    TensorRT's callbacks, which print an exception and carry on.

    Args:
        api: The `tensorrt` or `tensorrt_rtx` module.
        config: The build's `IBuilderConfig`, which is given a progress monitor.
        show: Whether to draw the bar. Ctrl-C works either way.
    """
    cancelled = threading.Event()
    bar = progress_bar(show)
    tasks = {}  # The bar's row for each phase that is in progress.

    class BuildMonitor(api.IProgressMonitor):
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            tasks[phase] = bar.add_task(f"  {phase}" if parent else phase, total=steps)

        def step_complete(self, phase: str, step: int) -> bool:
            if phase in tasks:
                bar.update(tasks[phase], completed=step + 1)
            return not cancelled.is_set()

        def phase_finish(self, phase: str) -> None:
            if phase in tasks:
                bar.remove_task(tasks.pop(phase))

    config.progress_monitor = monitor = BuildMonitor()
    with bar, ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(build).result()
        finally:
            cancelled.set()
            pool.shutdown()
            del monitor  # TensorRT may call it until the build has returned.
