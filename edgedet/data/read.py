"""Loads a COCO, PASCAL VOC or YOLO dataset, recognised from its folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgedet.data.annotations import Annotations
from edgedet.data.classes import match_classes
from edgedet.data.coco import find_coco
from edgedet.data.copies import copies
from edgedet.data.dataset import Dataset, Split
from edgedet.data.folders import UNNAMED, Tree, split_name
from edgedet.data.holdout import HOLDOUT, hold_out, require_rule_1_images
from edgedet.data.layout import Part, with_splits
from edgedet.data.leftovers import describe, few_files, first_few, leftover_notes, unused_files
from edgedet.data.voc import find_voc
from edgedet.data.yolo import find_yolo
from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.media.addresses import redact

_FINDERS = {"COCO": find_coco, "VOC": find_voc, "YOLO": find_yolo}
_SUFFIXES = {".json": "COCO", ".yaml": "YOLO", ".yml": "YOLO", ".data": "YOLO"}
_TRAINING = ("train", "trainval", UNNAMED)


def is_dataset(path: PathLike) -> bool:
    """Return whether `path` has annotations, sound or not, rather than being images or a video."""
    try:
        return os.path.exists(path) and bool(_recognise(path)[2])
    except EdgedetError:
        return True


def load_dataset(
    path: PathLike, *, classes: Sequence[str] | None = None, seed: int = 0, holdout: int = HOLDOUT
) -> Dataset:
    """Return the training and validation splits of a folder, or of a file that describes one.

    Args:
        classes: The names to train on, in label order. By default, those of the data.
        seed: Chooses the validation images when the data has none.
        holdout: The version of the rule that chooses them. A stored model needs its own.

    Raises:
        EdgedetError: The data is malformed or ambiguous, or has no training boxes.
    """
    with _reading(path):
        data = _DatasetReader(path)
        if "train" not in data.parts:
            raise EdgedetError(
                f"{path} has no training split, only {' and '.join(data.parts)}. "
                "Add one called train."
            )
        train, val = data.train_and_val(classes, seed, holdout)
    if train.ignore.all():
        raise EdgedetError(f"The training images of {path} have {_why_no_boxes(train)}")
    notes = tuple(dict.fromkeys(train.notes + val.notes))
    return Dataset(train.classes, train, val, data.format, notes, len(data.test_images()))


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
        seed, holdout: As in `load_dataset`.

    Raises:
        EdgedetError: The data is malformed or ambiguous, or lacks the split.
    """
    with _reading(path):
        data = _DatasetReader(path)
        name = split_name(which)
        if name not in ("train", "val", "test") and which != UNNAMED:
            raise EdgedetError(f"There is no split {which!r}. Choose train, val, test or all.")
        has_train = "train" in data.parts
        if has_train and (name == "train" or (name == "val" and data.holds_out())):
            if name == "val" and holdout == 1:
                require_rule_1_images(data.tree, data.parts["train"])
            train, val = data.train_and_val(classes, seed, holdout)
            return train if name == "train" else val
        if name == UNNAMED or (name == "val" and name not in data.parts):
            name = next(split for split in ("train", "val", "test") if split in data.parts)
        if name not in data.parts:
            data.splits([next(iter(data.parts))], None)  # A fault in the data may be the cause.
            raise EdgedetError(
                f"{path} has no {which} split.\nChoose val for the images that training does not "
                "see, or all if the model was trained on other data."
            )
        return data.splits([name], classes)[0]


