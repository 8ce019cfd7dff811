"""YOLO label files: one line for each object, in fractions of the image's size."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice

from edgedet.data.annotations import MAX_CLASSES, Annotations, bounding_box, broken, coordinate
from edgedet.data.folders import read_text
from edgedet.errors import EdgedetError

_MAX_EXTENT = 2.0  # A box may overhang its image, but one twice as large is given in pixels.

# For telling keypoints from polygons.
_SAMPLED_LINES = 500
_BOX_OVERHANG = 0.1  # How far a box may pass the image's edge, as a share of the image.
_KEYPOINT_REACH = 0.75  # How far a keypoint may be from its box's centre, in widths or heights.
_KEYPOINT_SHARE = 0.9  # Of the lines, at least this many must read as keypoints.
_LEAST_EVIDENCE = 3  # Lines. One or two may be a thin wedge, or a misplaced keypoint.
_CORNER_ROUNDING = 2e-3  # What saving three decimals can do to a rotated box's corners.


def read_labels(
    path: str,
    image: int,
    names: Mapping[int, str] | None,
    found: Annotations,
    *,
    keypoints: bool | Callable[[], bool],
) -> None:
    """Add the boxes of one label file to `found`.

    Args:
        image: The index in `found` of the file's image.
        names: Class names by number. With None, a class is called by its number.
        keypoints: Whether boxes are followed by keypoints. If the dataset does not say, a
            function that finds out. It is called only for lines that could be polygons.

    Raises:
        EdgedetError: A line is malformed.
    """
    height, width = found.sizes[image]
    seen = set()
    for where, (number, *values) in _lines(path):
        if _has_visibility(values):
            has_keypoints = True
        elif callable(keypoints):
            has_keypoints = _is_pairs(values) and keypoints()
        else:
            has_keypoints = keypoints
        if has_keypoints:
            values = values[:4]
        try:
            label, box = _label(number, names), _box(values)
        except ValueError as problem:
            raise broken(where, problem) from None
        if (label, box) in seen:
            found.skipped["boxes given twice"].append(where)
            continue
        seen.add((label, box))
        name = names[label] if names else str(label)
        found.categories.setdefault(name, label)
        x, y, w, h = box
        found.add_box(image, name, (x * width, y * height, w * width, h * height), where)


def holds_keypoints(paths: Iterable[str]) -> bool:
    """Return whether the lines of (x, y) pairs in these label files are keypoints or polygons.

    One line can often be read both ways, so the files are judged together.

    Raises:
        EdgedetError: The files do not show which it is.
    """
    pairs = (
        (where, tuple(values))
        for path in paths
        for where, (_, *values) in _lines(path)
        if _is_pairs(values) and not _has_visibility(values)
    )
    lines = dict(islice(pairs, _SAMPLED_LINES))
    fitting = {where: values for where, values in lines.items() if _fits_keypoints(values)}
    # Read as a polygon, a box's width and height make a corner far from all the others.
    spikes = {values for values in fitting.values() if not _near_box(values, *values[2:4])}
    nearly_all_fit = len(fitting) >= _KEYPOINT_SHARE * len(lines)
    if nearly_all_fit and len(spikes) >= _LEAST_EVIDENCE:
        return True
    same_length = len(set(map(len, lines.values()))) == 1  # As a dataset's keypoints are.
    misfits = len(lines) - len(fitting)
    if not same_length or misfits > len(fitting):
        return False
    if not nearly_all_fit and misfits >= _LEAST_EVIDENCE > len(spikes):
        return False
    raise EdgedetError(
        f"{next(iter(fitting))} could be a polygon, or a box with keypoints.\n"
        'Add "task: segment" to data.yaml for polygons, or "task: pose" for keypoints.'
    )


def _fits_keypoints(values: tuple[float, ...]) -> bool:
    """Return whether the line reads as a box in the image, followed by points on that box."""
    centre_x, centre_y, width, height = values[:4]
    overhang = max(abs(centre_x - 0.5) + width / 2, abs(centre_y - 0.5) + height / 2) - 0.5
    if overhang > _BOX_OVERHANG or _is_rotated_box(values):
        return False
    points = zip(values[4::2], values[5::2], strict=True)
    shown = [(x, y) for x, y in points if x > 0 or y > 0]  # A hidden keypoint is 0 0 or -1 -1.
    return all(_near_box(values, x, y) for x, y in shown)


def _near_box(values: tuple[float, ...], x: float, y: float) -> bool:
    centre_x, centre_y, width, height = values[:4]
    return (
        abs(x - centre_x) <= _KEYPOINT_REACH * width
        and abs(y - centre_y) <= _KEYPOINT_REACH * height
    )


def _is_rotated_box(values: tuple[float, ...]) -> bool:
    """Return whether these are four corners whose diagonals share their midpoint."""
    if len(values) != 8:
        return False
    x1, y1, x2, y2, x3, y3, x4, y4 = values
    return max(abs(x1 + x3 - x2 - x4), abs(y1 + y3 - y2 - y4)) <= _CORNER_ROUNDING


def _lines(path: str) -> Iterator[tuple[str, list[float]]]:
    """Yield the place and the numbers of each line that has any."""
    for count, line in enumerate(read_text(path).split("\n"), 1):
        if fields := _fields(line.partition("#")[0]):
            where = f"{path}, line {count}"
            try:
                yield where, [coordinate(field, "each value") for field in fields]
            except ValueError as problem:
                raise broken(where, problem) from None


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


def _is_pairs(values: list[float]) -> bool:
    return len(values) >= 6 and len(values) % 2 == 0


def _has_visibility(values: list[float]) -> bool:
    """Return whether a box is followed by (x, y, visibility) triples, and so is no polygon."""
    triples = values[4:]
    if not triples or len(triples) % 3:
        return False
    visibility = set(triples[2::3])
    if not visibility <= {0, 1, 2}:
        return False
    # A five-cornered polygon that touches two edges of the image has 0 or 1 in those places too.
    five_corners = len(values) == 10
    return not five_corners or 2 in visibility or not any(triples)


def _box(values: list[float]) -> tuple[float, float, float, float]:
    """Return (left, top, width, height) of a box given by its centre, or of a polygon."""
    if len(values) in (4, 5):  # A fifth is a confidence or a track's id.
        x, y, w, h = values[:4]
        x, y = x - w / 2, y - h / 2
    elif _is_pairs(values):
        x, y, w, h = bounding_box(values)
    else:
        raise ValueError(
            f'expected "class x y width height" or a polygon, not {len(values) + 1} values'
        )
    if max(w, h) > _MAX_EXTENT:
        raise ValueError("coordinates must be fractions of the image's size, not pixels")
    return x, y, w, h
