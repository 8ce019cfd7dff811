"""The result for one image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


class Names(list[str]):
    """A list of class names. As with an array, comparing it with one name gives an (N,) mask."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([name == other for name in self], dtype=bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        if isinstance(other, str):
            return ~(self == other)
        return super().__ne__(other)


@dataclass(frozen=True, eq=False)
class Detections:
    """The boxes found in one image, best score first. N may be 0."""

    boxes: np.ndarray  # (N, 4) float32: x1, y1, x2, y2 in pixels of the source image.
    scores: np.ndarray  # (N,) float32, from 0 to 1.
    labels: np.ndarray  # (N,) int32: indices into `classes`.
    classes: tuple[str, ...]

    @property
    def names(self) -> Names:
        """The class name of each box. `boxes[names == "person"]` gives the people's boxes."""
        return Names(self.classes[label] for label in self.labels.tolist())

    def __len__(self) -> int:
        return len(self.scores)

    def above(self, score: float) -> Detections:
        """Return the boxes that score at least `score`."""
        keep = self.scores >= score
        return Detections(self.boxes[keep], self.scores[keep], self.labels[keep], self.classes)
