"""The images for calibration and for the guard: spread over the source, and never the same ones."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgedet.data.dataset import Split
from edgedet.data.holdout import HOLDOUT
from edgedet.data.read import is_dataset, load_split
from edgedet.data.summary import split_notes
from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.media.addresses import redact
from edgedet.media.images import read_image, write_image
from edgedet.media.sources import sample_frames
from edgedet.media.video import spread

_FEWEST_FOR_GUARD = 50  # It may read as many images as calibration, and at least these.
_FLAT = 3.0  # Grey levels. An image whose colours spread less than this shows nothing.


@dataclass(frozen=True)
class Samples:
    """Files, not pixels, so that memory does not grow with their number."""

    calibration: Sequence[Path]
    guard: Sequence[Path]
    labels: Split | None  # Of the guard's images, if they have boxes.
    fingerprint: str  # A digest of the pixels and the labels.
    notes: tuple[str, ...] = ()  # What was not used, and why.


def read_all(files: Sequence[Path]) -> Iterator[np.ndarray]:
    """Read the images one at a time, as they are asked for."""
    return map(read_image, files)


def choose_samples(
    source: PathLike,
    most: int,
    classes: tuple[str, ...] | None,
    scratch: Path,
    holdout: int | None = None,
) -> Samples:
    """Choose images from a source, and share them between calibration and the guard.

    Args:
        source: A folder of images, a video, or a dataset, which gives only its training images.
        most: The most images that calibration gets.
        classes: The model's. A dataset's labels are used only if it has these classes.
        scratch: A folder in which a video's chosen frames are kept.
        holdout: The rule by which edgedet held images out when it trained the model, if it did.

    Raises:
        EdgedetError: If the source cannot be read, or has under two images that are not blank.
    """
    wanted = most + max(most, _FEWEST_FOR_GUARD)
    split, labelled = None, False
    images: Iterator[tuple[Path, np.ndarray]]
    notes = []
    if is_dataset(source):
        split, labelled = _training_images(source, classes, holdout or HOLDOUT)
        notes += split_notes(split)
        split = split.subset(spread(len(split), wanted))
        images = ((sample.path, sample.read()) for sample in split)
    else:
        images = _frames(source, wanted, scratch)
    digest, files, rows, blank = hashlib.sha256(), [], [], []
    for row, (file, image) in enumerate(images):
        if not _is_blank(image):
            digest.update(np.ascontiguousarray(image).data)
            files.append(file)
            rows.append(row)
        else:
            blank.append(file)
    if blank:
        first = "" if blank[0].parent == scratch else f", first {blank[0]}"
        notes.append(f"Skipped images that are blank: {len(blank):,}{first}.")
    if len(files) < 2:
        raise EdgedetError(
            f"{redact(os.fspath(source))} has {'only one' if files else 'no'} image that is not "
            "blank. INT8 needs some to calibrate on, and others to check with.\n"
            "Give --calib a hundred or more real images."
        )
    calibration = spread(len(files), min(most, (len(files) + 1) // 2))
    guard = np.delete(np.arange(len(files)), calibration)
    labels = split.subset(np.array(rows)[guard]) if split and labelled else None
    if labels is not None:
        digest.update(labels.boxes.tobytes() + labels.labels.tobytes())
        labels = None if labels.ignore.all() else labels
    return Samples(
        calibration=[files[i] for i in calibration],
        guard=[files[i] for i in guard],
        labels=labels,
        fingerprint=digest.hexdigest(),
        notes=tuple(notes),
    )


def _is_blank(image: np.ndarray) -> bool:
    thumbnail = image[::4, ::4]  # As telling as the whole, and quicker.
    return bool(thumbnail.std(axis=(0, 1)).max() < _FLAT)


def _training_images(
    source: PathLike, classes: tuple[str, ...] | None, holdout: int
) -> tuple[Split, bool]:
    """Return the training split, or else the only one, and whether its labels are the model's."""
    for which, names in (("train", classes), ("all", classes), ("train", None)):
        with suppress(EdgedetError):
            return load_split(source, which, classes=names, holdout=holdout), names == classes
    return load_split(source, "all"), False  # For a broken dataset, this raises the error.


def _frames(source: PathLike, count: int, scratch: Path) -> Iterator[tuple[Path, np.ndarray]]:
    for number, frame in enumerate(sample_frames(source, count)):
        file = Path(frame.source)
        if frame.duration:  # A video's frame has no file of its own.
            file = scratch / f"{number}.png"
            write_image(file, frame.image)
        yield file, frame.image
