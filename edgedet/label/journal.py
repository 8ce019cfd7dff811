"""The picked frames and the teacher's answers, kept on disk so that a killed run can go on."""

from __future__ import annotations

import io
import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from edgedet.detections import Detections
from edgedet.errors import EdgedetError
from edgedet.label.classes import Labels
from edgedet.label.picker import Choice

FORMAT = 1
_JPEG_QUALITY = 95
_TABLES = f"""
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS picks
    (number INTEGER PRIMARY KEY, pick TEXT, regular INTEGER, look BLOB, jpeg BLOB);
CREATE TABLE IF NOT EXISTS answers (number INTEGER PRIMARY KEY, labels TEXT);
PRAGMA user_version = {FORMAT};
"""


@dataclass(frozen=True, kw_only=True)
class Pick:
    """Where a picked frame came from."""

    number: int  # Counts the frames that were looked at, over all sources.
    source: str  # With no password.
    frame: int
    time: float | None  # Seconds into a video, or since 1970 for a camera. None for an image file.
    live: bool
    height: int
    width: int


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Open or make the journal, and keep other processes out of it until the block ends."""
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
            if database.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
                raise EdgedetError(f"A later edgedet wrote {path}. Upgrade edgedet to go on.")
            database.executescript(_TABLES)
            yield Journal(database)
    except sqlite3.DatabaseError as error:
        if "locked" in str(error):
            raise EdgedetError(f"Another `edgedet label` is using {path.parent.parent}.") from None
        raise EdgedetError(
            f"Cannot use {path}: {error}.\nFree some space if the disk is full, and run the "
            "command again. To start afresh, delete that file."
        ) from None


class Journal:
    """Each change is one transaction, so a kill leaves it made or not made."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def fact(self, name: str, default: Any = None) -> Any:
        row = self._database.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
        return json.loads(row[0]) if row else default

    def note(self, **facts: Any) -> None:
        """Store JSON values by name."""
        with self._database:
            rows = [(name, json.dumps(value)) for name, value in facts.items()]
            self._database.executemany("REPLACE INTO facts VALUES (?, ?)", rows)

    def restart(self, **facts: Any) -> None:
        """Forget everything, and note `facts`."""
        for table in ("facts", "picks", "answers"):
            self._database.execute(f"DELETE FROM {table}")
        self.note(**facts)

    def forget_answers(self, **facts: Any) -> None:
        self._database.execute("DELETE FROM answers")
        self.note(**facts)

    def add(
        self, pick: Pick, choice: Choice, look: np.ndarray, image: np.ndarray, **facts: Any
    ) -> None:
        """Store a frame in place of those that it replaces. `image` is (H, W, 3) uint8 BGR."""
        jpeg = io.BytesIO()
        Image.fromarray(image[..., ::-1]).save(jpeg, "JPEG", quality=_JPEG_QUALITY)
        gone = [[number] for number in choice.replaces]
        self._database.executemany("DELETE FROM picks WHERE number = ?", gone)
        row = pick.number, json.dumps(asdict(pick)), choice.regular, look.tobytes(), jpeg.getvalue()
        self._database.execute("INSERT INTO picks VALUES (?, ?, ?, ?, ?)", row)
        self.note(**facts)

    def picks(self) -> list[Pick]:
        rows = self._database.execute("SELECT pick FROM picks ORDER BY number")
        return [Pick(**json.loads(text)) for (text,) in rows]

    def looks(self) -> Iterator[tuple[int, np.ndarray, bool]]:
        """Yield each pick's number, its look, and whether it is a regular one."""
        query = "SELECT number, look, regular FROM picks ORDER BY number"
        for number, look, regular in self._database.execute(query):
            yield number, np.frombuffer(look, np.uint8), bool(regular)

    def jpeg(self, number: int) -> bytes:
        query = "SELECT jpeg FROM picks WHERE number = ?"
        return bytes(self._database.execute(query, [number]).fetchone()[0])

    def image(self, number: int) -> np.ndarray:
        """Return a pick as training will see it: (H, W, 3) uint8 BGR, from its JPEG."""
        with Image.open(io.BytesIO(self.jpeg(number))) as picture:
            return np.ascontiguousarray(np.asarray(picture)[..., ::-1])

    def answer(self, number: int, labels: Labels) -> None:
        parts = {
            name: [found.boxes.tolist(), found.scores.tolist(), found.labels.tolist()]
            for name, found in vars(labels).items()
        }
        with self._database:
            self._database.execute("INSERT INTO answers VALUES (?, ?)", [number, json.dumps(parts)])

    def answers(self, classes: Sequence[str]) -> dict[int, Labels]:
        """Return the labels so far, by their pick's number."""
        answers = {}
        for number, text in self._database.execute("SELECT number, labels FROM answers"):
            parts = {
                name: Detections(boxes, scores, labels, classes)
                for name, (boxes, scores, labels) in json.loads(text).items()
            }
            answers[number] = Labels(**parts)
        return answers
