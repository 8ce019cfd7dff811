"""The stages that `infer` uses."""

from __future__ import annotations

from collections.abc import Sequence

from edgedet.detections import Detections
from edgedet.detector import Detector
from edgedet.media.frames import Frame, make_pixels
from edgedet.pipeline.protocols import DetectionStage


class Detect(DetectionStage):
    """Runs a `Detector` on the frames. The detector stays its caller's to close.

    Args:
        overlap: Whether to work on several batches at once. That gives more frames a second, and
            each answer later, so it is for sources of which `only_files` holds.
    """

    def __init__(self, detector: Detector, *, overlap: bool = False) -> None:
        self._detector = detector
        self._overlap = detector.overlap() if overlap else None

    @property
    def batch_size(self) -> int:
        return self._detector.spec.batch

    def prepare(self, frame: Frame) -> None:
        make_pixels(frame)

    def submit(self, frames: Sequence[Frame]) -> list[Detections]:
        images = [frame.pixels for frame in frames]
        return self._overlap.submit(images) if self._overlap else self._detector.batch(images)

    def drain(self) -> list[Detections]:
        return self._overlap.drain() if self._overlap else []
