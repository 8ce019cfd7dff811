"""What a format's reader collects, and the checks that turn it into a `Split`."""

from __future__ import annotations

import math
import os
from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

import numpy as np

from edgedet.data.classes import find_classes
from edgedet.data.dataset import Split, require_size
from edgedet.errors import EdgedetError
from edgedet.media.images import image_size

MAX_COORDINATE = 1e9
MAX_CLASSES = 100_000

_ROUNDING = 2  # Pixels by which a box may pass the image's edge unremarked.
_LEAST_SIDE = 1e-6  # As a share of the image. Anything thinner has no size in float32.

# A box's row: x, y, width, height, area and crowd, as in `Split.truth`, then these two.
_IGNORE, _IMAGE = 6, 7
_COLUMNS = 8


class Annotations:
    """The images and boxes of one split or a part of it, with classes still by name."""

    def __init__(self) -> None:
        self.categories: dict[str, int | str | None] = {}  # Name: the data's own id, if any.
        self.skipped: dict[str, list[str]] = defaultdict(list)
        self.remarks: dict[str, list[str]] = defaultdict(list)  # What is odd but used, and where.
        self.notes: list[str] = []
        self.files: set[str] = set()  # Every file that is used, or counted in `skipped`.
        self.paths: list[str] = []
        self.image_ids: list[int | str] = []
        self.sizes: list[tuple[int, int]] = []
        self.box_classes: list[str] = []
        self._rows = array("d")  # Flat, as a list of millions of rows would be far larger.

    def add_image(
        self,
        path: str,
        size: tuple[int, int] | None = None,
        image_id: int | str | None = None,
        *,
        check: bool = True,
    ) -> int | None:
        """Return the new image's index, or None if it cannot be read and is skipped.

        Args:
            size: The (height, width) that the annotation states.
            check: Whether to compare that with the image's header.
        """
        self.files.add(path)
        if check or size is None:
            try:
                found = image_size(path)
            except EdgedetError:
                self.skipped["images that cannot be read"].append(path)
                return None
            require_size(path, found, size or found)
            if size not in (None, found):
                self.remarks["Images whose stated size is off by a pixel"].append(path)
            size = found
        self.paths.append(path)
        self.sizes.append(size)
        self.image_ids.append(len(self.paths) if image_id is None else image_id)
        return len(self.paths) - 1

    def add_box(
        self,
        image: int,
        name: str,
        box: Sequence[float],
        where: str,
        *,
        area: float | None = None,
        crowd: bool = False,
        ignore: bool = False,
    ) -> None:
        """Add a box, or count it in `skipped` if no part of it is in the image.

        Args:
            image: The index that `add_image` gave.
            name: The box's class.
            box: (x, y, width, height) in pixels.
            where: The file and entry, for reports.
            area: In square pixels, if stated. It decides the box's size class in scoring.
            crowd: Neither trained on nor scored.
            ignore: Not trained on, but scored.
        """
        x, y, w, h = box
        height, width = self.sizes[image]
        least = _LEAST_SIDE * max(height, width)
        if w <= least or h <= least:
            self.skipped["boxes with no area"].append(where)
        elif min(x + w, y + h, width - x, height - y) <= least:
            self.skipped["boxes outside their image"].append(where)
        else:
            self._rows.extend((x, y, w, h, area or w * h, crowd, crowd or ignore, image))
            self.box_classes.append(name)

    def adopt_names(self, known: Sequence[str]) -> None:
        """Spell each class as another source does, if it is `known` there."""
        found = find_classes(self.categories, known)
        if renamed := {name: known[at] for name, at in found.items() if name != known[at]}:
            self.categories = {renamed.get(name, name): i for name, i in self.categories.items()}
            self.box_classes = [renamed.get(name, name) for name in self.box_classes]
            self.notes += [f"The class {old!r} counts as {new!r}." for old, new in renamed.items()]

    def extend(self, other: Annotations, *, same_names: bool) -> None:
        """Add another part. With `same_names`, only classes that are spelled alike are joined."""
        if not same_names:
            other.adopt_names(list(self.categories))
        for name, category in other.categories.items():
            self.categories.setdefault(name, category)
        for own, theirs in ((self.skipped, other.skipped), (self.remarks, other.remarks)):
            for reason, places in theirs.items():
                own[reason] += places
        rows = other._table()
        rows[:, _IMAGE] += len(self.paths)
        self._rows.frombytes(rows.tobytes())
        self.box_classes += other.box_classes
        self.notes += other.notes
        self.files |= other.files
        self.paths += other.paths
        self.sizes += other.sizes
        self.image_ids += other.image_ids

    def drop(self, images: np.ndarray, reason: str) -> None:
        """Skip the images that are true in `images`, which is (N,) bool."""
        if not images.any():
            return
        self.skipped[reason] += compress(self.paths, images)
        rows = self._table()
        owners = rows[:, _IMAGE].astype(np.int64)
        rows[:, _IMAGE] = np.cumsum(~images)[owners] - 1
        self._rows = array("d", rows[~images[owners]].tobytes())
        self.box_classes = list(compress(self.box_classes, ~images[owners]))
        self.paths = list(compress(self.paths, ~images))
        self.sizes = list(compress(self.sizes, ~images))
        self.image_ids = list(compress(self.image_ids, ~images))

    def finish(self, *, sort_classes: bool) -> None:
        """Call once all parts are joined. Images are numbered afresh if parts shared their ids."""
        if len(set(self.image_ids)) < len(self.image_ids):
            self.image_ids = list(range(1, len(self.paths) + 1))
        if sort_classes:
            self.categories = dict(sorted(self.categories.items()))

    def labelled(self) -> np.ndarray:
        """Return (N,) bool: which images have a box, of any class."""
        return np.isin(np.arange(len(self.paths)), self._table()[:, _IMAGE])

    def in_fractions(self) -> bool:
        """Return whether all boxes lie in the first pixel, as fractions of the image would."""
        rows = self._table()
        if not len(rows):
            return False
        far_corners = rows[:, :2] + rows[:, 2:4]
        return bool(far_corners.max() < 2 < np.min(self.sizes))

    def _table(self) -> np.ndarray:
        return np.array(self._rows, np.float64).reshape(-1, _COLUMNS)

    def to_split(self, classes: tuple[str, ...], labels: dict[str, int]) -> Split:
        """Return the split. `labels` maps the data's names into `classes`; others are skipped."""
        skipped = defaultdict(list, self.skipped)
        rows = self._table()
        images = rows[:, _IMAGE].astype(np.int64)
        box_labels = np.array([labels.get(name, -1) for name in self.box_classes], np.int64)
        for row in np.flatnonzero(box_labels < 0).tolist():
            skipped["boxes of classes that the model lacks"].append(self.box_classes[row])
        order = np.argsort(images, kind="stable")
        order = order[box_labels[order] >= 0]
        rows, images = rows[order], images[order]
        sizes = np.array(self.sizes, np.int64).reshape(-1, 2)
        corners = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])
        boxes = corners.clip(0, sizes[images][:, [1, 0, 1, 0]])
        notes = list(dict.fromkeys(self.notes))
        notes += [f"{what}: {len(at):,}, first {at[0]}." for what, at in self.remarks.items()]
        cut = np.flatnonzero(np.abs(boxes - corners).max(axis=1) > _ROUNDING)
        if len(cut):
            first = self.paths[images[cut[0]]]
            notes.append(f"Boxes clipped to their image: {len(cut):,}, first in {first}.")
        ids = {
            labels[name]: labels[name] + 1 if category is None else category
            for name, category in reversed(self.categories.items())
            if name in labels
        }
        integer_ids = all(type(i) is int and abs(i) < 2**63 for i in self.image_ids)
        return Split(
            classes=classes,
            category_ids=tuple(ids.get(label) for label in range(len(classes))),
            paths=np.array([os.fsencode(path) for path in self.paths], np.bytes_),
            image_ids=np.array(self.image_ids, np.int64 if integer_ids else np.str_),
            sizes=sizes,
            offsets=np.searchsorted(images, np.arange(len(sizes) + 1)),
            boxes=boxes.astype(np.float32),
            labels=box_labels[order],
            ignore=rows[:, _IGNORE] > 0,
            truth=np.ascontiguousarray(rows[:, :_IGNORE]),
            skipped=dict(skipped),
            notes=tuple(notes),
        )


