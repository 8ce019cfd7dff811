"""Stores events on a thread of its own, so that a slow or full disk never holds up a camera."""

from __future__ import annotations

import logging
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from edgedet.pipeline.protocols import Event, FrameResult
from edgedet.serve.pictures import snapshot
from edgedet.serve.store import Store

log = logging.getLogger(__name__)

_UPKEEP_S = 5  # How often the limits are applied, and how soon a failed write is tried again.
_MAX_WAITING = 100_000  # Events in memory while the disk refuses them.
_MAX_FRAMES = 32  # That wait to become snapshots. Later events get none.
_SPARE_BYTES = 200e6  # With less free on the disk, only events are written.
_BATCH = 200

# An event, and the frame for its snapshot.
_Entry = tuple[Event, FrameResult | None]


class Recorder:
    """Writes events and applies the storage limits, until it is closed.

    Attributes:
        listeners: Called on its thread with the events that were just stored.
        problem: Why the disk cannot be written at present, or "".
        lost: Events that were given up, because too many were waiting for the disk.
    """

    def __init__(self, store: Store) -> None:
        self.listeners: list[Callable[[list[dict[str, Any]]], None]] = []
        self.problem = ""
        self.lost = 0
        self._store = store
        limits = store.settings.snapshots
        self._wants_snapshots = limits.days > 0 and limits.megabytes > 0
        self._waiting: deque[list[_Entry]] = deque()  # One list for each frame.
        self._unwritten: list[tuple[Event, bytes | None]] = []
        self._wake, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="edgedet-recorder")
        self._thread.start()

    def add(self, events: Sequence[Event], result: FrameResult | None) -> None:
        """Store `events` soon, with snapshots of `result`."""
        if len(self._waiting) >= _MAX_WAITING:
            self.lost += len(events)
            return
        if len(self._waiting) >= _MAX_FRAMES or not self._wants_snapshots:
            result = None
        self._waiting.append([(event, result) for event in events])
        self._wake.set()

    def close(self) -> None:
        """Store what is waiting, and end."""
        self._closing.set()
        self._wake.set()
        self._thread.join()
        if left := len(self._unwritten) + sum(map(len, self._waiting)):
            log.error("%d events could not be stored.", left)

    def _run(self) -> None:
        upkeep_due = 0.0
        while True:
            self._wake.clear()
            last_round = self._closing.is_set()
            try:
                if time.monotonic() >= upkeep_due and not self._store.prune():
                    self._store.note_alive()
                    upkeep_due = time.monotonic() + _UPKEEP_S
                self._write()
                self.problem = ""
            except Exception as error:  # If this thread ended, events would be lost unseen.
                if not self.problem:
                    log.error("Cannot store events: %s. They wait in memory.", error)
                self.problem = str(error)
                self._closing.wait(_UPKEEP_S)
            if last_round:
                return
            self._wake.wait(upkeep_due - time.monotonic())

    def _write(self) -> None:
        while self._waiting or self._unwritten:
            has_room = shutil.disk_usage(self._store.settings.folder).free > _SPARE_BYTES
            while self._waiting and len(self._unwritten) < _BATCH:
                for event, result in self._waiting.popleft():
                    jpeg = _snapshot(result, event) if result and has_room else None
                    self._unwritten.append((event, jpeg))
            if self.problem:  # The events may fit where their pictures do not.
                self._unwritten = [(event, None) for event, _ in self._unwritten]
            stored, self._unwritten = self._store.add(self._unwritten), []
            for listener in self.listeners:
                listener(stored)


def _snapshot(result: FrameResult, event: Event) -> bytes | None:
    try:
        return snapshot(result, event)
    except Exception as error:  # The event matters more than its picture.
        log.warning("No snapshot of %s: %s.", event["camera"], type(error).__name__)
        return None
