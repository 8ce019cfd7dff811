"""Running totals of events."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Counts:
    """Totals, which never change: `plus` gives new ones. So any thread may keep and read them.

    To restore them, give the dictionaries, or replay stored events with `Counts().plus(events)`.
    """

    # By the line's name, the direction ("in" or "out") and the class.
    crossings: Mapping[tuple[str, str, str], int] = field(default_factory=dict)
    # By the zone's name and the class: the visits that began, and the length of those that ended.
    visits: Mapping[tuple[str, str], int] = field(default_factory=dict)
    seconds: Mapping[tuple[str, str], float] = field(default_factory=dict)

    def plus(self, events: Iterable[Mapping[str, Any]]) -> Counts:
        """Return these totals with `events` added."""
        crossings, visits, seconds = dict(self.crossings), dict(self.visits), dict(self.seconds)
        for event in events:
            name, class_name = event["name"], event["class"]
            if event["event"] == "cross":
                key = (name, event["direction"], class_name)
                crossings[key] = crossings.get(key, 0) + 1
            elif event["event"] == "enter":
                visits[name, class_name] = visits.get((name, class_name), 0) + 1
            elif event["event"] == "exit":
                seconds[name, class_name] = seconds.get((name, class_name), 0) + event["seconds"]
        return Counts(crossings, visits, seconds)

    def crossed(self, line: str, direction: str) -> dict[str, int]:
        """Return, by class, how many crossed `line` in `direction`."""
        return {key[2]: n for key, n in self.crossings.items() if key[:2] == (line, direction)}

    def visited(self, zone: str) -> dict[str, int]:
        """Return, by class, how many visits to `zone` began."""
        return {key[1]: n for key, n in self.visits.items() if key[0] == zone}

    def seconds_in(self, zone: str) -> float:
        """Return the length of all visits to `zone` that ended."""
        return sum(seconds for key, seconds in self.seconds.items() if key[0] == zone)
