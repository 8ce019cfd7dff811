"""Small sites and events for the service's tests."""

import time

from benchmarks.site_parts import write_clip
from support.toy import toy_scene

from edgedet.tracking.counter import iso_time

MIDDLE = [64, 96, 64, 0]  # Rightward is "in".


def walk(path, *, back=False):
    """Write a clip in which a square crosses `MIDDLE` in 2 s, and with `back` returns."""
    lefts = list(range(8, 104, 4))
    if back:
        lefts += reversed(lefts)
    return write_clip(path, [toy_scene(96, 128, [[x, 30, x + 20, 50]]) for x in lefts], 12)


def event(kind="cross", *, age=0.0, **fields):
    details = {"cross": {"direction": "in"}, "enter": {}, "exit": {"seconds": 1.5}}[kind]
    base = {"camera": "door", "event": kind, "name": "gate", "id": 1, "class": "person"}
    return {**base, **details, "utc": iso_time(time.time() - age), "format": 1, **fields}
