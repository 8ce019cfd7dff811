"""YOLO: which images make each split, and where their label files are."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from edgedet.data.annotations import Annotations
from edgedet.data.folders import (
    Tree,
    fold,
    is_image,
    path_candidates,
    path_parts,
    read_lines,
    read_start,
    shared_start,
    split_name,
)
from edgedet.data.layout import Part, with_splits
from edgedet.data.yolo_labels import holds_keypoints, read_labels
from edgedet.data.yolo_settings import SettingsFinder, YoloSettings, is_name_list
from edgedet.errors import EdgedetError

_LISTS = ("train.txt", "val.txt", "valid.txt", "validation.txt", "test.txt")


def find_yolo(tree: Tree, file: Path | None) -> list[Part]:
    """Return the splits that settings or lists state, and the labelled folders that add to them.

    Args:
        file: The `data.yaml` or `obj.data` that the user gave, or None to search the tree.
    """
    reader = _YoloReader(tree, file)
    labelled = [folder for folder in tree.folders() if reader.label_count(folder)]
    if not labelled and not file and not tree.files(tree.root, "data.yaml"):
        return []
    reader.labelled = set(labelled)
    inferred = [reader.part(folder, None) for folder in labelled]
    try:
        described = reader.settings.with_splits()
    except EdgedetError as error:  # It stops nothing if the labels are in another format.
        return [Part(tree.root, partial(_raise, error), reader.size)]
    stated, homes = [], []
    for settings in described:
        if not settings.darknet:  # Darknet's file often lies apart from the data, in cfg/.
            homes.append(settings.file.parent)
        for split in settings.splits:
            try:
                places = _stated_places(tree, settings, split)
                stated += [reader.part(place, split, settings, places) for place in places]
            except EdgedetError as error:  # It stops only a command that needs this split.
                stated.append(Part(settings.file, partial(_raise, error), reader.size, split))
    for path in _lists(tree):
        if all(part.split != split_name(path.stem) for part in stated):
            stated.append(reader.part(path, split_name(path.stem)))
    if not stated:
        return inferred

    splits = {part.split for part in stated}
    places = [part.place for part in stated]
    for part in with_splits(tree, inferred):
        if any(map(part.place.is_relative_to, places)):
            continue
        # A folder adds a split that is not stated, or is another export, with its own names.
        outside = homes and not any(map(part.place.is_relative_to, homes))
        own_names = reader.settings.above(part.place)
        adds = part.split if part.split in ("val", "test") else "train"
        if (outside and own_names) or adds not in splits:
            stated.append(part)
    return stated


def _raise(error: EdgedetError) -> Annotations:
    raise error


def _lists(tree: Tree) -> list[Path]:
    """Return Darknet's lists of images, from the nearest folder that has any."""
    for folder in tree.folders():
        files = [folder / name for name in tree.names(folder) if name.lower() in _LISTS]
        starts = {path: read_start(path, 4096).decode(errors="replace").split() for path in files}
        if lists := [path for path, words in starts.items() if any(map(is_image, words))]:
            return lists
    return []


def _stated_places(tree: Tree, settings: YoloSettings, split: str) -> list[Path]:
    """Return the folders, lists or images of a split. One that is missing is an error."""
    home = settings.file.parent
    bases, droppable = [home], None
    if settings.darknet:  # Its paths start from wherever Darknet was run.
        bases += [home.parent, tree.root]
    else:
        # The dataset's former place may be dropped from a relative path only if all paths share it.
        entries = [entry for paths in settings.splits.values() for entry in paths]
        droppable = shared_start(map(path_parts, entries))
    if settings.base:
        base = tree.locate_first(path_candidates(settings.base, [home, home.parent]))
        bases.insert(0, base or home)
    located = {
        entry: place
        for paths in settings.splits.values()
        for entry in paths
        if (place := tree.locate_first(path_candidates(entry, bases, droppable)))
    }
    for entry in settings.splits[split]:
        if entry not in located:
            raise EdgedetError(
                f"{settings.file} has {split}: {entry!r:.200}, which is missing. "
                "Correct the path, or remove it."
            )
    _refuse_other_copy(tree, settings.file, list(located.values()))
    return list(dict.fromkeys(located[entry] for entry in settings.splits[split]))


def _listed_images(tree: Tree, file: Path, found: Annotations) -> list[str]:
    """Return the images in a list, and count in `found` those that are missing."""
    bases = [file.parent, tree.root]

    @cache
    def folders(text: str) -> list[Path]:
        located = tree.locate_first(path_candidates(text, bases))
        return [located] if located else bases

    images = []
    for line in read_lines(file):
        folder, slash, name = line.strip('"').replace("\\", "/").rpartition("/")
        places = folders(folder + slash) if slash else [*folders("."), *folders("images")]
        if image := next(filter(None, (tree.find(place, name) for place in places)), None):
            images.append(image)
        else:
            found.skipped["images that are missing"].append(line)
    _refuse_other_copy(tree, file, [Path(path) for path in set(map(os.path.dirname, images))])
    return images


