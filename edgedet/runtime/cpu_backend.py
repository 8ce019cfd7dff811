"""What the CPU back ends share: all that is around the network."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

import numpy as np

from edgedet.detections import Detections
from edgedet.errors import EdgedetError
from edgedet.formats.model_file import damaged
from edgedet.runtime.letterbox import letterbox
from edgedet.runtime.postprocess import Postprocessor
from edgedet.spec import ModelSpec


class CpuBackend(ABC):
    """A `Backend` that letterboxes and decodes in NumPy. A subclass runs the network."""

    on_gpu = False
    threads = 1  # How many `open_lanes` can share out.

    def __init__(self, spec: ModelSpec, name: str) -> None:
        self.spec = spec
        self.name = name
        self._postprocess = Postprocessor(spec.decode)
        # A short batch leaves the other slots as they are, and ignores their results.
        self._images: np.ndarray = np.zeros((spec.batch, 3, *spec.preprocess.canvas), np.float32)
        self._geometry: np.ndarray = np.ones(
            (spec.batch, spec.preprocess.geometry_columns), np.float32
        )

    @abstractmethod
    def _forward(self) -> Sequence[np.ndarray]:
        """Run the graph on `_images` and `_geometry`, and return its outputs in order.

        The next run may overwrite them.
        """

    def open_lanes(self, count: int) -> list[CpuBackend]:
        """Return `count` back ends that can run at once on `threads` in all, or none."""
        return []

    def detect(self, images: Sequence[np.ndarray]) -> list[Detections]:
        detections, _, _ = self._run(images)
        return detections

    def detect_with_outputs(
        self, images: Sequence[np.ndarray]
    ) -> tuple[list[Detections], Sequence[np.ndarray]]:
        """Return what `detect` and `run_network` would, from one run of the network."""
        detections, _, outputs = self._run(images)
        return detections, [output.copy() for output in outputs]

    def time_stages(self, images: Sequence[np.ndarray]) -> dict[str, float]:
        _, stages_ms, _ = self._run(images)
        return stages_ms

    def run_network(self, images: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        self._load(images)
        return [output.copy() for output in self._forward()]

    def prefetch(self, images: Sequence[np.ndarray]) -> None:
        return None  # A CPU has nothing to upload.

    def pinned_frame(self, height: int, width: int) -> np.ndarray:
        return np.zeros((height, width, 3), np.uint8)

    def close(self) -> None:
        self._images = np.empty(0, np.float32)

    def _load(self, images: Sequence[np.ndarray]) -> None:
        for slot, image in enumerate(images):
            letterbox(image, self.spec.preprocess, self._images[slot])
            self._geometry[slot] = self.spec.preprocess.geometry(*image.shape[:2])

    def _run(
        self, images: Sequence[np.ndarray]
    ) -> tuple[list[Detections], dict[str, float], Sequence[np.ndarray]]:
        """Return the detections, each stage's milliseconds and the network's outputs."""
        stages_ms: dict[str, float] = {}
        last = perf_counter()

        def lap(stage: str) -> None:
            nonlocal last
            start, last = last, perf_counter()
            stages_ms[stage] = (last - start) * 1000

        self._load(images)
        lap("letterbox")
        outputs = self._forward()
        rows = [[output[slot] for output in outputs] for slot in range(len(images))]
        lap("network")
        if self.spec.nms == "runtime":
            candidates = list(map(self._postprocess.candidates, rows, self._geometry))
            lap("decode")
            results = list(map(self._postprocess.suppress, candidates))
            lap("nms")
        else:
            results = [
                (boxes[:count].copy(), scores[:count].copy(), labels[:count].copy())
                for count, boxes, scores, labels in rows
            ]
        return [Detections(*result, self.spec.classes) for result in results], stages_ms, outputs


def failure(path: Path, problem: Exception) -> EdgedetError:
    """Explain why a library could not load or run a model."""
    if "allocate" in str(problem) or "bad_alloc" in str(problem):
        return EdgedetError(
            f"There is too little free memory to run {path}.\n"
            "Close other programs, or export with a smaller size or batch."
        )
    return damaged(path, problem)
