"""Where detections go: JSON lines, and annotated videos and images. Each works on other threads."""

from __future__ import annotations

import json
import logging
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from edgedet.detections import Detections
from edgedet.files import PathLike, atomic_write
from edgedet.media.draw import draw_detections
from edgedet.media.frames import Frame, queue_depth
from edgedet.media.images import write_image
from edgedet.media.recorded import IMAGE_THREADS
from edgedet.media.recording import Recording
from edgedet.media.sources import Source
from edgedet.media.writer import FORMATS, VideoWriter
from edgedet.output_kinds import ANNOTATED_IMAGE, ANNOTATED_VIDEO, DETECTIONS

log = logging.getLogger(__name__)


def json_line(frame: Frame, detections: Detections, *, live: bool = False) -> bytes:
    """Return a frame's line in UTF-8. `live` marks a run that cannot be made again."""
    boxes = detections.boxes.astype(np.float64).round(3).tolist()
    scores = detections.scores.astype(np.float64).round(6).tolist()
    rows = zip(boxes, scores, detections.labels.tolist(), detections.names, strict=True)
    record = {
        "frame": frame.index,
        "time": round(frame.time, 6),
        "source": frame.source,
        "width": frame.image.shape[1],
        "height": frame.image.shape[0],
        **({"live": True} if live else {}),
        "detections": [{"box": b, "score": s, "label": i, "name": n} for b, s, i, n in rows],
    }
    # A file name that is not UTF-8 comes out as JSON escapes.
    return f"{json.dumps(record, ensure_ascii=False)}\n".encode(errors="backslashreplace")


class _Lane:
    """Runs jobs in the background. With too many waiting, `submit` waits, so memory is bounded."""

    def __init__(self, depth: int, threads: int = 1) -> None:
        self._pool = ThreadPoolExecutor(threads, "edgedet-sink")
        self._pending: deque[Future[object]] = deque()
        self._depth = depth
        self._failed = False

    def submit(self, job: Callable[[], object], frame: Frame) -> None:
        """Queue `job`, which holds `frame`, and raise the error of any that has failed."""
        depth = queue_depth(frame.image, self._depth)
        while self._pending and (self._pending[0].done() or len(self._pending) >= depth):
            self._pending.popleft().result()
        self._pending.append(self._pool.submit(self._run, job))

    def drain(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def shutdown(self) -> None:
        self._pool.shutdown()

    def _run(self, job: Callable[[], object]) -> None:
        if not self._failed:  # Or the output would go on after a hole.
            try:
                job()
            except BaseException:
                self._failed = True
                raise


class JsonSink:
    def __init__(self, path: PathLike, source: Source) -> None:
        self._file = Recording(path, DETECTIONS, live=source.live)
        self._live = source.live
        self._lane = _Lane(depth=2 if source.live else 8)

    def write(self, frame: Frame, detections: Detections) -> None:
        self._lane.submit(
            lambda: self._file.write(json_line(frame, detections, live=self._live)), frame
        )

    def finish(self, *, complete: bool) -> None:
        self._lane.drain()
        self._file.finish(keep_earlier=not complete)

    def close(self) -> None:
        self._lane.shutdown()
        self._file.abandon()


class AnnotatedSink:
    """Draws each frame's boxes, and writes it to the file that `plan_outputs` chose.

    An earlier result waits as NAME.previous.EXT, and is deleted only once the run is complete.
    """

    def __init__(self, targets: dict[str, Path], source: Source) -> None:
        self._targets = targets
        self._earlier: list[Path] = []
        self._stills = {item.name for item in source.inputs if item.kind == "image"}
        self._live = {item.name for item in source.inputs if item.live}
        self._writers: dict[Path, VideoWriter] = {}
        self._current: Path | None = None  # Files come one by one, so only one's video is open.
        self._videos = _Lane(depth=4)
        self._images = _Lane(depth=IMAGE_THREADS + 1, threads=IMAGE_THREADS)

    def write(self, frame: Frame, detections: Detections) -> None:
        target = self._targets[frame.source]
        if target.suffix.lower() in FORMATS:
            self._videos.submit(lambda: self._encode(target, frame, detections), frame)
        else:
            self._images.submit(lambda: self._save(target, frame, detections), frame)

    def finish(self, *, complete: bool) -> None:
        self._images.drain()
        self._videos.drain()
        for writer in self._writers.values():
            writer.close()
        if complete and self._earlier:
            written = {Path(os.path.realpath(target)) for target in self._targets.values()}
            for file in set(self._earlier) - written:  # A source may be called a.previous.jpg.
                file.unlink(missing_ok=True)
            self._earlier.clear()

    def close(self) -> None:
        self._images.shutdown()
        self._videos.shutdown()
        for writer in self._writers.values():
            writer.abandon()
        if self._earlier:
            more = f", and {len(self._earlier) - 1:,} more" if len(self._earlier) > 1 else ""
            log.warning("The earlier result is kept as %s%s.", self._earlier[0], more)

    def _save(self, target: Path, frame: Frame, detections: Detections) -> None:
        with atomic_write(target, ANNOTATED_IMAGE, earlier=self._earlier) as temporary:
            write_image(temporary, draw_detections(frame.image, detections))

    def _encode(self, target: Path, frame: Frame, detections: Detections) -> None:
        if target not in self._writers:
            live = frame.source in self._live
            if not live:
                if self._current:
                    self._writers.pop(self._current).close()
                self._current = target
            self._writers[target] = VideoWriter(
                target, live=live, kind=ANNOTATED_VIDEO, earlier=self._earlier
            )
        time = None if frame.source in self._stills else frame.time
        self._writers[target].write(draw_detections(frame.image, detections), time, frame.duration)
