"""Calibration tables: a recipe, what it was made from, and the accuracy that was measured."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from edgedet.errors import EdgedetError
from edgedet.files import PathLike, atomic_write, require_file
from edgedet.quantize.accuracy import Accuracy
from edgedet.quantize.options import Method
from edgedet.quantize.placement import Recipe
from edgedet.records import digest, from_plain, require
from edgedet.spec import Preprocess, upgrade_preprocess

FORMAT_VERSION = 2  # Format 1 reads the same, but has no gains or skip ranges after a SiLU.
_MARK = "edgedet_calibration"  # The key of the format's version.
_HEAD_BYTES = 100  # That key is the first, so it lies within these.
_MAX_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class CalibrationTable:
    """Its fields are the keys of the JSON file."""

    model: str  # A digest of the weights, the architecture and the classes.
    preprocess: Preprocess
    data: str  # A digest of the images and labels.
    method: Method
    max_drop: float
    accuracy: Accuracy
    recipe: Recipe


def is_table(path: PathLike) -> bool:
    """Whether a path is a calibration table, and not a dataset's JSON file or anything else."""
    if Path(path).suffix.lower() != ".json" or not Path(path).is_file():
        return False
    with open(path, "rb") as file:
        return _MARK.encode() in file.read(_HEAD_BYTES)


def write_table(path: PathLike, table: CalibrationTable) -> None:
    """Write a table atomically, with a checksum that shows any later edit."""
    plain = asdict(table)
    with atomic_write(path) as temporary:
        text = _layout({_MARK: FORMAT_VERSION, "checksum": digest(plain), **plain})
        temporary.write_text(text + "\n", encoding="utf-8")


def _layout(value: object, indent: str = "") -> str:
    """JSON with a line for each key, and each list on its key's line."""
    if not (isinstance(value, dict) and value):
        return json.dumps(value)
    lines = (f"{indent}  {json.dumps(k)}: {_layout(v, indent + '  ')}" for k, v in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def read_table(path: PathLike) -> CalibrationTable:
    """Read a table. One that is damaged, edited or too new raises an `EdgedetError`."""
    file = require_file(path, "calibration table")
    try:
        require(file.stat().st_size <= _MAX_BYTES, "it is far too large")
        plain = json.loads(file.read_bytes())
        require(
            isinstance(plain, dict) and type(plain.get(_MARK)) is int, "it has no format version"
        )
        if (version := plain.pop(_MARK)) > FORMAT_VERSION:
            raise EdgedetError(
                f"{file} has table format {version}, and this edgedet reads up to "
                f"{FORMAT_VERSION}. Upgrade edgedet."
            )
        stated = plain.pop("checksum", None)
        require(stated == digest(plain), "it has changed since its accuracy was measured")
        if isinstance(plain.get("preprocess"), dict):
            upgrade_preprocess(plain["preprocess"])
        return from_plain(CalibrationTable, plain, "table")
    except (ValueError, RecursionError) as problem:
        raise EdgedetError(
            f"{file} is not a sound calibration table: {problem}.\nMake it again with --calib."
        ) from None
