"""Chooses the files that a run writes, and checks them before any work is done."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from edgedet.errors import EdgedetError
from edgedet.files import PathLike, local_path, require_outputs
from edgedet.media.images import writable_format
from edgedet.media.inputs import Input, input_files
from edgedet.media.writer import FORMATS
from edgedet.output_kinds import ANNOTATED_IMAGE, ANNOTATED_VIDEO, DETECTIONS, EVENTS, Kind


def plan_outputs(
    output: PathLike | None,
    json_path: PathLike | None,
    inputs: Sequence[Input],
    model: PathLike,
    events_path: PathLike | None = None,
) -> dict[str, Path]:
    """Return each input's annotated file, by its name.

    Args:
        output: A video, an image or a folder. With None, the result is empty.
        json_path: The file for JSON lines, which is only checked. "-" is stdout.
        inputs, model: What the run reads, and so must not write over.
        events_path: The file for events, like `json_path`.

    Raises:
        EdgedetError: If an output cannot hold these inputs, or writing it would lose a file.
    """
    targets = {} if output is None else _annotated_files(output, inputs)
    written: list[tuple[PathLike | None, Kind]] = [
        (file, ANNOTATED_VIDEO if file.suffix.lower() in FORMATS else ANNOTATED_IMAGE)
        for file in dict.fromkeys(targets.values())
    ]
    if json_path != "-":
        written.append((json_path, DETECTIONS))
    if events_path != "-":
        written.append((events_path, EVENTS))
    elif json_path == "-":
        raise EdgedetError("The boxes and the events cannot both go to stdout. Give one a file.")
    require_outputs(written, [os.fspath(model), *input_files(inputs)])
    return targets


def _annotated_files(output: PathLike, inputs: Sequence[Input]) -> dict[str, Path]:
    path = local_path(output)
    suffix, stills = path.suffix.lower(), all(item.kind == "image" for item in inputs)
    if path.is_dir() or os.fspath(output).endswith(("/", os.sep)) or not suffix:
        if os.fspath(output) == "-" or (path.exists() and not path.is_dir()):
            raise EdgedetError(f"The output {path} is not a folder. Name a .mp4, .jpg or folder.")
        distinct = {item.name: item for item in inputs}  # An image may be named twice.
        names = _numbered(map(_file_name, distinct.values()))
        return {source: path / name for source, name in zip(distinct, names, strict=True)}
    if suffix in FORMATS:
        if len(inputs) > 1 and not stills:
            raise EdgedetError(f"{path} can hold only one source. Give a folder as the output.")
    elif not writable_format(suffix):
        raise EdgedetError(
            f"Cannot write {suffix} files. End the output with {', '.join(FORMATS)}, .jpg or .png, "
            "or with / for a folder."
        )
    elif len(inputs) > 1 or not stills:
        raise EdgedetError(
            f"{path} can hold only one image. Give a .mp4 or a folder as the output."
        )
    return dict.fromkeys((item.name for item in inputs), path)


def _file_name(item: Input) -> tuple[str, str]:
    """Return the stem and suffix of a source's file. `item.name` holds no secret."""
    if os.path.isfile(item.address):
        stem, suffix = os.path.splitext(os.path.basename(item.address))
    else:
        stem, suffix = re.sub(r"\W+", "-", item.name)[:60].strip("-"), ""
    if item.kind != "image":
        suffix = ".mp4"
    elif suffix.lower() not in (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"):
        suffix = ".png"
    return stem, suffix


def _numbered(names: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Join each stem and suffix, with -2, -3 and so on where a name is taken in any letter case."""
    taken: set[str] = set()
    tries = Counter[str]()  # So that many files of one name do not each count up from 1.
    for stem, suffix in names:
        name = stem + suffix
        plain = name.casefold()
        while name.casefold() in taken:
            tries[plain] += 1
            name = f"{stem}-{tries[plain] + 1}{suffix}"
        taken.add(name.casefold())
        yield name
