"""The paths in `data.yaml` and in lists of images, which may come from another computer."""

from __future__ import annotations

import os
import re
from functools import cache
from pathlib import Path

from edgedet.data.annotations import Annotations
from edgedet.data.folders import Tree, path_parts, read_lines, shared_start, split_name
from edgedet.data.yolo_settings import Settings
from edgedet.errors import EdgedetError


def stated_places(tree: Tree, settings: Settings, split: str) -> list[Path]:
    """Return the folders, lists or images of a split. One that is missing is an error."""
    home = settings.file.parent
    bases = [home]
    if settings.base:
        options = _options(settings.base, [home, home.parent], len(settings.base))
        bases.insert(0, next(filter(None, map(tree.locate, options)), home))
    # The dataset's former place may be dropped from a relative path only if all paths share it.
    entries = [path_parts(entry) for paths in settings.splits.values() for entry in paths]
    shared = shared_start(entries)
    found = {
        name: [
            next(filter(None, map(tree.locate, _options(e, bases, shared))), None) for e in paths
        ]
        for name, paths in settings.splits.items()
    }
    if None in found[split]:
        entry = settings.splits[split][found[split].index(None)]
        raise EdgedetError(
            f"{settings.file} has {split}: {entry!r:.200}, which is missing. "
            "Correct the path, or remove it."
        )
    _refuse_other_copy(tree, settings.file, [p for paths in found.values() for p in paths if p])
    return list(dict.fromkeys(filter(None, found[split])))


def listed_images(tree: Tree, file: Path, found: Annotations) -> list[str]:
    """Return the images in a list, and count in `found` those that are missing."""

    @cache
    def folders(text: str) -> list[str]:
        bases = [file.parent, tree.root]
        options = _options(text, bases, len(text))
        located = [str(folder) for folder in map(tree.locate, options) if folder]
        return located[:1] or list(map(str, bases))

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


def _options(text: str, bases: list[Path], droppable: int) -> list[Path]:
    """Return a path as it is written, then its tails that still name the same split.

    At most `droppable` leading names are dropped from a relative path.
    """
    parts = path_parts(text)
    if re.match(r"[/\\~]|[a-zA-Z]:|\.\.", text):
        droppable = len(parts)
    tails = [parts[at:] for at in range(len(parts))[-20:] if at <= droppable]
    split = split_name(*parts[-3:])
    tails = [tail for tail in tails if ".." not in tail and split_name(*tail[-3:]) == split]
    options = [os.path.expanduser(text.replace("\\", "/")), *("/".join(tail) for tail in tails)]
    if parts[:1] == [".."] and len(parts) > 1:  # Roboflow's ../train is in the dataset's folder.
        options.insert(0, "/".join(parts[1:]))
    return [Path(os.path.normpath(base / option)) for option in options for base in bases]


def _refuse_other_copy(tree: Tree, file: Path, places: list[Path]) -> None:
    """A copied dataset's paths may all still lead to the original."""
    twins = []
    for place in places:
        if place.is_relative_to(file.parent):
            return
        options = _options(str(place), [file.parent], 0)
        twin = next(filter(None, (tree.locate(o) for o in options if o != place)), None)
        if twin is None or twin.samefile(place):
            return
        twins.append(twin)
    if twins:
        raise EdgedetError(
            f"{file} leads to {places[0]}, but {twins[0]} lies beside it.\n"
            "Correct the paths in it, or move it out of the copy that you do not mean."
        )
