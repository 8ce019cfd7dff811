"""Lines and zones, in pixels of the source: reading them, checking them, and measuring to them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from numbers import Real
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from edgedet.errors import EdgedetError

Point: TypeAlias = tuple[float, float]
# By name: "x1,y1,x2,y2,...", [x1, y1, x2, y2, ...] or [(x1, y1), (x2, y2), ...].
Shapes: TypeAlias = Mapping[str, Any]

_MAX_POINTS = 1000  # The check for crossing edges takes their number squared.


@dataclass(frozen=True, init=False)
class Shape:
    """What lines and zones share. Two of one kind with the same name and points are equal.

    Args:
        points: "x1,y1,x2,y2,...", a flat list of those numbers, or a list of (x, y).

    Raises:
        EdgedetError: If the name is empty, or the points do not make such a shape.
    """

    kind: ClassVar[str]
    name: str
    points: tuple[Point, ...]

    def __init__(self, name: str, points: Any) -> None:
        if not isinstance(name, str) or not name.strip():
            raise EdgedetError(f"A {self.kind}'s name must be text, not {name!r}.")
        vars(self)["name"] = name  # Frozen, so not by assignment.
        vars(self)["points"] = self._checked(self._read(points))

    def require_inside(self, width: int, height: int, source: str) -> None:
        """Raise an `EdgedetError` if a point is outside a frame. Its border counts as inside."""
        for x, y in self.points:
            if x > width or y > height:
                raise self._error(
                    f"has the point {x:g},{y:g}, outside the {width}x{height} frame of {source}. "
                    "Give pixels of the source, from its top left corner."
                )

    def _checked(self, points: list[Point]) -> tuple[Point, ...]:
        raise NotImplementedError

    def _read(self, given: Any) -> list[Point]:
        try:
            if isinstance(given, str):
                numbers = [float(part) for part in given.split(",")]
            else:
                numbers = np.asarray(given).ravel().tolist()
        except ValueError:
            numbers = [math.nan]
        if not all(isinstance(number, Real) and math.isfinite(number) for number in numbers):
            raise self._error(f"must be numbers, as in x1,y1,x2,y2, not {given!r:.80}.")
        if len(numbers) % 2:
            raise self._error(f"has {len(numbers)} numbers. Each point needs an x and a y.")
        if min(numbers, default=0) < 0:
            raise self._error(f"has the coordinate {min(numbers):g}, which is outside the frame.")
        if 0 < max(numbers, default=0) <= 1:
            raise self._error("lies within one pixel. Give pixels, not fractions of the frame.")
        return [(float(x), float(y)) for x, y in zip(numbers[::2], numbers[1::2], strict=True)]

    def _error(self, problem: str) -> EdgedetError:
        return EdgedetError(f"The {self.kind} {self.name!r} {problem}")


class Line(Shape):
    """Two points. Facing from the first to the second, left to right is "in"."""

    kind = "line"

    @cached_property
    def inward(self) -> np.ndarray:
        """(2,): the unit vector across the line that points "in". In an image, y runs down."""
        (x1, y1), (x2, y2) = self.points
        return np.array([y1 - y2, x2 - x1]) / math.hypot(x2 - x1, y2 - y1)

    def depth(self, points: np.ndarray) -> np.ndarray:
        """Return how far (N, 2) points are on the "in" side, in pixels. The other side is < 0."""
        return (points - self.points[0]) @ self.inward

    def is_between_ends(self, point: np.ndarray) -> bool:
        """Return whether a (2,) point on the endless line is on this part of it."""
        first, second = np.array(self.points)
        return bool((point - first) @ (point - second) <= 0)

    def _checked(self, points: list[Point]) -> tuple[Point, ...]:
        if len(points) != 2:
            raise self._error(f"needs 2 points, x1,y1,x2,y2, but has {len(points)}.")
        if points[0] == points[1]:
            raise self._error("has no length: its two points are the same.")
        return tuple(points)


class Zone(Shape):
    """A polygon of three points or more, in either order around it. It may be concave."""

    kind = "zone"

    @cached_property
    def thickness(self) -> float:
        """Twice its area over its perimeter: about the width of a strip, or a disc's radius."""
        starts, steps = self._edges
        return float(abs(_cross(starts, steps).sum()) / np.hypot(*steps.T).sum())

    def depth(self, points: np.ndarray, frame_size: tuple[int, int]) -> np.ndarray:
        """Return how far (N, 2) points are inside its border, in pixels. Outside is < 0.

        Edges along those of the frame, whose size is (width, height), have nothing beyond them to
        jitter into. So no distance is measured to them.
        """
        starts, steps = self._edges
        (dx, dy), (x, y) = steps.T, (points[:, None] - starts).transpose(2, 0, 1)  # (N, edges)
        along = ((x * dx + y * dy) / (dx * dx + dy * dy)).clip(0, 1)
        on_frame = (steps == 0) & ((starts <= 1) | (starts >= np.subtract(frame_size, 1)))
        distances = np.hypot(x - along * dx, y - along * dy)[:, ~on_frame.any(axis=1)]
        distance = distances.min(axis=1, initial=np.inf)
        # A ray to the right from a point inside meets an odd number of edges.
        below = y >= 0
        spans = below != np.roll(below, -1, axis=1)
        inside = (spans & ((dx * y - dy * x) * dy > 0)).sum(axis=1) % 2 == 1
        return np.where(inside, distance, -distance)

    @cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        return _edges(self.points)

    def _checked(self, points: list[Point]) -> tuple[Point, ...]:
        # Drawing tools repeat the first point at the end, and a double click repeats any.
        points = [point for point, _ in groupby(points)]
        if len(points) > 1 and points[0] == points[-1]:
            points.pop()
        if len(points) < 3:
            raise self._error(
                f"needs at least 3 different points, but has {len(points)}. "
                "For a rectangle, give all four corners."
            )
        if len(points) > _MAX_POINTS:
            raise self._error(f"has {len(points):,} points. The limit is {_MAX_POINTS:,}.")
        starts, steps = _edges(points)
        # Row i says on which side of edge i each corner lies.
        sides = np.sign(_cross(steps[:, None], starts - starts[:, None]))
        separates = sides * np.roll(sides, -1, axis=1) < 0
        if (separates & separates.T).any():
            raise self._error("has edges that cross. Give its points in order around it.")
        if abs(_cross(starts, steps).sum()) < 1:
            raise self._error("has no area. Its points must not all lie on one line.")
        return tuple(points)


