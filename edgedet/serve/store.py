"""Keeps a site's events, totals, snapshots and drawn shapes. Any thread may call."""

from __future__ import annotations

import json
import logging
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from typing import Any

from filelock import FileLock, Timeout

from edgedet.errors import EdgedetError
from edgedet.files import require_folder
from edgedet.pipeline.protocols import Event
from edgedet.serve import schema
from edgedet.serve.site import Retention, StorageSettings
from edgedet.tracking.counter import iso_time

log = logging.getLogger(__name__)

_DAY_S = 86400
_PRUNED_AT_ONCE = 2000  # Rows. Writers wait for one such step at most.


class Store:
    """The storage folder, which one process at a time may open. Close it after use.

    Attributes:
        site_id: Made with the folder. It starts each `event_id`.
        session_key: A secret that signs login cookies.
        last_seq: That of the newest event that was ever stored.
        lost: Events that the size limit removed before every receiver had them.
    """

    def __init__(self, settings: StorageSettings) -> None:
        self.settings = settings
        self.lost = 0
        self._lock = threading.RLock()
        self._receivers: dict[str, int] = {}
        folder = require_folder(settings.folder)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(folder / "lock", timeout=0, thread_local=False))
            except Timeout:
                raise EdgedetError(
                    f"Another service is using {folder}. Stop it, or choose another storage.folder."
                ) from None
            for name in (schema.EVENTS_FILE, schema.SNAPSHOTS_FILE):
                schema.prepare(folder / name)
            self._db = stack.enter_context(closing(schema.connect(folder)))
            self.site_id = self._kept("id", secrets.token_hex(6))
            self.session_key = self._kept("session_key", secrets.token_hex(32))
            self.last_seq: int = self._one("SELECT max(seq) FROM sqlite_sequence") or 0
            with self._writing() as db:  # The events' file may have been restored or removed.
                db.execute("DELETE FROM snapshots WHERE seq > ?", [self.last_seq])
            self._close_open_visits()
            self.close = stack.pop_all().close

    def add(self, events: Sequence[tuple[Event, bytes | None]]) -> list[dict[str, Any]]:
        """Store events, each with its JPEG or None, in one step. Return them as stored."""
        stored = []
        with self._lock:
            with self._writing() as db:
                for seq, (given, jpeg) in enumerate(events, self.last_seq + 1):
                    event = {"seq": seq, "event_id": f"{self.site_id}-{seq}", **given}
                    utc, body = _seconds(event["utc"]), json.dumps(event)
                    columns = map(event.get, ("camera", "event", "name", "class", "direction"))
                    row = [seq, utc, *columns, body]
                    db.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
                    _tally(db, event, body)
                    if jpeg:
                        db.execute("REPLACE INTO snapshots VALUES (?, ?, ?)", [seq, utc, jpeg])
                    stored.append(with_snapshot(event, bool(jpeg)))
            self.last_seq += len(stored)
        return stored

    def totals(self) -> list[tuple[str, str, str, str, float]]:
        """Return (camera, line or zone, measure, class, total) of all that was ever stored."""
        return self._rows("SELECT camera, name, measure, class, total FROM totals")

    def camera(self, name: str) -> tuple[int, bool]:
        """Return the highest track id in a camera's events, and whether it was last seen down."""
        rows = self._rows("SELECT last_track, down FROM cameras WHERE camera = ?", name)
        return (rows[0][0], bool(rows[0][1])) if rows else (0, False)

    def edits(self, camera: str) -> list[tuple[str, str, Any, Any]]:
        """Return (kind, name, points, the file's points then) of a camera's edited shapes."""
        query = "SELECT kind, name, points, in_file FROM shapes WHERE camera = ? ORDER BY rowid"
        return [(*row[:2], *map(json.loads, row[2:])) for row in self._rows(query, camera)]

    def set_edit(self, camera: str, kind: str, name: str, points: Any, in_file: Any) -> None:
        """Remember a shape's points, or None if it is deleted. What equals the file is no edit."""
        key, values = [camera, kind, name], [json.dumps(points), json.dumps(in_file)]
        with self._writing() as db:
            db.execute("DELETE FROM shapes WHERE (camera, kind, name) = (?, ?, ?)", key)
            if values[0] != values[1]:
                db.execute("INSERT INTO shapes VALUES (?, ?, ?, ?, ?)", key + values)

    def add_receiver(self, name: str) -> None:
        """Keep events for this receiver from now on, or from where it was in an earlier run."""
        with self._writing() as db:
            db.execute("INSERT OR IGNORE INTO outputs VALUES (?, ?)", [name, self.last_seq])
            self._receivers[name] = self._one("SELECT seq FROM outputs WHERE name = ?", name)

    def unsent(self, receiver: str, limit: int) -> list[tuple[int, str, str]]:
        """Return (seq, camera, JSON) of the oldest events that `receiver` has not confirmed."""
        query = "SELECT seq, camera, body FROM events WHERE seq > ? ORDER BY seq LIMIT ?"
        return self._rows(query, self._receivers[receiver], limit)

    def waiting(self, receiver: str) -> int:
        return self.last_seq - self._receivers[receiver]

    def confirm(self, receiver: str, seq: int) -> None:
        with self._writing() as db:
            db.execute("UPDATE outputs SET seq = ? WHERE name = ?", [seq, receiver])
        self._receivers[receiver] = seq

    def note_alive(self) -> None:
        """Remember this moment, at which open visits end if the process is killed."""
        with self._writing() as db:
            if self._one("SELECT count(*) FROM open_visits"):
                db.execute("REPLACE INTO site VALUES ('alive', ?)", [time.time()])

    def prune(self) -> bool:
        """Remove some of what is too old or too much, oldest first. Return whether any was."""
        sent = min(self._receivers.values(), default=self.last_seq)
        events = self._prune("main", "events", self.settings.events, sent)
        pictures = self._prune("pictures", "snapshots", self.settings.snapshots, self.last_seq)
        if events:
            with self._writing() as db:
                oldest = self._one("SELECT min(seq) FROM events") or self.last_seq + 1
                db.execute("DELETE FROM snapshots WHERE seq < ?", [oldest])
        if lost := sum(seq > sent for seq in events):
            self.lost += lost
            log.warning("%d events were removed unsent. Raise storage.events.megabytes.", lost)
        return bool(events or pictures)

    def size(self, database: str) -> int:
        """Return the bytes of "main" or "pictures", without the journal."""
        pages = self._one(f"PRAGMA {database}.page_count")
        return pages * self._one(f"PRAGMA {database}.page_size")

    def _prune(self, database: str, table: str, limits: Retention, sent: int) -> list[int]:
        """Age removes only rows up to the seq `sent`. Return those that were removed."""
        with self._writing() as db:
            cutoff = time.time() - limits.days * _DAY_S
            query = f"SELECT seq FROM {table} WHERE utc < ? AND +seq <= ? LIMIT ?"
            rows = self._rows(query, cutoff, sent, _PRUNED_AT_ONCE)
            size = self.size(database)
            if not rows and (excess := size - limits.megabytes * 1e6) > 0:
                span = self._one(
                    f"SELECT (SELECT max(seq) FROM {table}) - (SELECT min(seq) FROM {table})"
                )
                count = min(int((span or 0) * excess / size / 2) + 1, _PRUNED_AT_ONCE)
                rows = self._rows(f"SELECT seq FROM {table} ORDER BY seq LIMIT ?", count)
            db.executemany(f"DELETE FROM {table} WHERE seq = ?", rows)
        return [seq for (seq,) in rows]

    def _close_open_visits(self) -> None:
        """Give an `exit` to the visits that a killed run left open."""
        alive = self._one("SELECT max(value) FROM site WHERE key = 'alive'") or 0
        exits = []
        for (body,) in self._rows("SELECT body FROM open_visits"):
            event = json.loads(body)
            began = _seconds(event["utc"])
            seconds = round(max(alive - began, 0), 3)
            event |= {"event": "exit", "seconds": seconds, "utc": iso_time(began + seconds)}
            for key in ("seq", "event_id", "frame", "time"):
                event.pop(key, None)
            exits.append((event, None))
        self.add(exits)

    def _kept(self, key: str, new: str) -> str:
        with self._writing() as db:
            db.execute("INSERT OR IGNORE INTO site VALUES (?, ?)", [key, new])
            return self._one("SELECT value FROM site WHERE key = ?", key)

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._db:
            yield self._db

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(query, values).fetchall()

    def _one(self, query: str, *values: object) -> Any:
        return self._rows(query, *values)[0][0]


