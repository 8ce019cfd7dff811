"""What describes a YOLO dataset: `data.yaml`, or Darknet's list of names."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from edgedet.data.annotations import MAX_CLASSES
from edgedet.data.classes import class_name
from edgedet.data.folders import UNNAMED, Tree, read_text, split_name
from edgedet.errors import EdgedetError

_NAME_LISTS = ("classes.txt", ".names", "_darknet.labels", "labels.txt", "labelmap.txt")
_YAML = (".yaml", ".yml")
_NULLS = ("", "~", "null", "Null", "NULL", "None")


@dataclass(frozen=True)
class Settings:
    file: Path
    names: dict[int, str] | None = None
    base: str = ""  # The `path` key.
    splits: dict[str, list[str]] = field(default_factory=dict)  # Folders or lists of images.
    keypoints: bool = False


class Descriptions:
    """The settings in a tree. Each describes the labels below it."""

    def __init__(self, tree: Tree, given: Path | None) -> None:
        self.tree, self.given = tree, given
        self._in, self._nearest = cache(self._read_folder), cache(self._find_nearest)
        # The folder of one split, or of its images, may be given, with the settings beside it.
        inner = tree.split_of(tree.root) != UNNAMED or tree.root.name.lower() == "images"
        self._outer = tree.root.parents[:2] if inner else ()

    def _find_nearest(self, suffixes: tuple[str, ...]) -> list[Settings]:
        """Return the given file, or else those with `suffixes` that are nearest to the root."""
        if self.given:
            return [_read_yaml(self.given)]
        for _, level in groupby(self.tree.folders(), key=lambda folder: len(folder.parts)):
            if found := list(filter(None, (self._in(folder, suffixes) for folder in level))):
                return found
        return []

    def with_splits(self) -> list[Settings]:
        return [settings for settings in self._nearest(_YAML) if settings.splits]

    def above(self, folder: Path) -> list[Settings]:
        """Return the settings in `folder` and in those that hold it, the outermost first."""
        inside = [f for f in (folder, *folder.parents) if f.is_relative_to(self.tree.root)]
        found = (self._in(f, _YAML) or self._in(f, _NAME_LISTS) for f in reversed(inside))
        return list(filter(None, found))

    def for_labels(self, folder: Path, stated: Settings | None, labelled: set[Path]) -> Settings:
        """Return what names the classes of the labels in `folder`.

        Args:
            stated: The settings whose splits led to the folder, if any.
            labelled: All folders of labelled images in the tree.
        """
        above = self.above(folder)
        if main := stated or next((s for s in above if s.file.suffix.lower() in _YAML), None):
            # An export keeps its own numbers when it is put into a larger dataset.
            own = above[-1] if above else main
            numbers = {name: label for label, name in (main.names or {}).items()}
            moved = any(numbers.get(name, at) != at for at, name in (own.names or {}).items())
            if moved and main.file.parent in own.file.parent.parents:
                raise EdgedetError(
                    f"{main.file} and {own.file} number the classes differently. "
                    f"Remove the one that the labels in {folder} do not follow."
                )
            return main
        if above:
            return above[-1]
        outer = (self._in(f, _YAML) or self._in(f, _NAME_LISTS) for f in self._outer)
        others = self._nearest(_YAML) or self._nearest(_NAME_LISTS) or list(filter(None, outer))[:1]
        if not others:
            return Settings(folder)
        # Names from elsewhere serve if they are the only ones, and not those of another export.
        home = others[0].file.parent
        foreign = home not in self._outer and not labelled.isdisjoint(self.tree.folders(home))
        if self.tree.root in folder.parents and self.tree.split_of(folder) in ("val", "test"):
            foreign = False
        if foreign or any(other.names != others[0].names for other in others):
            raise EdgedetError(
                f"The labels in {folder} have no class names, and {others[0].file} may be of "
                "other labels.\nPut a classes.txt beside them, or move that file to the top folder."
            )
        return others[0]

    def _read_folder(self, folder: Path, suffixes: tuple[str, ...]) -> Settings | None:
        files = self.tree.files(folder, *suffixes)
        if suffixes == _NAME_LISTS:
            lists = [path for path in files if is_name_list(path.name)]
            if not lists:
                return None
            return Settings(lists[0], _names(read_text(lists[0]).rstrip().split("\n"), lists[0]))
        if self.given and folder == self.given.parent:
            return self._nearest(_YAML)[0]
        files = list(filter(_is_settings, files))
        files = [path for path in files if path.stem.lower() == "data"] or files
        if len(files) > 1:
            raise EdgedetError(f"Both {files[0]} and {files[1]} describe a dataset. Give one.")
        return _read_yaml(files[0]) if files else None


def is_name_list(name: str) -> bool:
    return name.lower() in _NAME_LISTS or name.lower().endswith(".names")


def _is_settings(path: Path) -> bool:
    if path.stem.lower() in ("data", "dataset") or not path.is_file():
        return path.is_file()
    return bool(re.search(rb"(?m)^(\xef\xbb\xbf)?names *:", path.read_bytes()))


def _read_yaml(path: Path) -> Settings:
    try:  # The base loader leaves scalars as text, so that `no` and `010` can name classes.
        data = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as problem:
        read_text(path)  # Another encoding has its own message.
        reason = " ".join(str(problem).split())[:300]
        raise EdgedetError(f"{path} is not valid YAML ({reason}).\nCorrect it.") from None
    if not isinstance(data, dict) or not ("names" in data or "nc" in data):
        raise EdgedetError(f'{path} has no "names". List the classes, as in names: [cat, dog].')
    count = data.get("nc")
    if count is not None and not (isinstance(count, str) and re.fullmatch("[0-9]{1,5}", count)):
        raise EdgedetError(f'In {path}, "nc" must be the number of classes. Correct it.')
    names = _names(data["names"] if "names" in data else list(range(int(data["nc"]))), path)
    if count is not None and int(count) != len(names):
        raise EdgedetError(f"{path} has nc: {count} but {len(names)} names. Make them agree.")
    splits = {
        split_name(key): _paths(data, key, path)
        for key in ("train", "validation", "valid", "val", "test")
        if _paths(data, key, path)
    }
    return Settings(path, names, "".join(_paths(data, "path", path)), splits, "kpt_shape" in data)


def _paths(data: dict[str, Any], key: str, path: Path) -> list[str]:
    value = data.get(key, [])
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) and "\0" not in item for item in values):
        raise EdgedetError(f'In {path}, "{key}" must be a path or a list of paths. Correct it.')
    return [item.strip() for item in values if item not in _NULLS]


def _names(value: Any, path: Path) -> dict[int, str]:
    if isinstance(value, str):
        if "," in value or value.endswith((".txt", ".names")) or re.match(r"\d+:", value):
            raise EdgedetError(f'In {path}, "names" must be a list, as in names: [cat, dog].')
        value = [value]
    items = list(value.items() if isinstance(value, dict) else enumerate(value))
    try:
        if not all(isinstance(name, (str, int)) for _, name in items):
            raise ValueError("each name must be plain text")
        if not all(str(key).isdecimal() and int(key) < MAX_CLASSES for key, _ in items):
            raise ValueError("the names must be numbered from 0, as in 0: cat")
        if not items:
            raise ValueError("there are no class names")
        return dict(sorted((int(key), class_name(name)) for key, name in items))
    except ValueError as problem:
        raise EdgedetError(f"In {path}, {problem}. Correct the list of names.") from None
