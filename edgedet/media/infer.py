"""The job behind `edgedet infer`: sources in, JSON lines and annotated video out."""

from __future__ import annotations

import logging
import os
import signal
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from rich.progress import Progress

from edgedet.box_filter import BoxFilter, ClassNames, Thresholds, read_thresholds
from edgedet.detector import Detector, Device, only_files
from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.formats.model_file import read_spec
from edgedet.media.addresses import redact
from edgedet.media.frames import SourceChange
from edgedet.media.inputs import Sources
from edgedet.media.sources import open_source
from edgedet.pipeline.annotated import AnnotatedSink
from edgedet.pipeline.events import EventSink
from edgedet.pipeline.frame_sizes import require_shapes_fit
from edgedet.pipeline.json_lines import JsonSink
from edgedet.pipeline.outputs import plan_outputs
from edgedet.pipeline.protocols import Event, FrameResult, Sink, Stage
from edgedet.pipeline.runner import Pipeline
from edgedet.pipeline.stages import Detect
from edgedet.pipeline.track import Choose, Track
from edgedet.resolve import resolve_model
from edgedet.signals import on_first_signal
from edgedet.spec import ModelSpec, Size
from edgedet.terminal import console, progress_bar
from edgedet.tiling.grid import Tile, is_far_larger, most_in_one_tile, read_tile
from edgedet.tracking.counter import Anchor, require_anchor
from edgedet.tracking.counts import Counts
from edgedet.tracking.geometry import Line, Shape, Shapes, Zone, make_shapes
from edgedet.tracking.tracker import lowest_useful_score
from edgedet.zoo import catalog

log = logging.getLogger(__name__)

_CLASSES_SHOWN = 5


@dataclass
class Summary:
    """What a run of `infer` did. As text, it is the summary that the command prints."""

    backend: str
    spec: ModelSpec = field(repr=False)
    score_thr: float  # Of the classes that have none of their own.
    frames: int = 0
    seconds: float = 0.0
    detections: Counter[str] = field(default_factory=Counter)  # By class name.
    capped: int = 0  # Frames with as many boxes over the threshold as the model can give.
    dropped: int = 0  # Stale frames of live sources.
    reconnects: int = 0
    problems: list[str] = field(default_factory=list)  # Sources that were unreadable or cut.
    interrupted: bool = False
    thresholds: str = ""  # All of them, as `--score-thr` takes them.
    tracks: int | None = None  # How many ids were given, if the run tracked.
    shapes: tuple[Shape, ...] = ()  # The lines and zones.
    counts: Counts = field(default_factory=Counts)  # Over all sources.
    tile: Size | None = None  # The tiles' height and width, if the run had any.
    # Sources far larger than the model's scale in which nothing was found, without tiles.
    too_large: int = 0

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

    def tile_hint(self) -> str:
        """Say that `too_large` sources gave nothing, and what may help."""
        return (
            f"Nothing was found in {_counted(self.too_large, 'source')} far larger than this "
            "model's scale, where small objects vanish. Try --tile."
        )

    def __str__(self) -> str:
        frames = _counted(self.frames, "frame")
        detections = _counted(self.detections.total(), "detection")
        by_class = [f"{name} {n:,}" for name, n in self.detections.most_common(_CLASSES_SHOWN)]
        if len(self.detections) > _CLASSES_SHOWN:
            by_class.append("...")
        lines = [
            f"{frames} in {self.seconds:.1f} s ({self.fps:.1f} fps) with {self.backend}",
            f"{detections} at a threshold of {self.thresholds or format(self.score_thr, 'g')}",
        ]
        if by_class:
            lines[-1] += f": {', '.join(by_class)}"
        if self.tile:
            lines[0] += ", in tiles of {}x{}".format(*self.tile)
        if self.too_large:
            lines.append(self.tile_hint())
        if self.tracks is not None:
            lines.append(_counted(self.tracks, "track"))
        lines += map(self._count_line, self.shapes)
        if self.capped:
            lines.append(self.cap_note())
        if self.dropped or self.reconnects:
            stale = _counted(self.dropped, "stale frame")
            lines.append(f"{stale} dropped, {_counted(self.reconnects, 'reconnect')}")
        if self.problems:
            lines.append(f"{_counted(len(self.problems), 'source')} could not be read in full")
        return "\n".join(lines)

    def _count_line(self, shape: Shape) -> str:
        if isinstance(shape, Line):
            crossed = {way: self.counts.crossed(shape.name, way) for way in ("in", "out")}
            ways = [f"{sum(n.values()):,} {way}{_by_class(n)}" for way, n in crossed.items()]
            return f"Line {shape.name}: {', '.join(ways)}"
        visited = self.counts.visited(shape.name)
        visits = sum(visited.values())
        text = f"Zone {shape.name}: {_counted(visits, 'visit')}{_by_class(visited)}"
        if visits:
            text += f", {self.counts.seconds_in(shape.name) / visits:.1f} s on average"
        return text


