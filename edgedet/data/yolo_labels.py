"""YOLO label files: one line for each object, in fractions of the image's size."""

from __future__ import annotations

import re
from collections.abc import Mapping

from edgedet.data.annotations import MAX_CLASSES, Annotations, broken, coordinate
from edgedet.data.folders import read_text

_MAX_EXTENT = 2.0  # A box may overhang its image, but one twice as large is given in pixels.


def read_labels(
    path: str, image: int, names: Mapping[int, str] | None, found: Annotations, *, keypoints: bool
) -> None:
    """Add the file's boxes to `image`. With no `names`, a class is called by its number."""
    height, width = found.sizes[image]
    seen = set()
    for count, line in enumerate(read_text(path).split("\n"), 1):
        if not (fields := _fields(line.partition("#")[0])):
            continue
        where = f"{path}, line {count}"
        try:
            values = [coordinate(field, "each value") for field in fields]
            label = _label(values[0], names)
            x, y, w, h = box = _box(
                values[1:5] if keypoints or _has_keypoints(values) else values[1:]
            )
        except ValueError as problem:
            raise broken(where, problem) from None
        if (label, box) in seen:
            found.skipped["boxes given twice"].append(where)
            continue
        seen.add((label, box))
        name = names[label] if names else str(label)
        found.categories.setdefault(name, label)
        found.add_box(image, name, (x * width, y * height, w * width, h * height), where)


def _fields(line: str) -> list[str]:
    """Split at spaces. Among those, a comma between digits is a decimal comma."""
    fields = line.split()
    if "," in line and len(fields) >= 5 and "." not in line:
        return [field.replace(",", ".") for field in fields]
    return re.findall(r"[^\s,]+", line)


def _label(value: float, names: Mapping[int, str] | None) -> int:
    if not value.is_integer() or not 0 <= value < MAX_CLASSES:
        raise ValueError(f"a line must start with a class number from 0, not {value:g}")
    if names and value not in names:
        raise ValueError(f"class {value:g} is not among the names, which end at {max(names)}")
    return int(value)


def _has_keypoints(values: list[float]) -> bool:
    """Return whether the box is followed by (x, y, visibility) triples, and so is no polygon."""
    if len(values) < 8 or (len(values) - 5) % 3:
        return False
    visibility = set(values[7::3])
    if not visibility <= {0, 1, 2}:
        return False
    # A five-cornered polygon that touches two edges of the image has 0 or 1 in those places too.
    return len(values) != 11 or 2 in visibility or not any(values[5:])


def _box(values: list[float]) -> tuple[float, float, float, float]:
    if len(values) in (4, 5):  # A fifth is a confidence or a track's id.
        x, y, w, h = values[:4]
        x, y = x - w / 2, y - h / 2
    elif len(values) >= 6 and len(values) % 2 == 0:
        x, y = min(values[::2]), min(values[1::2])
        w, h = max(values[::2]) - x, max(values[1::2]) - y
    else:
        raise ValueError(
            f'expected "class x y width height" or a polygon, not {len(values) + 1} values'
        )
    if max(w, h) > _MAX_EXTENT:
        raise ValueError("coordinates must be fractions of the image's size, not pixels")
    return x, y, w, h
