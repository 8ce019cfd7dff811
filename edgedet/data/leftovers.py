"""The files in a dataset's folder that no reader took, and what they are."""

from __future__ import annotations

import mimetypes
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from edgedet.data.folders import Tree, is_image, read_start
from edgedet.output_kinds import CONTACT_SHEET

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
_OTHER_IMAGES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raw", ".dcm", ".exr", ".jxl")
_VIDEOS = (".mkv", ".m4v", ".wmv", ".asf", ".flv", ".ts", ".mts", ".dav", ".h264", ".h265", ".mjpg")
VOC_START = rb"<annotation[\s>]"
_SHEET_NAME = re.compile(r"(train|val)-\d+\.jpg")  # Spares opening every unused image.
_START_BYTES = 1 << 16
_NAMED_FILES = 3  # More in one folder are counted.
_NAMED_FOLDERS = 5
_CONVERT = "Convert it to COCO, VOC or YOLO."

# Suffix, a pattern in the file's start, what such a file is, and what to do if we cannot read it.
_ANNOTATIONS = (
    (".xml", VOC_START, "VOC annotations", ""),
    (".xml", rb"<annotations[\s>]", "CVAT's own XML", 'Export it from CVAT as "COCO 1.0".'),
    (".json", rb'"shapes"\s*:\s*\[', "LabelMe's JSON", "Convert it to COCO, as labelme2coco does."),
    (
        ".json",
        rb'"(rectanglelabels|completed_by|annotator)"',
        "Label Studio's own JSON",
        'Export it from Label Studio as "COCO" or "YOLO", with the images.',
    ),
    (".json", rb'"shape_attributes"|_via_', "VIA's own JSON", "Export it from VIA as COCO."),
    (".json", rb'"coordinates"\s*:\s*\{', "Create ML's JSON", _CONVERT),
    (".json", rb'"(images|annotations|licenses)"\s*:\s*\[', "COCO annotations", ""),
    (".json", rb'"(objects|box2d|bbox|boxes)"\s*:', "another tool's JSON", _CONVERT),
    (".csv", rb"(?i)x_?min|bbox|region_shape|\.(jpe?g|png)\W+\d", "a table of boxes", _CONVERT),
    (".txt", rb"\A\W*\d[\d.]*([ \t,]+[-\d.e]+){4}|\A\s*\Z", "YOLO labels", ""),
    (".txt", rb"(?i)\.(jpe?g|png) +\d+,\d", "a list of boxes", _CONVERT),
)
OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "stuff_")  # COCO's files without boxes.


class FileKind(NamedTuple):
    """What a file is, in the words of a message."""

    what: str
    advice: str = ""  # The step that makes it usable, if it holds labels that we cannot read.


def describe(path: str) -> FileKind | None:
    """Return what a file is, or None if it is no data."""
    name = os.path.basename(path).lower()
    suffix = os.path.splitext(name)[1]
    if is_image(name):
        if _SHEET_NAME.fullmatch(name) and _is_contact_sheet(path):
            return None
        return FileKind("images that no annotation or split names")
    media = mimetypes.types_map.get(suffix, "")
    if media.startswith("image/") or suffix in _OTHER_IMAGES:
        return FileKind("images in a format that edgedet does not read")
    if media.startswith("video/") or suffix in _VIDEOS:
        return FileKind("videos, as only images can be labelled")
    if suffix in _ARCHIVES:
        return FileKind("an archive", "Unpack it, and give the folder.")
    kinds = [kind for kind in _ANNOTATIONS if kind[0] == suffix]
    if not kinds or name.startswith(OTHER_TASKS):
        return None
    start = read_start(path, _START_BYTES)
    for _, pattern, what, advice in kinds:
        if re.search(pattern, start):
            return FileKind(what, advice)
    return None


def _is_contact_sheet(path: str) -> bool:
    """Whether `edgedet label` drew this picture, for people to look at."""
    return os.access(path, os.R_OK) and CONTACT_SHEET.recognises(Path(path))


def unused_files(tree: Tree, folders: Iterable[Path], seen: Iterable[str]) -> list[str]:
    """Return the files in `folders` that are not among `seen`, through any link to their folder."""
    by_folder = defaultdict(set)
    for path in seen:
        folder, _, name = path.rpartition(os.sep)
        by_folder[folder].add(name)
    taken: dict[str, set[str]] = defaultdict(set)
    for folder, names in by_folder.items():
        taken[os.path.realpath(folder)] |= names
    unused = []
    for place in folders:
        names = taken[os.path.realpath(place)]
        unused += [os.path.join(place, name) for name in tree.names(place) if name not in names]
    return unused


def leftover_notes(files: Iterable[str], reason: str) -> list[str]:
    """Return a line for each kind of data among `files`. `reason` is why annotations go unread."""
    kinds = defaultdict(list)
    for path in files:
        if kind := describe(path):
            what = kind.what
            if kind.advice:
                what += ", which edgedet does not read"
            elif not what.startswith(("images", "videos")):
                what += f", {reason}"
            kinds[what].append(path)
    return [f"Not used: {what}: {few_files(paths)}." for what, paths in kinds.items()]


def first_few(items: Sequence[str], limit: int) -> str:
    """List at most `limit` items and count the rest, as in "a, b and 3 more"."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def few_files(paths: list[str]) -> str:
    """Name files by their folders, as in "12 in a, b/x.json"."""
    folders = defaultdict(list)
    for path in paths:
        folders[os.path.dirname(path)].append(path)
    shown = [
        ", ".join(files) if len(files) <= _NAMED_FILES else f"{len(files):,} in {folder}"
        for folder, files in folders.items()
    ]
    rest = sum(map(len, list(folders.values())[_NAMED_FOLDERS:]))
    return ", ".join(shown[:_NAMED_FOLDERS]) + (f" and {rest:,} in other folders" if rest else "")
