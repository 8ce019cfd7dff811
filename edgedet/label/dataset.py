"""Writes the images, the COCO files and the contact sheets."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path, PurePath
from typing import Any

from edgedet.files import atomic_write
from edgedet.label.classes import Labels
from edgedet.label.journal import Journal, Pick
from edgedet.label.sheets import PER_SHEET, draw_tile, join_tiles
from edgedet.media.images import write_image
from edgedet.output_kinds import CONTACT_SHEET

_STEM_LENGTH = 30  # So that the name fits over its picture on a sheet.


def write_split(
    folder: Path,
    name: str,
    picks: Sequence[Pick],
    answers: Mapping[int, Labels],
    journal: Journal,
    info: Mapping[str, Any],
) -> None:
    """Write NAME/*.jpg, annotations/NAME.json and sheets/NAME-*.jpg in `folder`.

    Args:
        picks: At least one.
        answers: By each pick's number.
        info: COCO's `info` section.
    """
    for pick in picks:
        with atomic_write(folder / name / _file_name(pick)) as temporary:
            temporary.write_bytes(journal.jpeg(pick.number))
    with atomic_write(folder / "annotations" / f"{name}.json") as temporary:
        temporary.write_text(json.dumps(_coco(picks, answers, info), indent=1), encoding="utf-8")
    for page, start in enumerate(range(0, len(picks), PER_SHEET), 1):
        sheet = join_tiles(
            draw_tile(journal.image(pick.number), answers[pick.number], _file_name(pick))
            for pick in picks[start : start + PER_SHEET]
        )
        with atomic_write(folder / "sheets" / f"{name}-{page:03}.jpg", CONTACT_SHEET) as temporary:
            write_image(temporary, sheet)


def _file_name(pick: Pick) -> str:
    stem = "camera" if pick.live else re.sub(r"[^\w-]+", "_", PurePath(pick.source).stem)
    return f"{pick.number:06}-{stem[:_STEM_LENGTH]}.jpg"


def _coco(
    picks: Sequence[Pick], answers: Mapping[int, Labels], info: Mapping[str, Any]
) -> dict[str, Any]:
    annotations: list[dict[str, Any]] = []
    for pick in picks:
        labels = answers[pick.number]
        # `iscrowd` is the one mark that both training and COCO's scoring pass over.
        for found, crowd in ((labels.sure, 0), (labels.doubtful, 1)):
            for detection in found:
                x1, y1, x2, y2 = detection.box
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": pick.number + 1,
                        "category_id": detection.label + 1,
                        "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
                        "area": round((x2 - x1) * (y2 - y1), 2),
                        "iscrowd": crowd,
                        "score": round(detection.score, 3),
                    }
                )
    classes = answers[picks[0].number].sure.classes
    return {
        "info": info,
        "categories": [{"id": label, "name": name} for label, name in enumerate(classes, 1)],
        "images": [_image_entry(pick) for pick in picks],
        "annotations": annotations,
    }


def _image_entry(pick: Pick) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "id": pick.number + 1,
        "file_name": _file_name(pick),
        "height": pick.height,
        "width": pick.width,
        "source": pick.source,
    }
    if pick.time is None:
        return entry
    if pick.live:
        utc = datetime.fromtimestamp(pick.time, timezone.utc)
        return entry | {"utc": utc.isoformat(timespec="milliseconds")}
    return entry | {"frame": pick.frame, "time": round(pick.time, 3)}
