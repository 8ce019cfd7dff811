"""What the Detector needs from a back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from edgedet.detections import Detections
from edgedet.spec import ModelSpec


class LayerTime(NamedTuple):
    """How long one of the network's layers takes."""

    name: str
    precision: str  # Such as "fp16", or "" if the library does not say.
    mean_ms: float


class Backend(Protocol):
    """Runs one model. The Detector checks the images, and lets one thread in at a time."""

    spec: ModelSpec
    name: str  # Such as "ONNX Runtime 1.23 on the CPU".
    on_gpu: bool

    def detect(self, images: Sequence[Any]) -> list[Detections]:
        """Detect in 1 to `spec.batch` images of any sizes: (H, W, 3) uint8 BGR, with any strides.

        They are NumPy arrays or, if `on_gpu`, also objects with `__cuda_array_interface__`.
        """

    def run_network(self, images: Sequence[Any]) -> Sequence[np.ndarray]:
        """Return the raw outputs, `spec.decode.tensors`, with `spec.batch` rows, on the host.

        An ONNX file with NMS inside gives its count, boxes, scores and labels instead.
        """

    def detect_with_outputs(
        self, images: Sequence[Any]
    ) -> tuple[list[Detections], Sequence[np.ndarray]]:
        """Return what `detect` and `run_network` would."""

    def prefetch(self, images: Sequence[Any]) -> None:
        """Have the next `detect` upload `images`, which must not change, for the one after it."""

    def pinned_frame(self, height: int, width: int) -> np.ndarray:
        """Return a black (height, width, 3) uint8 frame, in the memory that is read fastest."""

    def time_stages(self, images: Sequence[Any]) -> dict[str, float]:
        """Run `detect` once, and return the milliseconds of each stage, in order."""

    def time_layers(self, images: Sequence[Any], runs: int) -> list[LayerTime]:
        """Run the network `runs` times after a warm-up, and return each layer's mean time."""

    def close(self) -> None:
        """Free everything. A second call does nothing."""
