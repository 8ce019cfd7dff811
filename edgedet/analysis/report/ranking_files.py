"""The ranking of suspects as records, JSON and CSV. docs/report.md gives the formats."""

from __future__ import annotations

import csv
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from edgedet.analysis.report.suspects import KINDS, Suspects
from edgedet.analysis.scoring.matching import NO_LABEL, Matches

FORMAT = 1
_CORNERS = ("x1", "y1", "x2", "y2")
_COLUMNS = ("rank", "kind", "suspicion", "image", "image_id", "class", "suggested_class")
_FORMULA_STARTS = ("=", "+", "-", "@", "'")  # With the quote itself, so that it can be undone.

Record = dict[str, Any]


def suspect_records(matches: Matches, suspects: Suspects) -> Iterator[Record]:
    """Yield each suspect in plain Python values, likeliest first."""
    split = matches.split
    for place in range(len(suspects)):
        image, label = suspects.images[place], suspects.labels[place]
        detection, labelled = suspects.detections[place], label != NO_LABEL
        yield {
            "rank": place + 1,
            "kind": KINDS[suspects.kinds[place]],
            "suspicion": float(f"{suspects.chances[place]:.4g}"),
            "image": os.fsdecode(split.paths[image]),
            "image_id": split.image_ids[image].item(),
            "class": matches.classes[matches.truth[label]] if labelled else None,
            "box": _rounded(split.boxes[label]) if labelled else None,
            "suggested_class": matches.classes[suspects.classes[place]],
            "suggested_box": _rounded(matches.boxes[detection]) if detection >= 0 else None,
        }


def write_json(records: Iterable[Record], path: Path) -> None:
    """Write one JSON object, a record at a time."""
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"edgedet_suspects": {FORMAT}, "suspects": [')
        for place, record in enumerate(records):
            file.write((",\n" if place else "\n") + json.dumps(record))
        file.write("\n]}\n")


def write_csv(records: Iterable[Record], path: Path) -> None:
    """Write a row for each record. Excel needs the byte order mark to read UTF-8."""
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        suggested = [f"suggested_{corner}" for corner in _CORNERS]
        writer.writerow([*_COLUMNS, *_CORNERS, *suggested, "edgedet_suspects"])
        for record in records:
            cells = [_as_text(record[column]) for column in _COLUMNS]
            for key in ("box", "suggested_box"):
                cells += record[key] or [None] * 4
            writer.writerow([*cells, FORMAT])


def _as_text(cell: object) -> object:
    """Put a quote before a name that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS):
        return "'" + cell
    return cell


def _rounded(box: np.ndarray) -> list[float]:
    return [round(side, 2) for side in box.tolist()]
