"""Timing, and the record of one comparison."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from statistics import median
from time import perf_counter
from typing import Any, Literal

import numpy as np

from edgedet import Detections, Detector
from edgedet.runtime.parity.check import compare_detections
from edgedet.spec import Precision

Pipeline = Callable[[np.ndarray], Detections]

_TESTS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


@dataclass(frozen=True, kw_only=True)
class Row:
    """One line of the benchmark's table."""

    name: str
    ours_ms: float
    peer_ms: float | None = None
    # The target is for the peer's time over ours or, with no peer, for our milliseconds.
    target: tuple[Literal[">=", "<=", "<"], float] | None = None
    checked: str = "-"  # What was found to agree.
    problem: str | None = None  # What did not.

    @property
    def value(self) -> float:
        return self.ours_ms if self.peer_ms is None else self.peer_ms / self.ours_ms

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        comparison, bound = self.target
        return not self.problem and _TESTS[comparison](self.value, bound)


def in_turn(
    contestants: Sequence[Callable[[Any], object]],
    inputs: Sequence[Any],
    rounds: int,
    turn_s: float,
) -> list[float]:
    """Return each one's median milliseconds. A call must return only when its work is done.

    They take turns, so that a change in the machine's load or clocks reaches all of them.

    Args:
        inputs: Each call gets the next of these, round and round.
        rounds: How many turns each contestant takes, after one to warm up.
        turn_s: The least number of seconds in a turn.
    """
    times: list[list[float]] = [[] for _ in contestants]
    feeds = [cycle(inputs) for _ in contestants]
    for _ in range(rounds + 1):
        for run, feed, turns in zip(contestants, feeds, times, strict=True):
            calls: list[float] = []
            while not calls or sum(calls) < turn_s:
                value, start = next(feed), perf_counter()
                run(value)
                calls.append(perf_counter() - start)
            turns.append(median(calls) * 1000)
    return [median(turns[1:]) for turns in times]  # The first round warms up.


def agreement(
    detector: Detector, reference: Pipeline, frames: Sequence[np.ndarray], precision: Precision
) -> dict[str, Any]:
    """Return `Row.checked` or `Row.problem`, for boxes that should be equal up to `precision`."""
    return compared([(reference(frame), detector(frame)) for frame in frames], detector, precision)


def compared(
    pairs: Sequence[tuple[Detections, Detections]], detector: Detector, precision: Precision
) -> dict[str, Any]:
    """The same for pairs of expected and found boxes."""
    selection = detector.spec.decode.selection
    for expected, found in pairs:
        if problem := compare_detections(expected, found, precision=precision, selection=selection):
            return {"problem": problem}
    if boxes := sum(len(found) for _, found in pairs):
        return {"checked": f"{boxes} boxes agree"}
    return {"problem": "there were no boxes to compare"}