class _DatasetReader:
    """A dataset's parts by split. Each split is read once, when it is needed."""

    def __init__(self, path: PathLike) -> None:
        if not os.path.exists(path):
            raise EdgedetError(
                f"The dataset {redact(os.fspath(path))} does not exist. Check the path."
            )
        self.path = path
        self.format, self.tree, parts = _recognise(path)
        if not parts:
            raise EdgedetError(_what_it_is_instead(path, self.tree))
        if any(part.split == "train" for part in parts):
            parts = [part for part in parts if part.split != "trainval"]
        self.parts: dict[str, list[Part]] = {}
        for part in parts:
            name = "train" if part.split in _TRAINING else str(part.split)
            self.parts.setdefault(name, []).append(part)
        self._found: dict[str, Annotations] = {}

    def has_val(self) -> bool:
        """Return whether the data has its own validation split, and not an empty one."""
        return "val" in self.parts and bool(self._read("val").paths or self._read("val").skipped)

    def holds_out(self) -> bool:
        """Return whether training makes its own validation split, without reading a large one."""
        if not self.has_val():
            return True
        with suppress(EdgedetError):  # Scoring needs no sound training split.
            train, val = (sum(part.size() for part in self.parts[s]) for s in ("train", "val"))
            if train <= val and (paths := self._read("train").paths):
                return bool(copies(paths, self._read("val").paths).all())
        return False

    def test_images(self) -> list[str]:
        """Return the test split's images. A fault in that split does not stop training."""
        if "test" not in self.parts:
            return []
        try:
            return self._read("test").paths
        except EdgedetError as error:
            found = self._found["test"] = Annotations()
            found.notes.append(f"The test split cannot be used. {str(error).splitlines()[0]}")
            return []

    def train_and_val(
        self, classes: Sequence[str] | None, seed: int, holdout: int
    ) -> tuple[Split, Split]:
        pool = self._read("train")
        if "test" in self.parts and not self.test_images():
            pool.notes += self._read("test").notes
        if self.has_val():
            shared = copies(pool.paths, self._read("val").paths)
            if not shared.size or not shared.all():
                train, val = self.splits(["train", "val"], classes)
                if shared.any():
                    files = few_files([pool.paths[row] for row in np.flatnonzero(shared)])
                    note = f"Left out of training, because validation has the same images: {files}."
                    train = train.subset(np.flatnonzero(~shared))
                    train = replace(train, notes=(*train.notes, note))
                return train, val
            pool.notes.append("The val split has every training image, so it is not used.")
        return hold_out(self.splits(["train"], classes)[0], pool.labelled(), seed, holdout)

    def splits(self, names: list[str], classes: Sequence[str] | None) -> list[Split]:
        """Return the named splits with one list of classes. The first reports unused files."""
        found = [self._read(name) for name in names]
        for name, part in zip(names, found, strict=True):
            _check(part, f"The {name} split of {self.path}")
        for part in found[1:]:
            part.adopt_names(list(found[0].categories))
        declared = dict.fromkeys(name for part in found for name in part.categories)
        if isinstance(classes, str):
            classes = [classes]
        wanted = tuple(declared if classes is None else classes)
        used = {name for part in found for name in part.box_classes}
        labels = match_classes(wanted, declared, used, self.path)
        first, *others = (part.to_split(wanted, labels) for part in found)
        return [replace(first, notes=(*first.notes, *self._leftovers(names[0]))), *others]

    def _read(self, split: str) -> Annotations:
        if split not in self._found:
            parts = self.parts[split]
            named = [part for part in parts if part.split != UNNAMED]
            extra = [part for part in parts if part.split == UNNAMED]
            found = self._join(named)
            if extra:
                # They may be the originals that the splits were copied from.
                more = self._join(extra)
                more.drop(
                    copies(more.paths, found.paths + self.test_images()),
                    "images that the train or test split has too",
                )
                if more.paths:
                    more.notes += _taken_for_training(self.tree, extra, self.parts)
                found.extend(more, same_names=self.format == "VOC")
            found.finish(sort_classes=self.format == "VOC")
            self._found[split] = found
        return self._found[split]

    def _join(self, parts: list[Part]) -> Annotations:
        joined, owners = Annotations(), dict[str, Path]()
        for part in parts:
            found = part.read()
            again = [path in owners for path in found.paths]
            # Lists may overlap, as they lead to the same labels. These bring labels of their own.
            own_labels = self.format == "COCO" or (self.format == "VOC" and part.place.is_dir())
            if any(again) and own_labels:
                raise EdgedetError(
                    f"{owners[found.paths[again.index(True)]]} and {part.place} label the same "
                    "images.\nMove one of them out of the folder, or give a COCO file itself."
                )
            found.drop(np.array(again, bool), "images that are given twice")
            owners |= dict.fromkeys(found.paths, part.place)
            if joined.files:
                joined.extend(found, same_names=self.format == "VOC")
            else:
                joined = found
        return joined

    def _leftovers(self, split: str) -> list[str]:
        if self.format == "COCO" and not os.path.isdir(self.path):
            return []  # The file was named, not the folder around it.
        folders = self.tree.folders()
        if self.parts.keys() - self._found.keys():  # Files elsewhere may be theirs.
            folders = [folder for folder in folders if self.tree.split_of(folder) == split]
        seen = (path for found in self._found.values() for path in found.files)
        reason = f"which are no part of this {self.format} dataset's splits"
        notes = leftover_notes(unused_files(self.tree, folders, seen), reason)
        return notes + [f"Not used: {folder}, which cannot be read." for folder in self.tree.closed]


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        file = problem.filename or path
        raise EdgedetError(f"Cannot read {file} ({problem.strerror}). Check that file.") from None


