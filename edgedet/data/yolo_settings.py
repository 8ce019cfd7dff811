"""What describes a YOLO dataset: `data.yaml`, Darknet's `obj.data`, or a list of names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from edgedet.data.annotations import MAX_CLASSES
from edgedet.data.classes import class_name
from edgedet.data.folders import (
    UNNAMED,
    Tree,
    path_candidates,
    read_lines,
    read_start,
    read_text,
    split_name,
)
from edgedet.errors import EdgedetError

_NAME_LISTS = ("classes.txt", ".names", "_darknet.labels", "labels.txt", "labelmap.txt")
_YAML = (".yaml", ".yml")
_DARKNET = (".data",)
_NULLS = ("", "~", "null", "Null", "NULL", "None")


@dataclass(frozen=True)
class YoloSettings:
    """What one file says of a dataset."""

    file: Path
    names: dict[int, str] | None = None
    base: str = ""  # The `path` key.
    splits: dict[str, list[str]] = field(default_factory=dict)  # Folders or lists of images.
    keypoints: bool | None = None  # Whether boxes are followed by keypoints, if the file says.

    @property
    def darknet(self) -> bool:
        return self.file.suffix.lower() in _DARKNET


class SettingsFinder:
    """The settings in a tree. Each describes the labels below it."""

    def __init__(self, tree: Tree, given: Path | None) -> None:
        self.tree, self.given = tree, given
        self._in, self._nearest = cache(self._read_folder), cache(self._find_nearest)
        # The folder of one split, or of its images, may be given, with the settings beside it.
        inner = tree.split_of(tree.root) != UNNAMED or tree.root.name.lower() == "images"
        self._outer = tree.root.parents[:2] if inner else ()

    def _find_nearest(self, suffixes: tuple[str, ...]) -> list[YoloSettings]:
        """Return the given file, or else those with `suffixes` that are nearest to the root."""
        if self.given and self.given.suffix.lower() in _DARKNET:
            if suffixes == _DARKNET:
                return [_read_darknet(self.tree, self.given)]
            if suffixes == _YAML:
                return []
        elif self.given:
            return [_read_yaml(self.given)]
        for _, level in groupby(self.tree.folders(), key=lambda folder: len(folder.parts)):
            if found := list(filter(None, (self._in(folder, suffixes) for folder in level))):
                return found
        return []

    def with_splits(self) -> list[YoloSettings]:
        """Return the nearest settings that state splits: YAML files, or else Darknet's."""
        for suffixes in (_YAML, _DARKNET):
            if found := [settings for settings in self._nearest(suffixes) if settings.splits]:
                return found
        return []

    def _describing(self, folders: Iterable[Path]) -> list[YoloSettings]:
        """Return the YAML file, or else the list of names, of each folder that has one."""
        found = (self._in(folder, _YAML) or self._in(folder, _NAME_LISTS) for folder in folders)
        return list(filter(None, found))

    def above(self, folder: Path) -> list[YoloSettings]:
        """Return the settings in `folder` and in those that hold it, the outermost first."""
        return self._describing(reversed(self.tree.up_to_root(folder)))

    def for_labels(
        self, folder: Path, stated: YoloSettings | None, labelled: set[Path]
    ) -> YoloSettings:
        """Return what names the classes of the labels in `folder`.

        Args:
            stated: The settings whose splits led to the folder, if any.
            labelled: All folders of labelled images in the tree.
        """
        above = self.above(folder)
        outermost_yaml = next((s for s in above if s.file.suffix.lower() in _YAML), None)
        main = stated if stated and stated.names else outermost_yaml
        if main:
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
        others = self._nearest(_YAML) or self._nearest(_NAME_LISTS)
        others = others or self._describing(self._outer)[:1]
        if not others:
            return YoloSettings(folder)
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

    def _read_folder(self, folder: Path, suffixes: tuple[str, ...]) -> YoloSettings | None:
        files = self.tree.files(folder, *suffixes)
        if suffixes == _NAME_LISTS:
            lists = [path for path in files if is_name_list(path.name)]
            if not lists:
                return None
            return YoloSettings(lists[0], _read_name_list(lists[0]))
        if suffixes == _DARKNET:
            path = _only_one(list(filter(_is_darknet, files)), usual="obj")
            return _read_darknet(self.tree, path) if path else None
        if self.given and folder == self.given.parent:
            return next(iter(self._nearest(_YAML)), None)
        path = _only_one(list(filter(_is_settings, files)), usual="data")
        return _read_yaml(path) if path else None


def _only_one(files: list[Path], usual: str) -> Path | None:
    """Return the one file that describes a folder. One with the `usual` stem outranks others."""
    files = [path for path in files if path.stem.lower() == usual] or files
    if len(files) > 1:
        raise EdgedetError(f"Both {files[0]} and {files[1]} describe a dataset. Give one.")
    return files[0] if files else None


def is_name_list(name: str) -> bool:
    return name.lower() in _NAME_LISTS or name.lower().endswith(".names")


def _read_name_list(path: Path) -> dict[int, str]:
    return _names(read_text(path).rstrip().split("\n"), path)


def _is_darknet(path: Path) -> bool:
    return bool(re.search(rb"(?im)^[^\w#;]*(train|valid)[ \t]*=", read_start(path, 4096)))


def _read_darknet(tree: Tree, path: Path) -> YoloSettings:
    """Read `key = value` lines. Where the list of names is missing, the nearest other serves."""
    options = {}
    for line in read_lines(path):
        key, _, value = re.sub(r"\s[#;].*", "", line).partition("=")
        options[key.strip().lower()] = value.strip().strip("\"'")
    keys = ("train", "val", "valid", "test")
    splits = {split_name(key): [options[key]] for key in keys if options.get(key)}
    names = None
    if options.get("names"):
        bases = [path.parent, path.parent.parent, tree.root]
        if file := tree.locate_first(path_candidates(options["names"], bases)):
            names = _read_name_list(file)
            count = options.get("classes")
            if count and count != str(len(names)):
                raise EdgedetError(
                    f"{path} has classes = {count:.20}, but {file} has {len(names)} names. "
                    "Make them agree."
                )
    return YoloSettings(path, names, splits=splits)


def _is_settings(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.stem.lower() in ("data", "dataset"):
        return True
    return bool(re.search(rb"(?m)^(\xef\xbb\xbf)?names *:", path.read_bytes()))


def _read_yaml(path: Path) -> YoloSettings:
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
    keypoints = None
    if "kpt_shape" in data or data.get("task") == "pose":
        keypoints = True
    elif data.get("task") in ("segment", "obb"):
        keypoints = False
    return YoloSettings(path, names, "".join(_paths(data, "path", path)), splits, keypoints)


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
