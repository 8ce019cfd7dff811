"""COCO: one JSON file for each split."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from edgedet.data.annotations import (
    Annotations,
    bounding_box,
    broken,
    coordinate,
    flag,
    number,
    stated_size,
)
from edgedet.data.classes import class_name
from edgedet.data.folders import MAX_PATH_NAMES, UNNAMED, Tree, path_parts, read_start
from edgedet.data.layout import Part
from edgedet.data.leftovers import OTHER_TASKS, describe
from edgedet.errors import EdgedetError
from edgedet.files import require_file

# Opening every image of a larger split takes minutes on a cold disk. `Sample.read` checks those.
MAX_CHECKED_IMAGES = 10_000

_PROBES = 50  # The file names by which the folder of the images is found.

_COCO_START = re.compile(rb'[^\[{]*\{.*?"(images|annotations)"\s*:\s*\[\s*[\]{]', re.DOTALL)
# A damaged file under one of the usual names must be reported, not passed over.
_USUAL_NAME = re.compile(r"(instances_)?(train|val|valid|test)\d*|_annotations\.coco", re.I)


def find_coco(tree: Tree, file: Path | None) -> list[Part]:
    """Return `file`, or if that is None, the COCO files in the tree."""
    if file:
        files = [] if _is_foreign(file) else [file]
    else:
        files = [path for folder in tree.folders() for path in _coco_files(tree, folder)]
        # A real file outranks one that only has a usual name, such as results/val.json.
        sound = {tree.split_of(path) for path in files if _starts_as_coco(path)}
        files = [p for p in files if tree.split_of(p) not in sound or _is_like_labels(p)]
    return [Part(path, partial(_read, tree, path), partial(_size, path)) for path in files]


def _coco_files(tree: Tree, folder: Path) -> list[Path]:
    files = [
        path
        for path in tree.files(folder, ".json")
        if not path.name.startswith(OTHER_TASKS)
        and (_USUAL_NAME.fullmatch(path.stem) or _starts_as_coco(path))
        and path.is_file()
        and not _is_foreign(path)
    ]
    # COCO's own download has keypoint files beside the instances of a split.
    boxes = {tree.split_of(path) for path in files if path.name.startswith("instances_")}
    return [p for p in files if p.name.startswith("instances_") or tree.split_of(p) not in boxes]


def _starts_as_coco(path: Path) -> bool:
    return bool(_COCO_START.match(read_start(path, 1 << 20)))


def _is_like_labels(path: Path) -> bool:
    return _starts_as_coco(path) or path.name.startswith(("instances_", "_annotations"))


def _is_foreign(path: Path) -> bool:
    """Return whether the file is another tool's JSON, such as LabelMe's."""
    kind = describe(str(path))
    return bool(kind and kind.advice) and not _starts_as_coco(path)


def _size(path: Path) -> int:
    return path.read_bytes().count(b'"file_name"')


def _read(tree: Tree, path: Path) -> Annotations:
    return _CocoFile(tree, path).read()


class _CocoFile:
    """Reads one annotation file, and finds the folder of its images."""

    def __init__(self, tree: Tree, path: Path) -> None:
        self.tree, self.path, self.found = tree, path, Annotations()
        self._folder = cache(partial(_find_folder, tree))
        self.names: dict[int | str, str] = {}
        self.images: dict[int | str, int | None] = {}
        self.box_ids: set[int | str] = set()
        self.repeated_ids: list[int | str] = []
        self.used_ids: set[int | str] = set()
        try:
            self.data = json.loads(require_file(path, "annotation file").read_bytes())
        except (ValueError, RecursionError) as problem:
            raise EdgedetError(
                f"{path} is not valid JSON ({problem}).\nCorrect it, or export the labels again."
            ) from None
        for key in ("images", "annotations", "categories"):
            if not isinstance(self.data, dict) or not isinstance(self.data.get(key), list):
                raise EdgedetError(
                    f'{path} has no "{key}" list. Export the labels as COCO object detection.'
                )

    def read(self) -> Annotations:
        self.found.files.add(str(self.path))
        self._each("categories", self._category)
        self.folder, self.dropped_parts = self._image_folder()
        self._each("images", self._image)
        self._each("annotations", self._annotation)
        self._declare_categories()
        if self.repeated_ids:
            self.found.notes.append(
                f"{len(self.repeated_ids)} annotations in {self.path} have a duplicate id, such as "
                f"{self.repeated_ids[0]!r}. All of them are kept."
            )
        return self.found

    def _each(self, key: str, read: Callable[[dict[str, Any], str], None]) -> None:
        prefix = f"{self.path}, {key}"
        for index, entry in enumerate(self.data[key]):
            where = f"{prefix}[{index}]"
            if not isinstance(entry, dict):
                raise broken(where, f"expected an object, not {entry!r:.40}")
            try:
                read(entry, where)
            except (KeyError, ValueError) as problem:
                where += f" (id {entry['id']!r:.40})" if "id" in entry else ""
                missing = isinstance(problem, KeyError)
                raise broken(where, f"{problem} is missing" if missing else problem) from None

    def _category(self, entry: dict[str, Any], where: str) -> None:
        name = class_name(entry["name"])
        if self.names.setdefault(_id(entry["id"]), name) != name:
            raise ValueError("another category has the same id")

    def _image(self, entry: dict[str, Any], where: str) -> None:
        image_id, parts = _id(entry["id"]), _file_parts(entry)
        if image_id in self.images:
            raise ValueError("another image has the same id")
        if not parts:
            raise ValueError('"file_name" must name the image file')
        size = stated_size(entry.get("height"), entry.get("width"))
        if path := self._locate(self.folder, self.dropped_parts, parts):
            check = len(self.data["images"]) <= MAX_CHECKED_IMAGES
            self.images[image_id] = self.found.add_image(path, size, image_id, check=check)
        else:
            self.images[image_id] = None
            self.found.skipped["images that are missing"].append("/".join(parts))

    def _annotation(self, entry: dict[str, Any], where: str) -> None:
        image_id, category = _id(entry["image_id"]), _id(entry["category_id"])
        if category not in self.names:
            raise ValueError(f'category_id {category!r:.40} is not among the "categories"')
        if image_id not in self.images:
            raise ValueError(f'image_id {image_id!r:.40} is not among the "images"')
        if entry.get("id") is not None:
            if (box_id := _id(entry["id"])) in self.box_ids:
                self.repeated_ids.append(box_id)
            self.box_ids.add(box_id)
        self.used_ids.add(category)
        box, area = _box(entry), max(number(entry.get("area") or 0, "area"), 0)
        crowd = flag(entry.get("iscrowd"), "iscrowd")
        ignore = flag(entry.get("ignore"), "ignore")
        if box is None:
            self.found.skipped["annotations with no box"].append(where)
        elif (image := self.images[image_id]) is not None:
            name = self.names[category]
            self.found.add_box(image, name, box, where, area=area, crowd=crowd, ignore=ignore)

    def _declare_categories(self) -> None:
        entries = self.data["categories"]
        parents = {str(e.get("supercategory")) for e in entries}

        def numbers_first(entry: dict[str, Any]) -> tuple[bool, int | str]:
            category = _id(entry["id"])
            return isinstance(category, str), category

        for entry in sorted(entries, key=numbers_first):
            category = _id(entry["id"])
            name = self.names[category]
            # Roboflow lists the project itself as the parent of the real categories.
            project = entry.get("supercategory") == "none" and name in parents
            if category in self.used_ids or not project:
                if name in self.found.categories:
                    self.found.notes.append(f"The categories called {name!r} count as one class.")
                self.found.categories.setdefault(name, category)

    def _locate(self, folder: str, dropped: int, parts: list[str]) -> str | None:
        if below := parts[dropped:-1]:
            folder = str(self._folder(folder, *below))
        return self.tree.find(folder, parts[-1])

    def _image_folder(self) -> tuple[str, int]:
        """Return the folder that file names start from, and how many leading parts to drop."""
        stride = len(self.data["images"]) // _PROBES + 1
        entries = self.data["images"][::stride]
        probes = [parts for e in entries if isinstance(e, dict) and (parts := _file_parts(e))]
        depth = min(max(map(len, probes), default=0), MAX_PATH_NAMES)
        best, most = (str(self.path.parent), 0), 0
        for folders in self._candidate_folders():
            for dropped, folder in product(range(depth), folders):
                hits = sum(bool(self._locate(folder, dropped, parts)) for parts in probes)
                if hits > most:
                    best, most = (folder, dropped), hits
                if most == len(probes):
                    break
            if most:
                self._refuse_rivals(best, folders, probes)
                break
        return best

    def _refuse_rivals(
        self, best: tuple[str, int], folders: list[str], probes: list[list[str]]
    ) -> None:
        """Splits often reuse file names, and a file that names no split could be of either."""
        split = self.tree.split_of
        chosen, dropped = Path(best[0]), best[1]
        if not chosen.is_relative_to(self.tree.root):
            return
        if split(chosen) in (UNNAMED, split(self.path)):
            return
        for folder in folders:
            rival = split(Path(folder)) != split(chosen)
            if rival and all(self._locate(folder, dropped, parts) for parts in probes):
                raise EdgedetError(
                    f"Both {chosen} and {folder} have the images that {self.path} names.\n"
                    "Name the file after its split, as in val.json, or put it beside its images."
                )

    def _candidate_folders(self) -> Iterator[list[str]]:
        """Yield groups of folders to search in turn: the nearest first, other splits' last."""
        tree, home, split = self.tree, self.path.parent, self.tree.split_of(self.path)

        def rank(folder: Path) -> tuple[bool, ...]:
            name = folder.name.lower()
            namesake = bool(re.search(rf"(^|_){re.escape(name)}($|_)", self.path.stem.lower()))
            # A folder of masks has the same file names, so one called images comes before it.
            return tree.split_of(folder) != split, "image" not in name, not namesake

        ranked: dict[Path, None] = {}
        for top in tree.up_to_root(home):
            group = sorted((f for f in tree.folders(top) if f not in ranked), key=rank)
            ranked |= dict.fromkeys(group)
            yield [str(folder) for folder in group if tree.split_of(folder) in (split, UNNAMED)]
        beside = [tree.root.parent / name for name in ("", f"images/{split}", split, "images")]
        yield [*map(str, beside), tree.root.anchor]
        if not any(tree.has_images(f) and tree.split_of(f) == split != UNNAMED for f in ranked):
            yield list(map(str, ranked))


def _find_folder(tree: Tree, *names: str) -> Path:
    path = Path(os.path.normpath(os.path.join(*names)))
    return tree.locate(path) or path


def _id(value: object) -> int | str:
    """Return an id in one form, so that 7, 7.0 and "7" are the same."""
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) else value
    raise ValueError(f"an id cannot be {value!r:.40}")


def _file_parts(image: dict[str, Any]) -> list[str]:
    name = image.get("file_name") or image.get("coco_url")  # LVIS has only the address.
    return path_parts(name) if isinstance(name, str) else []


def _box(entry: dict[str, Any]) -> list[float] | None:
    box, outline = entry.get("bbox"), entry.get("segmentation")
    if not box and not outline:
        return None
    if not box and isinstance(outline, list):
        polygons = outline if all(isinstance(part, list) for part in outline) else [outline]
        points = [coordinate(value, "a polygon's point") for part in polygons for value in part]
        if len(points) >= 4 and len(points) % 2 == 0:
            return list(bounding_box(points))
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError(f"bbox must be [x, y, width, height], not {box!r:.60}")
    return [coordinate(value, "each value of bbox") for value in box]