def with_snapshot(event: dict[str, Any], has_one: bool) -> dict[str, Any]:
    """Return a stored event as the API gives it."""
    return event | {"snapshot": f"/api/events/{event['seq']}/snapshot.jpg"} if has_one else event


def _seconds(utc: str) -> float:
    return datetime.fromisoformat(utc).timestamp()


def _tally(db: sqlite3.Connection, event: Event, body: str) -> None:
    """Bring the totals, the open visits and the camera's row up to date with `event`."""
    camera, kind = event["camera"], event["event"]
    db.execute("INSERT OR IGNORE INTO cameras (camera) VALUES (?)", [camera])
    if kind in ("camera_down", "camera_up"):
        db.execute("UPDATE cameras SET down = ? WHERE camera = ?", [kind == "camera_down", camera])
        return
    name, track = event["name"], event["id"]
    query = "UPDATE cameras SET last_track = max(last_track, ?) WHERE camera = ?"
    db.execute(query, [track, camera])
    if kind == "cross":
        measure, amount = event["direction"], 1
    elif kind == "enter":
        measure, amount = "visits", 1
        db.execute("REPLACE INTO open_visits VALUES (?, ?, ?, ?)", [camera, name, track, body])
    else:
        measure, amount = "seconds", event["seconds"]
        query = "DELETE FROM open_visits WHERE (camera, name, track) = (?, ?, ?)"
        db.execute(query, [camera, name, track])
    db.execute(
        "INSERT INTO totals VALUES (?, ?, ?, ?, ?) ON CONFLICT (camera, name, measure, class) "
        "DO UPDATE SET total = total + excluded.total",
        [camera, name, measure, event["class"], amount],
    )