def number(value: object, what: str) -> float:
    """Return a finite number that is given as one or as text, or raise a `ValueError`."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) < math.inf:
        raise ValueError(f"{what} must be a number, not {value!r:.40}")
    return result


def coordinate(value: object, what: str) -> float:
    """Like `number`, for a position or a length."""
    if type(value) is float and -MAX_COORDINATE < value < MAX_COORDINATE:  # Millions of calls.
        return value
    result = number(value, what)
    if abs(result) > MAX_COORDINATE:
        raise ValueError(f"{what} cannot be {value!r:.40}")
    return result


def bounding_box(points: Sequence[float]) -> tuple[float, float, float, float]:
    """Return (left, top, width, height) of a polygon given as x1, y1, x2, y2 and so on."""
    xs, ys = points[::2], points[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def stated_size(height: object, width: object) -> tuple[int, int] | None:
    """Return an annotation's (height, width), or None if it leaves them out or gives 0."""
    size = round(coordinate(height or 0, "height")), round(coordinate(width or 0, "width"))
    return size if min(size) > 0 else None


def flag(value: object, what: str) -> bool:
    """Return a mark such as `iscrowd` or `difficult`, in any of its spellings."""
    if not value:
        return False
    text = str(value).strip().lower()
    if text in ("0", "0.0", "false", "no", "none", "", "unspecified"):
        return False
    if text in ("1", "1.0", "true", "yes"):
        return True
    raise ValueError(f"{what} must be 0 or 1, not {value!r:.40}")


def broken(where: object, problem: object) -> EdgedetError:
    """Return the error for a bad entry. `where` names the file and the entry."""
    return EdgedetError(f"{where}: {problem}.\nCorrect that entry, or export the labels again.")
