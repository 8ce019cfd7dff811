"""Sends stored events to a receiver: in order, and again until it has confirmed them."""

from __future__ import annotations

import logging
import sqlite3
import threading
from collections.abc import Sequence
from typing import Protocol

from edgedet.errors import EdgedetError
from edgedet.serve.store import Store

log = logging.getLogger(__name__)

TIMEOUT_S = 10  # For a receiver's answer.
_FIRST_RETRY_S, _LAST_RETRY_S = 0.25, 8.0
_IDLE_S = 1
_CLOSE_S = 2  # What is not sent by then goes out after the next start.


class Receiver(Protocol):
    """One thread uses it."""

    name: str
    batch: int  # The most events that `send` takes.

    def send(self, events: Sequence[tuple[int, str, str]]) -> None:
        """Return once each (seq, camera, JSON) is confirmed. With none, keep the link alive."""

    def close(self) -> None:
        """Let go of the connection. `send` opens a new one."""


class Sender:
    """Feeds one receiver from the store, on a thread of its own, until it is closed.

    Attributes:
        problem: Why the last attempt failed, or "".
    """

    def __init__(self, receiver: Receiver, store: Store) -> None:
        self.name = receiver.name
        self.problem = ""
        self._receiver, self._store = receiver, store
        self._wake, self._closing = threading.Event(), threading.Event()
        store.add_receiver(self.name)
        self._thread = threading.Thread(target=self._run, name=f"edgedet-{self.name}", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return self._store.waiting(self.name)

    def wake(self) -> None:
        """Say that there are new events."""
        self._wake.set()

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join(_CLOSE_S)

    def _run(self) -> None:
        pause = _FIRST_RETRY_S
        while True:
            self._wake.clear()
            last_round = self._closing.is_set()
            try:
                self._send_all()
                pause = _FIRST_RETRY_S
            except Exception as error:
                self._report(error)
                self._receiver.close()
                self._closing.wait(pause)
                pause = min(2 * pause, _LAST_RETRY_S)
            if last_round:
                self._receiver.close()
                return
            if not self.problem:
                self._wake.wait(_IDLE_S)

    def _send_all(self) -> None:
        while True:
            events = self._store.unsent(self.name, self._receiver.batch) if self.waiting else []
            self._receiver.send(events)
            if self.problem:
                log.warning("%s is back.", self.name)
                self.problem = ""
            if not events:
                return
            self._store.confirm(self.name, events[-1][0])

    def _report(self, error: Exception) -> None:
        # Other errors' texts may quote the address, with its secrets.
        problem = getattr(error, "strerror", None) or type(error).__name__
        if isinstance(error, (EdgedetError, sqlite3.Error)):
            problem = str(error)
        if problem != self.problem and not self._closing.is_set():
            log.warning("Cannot send to %s: %s. Events wait for it.", self.name, problem)
        self.problem = problem
