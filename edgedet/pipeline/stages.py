"""The stages that `infer` uses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from edgedet.detections import Detections
from edgedet.detector import Detector
from edgedet.media.frames import Frame, make_image
from edgedet.pipeline.protocols import DetectionStage, FrameResult, Stage


class Detect(DetectionStage):
    """Runs a `Detector` on one batch at a time. The detector stays its caller's to close."""

    def __init__(self, detector: Detector) -> None:
        self._detector = detector

    @property
    def batch_size(self) -> int:
        return self._detector.spec.batch

    def prepare(self, frame: Frame) -> None:
        make_image(frame)

    def submit(self, frames: Sequence[Frame]) -> list[Detections]:
        return self._detector.batch([frame.image for frame in frames])

    def drain(self) -> list[Detections]:
        return []


@dataclass(frozen=True)
class ScoreFilter(Stage):
    """Keeps the boxes that score at least `score_thr`."""

    score_thr: float

    def process(self, result: FrameResult) -> FrameResult:
        return replace(result, detections=result.detections.above(self.score_thr))
