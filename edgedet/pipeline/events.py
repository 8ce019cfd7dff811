"""The sink for `infer --events`: one JSON line for each event."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from edgedet.files import PathLike, WriteError, publish, unused_name
from edgedet.media.recording import Recording
from edgedet.output_kinds import EVENTS
from edgedet.pipeline.json_lines import encode_line
from edgedet.pipeline.protocols import Event, FrameResult, Sink


class EventSink(Sink):
    """Writes each event at once. A run with none leaves an empty file.

    Args:
        path: A file, or "-" for stdout.
        live: Whether the run has a live source. The file then has its name from the first frame.
    """

    def __init__(self, path: PathLike, *, live: bool = False) -> None:
        self._file = Recording(path, EVENTS, live=live)
        self._live = live
        self._named = False

    def write(self, result: FrameResult) -> None:
        if self._live and not self._named:  # So that it can be followed before anything happens.
            self._file.write(b"")
            self._named = True

    def write_events(self, events: Sequence[Event]) -> None:
        mark = {"live": True} if self._live else {}
        self._file.write(b"".join(encode_line({**event, **mark}) for event in events))

    def finish(self, *, complete: bool) -> None:
        self._file.finish(keep_earlier=not complete)
        if not (self._file.size or self._file.direct or self._live):
            self._publish_empty(complete=complete)

    def close(self) -> None:
        """Release the file. If it was not finished, it keeps its partial name."""
        self._file.abandon()

    def _publish_empty(self, *, complete: bool) -> None:
        """No event is a result too. An earlier run's events must not pass for this one's."""
        target = Path(os.path.realpath(self._file.name))
        try:
            empty = unused_name(target, "partial")
            empty.touch(exist_ok=False)
            publish(empty, target, EVENTS, complete=complete)
        except OSError as error:
            raise WriteError.of(self._file.name, error.strerror) from None
