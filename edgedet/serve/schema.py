"""The two SQLite files of a site. Snapshots have their own, so that each has its own size limit."""

from __future__ import annotations

import sqlite3
from contextlib import closing
from pathlib import Path

from edgedet.errors import EdgedetError

VERSION = 1
EVENTS_FILE, SNAPSHOTS_FILE = "events.db", "snapshots.db"
_APPLICATION_ID = int.from_bytes(b"edgd", "big")
_JOURNAL_BYTES = 4 << 20

_TABLES = {
    EVENTS_FILE: """
        CREATE TABLE site (key TEXT PRIMARY KEY, value) WITHOUT ROWID;
        -- `utc` is in seconds since 1970, and `body` is the event as JSON.
        CREATE TABLE events (
            seq INTEGER PRIMARY KEY AUTOINCREMENT, utc REAL NOT NULL, camera TEXT NOT NULL,
            event TEXT NOT NULL, name TEXT, class TEXT, direction TEXT, body TEXT NOT NULL);
        CREATE INDEX events_by_time ON events (utc);
        -- `measure` is in, out, visits or seconds. Totals outlive their events.
        CREATE TABLE totals (
            camera TEXT, name TEXT, measure TEXT, class TEXT, total NUMERIC NOT NULL,
            PRIMARY KEY (camera, name, measure, class)) WITHOUT ROWID;
        CREATE TABLE cameras (
            camera TEXT PRIMARY KEY, last_track INTEGER NOT NULL DEFAULT 0,
            down INTEGER NOT NULL DEFAULT 0) WITHOUT ROWID;
        -- The `enter` events that have no `exit` yet.
        CREATE TABLE open_visits (
            camera TEXT, name TEXT, track INTEGER, body TEXT NOT NULL,
            PRIMARY KEY (camera, name, track)) WITHOUT ROWID;
        -- Shapes set through the API, and what the site file had then. JSON, where null is none.
        CREATE TABLE shapes (
            camera TEXT, kind TEXT, name TEXT, points TEXT NOT NULL, in_file TEXT NOT NULL,
            PRIMARY KEY (camera, kind, name));
        -- The last event that each receiver has confirmed.
        CREATE TABLE outputs (name TEXT PRIMARY KEY, seq INTEGER NOT NULL) WITHOUT ROWID;
    """,
    SNAPSHOTS_FILE: """
        CREATE TABLE snapshots (seq INTEGER PRIMARY KEY, utc REAL NOT NULL, jpeg BLOB NOT NULL);
        CREATE INDEX snapshots_by_time ON snapshots (utc);
    """,
}


def prepare(file: Path) -> None:
    """Create one of the two files, or check that the one there is ours and can be read."""
    try:
        with closing(sqlite3.connect(file, isolation_level=None)) as db:
            (application,) = db.execute("PRAGMA application_id").fetchone()
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if not (application or db.execute("SELECT 1 FROM sqlite_master").fetchall()):
                db.executescript(
                    f"PRAGMA auto_vacuum = FULL; BEGIN; {_TABLES[file.name]}"
                    f"PRAGMA application_id = {_APPLICATION_ID};"
                    f"PRAGMA user_version = {VERSION}; COMMIT;"
                )
            elif application != _APPLICATION_ID:
                raise EdgedetError(f"edgedet did not write {file}. Choose another storage.folder.")
            elif version > VERSION:
                raise EdgedetError(f"{file} has version {version}. Upgrade edgedet to open it.")
            db.execute("PRAGMA journal_mode = WAL")
    except sqlite3.Error as error:
        raise EdgedetError(
            f"Cannot open {file}: {error}. Restore it, or choose another storage.folder."
        ) from None


def connect(folder: Path) -> sqlite3.Connection:
    """Open both files as one database. A commit of events is on the disk when it returns."""
    db = sqlite3.connect(folder / EVENTS_FILE, check_same_thread=False)
    db.execute("ATTACH ? AS pictures", [str(folder / SNAPSHOTS_FILE)])
    db.execute("PRAGMA main.synchronous = FULL")
    db.execute("PRAGMA pictures.synchronous = NORMAL")
    for name in ("main", "pictures"):
        db.execute(f"PRAGMA {name}.journal_size_limit = {_JOURNAL_BYTES}")
    return db
