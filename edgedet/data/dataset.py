"""Labelled images in memory, whatever format they came from."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from edgedet.errors import EdgedetError
from edgedet.media.images import read_image

_SIZE_ROUNDING = 1  # Pixels by which labelling tools may misstate an image's size.


@dataclass(frozen=True, eq=False)
class Sample:
    """One image and its boxes. The arrays are read-only views into the split."""

    path: Path
    height: int
    width: int
    boxes: np.ndarray  # (K, 4) float32, xyxy in pixels of the upright image. K may be 0.
    labels: np.ndarray  # (K,) int64.
    ignore: np.ndarray  # (K,) bool: a crowd, or marked difficult.
    image_id: int | str

    def read(self) -> np.ndarray:
        """Return the upright image as (height, width, 3) uint8 BGR."""
        image = read_image(self.path)
        require_size(self.path, image.shape[:2], (self.height, self.width))
        return image


@dataclass(frozen=True, eq=False)
class Split:
    """N images with M boxes in all. Image `i` has the rows `offsets[i]:offsets[i + 1]`.

    No Python object is kept per image or box. Reference counting would write to their pages, and
    so copy them into every forked loader worker.
    """

    classes: tuple[str, ...]
    category_ids: tuple[int | str | None, ...]  # The data's id of each class, if it has the class.
    paths: np.ndarray  # (N,) bytes, in the file system's encoding.
    image_ids: np.ndarray  # (N,) int64 or str.
    sizes: np.ndarray  # (N, 2) int64: height and width, upright.
    offsets: np.ndarray  # (N + 1,) int64.
    boxes: np.ndarray  # (M, 4) float32, xyxy in pixels, clipped to the image.
    labels: np.ndarray  # (M,) int64: indices into `classes`.
    ignore: np.ndarray  # (M,) bool: a crowd, or marked difficult.
    truth: np.ndarray  # (M, 6) float64, for scoring: x, y, w, h, area and crowd as annotated.
    skipped: dict[str, list[str]] = field(default_factory=dict)  # Reason: where it applied.
    notes: tuple[str, ...] = ()  # What the user should be told about this split.

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]  # Counts a negative index from the end, and checks it.
        rows = slice(self.offsets[index], self.offsets[index + 1])
        boxes, labels, ignore = self.boxes[rows], self.labels[rows], self.ignore[rows]
        for view in (boxes, labels, ignore):
            view.flags.writeable = False
        height, width = self.sizes[index].tolist()
        path = Path(os.fsdecode(self.paths[index]))
        return Sample(path, height, width, boxes, labels, ignore, self.image_ids[index].item())

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    @property
    def box_images(self) -> np.ndarray:
        """(M,) int64: the index of each box's image."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def crowd(self) -> np.ndarray:
        """(M,) bool: the boxes on which a detection is neither right nor wrong."""
        return self.truth[:, 5] > 0

    def spread_indices(self, most: int) -> list[int]:
        """Return the indices of at most `most` images, evenly spaced over the split."""
        return np.unique(np.linspace(0, len(self) - 1, most).astype(int)).tolist()

    def subset(self, indices: Sequence[int] | np.ndarray) -> Split:
        """Return the images at `indices`, in that order."""
        chosen = np.asarray(indices, np.int64)
        counts = np.diff(self.offsets)[chosen]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        shifts = self.offsets[:-1][chosen] - offsets[:-1]  # From each image's new rows to its old.
        rows = np.arange(offsets[-1]) + np.repeat(shifts, counts)
        return replace(
            self,
            paths=self.paths[chosen],
            image_ids=self.image_ids[chosen],
            sizes=self.sizes[chosen],
            offsets=offsets,
            boxes=self.boxes[rows],
            labels=self.labels[rows],
            ignore=self.ignore[rows],
            truth=self.truth[rows],
        )


@dataclass(frozen=True, eq=False)
class Dataset:
    """What training needs: two splits with the same classes and no image in common."""

    classes: tuple[str, ...]
    train: Split
    val: Split
    format: str  # "COCO", "VOC" or "YOLO".
    notes: tuple[str, ...] = ()
    test_images: int = 0  # How many are kept for the test split.


def require_size(path: object, found: Sequence[int], annotated: Sequence[int]) -> None:
    """Refuse an image whose upright (height, width) is not the one its boxes were drawn on."""
    if max(abs(found[0] - annotated[0]), abs(found[1] - annotated[1])) <= _SIZE_ROUNDING:
        return
    advice = (
        "If the boxes were drawn before its EXIF rotation, remove the orientation tag."
        if tuple(found) == tuple(annotated)[::-1]
        else "Use the image that was labelled, or scale its annotation."
    )
    raise EdgedetError(
        f"{path} is {found[1]}x{found[0]} when upright, but its annotation says "
        f"{annotated[1]}x{annotated[0]}.\n{advice}"
    )
