"""Loads a COCO, PASCAL VOC or YOLO dataset, recognised from its folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgedet.data.annotations import Annotations
from edgedet.data.classes import match_classes
from edgedet.data.coco import find_coco
from edgedet.data.dataset import Dataset, Split
from edgedet.data.folders import UNNAMED, Sources, Tree, split_name
from edgedet.data.holdout import HOLDOUT, hold_out
from edgedet.data.voc import find_voc
from edgedet.data.yolo import find_yolo
from edgedet.errors import EdgedetError
from edgedet.files import PathLike

_FINDERS = {"COCO": find_coco, "VOC": find_voc, "YOLO": find_yolo}
_SUFFIXES = {".json": "COCO", ".yaml": "YOLO", ".yml": "YOLO"}
_TRAINING = ("train", "trainval", UNNAMED)  # In order of preference.


def is_dataset(path: PathLike) -> bool:
    """Return whether `path` has annotations, sound or not, rather than being images or a video."""
    try:
        return os.path.exists(path) and bool(_recognise(path)[1])
    except EdgedetError:
        return True


def load_dataset(
    path: PathLike, *, classes: Sequence[str] | None = None, seed: int = 0, holdout: int = HOLDOUT
) -> Dataset:
    """Return the training and validation splits of a folder, COCO file or `data.yaml`.

    Args:
        classes: The names to train on, in label order. By default, those of the data.
        seed: Chooses the validation images when the data has none.
    """
    with _reading(path):
        kind, sources = _sources(path)
        if not _training_name(sources):
            raise EdgedetError(
                f"{path} has no training split, only {' and '.join(sources)}. Add one called train."
            )
        train, val = _train_and_val(path, sources, _given_val(sources), classes, seed, holdout)
    if train.ignore.all():
        raise EdgedetError(f"The training images of {path} have no boxes. Check the labels.")
    notes = tuple(dict.fromkeys(train.notes + val.notes))
    return Dataset(train.classes, train, val, kind, notes)


def load_split(
    path: PathLike,
    which: str = "val",
    *,
    classes: Sequence[str] | None = None,
    seed: int = 0,
    holdout: int = HOLDOUT,
) -> Split:
    """Return one split. Show the user its `notes` and `skipped`, as `split_notes` words them.

    Args:
        which: "train", "val" or "test". Without a validation split, "val" gives the images that
            training holds out, or the test split if there is no other. "all" gives the whole of
            the training split, or of whichever there is.
        classes: A model's names. Labels index them, whatever order the data has.
    """
    with _reading(path):
        _, sources = _sources(path)
        name = UNNAMED if which == UNNAMED else split_name(which)
        training = _training_name(sources)
        if name not in ("train", "val", "test") and which != UNNAMED:
            raise EdgedetError(f"There is no split {which!r}. Choose train, val, test or all.")
        if training and name == "train":
            return _train_and_val(path, sources, _given_val(sources), classes, seed, holdout)[0]
        if name == "val":
            if val := _given_val(sources):
                return _splits(path, {name: val}, classes)[0]
            if training:
                return _train_and_val(path, sources, None, classes, seed, holdout)[1]
        if name in (UNNAMED, "val"):
            name = training or ("val" if "val" in sources else "test")
        elif name == "test" and list(sources) == [UNNAMED]:
            name = UNNAMED
        if name not in sources:
            raise EdgedetError(f"{path} has no {which} split. It has: {', '.join(sources)}.")
        return _splits(path, {name: sources[name]()}, classes)[0]


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        file = problem.filename or path
        raise EdgedetError(f"Cannot read {file} ({problem.strerror}). Check that file.") from None


def _recognise(path: PathLike) -> tuple[str, Sources]:
    given = Path(os.path.abspath(path))
    if not given.is_dir():
        if not (kind := _SUFFIXES.get(given.suffix.lower())):
            return "", {}
        root = given.parent
        if kind == "COCO" and root.name.lower().startswith("ann"):
            root = root.parent
        return kind, _FINDERS[kind](Tree(root), given)
    tree, best = Tree(given), ("", Sources())
    for kind, find in _FINDERS.items():  # A folder may hold two formats, one of them in part.
        sources = find(tree, None)
        if _training_name(sources):
            return kind, sources
        if sources and not best[1]:
            best = kind, sources
    return best


def _sources(path: PathLike) -> tuple[str, Sources]:
    if not os.path.exists(path):
        raise EdgedetError(f"The dataset {path} does not exist. Check the path.")
    kind, sources = _recognise(path)
    if not sources:
        raise EdgedetError(
            f"Found no COCO, VOC or YOLO annotations in {path}.\n"
            "Give the unpacked folder with the images and labels, a COCO .json or a data.yaml."
        )
    return kind, sources


def _training_name(sources: Sources) -> str | None:
    return next((name for name in _TRAINING if name in sources), None)


def _given_val(sources: Sources) -> Annotations | None:
    """Return the data's own validation split, unless it has none or an empty one."""
    found = sources["val"]() if "val" in sources else None
    return found if found and (found.paths or found.skipped) else None


def _train_and_val(
    path: PathLike,
    sources: Sources,
    val: Annotations | None,
    classes: Sequence[str] | None,
    seed: int,
    holdout: int,
) -> tuple[Split, Split]:
    pool = sources[str(_training_name(sources))]()
    train, *others = _splits(path, {"train": pool} | ({"val": val} if val else {}), classes)
    if not others or (shared := np.isin(train.paths, others[0].paths)).all():
        return hold_out(train, pool.labelled(), seed, holdout)
    if shared.any():
        note = f"Images left out of training because validation has them too: {shared.sum():,}."
        train = replace(train.subset(np.flatnonzero(~shared)), notes=(*train.notes, note))
    return train, others[0]


def _splits(
    path: PathLike, found: dict[str, Annotations], classes: Sequence[str] | None
) -> list[Split]:
    for name, part in found.items():
        _check(part, f"The {name} split of {path}")
    declared = dict.fromkeys(name for part in found.values() for name in part.categories)
    if isinstance(classes, str):
        classes = [classes]
    names = tuple(declared if classes is None else classes)
    used = {name for part in found.values() for name in part.box_classes}
    labels = match_classes(names, declared, used, path)
    return [part.to_split(names, labels) for part in found.values()]


def _check(found: Annotations, what: str) -> None:
    if not found.paths:
        why = [f" It has {reason}, such as {where[0]}." for reason, where in found.skipped.items()]
        raise EdgedetError(
            f"{what} has no usable image.{''.join(why[:1])}\nPut the images beside their labels."
        )
    if found.in_fractions():
        raise EdgedetError(f"{what} has boxes in fractions of the image. Give them in pixels.")
