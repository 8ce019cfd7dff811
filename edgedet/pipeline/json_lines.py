"""The sink for `infer --json`: one line for each frame. It never touches the pixels."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from edgedet.detections import Detections
from edgedet.files import PathLike
from edgedet.media.frames import Frame
from edgedet.media.recording import Recording
from edgedet.output_kinds import DETECTIONS
from edgedet.pipeline.background import BackgroundJobs
from edgedet.pipeline.protocols import FrameResult, Sink
from edgedet.tracking.counter import iso_time


def json_line(frame: Frame, detections: Detections, *, live: bool = False) -> bytes:
    """Return a frame's line in UTF-8. `live` marks a run that cannot be made again."""
    record = {
        "frame": frame.index,
        "time": round(frame.time, 6),
        "source": frame.source,
        "width": frame.width,
        "height": frame.height,
        **({"live": True} if live else {}),
        **({} if frame.utc is None else {"utc": iso_time(frame.utc)}),
        "detections": detections.to_json(),
    }
    return encode_line(record)


def encode_line(record: Mapping[str, Any]) -> bytes:
    """Return `record` as one line of JSON in UTF-8."""
    # A file name that is not UTF-8 comes out as JSON escapes.
    return f"{json.dumps(record, ensure_ascii=False)}\n".encode(errors="backslashreplace")


class JsonSink(Sink):
    """Writes each result as a JSON line.

    Args:
        path: A file, or "-" for stdout.
        live: Whether the run has a live source. The file then has its name from the start.
    """

    def __init__(self, path: PathLike, *, live: bool = False) -> None:
        self._file = Recording(path, DETECTIONS, live=live)
        self._live = live
        self._jobs = BackgroundJobs(depth=2 if live else 8)  # A slow reader adds little delay.

    def write(self, result: FrameResult) -> None:
        self._jobs.submit(lambda: self._append(result), result.frame)

    def finish(self, *, complete: bool) -> None:
        self._jobs.drain()
        self._file.finish(keep_earlier=not complete)

    def close(self) -> None:
        """Release the file. If it was not finished, it keeps its partial name."""
        self._jobs.shutdown()
        self._file.abandon()

    def _append(self, result: FrameResult) -> None:
        self._file.write(json_line(result.frame, result.detections, live=self._live))
