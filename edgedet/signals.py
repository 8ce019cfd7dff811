"""The signals that ask a program to end, handled so that it can clean up first."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def on_first_signal(action: Callable[[], None], *, ctrl_c: bool = True) -> Iterator[list[int]]:
    """Call `action` on the first Ctrl-C, SIGTERM or SIGHUP. A second takes its usual course.

    Yields a list that receives that signal's number. Outside the main thread, which alone gets
    signals, it does nothing. With `ctrl_c` false, Ctrl-C is left as it is.
    """
    received: list[int] = []
    previous: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def handle(number: int, _frame: object) -> None:
        received.append(number)
        restore()
        action()

    if threading.current_thread() is threading.main_thread():
        numbers = [signal.SIGINT, signal.SIGTERM] if ctrl_c else [signal.SIGTERM]
        # Windows has no SIGHUP, and nohup asks that it be ignored.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        for number in numbers:
            previous[number] = signal.signal(number, handle)
    try:
        yield received
    finally:
        restore()
