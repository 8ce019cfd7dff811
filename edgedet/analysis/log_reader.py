"""Reads the JSON-lines training logs of edgedet and of MMDetection 2.x and 3.x."""

from __future__ import annotations

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from edgedet.errors import EdgedetError
from edgedet.files import PathLike, require_file

LOG_FORMAT = 1  # The version of the logs that training writes.

_COUNTERS = ("epoch", "iter", "step")
_METRIC = re.compile(r"mAP|(^|[/_])A[PR]")  # A validation score, in which -1 means undefined.
_SYNONYMS = {"loss_reg": "loss_bbox", "loss_rpn_reg": "loss_rpn_bbox"}
_LARGEST_COUNTER = 1e15  # A float holds every whole number below this.
_LARGEST = 1e100  # Past this a value counts as infinite. Matplotlib's axes would overflow.


@dataclass(frozen=True)
class LogPoint:
    """One row of a log."""

    x: int  # The overall iteration. For validation it is the epoch, if the run has epochs.
    epoch: int | None
    values: dict[str, float]


@dataclass(frozen=True)
class Curve:
    """One key's values. `x` only increases, and `y` is NaN where it is undefined."""

    x: list[int]
    y: list[float]
    axis: str  # "iter" or "epoch".
    validation: bool


@dataclass(frozen=True)
class Log:
    """A run's rows, without those that it did again after it was resumed."""

    path: Path
    train: list[LogPoint]
    val: list[LogPoint]
    val_axis: str
    notes: list[str]

    def keys(self, *, validation: bool) -> list[str]:
        points = self.val if validation else self.train
        return list(dict.fromkeys(key for point in points for key in point.values))

    def curve(self, key: str, *, start_epoch: int = 0) -> Curve:
        """Return the values of one key.

        Args:
            key: Under any of its names. `val/loss` is the validation rows' `loss`.
            start_epoch: Earlier epochs are left out.

        Raises:
            EdgedetError: The key is unknown or ambiguous, or has no values from that epoch on.
        """
        name, validation = self._find(key)
        points = [
            point
            for point in (self.val if validation else self.train)
            if name in point.values and (point.epoch is None or point.epoch >= start_epoch)
        ]
        if not points:
            raise EdgedetError(f"{self.path} ends before epoch {start_epoch}. Start earlier.")
        axis = self.val_axis if validation else "iter"
        return Curve([p.x for p in points], [p.values[name] for p in points], axis, validation)

    def _find(self, key: str) -> tuple[str, bool]:
        """Return the log's own name for `key`, and whether it is in the validation rows."""
        train, val = self.keys(validation=False), self.keys(validation=True)
        known = {key: (key, False) for key in train}
        known |= {f"val/{key}" if key in known else key: (key, True) for key in val}
        if key in known:
            return known[key]
        alike = [name for name in known if _common_name(name) == _common_name(key)]
        if key.startswith("val/"):
            alike = [name for name in alike if known[name][1]]
        alike = [name for name in alike if "/" not in name] or alike
        if len(alike) == 1:
            return known[alike[0]]
        if alike:
            raise EdgedetError(f"In {self.path}, {key} may be {' or '.join(alike)}. Give one.")
        why = " It has no validation rows." if _METRIC.search(key) and not val else ""
        raise EdgedetError(
            f"{self.path} has no key {key!r}.{why}\nIts keys are: {', '.join(known)}"
        )


@dataclass
class _LogRow:
    epoch: int | None
    iter: int | None
    step: int | None
    values: dict[str, float]
    validation: bool
    scores: list[_LogRow] = field(default_factory=list)  # The validation rows that follow it.

    @property
    def position(self) -> tuple[int, int]:
        return (0, self.step) if self.step is not None else (self.epoch or 0, self.iter or 0)


def read_log(path: PathLike) -> Log:
    """Return the log's rows. Lines that are cut short are left out, and listed in `notes`."""
    file = require_file(path, "log")
    records, notes = _records(file)
    # Holds any validation that comes before training.
    start = _LogRow(epoch=None, iter=None, step=None, values={}, validation=False)
    train: list[_LogRow] = []
    for where, record in records:
        for row in _rows(record, where):
            if row.validation:
                (train[-1] if train else start).scores.append(row)
                continue
            while train and train[-1].position >= row.position:
                undone = train.pop()
                if undone.position == row.position and undone.values == row.values:
                    row.scores = undone.scores  # The same line twice, not a resumed run.
            train.append(row)
    if not train and not start.scores:
        raise EdgedetError(
            f"{file} has no training or validation rows.\n"
            "Give a log with one JSON object on each line, after the run has logged a step."
        )
    steps, iter_based = _steps(train)
    if steps != sorted(set(steps)):
        raise EdgedetError(f"The rows of {file} count iterations in two ways. Give one run's log.")
    points = [LogPoint(x, row.epoch, row.values) for x, row in zip(steps, train, strict=True)]
    val, axis = _validation([start, *train], [0, *steps], iter_based)
    return Log(file, points, val, axis, notes)


