"""The job behind `edgedet infer`: sources in, JSON lines and annotated video out."""

from __future__ import annotations

import logging
import os
import signal
import time
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from rich.progress import Progress

from edgedet.detector import Detector, Device
from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.formats.model_file import read_spec
from edgedet.media.addresses import redact
from edgedet.media.inputs import Sources
from edgedet.media.sources import open_source
from edgedet.pipeline.annotated import AnnotatedSink
from edgedet.pipeline.json_lines import JsonSink
from edgedet.pipeline.outputs import plan_outputs
from edgedet.pipeline.protocols import FrameResult, Sink
from edgedet.pipeline.runner import Pipeline
from edgedet.pipeline.stages import Detect, ScoreFilter
from edgedet.signals import on_first_signal
from edgedet.spec import ModelSpec
from edgedet.terminal import console, progress_bar

log = logging.getLogger(__name__)

_CLASSES_SHOWN = 5


@dataclass
class Summary:
    """What a run of `infer` did. As text, it is the summary that the command prints."""

    backend: str
    spec: ModelSpec = field(repr=False)
    score_thr: float
    frames: int = 0
    seconds: float = 0.0
    detections: Counter[str] = field(default_factory=Counter)  # By class name.
    capped: int = 0  # Frames with as many boxes over the threshold as the model can give.
    dropped: int = 0  # Stale frames of live sources.
    reconnects: int = 0
    problems: list[str] = field(default_factory=list)  # Sources that were unreadable or cut.
    interrupted: bool = False

    @property
    def fps(self) -> float:
        return self.frames / self.seconds if self.seconds else 0.0

    def cap_note(self) -> str:
        """Say how many frames reached the model's limit on boxes, and how to raise it."""
        limit = self.spec.decode.selection.max_per_img
        section = "model.test_cfg.rcnn" if self.spec.two_stage else "model.test_cfg"
        return (
            f"{_counted(self.capped, 'frame')} reached the limit of {limit} boxes, so objects may "
            f"be missing. Export with --cfg-options {section}.max_per_img={2 * limit}"
        )

    def __str__(self) -> str:
        frames = _counted(self.frames, "frame")
        detections = _counted(self.detections.total(), "detection")
        by_class = [f"{name} {n:,}" for name, n in self.detections.most_common(_CLASSES_SHOWN)]
        if len(self.detections) > _CLASSES_SHOWN:
            by_class.append("...")
        lines = [
            f"{frames} in {self.seconds:.1f} s ({self.fps:.1f} fps) with {self.backend}",
            f"{detections} at a threshold of {self.score_thr:g}",
        ]
        if by_class:
            lines[-1] += f": {', '.join(by_class)}"
        if self.capped:
            lines.append(self.cap_note())
        if self.dropped or self.reconnects:
            stale = _counted(self.dropped, "stale frame")
            lines.append(f"{stale} dropped, {_counted(self.reconnects, 'reconnect')}")
        if self.problems:
            lines.append(f"{_counted(len(self.problems), 'source')} could not be read in full")
        return "\n".join(lines)


class _SummarySink(Sink):
    """Counts frames and detections into a summary, and moves the progress bar."""

    def __init__(self, summary: Summary, bar: Progress, total: int | None) -> None:
        self._summary = summary
        self._bar = bar
        self._task = bar.add_task("Detecting", total=total)

    def write(self, result: FrameResult) -> None:
        summary = self._summary
        summary.frames += 1
        summary.detections.update(result.detections.names)
        if len(result.detections) >= summary.spec.decode.selection.max_per_img:
            summary.capped += 1
        if not self._bar.disable:
            self._bar.update(self._task, completed=summary.frames)


def infer(
    model: PathLike | Detector,
    source: Sources,
    *,
    output: PathLike | None = None,
    json_path: PathLike | None = None,
    score_thr: float | None = None,
    device: Device = "auto",
    max_frames: int | None = None,
    progress: bool = True,
) -> Summary:
    """Run `model` on one source or several.

    On Ctrl-C or SIGTERM the outputs are finished first, and then the signal takes its usual course.

    Args:
        model: A plan, ONNX or TorchScript file, or an open `Detector`, which stays open.
        source: A video, image, folder, camera or stream, or a list of them.
        output: An annotated video or image, or a folder for one of each source.
        json_path: A file with one JSON line for each frame, or "-" for stdout.
        score_thr: The lowest score. By default the model's own: the best that training found,
            or else 0.3.
        device: As in `Detector`.
        max_frames: Stop after this many frames, counted over all sources.
        progress: Whether to show a progress bar and the summary, on stderr.

    Returns:
        The run's counts, and in `problems` the sources that could not be read in full.

    Raises:
        EdgedetError: If the model, an option or an output is unusable, or no source can be read.
    """
    if score_thr is not None and not 0 <= score_thr <= 1:
        raise EdgedetError(f"The score threshold must be 0 to 1, not {score_thr}.")
    if max_frames is not None and max_frames < 1:
        raise EdgedetError(f"The number of frames must be at least 1, not {max_frames}.")
    if isinstance(model, str) and not os.path.exists(model):  # It may be a misplaced address.
        raise EdgedetError(
            f"The model {redact(model)} does not exist. Give the model file, then the source."
        )

    with ExitStack() as stack:
        opened = stack.enter_context(open_source(source))
        model_path = model.path if isinstance(model, Detector) else model
        targets = plan_outputs(output, json_path, opened.inputs, model_path)
        if score_thr is None:
            score_thr = (model.spec if isinstance(model, Detector) else read_spec(model)).threshold
        if not isinstance(model, Detector):
            model = stack.enter_context(Detector(model, score_thr=score_thr, device=device))

        signals = stack.enter_context(on_first_signal(opened.stop))
        sinks: list[Sink] = []
        if json_path is not None:
            sinks.append(stack.enter_context(closing(JsonSink(json_path, live=opened.live))))
        if targets:
            sinks.append(stack.enter_context(closing(AnnotatedSink(targets, opened.inputs))))

        summary, started = Summary(model.backend.name, model.spec, score_thr), time.perf_counter()
        stages = [] if model.score_thr == score_thr else [ScoreFilter(score_thr)]
        total = min(filter(None, (opened.frame_count, max_frames)), default=None)
        with progress_bar(progress) as bar:
            sinks.append(_SummarySink(summary, bar, total))
            Pipeline(opened, Detect(model), sinks, stages=lambda _: stages).run(max_frames)
        summary.dropped, summary.reconnects = opened.dropped, opened.reconnects
        summary.problems, summary.interrupted = list(opened.problems), bool(signals)
        summary.seconds = time.perf_counter() - started
        if progress:
            console.print(str(summary))
        elif summary.capped:
            log.warning("%s", summary.cap_note())
    if signals:
        signal.raise_signal(signals[0])
    return summary


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
