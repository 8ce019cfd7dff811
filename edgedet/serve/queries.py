"""Reads stored events for the API, on connections of its own, so that no writer waits."""

from __future__ import annotations

import csv
import io
import json
import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from edgedet.errors import EdgedetError
from edgedet.serve import schema
from edgedet.serve.store import with_snapshot
from edgedet.tracking.counter import iso_time

MAX_EVENTS = 10_000  # In one answer.
CSV_COLUMNS = (
    *("seq", "event_id", "utc", "camera", "event", "name", "id", "class", "direction"),
    *("seconds", "reason", "source", "frame", "time"),
)
_MAX_STEPS = 2000
_MAX_VALUES = 100
_COLUMNS = ("camera", "event", "name", "class", "direction")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True, kw_only=True)
class Query:
    """Which events are wanted. docs/serve-api.md describes each field."""

    values: Mapping[str, Sequence[str]] = field(default_factory=dict)  # By column.
    since: float | None = None
    until: float | None = None
    after: int | None = None
    before: int | None = None
    oldest_first: bool = False
    limit: int | None = None
    step: int | None = None

    def past(self, seq: int) -> Query:
        """Return the query for the page that follows the event `seq`."""
        return replace(self, after=seq) if self.oldest_first else replace(self, before=seq)

    def where(self) -> tuple[str, list[Any]]:
        """Return an SQL condition and its values."""
        terms, values = ["1"], list[Any]()
        for column, wanted in self.values.items():
            terms.append(f"{column} IN ({', '.join('?' * len(wanted))})")
            values += wanted
        bounds = {"utc >=": self.since, "utc <": self.until}
        for term, bound in (bounds | {"seq >": self.after, "seq <": self.before}).items():
            if bound is not None:
                terms.append(f"{term} ?")
                values.append(bound)
        return " AND ".join(terms), values


def read_query(pairs: Iterable[tuple[str, str]], *, oldest_first: bool = False) -> Query:
    """Return the query in an address's keys and values, or raise an `EdgedetError`."""
    values: dict[str, list[str]] = {}
    fields: dict[str, Any] = {}
    for key, text in pairs:
        if key in _COLUMNS:
            values.setdefault(key, []).append(text)
        elif key in ("since", "until"):
            fields[key] = _read_time(key, text)
        elif key in ("after", "before", "limit", "step"):
            if not re.fullmatch("[0-9]{1,18}", text):
                raise EdgedetError(f"{key} must be a whole number from 0 up, not {text!r}.")
            fields[key] = int(text)
        elif key == "order":
            if text not in ("oldest", "newest"):
                raise EdgedetError(f"order must be oldest or newest, not {text!r}.")
            fields["oldest_first"] = text == "oldest"
        else:
            known = ", ".join([*_COLUMNS, "since", "until", "after", "before", "order", "limit"])
            raise EdgedetError(f"Events cannot be chosen by {key!r}. Use {known}.")
    if sum(map(len, values.values())) > _MAX_VALUES:
        raise EdgedetError(f"A query may name {_MAX_VALUES} values at most.")
    fields.setdefault("oldest_first", oldest_first or "after" in fields)
    return Query(values=values, **fields)


def find_events(folder: Path, query: Query, limit: int) -> list[dict[str, Any]]:
    where, values = query.where()
    has_snapshot = "EXISTS (SELECT 1 FROM snapshots WHERE snapshots.seq = events.seq)"
    order = "ASC" if query.oldest_first else "DESC"
    select = f"SELECT body, {has_snapshot} FROM events WHERE {where} ORDER BY seq {order} LIMIT ?"
    rows = _rows(folder, select, [*values, limit])
    return [with_snapshot(json.loads(body), has_one) for body, has_one in rows]


def find_snapshot(folder: Path, seq: int) -> bytes | None:
    rows = _rows(folder, "SELECT jpeg FROM snapshots WHERE seq = ?", [seq])
    return rows[0][0] if rows else None


def history(folder: Path, query: Query) -> dict[str, Any]:
    """Return each line's crossings and each zone's visits, in steps of time."""
    step = 3600 if query.step is None else query.step
    until = time.time() if query.until is None else query.until
    since = (until - 86400 if query.since is None else query.since) // 60 * 60
    if not step or step % 60:
        raise EdgedetError(f"step must be seconds in whole minutes, such as 60, not {step}.")
    steps = math.ceil((until - since) / step)
    if not 0 < steps <= _MAX_STEPS:
        raise EdgedetError(f"since, until and step must give 1 to {_MAX_STEPS} steps.")
    where, values = replace(query, since=since, until=until).where()
    select = (
        "SELECT camera, event, name, coalesce(direction, 'visits'), CAST((utc - ?) / ? AS INT), "
        f"count(*) FROM events WHERE event IN ('cross', 'enter') AND {where} GROUP BY 1, 2, 3, 4, 5"
    )
    series: dict[tuple[str, str, str], dict[str, Any]] = {}
    for camera, event, name, measure, index, count in _rows(folder, select, [since, step, *values]):
        if (camera, event, name) not in series:
            kind, measures = ("line", ["in", "out"]) if event == "cross" else ("zone", ["visits"])
            zeros = {each: [0] * steps for each in measures}
            series[camera, event, name] = {"camera": camera, "kind": kind, "name": name, **zeros}
        series[camera, event, name][measure][index] = count
    times = [iso_time(since + index * step) for index in range(steps)]
    return {"step": step, "times": times, "series": list(series.values())}


def as_csv(events: Iterable[Mapping[str, Any]]) -> bytes:
    """Return rows of `CSV_COLUMNS`. Text that a spreadsheet would run gets an apostrophe first."""
    text = io.StringIO()
    writer = csv.writer(text)
    for event in events:
        cells = map(event.get, CSV_COLUMNS)
        writer.writerow(f"'{cell}" if _is_formula(cell) else cell for cell in cells)
    return text.getvalue().encode(errors="replace")


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)


def _read_time(key: str, text: str) -> float:
    # A + that was not encoded arrives as a space. Python 3.10 does not read Z.
    iso = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:\d\d)$", r"\1+\2", text).replace("Z", "+00:00")
    try:
        moment = datetime.fromisoformat(iso)
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).astimezone().timestamp()
    except (ValueError, OverflowError):
        raise EdgedetError(f"{key} must be like 2027-01-02T09:00:00Z, not {text!r}.") from None


def _rows(folder: Path, select: str, values: Sequence[Any]) -> list[Any]:
    with closing(schema.connect(folder)) as db:
        return db.execute(select, values).fetchall()
