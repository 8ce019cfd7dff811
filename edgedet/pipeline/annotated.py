"""The sink for `infer -o`: videos and images with the boxes drawn on them."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from edgedet.files import atomic_write
from edgedet.media.draw import draw_detections
from edgedet.media.images import write_image
from edgedet.media.inputs import Input
from edgedet.media.recorded import IMAGE_THREADS
from edgedet.media.writer import FORMATS, VideoWriter
from edgedet.output_kinds import ANNOTATED_IMAGE, ANNOTATED_VIDEO
from edgedet.pipeline.background import BackgroundJobs
from edgedet.pipeline.picture import draw_tracked
from edgedet.pipeline.protocols import FrameResult, Sink
from edgedet.yuv import Pixels, as_bgr

log = logging.getLogger(__name__)


def draw_result(result: FrameResult) -> Pixels:
    """Return a copy of the frame's pixels with its detections, and any overlay, on it."""
    if result.overlay is not None:
        return draw_tracked(result.frame.pixels, result.detections, result.overlay)
    return draw_detections(result.frame.pixels, result.detections)


class AnnotatedSink(Sink):
    """Draws each frame's boxes, and writes it to the file that `plan_outputs` chose.

    An earlier result waits as NAME.previous.EXT, and is deleted only once the run is complete.

    Args:
        targets: The file for each source, by the source's name.
        inputs: The sources, which say whether they are images or live.
        draw: Makes the picture to save, as a `Canvas` does. It runs on other threads, behind the
            stages, so it must take all that it shows from the result.
    """

    def __init__(
        self,
        targets: dict[str, Path],
        inputs: Sequence[Input],
        *,
        draw: Callable[[FrameResult], Pixels] = draw_result,
    ) -> None:
        self._draw = draw
        self._targets = targets
        self._earlier: list[Path] = []
        self._stills = {item.name for item in inputs if item.kind == "image"}
        self._live = {item.name for item in inputs if item.live}
        self._writers: dict[Path, VideoWriter] = {}
        self._current: Path | None = None  # Files come one by one, so only one's video is open.
        self._videos = BackgroundJobs(depth=4)
        self._images = BackgroundJobs(depth=IMAGE_THREADS + 1, threads=IMAGE_THREADS)

    def write(self, result: FrameResult) -> None:
        target = self._targets[result.frame.source]
        if target.suffix.lower() in FORMATS:
            self._videos.submit(lambda: self._encode(target, result), result.frame)
        else:
            self._images.submit(lambda: self._save(target, result), result.frame)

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
        """Release the files. A video that was not finished keeps its partial name."""
        self._images.shutdown()
        self._videos.shutdown()
        for writer in self._writers.values():
            writer.abandon()
        if self._earlier:
            more = f", and {len(self._earlier) - 1:,} more" if len(self._earlier) > 1 else ""
            log.warning("The earlier result is kept as %s%s.", self._earlier[0], more)

    def _save(self, target: Path, result: FrameResult) -> None:
        with atomic_write(target, ANNOTATED_IMAGE, earlier=self._earlier) as temporary:
            write_image(temporary, as_bgr(self._draw(result)))

    def _encode(self, target: Path, result: FrameResult) -> None:
        frame = result.frame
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
        self._writers[target].write(self._draw(result), time, frame.duration)
