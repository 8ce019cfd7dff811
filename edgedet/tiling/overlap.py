"""Runs the tiles of frames through a back end."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from edgedet.detections import Detections
from edgedet.runtime.backend import Backend
from edgedet.runtime.overlap import Lanes, Overlap
from edgedet.spec import Selection, Size
from edgedet.tiling.grid import windows
from edgedet.tiling.merge import merge
from edgedet.yuv import Pixels, as_bgr


def crops(image: Pixels, parts: np.ndarray) -> list[Pixels]:
    """Return an image's (N, 4) windows as views. YUV is converted once for all of them."""
    if len(parts) == 1:
        return [image]
    pixels = as_bgr(image)
    return [pixels[y1:y2, x1:x2] for x1, y1, x2, y2 in parts.tolist()]


def detect_in_tiles(
    detect: Callable[[Any], Detections], image: np.ndarray, tile: Size, selection: Selection
) -> Detections:
    """Call `detect` on each window of an image in turn, and return the merged boxes."""
    parts = windows(image.shape[0], image.shape[1], tile)
    return merge(list(map(detect, crops(image, parts))), parts, selection)


class TiledOverlap:
    """An `Overlap` that answers each frame with the merged boxes of its tiles.

    On a CPU the tiles' batches run side by side. A GPU gets the frame once, and cuts them itself.
    """

    def __init__(
        self,
        backend: Backend,
        lanes: Lanes,
        exclusive_use: Callable[[], AbstractContextManager[None]],
        refine: Callable[[Detections], Detections],
        tile: Size,
    ) -> None:
        self._backend, self._tile = backend, tile
        self._exclusive_use, self._refine = exclusive_use, refine
        self._tiles = Overlap(backend, lanes, exclusive_use, lambda found: found)
        self._waiting: deque[np.ndarray] = deque()  # The windows of each unanswered frame.
        self._parts: list[Detections] = []  # What was found in the first of those windows.

    def submit(self, images: Sequence[Any]) -> list[Detections]:
        """Start on frames, whose pixels must not change until they are answered."""
        batch = self._backend.spec.batch
        for image in images:
            on_gpu = getattr(image, "__cuda_array_interface__", None)
            height, width = (on_gpu["shape"] if on_gpu else image.shape)[:2]
            parts = windows(height, width, self._tile)
            self._waiting.append(parts)
            if detect_windows := getattr(self._backend, "detect_windows", None):
                with self._exclusive_use():
                    self._parts += detect_windows(image, parts.tolist())
                continue
            tiles = crops(image, parts)
            for start in range(0, len(tiles), batch):
                self._parts += self._tiles.submit(tiles[start : start + batch])
        return self._finished()

    def drain(self) -> list[Detections]:
        """Wait for the remaining answers, and return them. More frames may follow."""
        self._parts += self._tiles.drain()
        return self._finished()

    def _finished(self) -> list[Detections]:
        found = []
        while self._waiting and len(self._parts) >= len(self._waiting[0]):
            parts = self._waiting.popleft()
            own, self._parts = self._parts[: len(parts)], self._parts[len(parts) :]
            found.append(self._refine(merge(own, parts, self._backend.spec.decode.selection)))
        return found
