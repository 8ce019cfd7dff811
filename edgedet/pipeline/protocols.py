"""The parts of a pipeline, and what passes between them.

    source ─ frames ─> detection ─ results ─> each source's stages ─> sinks

A class that inherits from `Stage` or `Sink` writes only the methods that it needs. Unless a method
says otherwise, it is called on the thread that runs the pipeline, so it needs no locks.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from edgedet.detections import Detections
from edgedet.media.frames import Frame, Prepare, SourceChange
from edgedet.tracking.overlay import Overlay

# Something that a stage saw happen, as a JSON object.
Event: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class FrameResult:
    """What is known about a frame. Sinks read it later on other threads, so never change it.

    A stage gives a new one, with `dataclasses.replace`.
    """

    frame: Frame
    detections: Detections
    events: tuple[Event, ...] = ()
    overlay: Overlay | None = None  # Trails, lines, zones and counts, if the source is tracked.


class FrameSource(Protocol):
    """Frames from any number of named sources. `open_source` gives one."""

    @property
    def frame_count(self) -> int | None:
        """How many frames it expects to give, or None if it cannot say."""

    @property
    def complete(self) -> bool:
        """False once it was stopped, or could not read something."""

    def read(self, size: int, prepare: Prepare) -> Iterable[Sequence[Frame | SourceChange]]:
        """Yield up to `size` frames at a time, with the sources' changes in their places.

        Call `prepare` with each frame first. Yield an empty batch before waiting for a camera.
        """


class DetectionStage(Protocol):
    """Finds the boxes, for all sources. It may work on several batches at once.

    Between them, `submit` and `drain` give one `Detections` for each frame, in the frames' order.
    """

    @property
    def batch_size(self) -> int:
        """The most frames that `submit` takes."""

    def prepare(self, frame: Frame) -> None:
        """Convert the pixels that `submit` will need. For files, this runs on another thread."""

    def submit(self, frames: Sequence[Frame]) -> Iterable[Detections]:
        """Start on `frames`, and return the answers that are ready. Wait if too many are open."""

    def drain(self) -> Iterable[Detections]:
        """Wait for the remaining answers, and return them. More frames may follow."""


class Stage(Protocol):
    """Refines the results of one source, which it gets in order."""

    def process(self, result: FrameResult) -> FrameResult | None:
        """Return the result to pass on, or None to keep it from later stages and the sinks."""

    def finish(self) -> Iterable[Event]:
        """Return any last events: its source or the run has ended, or the stage was taken out."""
        return ()


class Sink(Protocol):
    """Receives the results of all sources. Whoever opens a sink closes it, also after an error."""

    def write(self, result: FrameResult) -> None:
        """Take a frame's result. The frame is shared: draw only on a copy of its image."""
        return None

    def write_events(self, events: Sequence[Event]) -> None:
        """Take the events of the result just written, or those of stages that have finished."""
        return None

    def source_changed(self, change: SourceChange) -> None:
        """Hear of a source's new state, after all its earlier results and events."""
        return None

    def finish(self, *, complete: bool) -> None:
        """End a run that had no error. `complete` says that it read all its sources in full."""
        return None