def _refuse_other_copy(tree: Tree, file: Path, places: list[Path]) -> None:
    """Raise if all `places` lie elsewhere though `file` has their like beside it, as in a copy."""
    twins = []
    for place in places:
        if place.is_relative_to(file.parent):
            return
        options = path_candidates(str(place), [file.parent])
        twin = tree.locate_first(option for option in options if option != place)
        if twin is None or twin.samefile(place):
            return
        twins.append(twin)
    if twins:
        raise EdgedetError(
            f"{file} leads to {places[0]}, but {twins[0]} lies beside it.\n"
            "Correct the paths in it, or move it out of the copy that you do not mean."
        )


class _YoloReader:
    """Pairs the images of a tree with their label files, and reads them part by part."""

    def __init__(self, tree: Tree, file: Path | None) -> None:
        self.tree, self.settings = tree, SettingsFinder(tree, file)
        self.labelled: set[Path] = set()
        self.labels_of = cache(self._labels_of)
        self._holds_keypoints = cache(self._find_keypoints)

    def part(
        self,
        place: Path,
        split: str | None,
        settings: YoloSettings | None = None,
        together: Sequence[Path] = (),
    ) -> Part:
        """Return a folder, list or image as a part. `together` holds all places of its split."""
        stated = split is not None
        read = partial(self._read, place, settings, together, stated)
        return Part(place, read, partial(self._size, place, stated), split)

    def size(self) -> int:
        return sum(map(self.label_count, self.labelled))

    def _size(self, place: Path, below: bool) -> int:
        images = map(os.path.split, self._images(place, below, Annotations()))
        return sum(name in self.labels_of(folder) for folder, name in images)

    def _images(self, place: Path, below: bool, found: Annotations) -> list[str]:
        """Return a list's images, or those in a folder and, if it was stated, `below` it."""
        if not place.is_dir():
            return [str(place)] if is_image(place.name) else _listed_images(self.tree, place, found)
        folders = self.tree.folders(place) if below else [place]
        return [path for folder in folders for path in self.tree.images(folder)]

    def label_count(self, folder: Path) -> int:
        return len(self.labels_of(str(folder)))

    def _labels_of(self, folder: str) -> dict[str, str]:
        """Map the name of each image in `folder` to its label file, if it has one."""
        tree, files = self.tree, dict[str, str]()
        if not tree.has_images(Path(folder)):
            return {}
        for place in reversed(tree.label_folders(Path(folder))):
            for name in filter(_is_label_file, tree.names(place)):
                files[os.path.splitext(name)[0]] = os.path.join(place, name)
        if not files:
            return {}
        files = {fold(stem): file for stem, file in files.items()} | files
        found = {}
        for name in filter(is_image, tree.names(Path(folder))):
            stem = os.path.splitext(name)[0]
            if file := files.get(stem) or files.get(fold(stem)) or files.get(fold(name)):
                found[name] = file
        return found

    def _find_keypoints(self, folder: str) -> bool:
        return holds_keypoints(self.labels_of(folder).values())

    def _read(
        self, place: Path, stated: YoloSettings | None, together: Sequence[Path], below: bool
    ) -> Annotations:
        found = Annotations()
        images = self._images(place, below, found)
        settings: dict[str, YoloSettings] = {}  # By the folder of the labels.
        for image in dict.fromkeys(images):
            folder, name = os.path.split(image)
            index = found.add_image(image)
            if not (file := self.labels_of(folder).get(name)):
                found.remarks["Images with no label file, and so no objects"].append(image)
                continue
            if file in found.files:
                found.remarks["Images that share a label file with another"].append(image)
            found.files.add(file)
            labels = os.path.dirname(file)
            if labels not in settings:
                settings[labels] = self.settings.for_labels(Path(labels), stated, self.labelled)
                for label, name in (settings[labels].names or {}).items():
                    found.categories.setdefault(name, label)
            if index is not None:
                names, keypoints = settings[labels].names, settings[labels].keypoints
                find_out = partial(self._holds_keypoints, folder)
                read_labels(
                    file,
                    index,
                    names,
                    found,
                    keypoints=find_out if keypoints is None else keypoints,
                )
        if images and not settings and not any(self._size(other, below) for other in together):
            raise EdgedetError(
                f"No image in {place} has a label file.\n"
                "The labels of images/a.jpg belong in labels/a.txt or images/a.txt."
            )
        if place.is_dir():
            self._count_orphans(list(settings), found)
        if settings and not any(used.names for used in settings.values()):
            count = max(map(int, found.categories), default=-1) + 1
            found.categories = {str(label): label for label in range(count)}
            found.notes.append("There is no data.yaml or classes.txt, so classes go by number.")
        return found

    def _count_orphans(self, folders: list[str], found: Annotations) -> None:
        for folder in folders:
            for name in filter(_is_label_file, self.tree.names(Path(folder))):
                if (path := os.path.join(folder, name)) not in found.files:
                    found.files.add(path)
                    found.skipped["images that are missing"].append(f"that of {path}")


def _is_label_file(name: str) -> bool:
    name = name.lower()
    return name.endswith(".txt") and not (
        is_name_list(name) or name.startswith(("readme", *_LISTS))
    )
