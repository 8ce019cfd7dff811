"""PASCAL VOC: one XML file for each image."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from xml.etree import ElementTree

from edgedet.data.annotations import Annotations, broken, coordinate, flag, stated_size
from edgedet.data.classes import class_name
from edgedet.data.folders import (
    UNNAMED,
    Tree,
    fold,
    is_image,
    path_parts,
    read_lines,
    read_start,
    split_name,
)
from edgedet.data.layout import Part
from edgedet.data.leftovers import VOC_START
from edgedet.errors import EdgedetError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_LIST = re.compile(r"trainval|train|val|valid|validation|test", re.I)


def find_voc(tree: Tree, file: Path | None) -> list[Part]:
    """Return the splits that lists such as those in `ImageSets` state, or else the folders."""
    parts = []
    listed: dict[tuple[Path, ...], list[Path]] = defaultdict(list)  # XML files, by their lists.
    lists_in = cache(partial(_lists, tree))
    for folder in tree.folders():
        files = tree.files(folder, ".xml")
        if not any(re.search(VOC_START, read_start(path, 4096)) for path in files):
            continue
        homes = tree.up_to_root(folder)
        if folder == tree.root:  # Annotations/ itself was given, with ImageSets/ beside it.
            homes.append(folder.parent)
        if lists := next(filter(None, map(lists_in, homes)), None):
            listed[lists] += files
        else:
            parts.append(Part(folder, partial(_read, tree, files, None), files.__len__))
    for lists, files in listed.items():
        named: set[Path] = set()
        for path in lists:
            entries, missing = _entries(path, files)
            named.update(entries)
            read = partial(_read, tree, entries, missing)
            parts.append(Part(path, read, entries.__len__, split_name(path.stem)))
        if not any(path.stem.lower().startswith("train") for path in lists):
            rest = [path for path in files if path not in named]
            parts.append(
                Part(files[0].parent, partial(_read, tree, rest, []), rest.__len__, UNNAMED)
            )
    return parts


def _lists(tree: Tree, folder: Path) -> tuple[Path, ...]:
    sets = tree.child(folder, "imagesets")
    place = (tree.child(sets, "main") or sets) if sets else folder
    return tuple(path for path in tree.files(place, ".txt") if _LIST.fullmatch(path.stem))


def _entries(listing: Path, files: list[Path]) -> tuple[list[Path], list[str]]:
    """Return the XML files that a list names, and the lines that name none.

    A line holds the end of a file's path, or its image's whole path on another computer.
    """
    by_stem = defaultdict(list)
    for path in files:
        by_stem[fold(path.stem)].append(path)
    folders = {fold(folder.name) for folder in {path.parent for path in files}}
    entries, missing = [], []
    for line in read_lines(listing):
        *above, name = map(fold, path_parts(line) or [line])
        stem = os.path.splitext(name)[0] if is_image(name) or name.endswith(".xml") else name
        found = by_stem.get(name) or by_stem.get(stem, [])
        # Narrow them by the line's folders, from the innermost, for as long as those match.
        for depth, folder in enumerate(reversed(above), 2):
            alike = [p for p in found if fold("".join(p.parts[-depth:][:1])) == folder]
            if not alike and (depth > 2 or folder not in folders):
                break
            found = alike
        if len(found) > 1:
            own = [p for p in found if split_name(*p.parts[-3:-1]) == split_name(listing.stem)]
            found = [p for p in own or found if p.stem in line] or own or found
        if len(found) > 1:
            raise EdgedetError(
                f"{line!r:.100} in {listing} could be {found[0]} or {found[1]}.\n"
                "Put its folder before it, as in cam1/0001."
            )
        entries += found
        if not found:
            missing.append(f"{line} in {listing}")
    return list(dict.fromkeys(entries)), missing


def _read(tree: Tree, files: list[Path], missing: list[str] | None) -> Annotations:
    """Read a list's `files`, or a whole folder's if `missing` is None."""
    found = Annotations()
    places = {folder: tree.image_folders(folder) for folder in {path.parent for path in files}}
    for path in files:
        found.files.add(str(path))
        _read_file(tree, path, places[path.parent], found)
    if missing is None:
        folders = sorted({os.path.dirname(path) for path in found.paths})
        missing = [path for f in folders for path in tree.images(f) if path not in found.files]
        found.files.update(missing)
    if missing:
        found.skipped["images with no XML file"] += missing
    return found


def _read_file(tree: Tree, path: Path, folders: list[Path], found: Annotations) -> None:
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as problem:
        raise EdgedetError(
            f"{path} is not valid XML ({problem}).\nCorrect it, or save it again as UTF-8."
        ) from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # Without its namespace.
    if root.tag != "annotation":
        found.skipped["XML files that are not VOC annotations"].append(str(path))
        return
    # <filename> goes stale when files are renamed, so the XML file's own name comes first.
    stated = (path_parts(_text(root, "filename")) or [path.stem])[-1]
    stems = [path.stem, os.path.splitext(path.stem)[0] if is_image(path.stem) else path.stem]
    others = (os.path.splitext(stated)[0], stated)
    has_own_xml = any(tree.find(path.parent, f"{stem}.xml") for stem in others)
    if not has_own_xml:
        stems += others
    file = next(filter(None, (tree.find_image(folders, stem) for stem in stems)), None)
    if file is None:
        found.skipped["images that are missing"].append(f"that of {path}")
        return
    if file in found.files:
        found.skipped["XML files of an image that has another"].append(str(path))
        return
    if os.path.splitext(stated)[0] == path.stem:  # It tells a.jpg from a.png.
        file = tree.find(os.path.dirname(file), stated) or file
    # The challenge's own files count pixels from 1, and labelling tools from 0.
    origin = 1 if re.fullmatch(r"The VOC20\d\d Database", _text(root, "source/database")) else 0
    where = str(path)
    try:
        size = stated_size(_text(root, "size/height"), _text(root, "size/width"))
        if (image := found.add_image(file, size)) is None:
            return
        for count, item in enumerate(root.iter("object"), 1):
            where = f"{path}, object {count}"
            if not any(len(child) or child.tag in ("bndbox", *_CORNERS) for child in item):
                found.skipped["objects with no box"].append(where)
                continue
            name = class_name(_text(item, "name"))
            x1, y1, x2, y2 = _corners(item)
            box = (x1 - origin, y1 - origin, x2 - x1, y2 - y1)
            difficult = flag(_text(item, "difficult"), "<difficult>")
            found.categories[name] = None
            found.add_box(image, name, box, where, crowd=difficult)
    except ValueError as problem:
        raise broken(where, problem) from None


def _corners(item: ElementTree.Element) -> tuple[float, float, float, float]:
    if len(item.findall("bndbox")) != 1:
        raise ValueError("an <object> must have one <bndbox>")
    x1, y1, x2, y2 = (coordinate(_text(item, f"bndbox/{tag}"), f"<{tag}>") for tag in _CORNERS)
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)  # It may be drawn from any corner.


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
