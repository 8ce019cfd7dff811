"""Chooses boxes at run time: by class, and by a score threshold for each class."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from numbers import Real
from typing import TypeAlias

import numpy as np

from edgedet.detections import Detections
from edgedet.errors import EdgedetError

# 0.4, or "0.4,car=0.6", or {"*": 0.4, "car": 0.6}.
Thresholds: TypeAlias = float | str | Mapping[str, float]
ClassNames: TypeAlias = str | Sequence[str]  # "person,car" or ["person", "car"].

_OTHERS = "*"
_NAMES_SHOWN = 20


class BoxFilter:
    """Keeps the boxes of the chosen classes that reach their class's threshold.

    Args:
        known: All the model's classes, in its order.
        classes: The names to keep. By default, all.
        score_thr: One threshold, or some for single classes and at most one for the others.
        default: The threshold of the classes to which `score_thr` gives none.

    Attributes:
        thresholds: (len(known),) float32, by label. Infinite for a class that is left out.
        lowest: The lowest threshold of a chosen class.

    Raises:
        EdgedetError: If a name is not in `known`, or a threshold is not from 0 to 1.
    """

    def __init__(
        self,
        known: Sequence[str],
        *,
        classes: ClassNames | None = None,
        score_thr: Thresholds | None = None,
        default: float = 0.0,
    ) -> None:
        self._by_class = read_thresholds(score_thr)
        self.general = self._by_class.pop(_OTHERS, default)
        for name in self._by_class:
            _require_class(name, known)
        chosen = set(known if classes is None else _read_classes(classes, known))
        if unused := self._by_class.keys() - chosen:
            raise EdgedetError(
                f"{min(unused)!r} has a threshold, but is not among the chosen classes. "
                "Add it to them, or leave its threshold out."
            )
        limits = [
            self._by_class.get(name, self.general) if name in chosen else np.inf for name in known
        ]
        self.lowest = min(limits, default=self.general)
        self.thresholds = np.array(limits, np.float32)

    @property
    def by_name(self) -> dict[str, float]:
        """The thresholds of single classes, and under "*" that of the others."""
        return {_OTHERS: self.general, **self._by_class}

    def __call__(self, found: Detections) -> Detections:
        """Return the boxes that pass, in their order."""
        passed = found.scores >= self.thresholds[found.labels]
        return found if passed.all() else found[passed]

    def __str__(self) -> str:
        """Return the thresholds as `--score-thr` takes them."""
        singles = [f"{name}={value:g}" for name, value in self._by_class.items()]
        return ",".join([f"{self.general:g}", *singles])


def read_thresholds(score_thr: Thresholds | None) -> dict[str, float]:
    """Return the thresholds by class name. That of all other classes, if given, is under "*".

    Raises:
        EdgedetError: If one is not a number from 0 to 1, or a class has two.
    """
    if score_thr is None:
        return {}
    given: Mapping[str, object]
    if isinstance(score_thr, str):
        given = _parse_thresholds(score_thr)
    elif isinstance(score_thr, Mapping):
        given = score_thr
    else:
        given = {_OTHERS: score_thr}
    thresholds: dict[str, float] = {}
    for name, value in given.items():
        if not (isinstance(value, (float, Real)) and 0 <= float(value) <= 1):
            whose = "" if name == _OTHERS else f" of {name!r}"
            raise EdgedetError(f"The score threshold{whose} must be 0 to 1, not {value!r}.")
        thresholds[name] = float(value)
    return thresholds


def _parse_thresholds(text: str) -> dict[str, float]:
    if re.fullmatch(r"\s*0,\d+\s*", text):
        raise EdgedetError(f"Write the score threshold with a point: {text.replace(',', '.')}.")
    thresholds: dict[str, float] = {}
    for part in text.strip().rstrip(",").split(","):
        name, _, number = part.rpartition("=")
        name = name.strip() or _OTHERS
        if name in thresholds:
            whose = "all classes" if name == _OTHERS else repr(name)
            raise EdgedetError(f"{text!r} has two score thresholds for {whose}. Give one.")
        try:
            thresholds[name] = float(number)
        except ValueError:
            raise EdgedetError(
                f"The score threshold must be 0 to 1, not {part!r}. Write 0.4, or 0.4,car=0.6."
            ) from None
    return thresholds


def _read_classes(classes: ClassNames, known: Sequence[str]) -> list[str]:
    if not isinstance(classes, str):
        names = list(classes)
    elif classes in known:  # A name may hold a comma.
        names = [classes]
    else:
        names = [name.strip() for name in classes.split(",") if name.strip()]
    if not names:
        raise EdgedetError("The list of classes is empty. Name one, or leave it out to get all.")
    for name in names:
        _require_class(name, known)
    return names


def _require_class(name: str, known: Sequence[str]) -> None:
    if name in known:
        return
    by_lower_case = {other.casefold(): other for other in known}
    if close := get_close_matches(str(name).casefold(), by_lower_case, n=1):
        advice = f"Did you mean {by_lower_case[close[0]]!r}?"
    else:
        more = ", ..." if len(known) > _NAMES_SHOWN else "."
        advice = f"It has {', '.join(known[:_NAMES_SHOWN])}{more}"
    raise EdgedetError(f"The model has no class {name!r}. {advice}")