class _CapCounter(Stage):
    """Counts the frames in which the model's limit may have cut off boxes that were wanted."""

    def __init__(self, summary: Summary, lowest_score: float) -> None:
        self._summary = summary
        self._lowest_score = lowest_score

    def process(self, result: FrameResult) -> FrameResult:
        limit = self._summary.spec.decode.selection.max_per_img
        wanted = result.detections.scores >= self._lowest_score
        count = wanted.sum()
        if count >= limit and (tile := self._summary.tile):  # The limit holds for each tile.
            frame, boxes = result.frame, result.detections.boxes[wanted]
            count = most_in_one_tile(boxes, frame.height, frame.width, tile)
        if count >= limit:
            self._summary.capped += 1
        return result


class _TooLargeCounter(Stage):
    """Counts a source if its frames are far larger than the model's scale, and give nothing."""

    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        self._may_count = summary.tile is None

    def process(self, result: FrameResult) -> FrameResult:
        frame = result.frame
        self._may_count = (
            self._may_count
            and not len(result.detections)
            and is_far_larger(self._summary.spec, frame.height, frame.width)
        )
        return result

    def finish(self) -> Iterable[Event]:
        if self._may_count:
            self._summary.too_large += 1
        return ()


class _SummarySink(Sink):
    """Counts frames, detections, tracks and events into a summary, and moves the progress bar."""

    def __init__(self, summary: Summary, bar: Progress, total: int | None) -> None:
        self._summary = summary
        self._bar = bar
        self._task = bar.add_task("Detecting", total=total)
        self._last_ids: dict[str, int] = {}  # By source. Its ids count up from 1.

    def write(self, result: FrameResult) -> None:
        summary = self._summary
        summary.frames += 1
        summary.detections.update(result.detections.names)
        if summary.tracks is not None and (ids := result.detections.ids) is not None:
            before = self._last_ids.get(result.frame.source, 0)
            self._last_ids[result.frame.source] = last = int(ids.max(initial=before))
            summary.tracks += last - before
        if not self._bar.disable:
            self._bar.update(self._task, completed=summary.frames)

    def write_events(self, events: Sequence[Event]) -> None:
        self._summary.counts = self._summary.counts.plus(events)

    def source_changed(self, change: SourceChange) -> None:
        if change.state == "ended":
            self._last_ids.pop(change.source, None)