def _common_name(key: str) -> str:
    """Return a key without what differs between tools and versions, such as `coco/`."""
    name = key.rpartition("/")[2]
    name = name.removeprefix("bbox_") if name.startswith("bbox_AR") else name
    stage, dot, name = name.rpartition(".")  # Cascade R-CNN's are called like s0.loss_bbox.
    return stage + dot + _SYNONYMS.get(name, name)


def _records(file: Path) -> tuple[list[tuple[str, dict[str, Any]]], list[str]]:
    records, cut = [], []
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    for number, line in enumerate(text.split("\n"), 1):
        if not (line := line.strip("\0\ufeff \t")):
            continue
        if (record := _parse(line)) is None:
            cut.append(number)
            record = _parse(line[line.rfind("{") :])  # A resumed run writes on after a cut line.
        if record is not None:
            records.append((f"{file}, line {number}", record))
    if not cut:
        return records, []
    return records, [f"Lines of {file} that are cut or damaged: {len(cut)}, first line {cut[0]}."]


def _parse(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _rows(record: dict[str, Any], where: str) -> list[_LogRow]:
    if "edgedet" in record and record.get("format") != LOG_FORMAT:
        raise EdgedetError(f"{where} has log format {record.get('format')!r:.20}. Update edgedet.")
    epoch, iteration, step = counters = [_counter(record, key, where) for key in _COUNTERS]
    if "edgedet" in record or counters == [None] * 3:  # A header.
        return []
    values = {}
    for key, value in record.items():
        if key not in _COUNTERS and (number := _number(value)) is not None:
            undefined = abs(number) > _LARGEST or (number == -1 and _METRIC.search(key))
            values[key] = math.nan if undefined else number
    if not values:
        return []
    if "mode" in record:
        validation = str(record["mode"]).strip().lower() != "train"
    else:  # MMDetection 3.x.
        validation = "lr" not in values and (epoch is None or any("/" in key for key in values))
        validation &= "loss" not in values
    if not validation and iteration is None and step is None:
        raise EdgedetError(f'{where} has neither "iter" nor "step". Correct or delete that line.')
    if validation:
        return [_LogRow(epoch, iteration, step, values, validation=True)]
    # MMDetection 2.x can put the scores in the epoch's last training row.
    scores = {key: values.pop(key) for key in list(values) if _METRIC.search(key)}
    rows = [
        _LogRow(epoch, iteration, step, values, validation=False),
        _LogRow(epoch, iteration, step, scores, validation=True),
    ]
    return [row for row in rows if row.values]


def _number(value: object) -> float | None:
    if isinstance(value, (int, float, str)) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value)
    return None


def _counter(record: dict[str, Any], key: str, where: str) -> int | None:
    if record.get(key) is None:
        return None
    number = _number(record[key])
    if number is None or not number.is_integer() or not 0 <= number < _LARGEST_COUNTER:
        raise EdgedetError(f"{where}: {key} cannot be {record[key]!r:.40}. Correct or delete it.")
    return int(number)


def _steps(train: list[_LogRow]) -> tuple[list[int], bool]:
    """Return each row's overall iteration, and whether `iter` already counted that."""
    if all(row.step is not None for row in train):
        return [row.step or 0 for row in train], False
    iters = [row.iter or 0 for row in train]
    # A run by epochs starts each one again from the log interval.
    increasing = all(a < b for a, b in pairwise(iters))
    if increasing and len({row.epoch for row in train}) > 1:
        return iters, True
    length = max(iters)  # An epoch's true length is not logged.
    return [max((row.epoch or 1) - 1, 0) * length + (row.iter or 0) for row in train], False


def _validation(
    train: list[_LogRow], steps: list[int], iter_based: bool
) -> tuple[list[LogPoint], str]:
    """Return the validation points and their axis. `steps` has each training row's iteration."""
    found = [(row, last, x) for last, x in zip(train, steps, strict=True) for row in last.scores]
    # MMDetection 3.x gives only `step`: the epoch, unless the run counts in iterations.
    by_iter = iter_based or any(
        row.epoch is None and (row.step or 0) >= x > (last.epoch or 0) for row, last, x in found
    )
    points: dict[int, LogPoint] = {}
    for row, last, step in found:
        if by_iter:
            x, epoch = step if row.step is None else row.step, row.epoch or last.epoch
        else:
            x = epoch = next((n for n in (row.epoch, row.step, last.epoch) if n is not None), 0)
        points[x] = LogPoint(x, epoch, (points[x].values if x in points else {}) | row.values)
    return [points[x] for x in sorted(points)], "iter" if by_iter else "epoch"