def _recognise(path: PathLike) -> tuple[str, Tree, list[Part]]:
    """Return the format, the folder and the dataset's parts, of which there may be none."""
    given = Path(os.path.abspath(path))
    if not given.is_dir():
        kind = _SUFFIXES.get(given.suffix.lower(), "")
        in_annotations = kind == "COCO" and given.parent.name.lower().startswith("ann")
        tree = Tree(given.parent.parent if in_annotations else given.parent)
        return kind, tree, with_splits(tree, _FINDERS[kind](tree, given)) if kind else []
    tree = Tree(given)
    formats = {kind: parts for kind, find in _FINDERS.items() if (parts := find(tree, None))}
    kind = next(iter(formats), "")
    if len(formats) > 1:  # The one whose splits the user states, or else the one that labels most.
        sizes = {kind: sum(part.size() for part in parts) for kind, parts in formats.items()}
        stated = [k for k, parts in formats.items() if sizes[k] and any(p.split for p in parts)]
        kind = max(stated or formats, key=sizes.__getitem__)
    return kind, tree, with_splits(tree, formats.get(kind, []))


def _what_it_is_instead(path: PathLike, tree: Tree) -> str:
    files = unused_files(tree, tree.folders(), ()) if os.path.isdir(path) else [os.fspath(path)]
    examples = {kind: file for file in reversed(files) if (kind := describe(file))}
    for kind in sorted(examples, key=lambda kind: "archive" in kind.what):  # Archives last.
        if kind.advice:
            return f"{examples[kind]} is {kind.what}, which edgedet does not read.\n{kind.advice}"
    present = "".join(f" There are {kind.what}, such as {file}." for kind, file in examples.items())
    return (
        f"Found no COCO, VOC or YOLO dataset in {path}.{present}\n"
        "Give the folder that holds both images and labels, a COCO .json or a data.yaml."
    )


def _taken_for_training(tree: Tree, extra: list[Part], splits: dict[str, list[Part]]) -> list[str]:
    """Say that parts which name no split are trained on, wherever that could be a surprise."""
    if len(splits) == 1 or len(extra) == len(splits["train"]):
        extra = [part for part in extra if tree.split_of(part.place) in ("val", "test")]
    places = first_few([str(part.place) for part in extra], limit=5)
    return [f"Taken as training data, not as a split: {places}."] if extra else []


def _check(found: Annotations, what: str) -> None:
    if not found.paths:
        raise EdgedetError(
            f"{what} has no usable image.{_first_reason(found.skipped)}\n"
            "Put the images beside their labels."
        )
    if found.in_fractions():
        raise EdgedetError(f"{what} has boxes in fractions of the image. Give them in pixels.")


def _why_no_boxes(train: Split) -> str:
    if len(train.ignore):
        return (
            "no boxes to learn from: every box is marked iscrowd, ignore or difficult.\n"
            "Clear that mark on single objects."
        )
    of_boxes = {why: at for why, at in train.skipped.items() if not why.startswith("images")}
    return f"no boxes.{_first_reason(of_boxes)} Check the labels."


def _first_reason(skipped: dict[str, list[str]]) -> str:
    for reason, places in skipped.items():
        return f" It has {reason}, such as {places[0]}."
    return ""