def infer(
    model: PathLike | Detector,
    source: Sources,
    *,
    output: PathLike | None = None,
    json_path: PathLike | None = None,
    score_thr: Thresholds | None = None,
    classes: ClassNames | None = None,
    device: Device = "auto",
    backend: str | None = None,
    max_frames: int | None = None,
    fps: float | None = None,
    tile: Tile = False,
    track: bool = False,
    lines: Shapes | None = None,
    zones: Shapes | None = None,
    events_path: PathLike | None = None,
    anchor: Anchor = "center",
    progress: bool = True,
) -> Summary:
    """Run `model` on one source or several.

    On Ctrl-C or SIGTERM the outputs are finished first, and then the signal takes its usual course.

    Args:
        model: A plan, ONNX or TorchScript file, a name from `edgedet models`, or an open
            `Detector`, which stays open.
        source: A video, image, folder, camera or stream, or a list of them.
        output: An annotated video or image, or a folder for one of each source.
        json_path: A file with one JSON line for each frame, or "-" for stdout.
        score_thr: The lowest score. By default the model's own: the best that training found,
            or else 0.3. Also by class: "0.4,car=0.6" or {"*": 0.4, "car": 0.6}. Tracks start
            from this score, and lower ones continue them.
        classes: The names of the classes to keep. By default, all.
        device, backend, tile: As in `Detector`. An open one keeps its own.
        max_frames: Stop after this many frames, counted over all sources.
        fps: Look at this many frames a second of each source.
        track: Give each object an id. `lines` and `zones` imply it.
        lines: By name, [x1, y1, x2, y2] in pixels of the source. Crossings are counted.
        zones: By name, a polygon: [x1, y1, x2, y2, x3, y3, ...]. Visits are counted and timed.
        events_path: A file with one JSON line for each event, or "-" for stdout.
        anchor: The point of a box that counts: its "center", or the middle of its "bottom" edge.
        progress: Whether to show a progress bar and the summary, on stderr.

    Returns:
        The run's counts, and in `problems` the sources that could not be read in full.

    Raises:
        EdgedetError: If the model, an option or an output is unusable, or no source can be read.
    """
    read_thresholds(score_thr)
    require_anchor(anchor)
    if read_tile(tile) and isinstance(model, Detector):
        raise EdgedetError("An open Detector keeps its own tiles. Give `tile` to the Detector.")
    shapes = (*make_shapes(Line, lines), *make_shapes(Zone, zones))
    if events_path is not None and not shapes:
        raise EdgedetError("Events come from lines and zones. Add a --line or a --zone.")
    track = track or bool(shapes)
    if max_frames is not None and max_frames < 1:
        raise EdgedetError(f"The number of frames must be at least 1, not {max_frames}.")
    if isinstance(model, str) and not (os.path.exists(model) or catalog.find(model)):
        raise EdgedetError(  # It may be a misplaced address.
            f"The model {redact(model)} does not exist. Give the model file, then the source.\n"
            + catalog.name_advice(model)
        )

    with ExitStack() as stack:
        opened = stack.enter_context(open_source(source, fps=fps))
        model_path = model.path if isinstance(model, Detector) else model
        targets = plan_outputs(output, json_path, opened.inputs, model_path, events_path)
        require_shapes_fit(shapes, opened.inputs)
        if not isinstance(model, Detector):
            model = resolve_model(model, device=str(device))
        spec = model.spec if isinstance(model, Detector) else read_spec(model)
        wanted = BoxFilter(
            spec.classes, classes=classes, score_thr=score_thr, default=spec.threshold
        )
        lowest = float(lowest_useful_score(wanted.lowest)) if track else wanted.lowest
        if not isinstance(model, Detector):
            model = Detector(model, score_thr=lowest, device=device, backend=backend, tile=tile)
            stack.enter_context(model)
        elif track and (model.score_thr or 0) > lowest:
            log.warning("This Detector drops the weak boxes that continue tracks: omit score_thr.")

        signals = stack.enter_context(on_first_signal(opened.stop))
        sinks: list[Sink] = []
        if json_path is not None:
            sinks.append(stack.enter_context(closing(JsonSink(json_path, live=opened.live))))
        if events_path is not None:
            sinks.append(stack.enter_context(closing(EventSink(events_path, live=opened.live))))
        if targets:
            sinks.append(stack.enter_context(closing(AnnotatedSink(targets, opened.inputs))))

        summary = Summary(
            backend=model.backend.name,
            spec=spec,
            score_thr=wanted.general,
            thresholds=str(wanted),
            tracks=0 if track else None,
            shapes=shapes,
            tile=model.tile,
        )

        def make_stages(name: str) -> list[Stage]:
            last = Track(name, wanted, shapes, anchor=anchor) if track else Choose(wanted)
            return [_CapCounter(summary, wanted.lowest), last, _TooLargeCounter(summary)]

        started = time.perf_counter()
        total = min(filter(None, (opened.frame_count, max_frames)), default=None)
        with progress_bar(progress) as bar:
            sinks.append(_SummarySink(summary, bar, total))
            detect = Detect(model, overlap=only_files(opened))
            Pipeline(opened, detect, sinks, stages=make_stages).run(max_frames)
        summary.dropped, summary.reconnects = opened.dropped, opened.reconnects
        summary.problems, summary.interrupted = list(opened.problems), bool(signals)
        summary.seconds = time.perf_counter() - started
        if progress:
            console.print(str(summary))
        else:
            if summary.capped:
                log.warning("%s", summary.cap_note())
            if summary.too_large:
                log.warning("%s", summary.tile_hint())
    if signals:
        signal.raise_signal(signals[0])
    return summary


def _by_class(counts: Mapping[str, int]) -> str:
    listed = ", ".join(f"{name} {n:,}" for name, n in Counter(counts).most_common())
    return f" ({listed})" if listed else ""


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