S = TypeVar("S", bound=Shape)


def make_shapes(kind: type[S], given: Shapes | None) -> tuple[S, ...]:
    """Return a `Line` or a `Zone` for each name and its points."""
    if given is None:
        return ()
    if not isinstance(given, Mapping):
        raise EdgedetError(
            f"The {kind.kind}s must map names to points, as in {{'door': [x1, y1, x2, y2, ...]}}."
        )
    return tuple(kind(name, points) for name, points in given.items())


def read_options(kind: type[Shape], options: Iterable[str]) -> dict[str, str]:
    """Return the points by name, from texts such as "door=620,432,620,0"."""
    shapes: dict[str, str] = {}
    for option in options:
        name, _, points = (part.strip() for part in option.rpartition("="))
        if not name:
            raise EdgedetError(f"A {kind.kind} needs a name, as in --{kind.kind} door={points}.")
        if name in shapes:
            raise EdgedetError(f"Two {kind.kind}s are named {name!r}. Give each its own name.")
        shapes[name] = points
    return shapes


def _edges(points: Iterable[Point]) -> tuple[np.ndarray, np.ndarray]:
    """Return where each edge of a polygon starts, and the step to its end, both (edges, 2)."""
    starts = np.array(list(points))
    return starts, np.roll(starts, -1, axis=0) - starts


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
