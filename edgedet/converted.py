"""The cache of other tools' ONNX files in our form. Finding a file there imports nothing heavy."""

from __future__ import annotations

import hashlib
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from edgedet import __version__
from edgedet.errors import EdgedetError
from edgedet.files import PathLike, cache_dir
from edgedet.formats.foreign import is_foreign, read_description, weight_files
from edgedet.formats.model_file import read_spec

_CHUNK_BYTES = 1 << 20


def own_form(model: PathLike) -> Path:
    """Return `model` itself or, for another tool's ONNX file that describes itself, our copy.

    The copy is FP32, and is made and checked only once. It is found again by the file's content,
    so a file that is exported anew is converted anew.
    """
    file = Path(model)
    if not is_foreign(file):
        return file
    read_description(file)  # Refuses other tasks before any slow work.
    key = hashlib.sha256(repr((__version__, file.name)).encode())
    for part in (file, *weight_files(file)):
        with part.open("rb") as opened:
            while chunk := opened.read(_CHUNK_BYTES):
                key.update(chunk)
    name = Path(key.hexdigest()[:32], f"{file.stem[:100]}.onnx")
    with suppress(OSError):
        return _fetch(file, cache_dir("converted") / name)
    # Many deployed devices have a full or read-only disk.
    return _fetch(file, Path(_scratch().name) / name)


def _fetch(file: Path, target: Path) -> Path:
    with suppress(EdgedetError):
        read_spec(target)  # Which fails if the copy is missing or cut short.
        return target
    from edgedet.convert import write_converted

    write_converted(file, target)
    return target


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that lasts as long as this process."""
    return tempfile.TemporaryDirectory(prefix="edgedet-")
