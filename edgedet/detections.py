"""The result for one image."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from edgedet.errors import EdgedetError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

NO_ID = -1  # In `ids`: a box that belongs to no confirmed track.
_BOX_DECIMALS, _SCORE_DECIMALS = 3, 6  # In JSON. About what float32 holds.


class Names(list[str]):
    """A list of class names. As with an array, comparing it with one name gives an (N,) mask."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([name == other for name in self], dtype=bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        if isinstance(other, str):
            return ~(self == other)
        return super().__ne__(other)


@dataclass(frozen=True, kw_only=True)
class Detection:
    """One object: a row of `Detections`, in plain Python numbers."""

    box: tuple[float, float, float, float]  # x1, y1, x2, y2 in pixels of the source image.
    score: float
    label: int
    name: str
    id: int | None = None


@dataclass(frozen=True, eq=False, init=False)
class Detections:
    """The boxes found in one image. N may be 0. A detector gives the best score first.

        people = found[found.names == "person"]
        for person in people[:3]:
            print(person.score, person.box)

    Args:
        boxes: (N, 4) x1, y1, x2, y2 in pixels of the source image. Kept as float32.
        scores: (N,) from 0 to 1. Kept as float32.
        labels: (N,) indices into `classes`. Kept as int32.
        classes: The names of all classes, found or not.
        ids: (N,) whole numbers that identify objects from frame to frame. Kept as int64.
            A box with -1 has no id.

    Raises:
        EdgedetError: If a shape is wrong, a label or id is not whole, or a label has no class.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    ids: np.ndarray | None = None

    def __init__(
        self,
        boxes: ArrayLike,
        scores: ArrayLike,
        labels: ArrayLike,
        classes: Sequence[str],
        ids: ArrayLike | None = None,
    ) -> None:
        boxes = _numbers("boxes", boxes, np.float32)
        if boxes.shape == (0,):  # An empty list.
            boxes = boxes.reshape(0, 4)
        if boxes.ndim != 2 or boxes.shape[1] != 4:
            raise EdgedetError(f"The boxes must be (N, 4): x1, y1, x2, y2. They are {boxes.shape}.")
        columns = {
            "scores": _numbers("scores", scores, np.float32),
            "labels": _numbers("labels", labels, np.int32),
        }
        if ids is not None:
            columns["ids"] = _numbers("ids", ids, np.int64)
        for name, column in columns.items():
            if column.shape != (len(boxes),):
                raise EdgedetError(
                    f"The {name} must be ({len(boxes)},), one for each box, not {column.shape}."
                )
        classes = _class_names(classes, columns["labels"])
        vars(self).update(columns, boxes=boxes, classes=classes)  # Frozen, so not by assignment.

    @property
    def names(self) -> Names:
        """The class name of each box. `found[found.names == "person"]` gives the people."""
        return Names(self.classes[label] for label in self.labels.tolist())

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        return (self[row] for row in range(len(self)))

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Detection: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> Detections: ...

    def __getitem__(self, index: Any) -> Detection | Detections:
        """Return one `Detection` for an integer, or a copy of the rows that `index` picks.

        Args:
            index: An integer, a slice, an (N,) mask, or a list or array of integers.
        """
        if isinstance(index, Integral) and not isinstance(index, bool):
            row = int(index)
            label = int(self.labels[row])
            return Detection(
                box=tuple(self.boxes[row].tolist()),
                score=float(self.scores[row]),
                label=label,
                name=self.classes[label],
                id=None if self.ids is None or self.ids[row] == NO_ID else int(self.ids[row]),
            )
        if not isinstance(index, slice) and np.ndim(index) != 1:
            raise IndexError(
                f"Index detections by an integer, a slice, an (N,) mask or a list of integers, not "
                f'{index!r:.60}. For one class, write found[found.names == "person"].'
            )
        rows = np.arange(len(self))[index]
        ids = None if self.ids is None else self.ids[rows]
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows], self.classes, ids)

    def above(self, score: float) -> Detections:
        """Return the boxes that score at least `score`."""
        return self[self.scores >= score]

    @staticmethod
    def join(parts: Iterable[Detections]) -> Detections:
        """Return the rows of all `parts`, one after another. No duplicate is removed.

        Parts with different classes are matched by name. The first part keeps its labels, and
        further names are added after its classes.

        Raises:
            EdgedetError: If some boxes have ids and others have none.
        """
        parts = list(parts)
        if not parts:
            return Detections([], [], [], ())
        classes, labels = list(parts[0].classes), []
        for part in parts:
            if part.classes == parts[0].classes:
                labels.append(part.labels)
            else:
                classes += [name for name in dict.fromkeys(part.classes) if name not in classes]
                new_label = np.array([classes.index(name) for name in part.classes], np.int32)
                labels.append(new_label[part.labels])
        ids = [part.ids for part in parts if part.ids is not None]
        if ids and any(part.ids is None and len(part) for part in parts):
            raise EdgedetError("Cannot join detections that have ids with others that have none.")
        return Detections(
            np.concatenate([part.boxes for part in parts]),
            np.concatenate([part.scores for part in parts]),
            np.concatenate(labels),
            classes,
            np.concatenate(ids) if ids else None,
        )

    def __add__(self, other: Detections) -> Detections:
        if not isinstance(other, Detections):
            return NotImplemented
        return Detections.join([self, other])

    def to_json(self) -> list[dict[str, Any]]:
        """Return a dict for each box, ready for `json.dumps`, as in `edgedet infer --json`.

        The keys are "box", "score", "label" and "name", and "id" if the box has one.
        """
        boxes = self.boxes.astype(np.float64).round(_BOX_DECIMALS).tolist()
        scores = self.scores.astype(np.float64).round(_SCORE_DECIMALS).tolist()
        records = [
            {"box": box, "score": score, "label": label, "name": self.classes[label]}
            for box, score, label in zip(boxes, scores, self.labels.tolist(), strict=True)
        ]
        if self.ids is not None:
            for record, identity in zip(records, self.ids.tolist(), strict=True):
                if identity != NO_ID:
                    record["id"] = identity
        return records


def _numbers(name: str, values: ArrayLike, dtype: type[np.number[Any]]) -> np.ndarray:
    """Return `values` as an array of `dtype`. One of that type is not copied.

    Floats may be NaN: a faulty model's boxes must reach the export's check, which names the fault.
    """
    try:
        given = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:  # Ragged rows, or a tensor on a GPU.
        raise EdgedetError(f"The {name} are not an array of numbers: {error}") from None
    if given.dtype.kind not in "iuf":
        raise EdgedetError(f"The {name} must be numbers, not {values!r:.60}.")
    converted = given
    if given.dtype != dtype:
        with np.errstate(invalid="ignore"):  # A NaN label is reported below.
            converted = given.astype(dtype)
        if converted.dtype.kind == "i" and (converted != given).any():
            wrong = given[converted != given][0]
            raise EdgedetError(f"The {name} must be whole numbers in {converted.dtype}: {wrong}.")
    return converted


def _class_names(classes: Sequence[str], labels: np.ndarray) -> tuple[str, ...]:
    """Return `classes` as a tuple, once it is known to name every label."""
    ordered = isinstance(classes, (Sequence, np.ndarray)) and not isinstance(classes, str)
    if not ordered or not all(isinstance(name, str) for name in classes):
        raise EdgedetError(f"The classes must be a list of names, not {classes!r:.60}.")
    unnamed = labels[(labels < 0) | (labels >= len(classes))]
    if len(unnamed):
        raise EdgedetError(
            f"The label {unnamed[0]} has no name in {classes!r:.60}. Labels count from 0."
        )
    return tuple(classes)
