"""Moves frames from a source, through detection and each source's stages, to the sinks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from edgedet.detections import Detections
from edgedet.media.frames import Frame, SourceChange
from edgedet.pipeline.protocols import (
    DetectionStage,
    Event,
    FrameResult,
    FrameSource,
    Sink,
    Stage,
)


class Pipeline:
    """One run over a source. It opens and closes none of its parts. To end it, stop the source.

        with Detector("model.onnx") as detector, open_source("clip.mp4") as source:
            Pipeline(source, Detect(detector), [MySink()], stages=lambda name: [MyStage()]).run()

    Args:
        sinks: Each gets every result, in the frames' order.
        stages: Makes the stages for a source, given its name, at its first frame. They are let go
            when it ends. Each image file is a source of its own.
    """

    def __init__(
        self,
        source: FrameSource,
        detection: DetectionStage,
        sinks: Sequence[Sink],
        *,
        stages: Callable[[str], Sequence[Stage]] = lambda _: (),
    ) -> None:
        self._source = source
        self._detection = detection
        self._sinks = sinks
        self._make_stages = stages
        self._stages: dict[str, Sequence[Stage]] = {}  # Of the sources that have not ended.
        self._replacements: deque[tuple[str, Sequence[Stage]]] = deque()
        # Frames that wait for their boxes, and the changes that must not overtake them.
        self._waiting: deque[Frame | SourceChange] = deque()

    def run(self, max_frames: int | None = None) -> None:
        """Run until the source ends or `max_frames` are done, then finish the stages and sinks.

        An error in any part ends the run at once, with nothing finished.
        """
        cut_short = self._detect_all(max_frames)
        self._deliver(self._detection.drain())
        self._apply_replacements()
        for name in list(self._stages):
            self._announce(SourceChange(name, "ended"))
        complete = self._source.complete and not cut_short
        for sink in self._sinks:
            sink.finish(complete=complete)

    def replace_stages(self, source: str, stages: Sequence[Stage]) -> None:
        """Give the source of that name these stages, from the next batch on. Any thread may call.

        A stage that it has already goes on with its state. One that is left out is finished.
        """
        self._replacements.append((source, tuple(stages)))

    def _detect_all(self, max_frames: int | None) -> bool:
        """Feed the source to the detection stage. Return whether frames may have been left out."""
        taken = 0
        for batch in self._source.read(self._detection.batch_size, self._detection.prepare):
            self._apply_replacements()
            frames: list[Frame] = []
            for item in batch:
                if isinstance(item, Frame):
                    if taken == max_frames:
                        self._submit(frames)
                        return True
                    frames.append(item)
                    taken += 1
                self._waiting.append(item)
            self._submit(frames)
            if not batch:  # The source is waiting for a camera, so hold no answer back.
                self._deliver(self._detection.drain())
            # Look for a further frame only where none is expected: a header's count can be wrong,
            # but a pipe may never answer.
            if taken == max_frames:
                expected = self._source.frame_count
                if expected is None or expected > taken:
                    return True
        return False

    def _submit(self, frames: Sequence[Frame]) -> None:
        self._deliver(self._detection.submit(frames) if frames else ())

    def _deliver(self, answers: Iterable[Detections]) -> None:
        """Pair the answers with the oldest waiting frames, and pass them on."""
        self._announce_due_changes()
        for detections in answers:
            frame = self._waiting.popleft()
            assert isinstance(frame, Frame)
            self._process(FrameResult(frame, detections))
            self._announce_due_changes()

    def _process(self, result: FrameResult) -> None:
        name = result.frame.source
        if name not in self._stages:
            self._stages[name] = self._make_stages(name)
        for stage in self._stages[name]:
            processed = stage.process(result)
            if processed is None:  # The frame is dropped, but what happened in it still counts.
                self._write_events(result.events)
                return
            result = processed
        for sink in self._sinks:
            sink.write(result)
        self._write_events(result.events)

    def _announce_due_changes(self) -> None:
        while self._waiting and isinstance(change := self._waiting[0], SourceChange):
            self._waiting.popleft()
            self._announce(change)

    def _announce(self, change: SourceChange) -> None:
        if change.state == "ended":
            for stage in self._stages.pop(change.source, ()):
                self._write_events(tuple(stage.finish()))
        for sink in self._sinks:
            sink.source_changed(change)

    def _apply_replacements(self) -> None:
        while self._replacements:
            name, stages = self._replacements.popleft()
            for old in self._stages.get(name, ()):
                if not any(old is stage for stage in stages):
                    self._write_events(tuple(old.finish()))
            self._stages[name] = stages

    def _write_events(self, events: Sequence[Event]) -> None:
        if events:
            for sink in self._sinks:
                sink.write_events(events)
