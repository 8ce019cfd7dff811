"""The first pass: reads the sources once, and puts the picked frames in the journal."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby

from edgedet.errors import EdgedetError
from edgedet.label.journal import Journal, Pick
from edgedet.label.picker import Picker, signature
from edgedet.media.frames import Frame, make_pixels
from edgedet.media.inputs import Input
from edgedet.media.sources import Source
from edgedet.signals import on_first_signal

log = logging.getLogger(__name__)


@dataclass
class Position:
    """How far the sources have been read. It is stored with each pick."""

    looked_at: int = 0  # Frames, over all sources.
    group: int = 0
    frame: int = -1  # The index of the group's last frame that was looked at.
    watched_s: float = 0.0  # Of the cameras.
    problems: list[str] = field(default_factory=list)


class Scan:
    """Goes on from where the journal ends.

    Args:
        limit: The most frames to pick.
        seconds: How much of each video to read, and how long to watch the cameras. None is all.
        report: Is told how many frames have been looked at.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        journal: Journal,
        *,
        limit: int,
        seconds: float | None,
        report: Callable[[int], None],
    ) -> None:
        self._groups = _groups(inputs)
        self._journal = journal
        self._seconds = float("inf") if seconds is None else seconds
        self._report = report
        self._at = Position(**journal.fact("position", {}))
        self._picker = Picker(limit, timed=any(item.kind != "image" for item in inputs))
        for number, look, regular in journal.looks():
            self._picker.keep(number, look, regular=regular)

    def run(self) -> Position:
        """Read what is left, and return the counts.

        Raises:
            EdgedetError: If no source gives a frame.
        """
        at = self._at
        while at.group < len(self._groups):
            group = self._groups[at.group]
            with Source(group) as source:
                try:
                    if source.live:
                        self._watch(source)
                    else:
                        self._read(source, still=group[0].kind == "image")
                    at.problems += source.problems
                except EdgedetError as error:
                    if len(self._groups) == 1 and not at.looked_at:
                        raise
                    log.warning("%s", error)
                    at.problems.append(str(error))
            at.group, at.frame = at.group + 1, -1
        if not at.looked_at:
            raise EdgedetError("No source gave a frame, so there is nothing to label.")
        self._journal.note(position=asdict(at))
        return at

    def _read(self, source: Source, *, still: bool) -> None:
        for (frame,) in source.batches(1, make_pixels):
            if frame.time >= self._seconds:
                return
            if frame.index > self._at.frame:
                self._at.frame = frame.index
                self._look_at(frame, None if still else frame.time)

    def _watch(self, source: Source) -> None:
        """Watch until the time is up, or until Ctrl-C, which is a camera's usual end."""
        started = time.monotonic() - self._at.watched_s
        with on_first_signal(source.stop) as signals:
            for items in source.read(1, make_pixels):
                self._at.watched_s = time.monotonic() - started
                if self._at.watched_s >= self._seconds:
                    break
                for item in items:
                    if isinstance(item, Frame):
                        self._look_at(item, item.utc)
        if signals and signals[0] != signal.SIGINT:
            signal.raise_signal(signals[0])

    def _look_at(self, frame: Frame, when: float | None) -> None:
        number, look = self._at.looked_at, signature(frame)
        self._at.looked_at += 1
        if choice := self._picker.offer(number, look):
            pick = Pick(
                number=number,
                source=frame.source,
                frame=frame.index,
                time=when,
                live=frame.utc is not None,
                height=frame.height,
                width=frame.width,
            )
            self._journal.add(pick, choice, look, frame.image, position=asdict(self._at))
        self._report(self._at.looked_at)


def _groups(inputs: Sequence[Input]) -> list[list[Input]]:
    """Return what is read together: each video alone, image files in a row, and all cameras."""
    groups = []
    files = [item for item in inputs if not item.live]
    for still, row in groupby(files, key=lambda item: item.kind == "image"):
        items = list(row)
        groups += [items] if still else [[item] for item in items]
    if cameras := [item for item in inputs if item.live]:
        groups.append(cameras)
    return groups
