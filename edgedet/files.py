"""Checks on the files that a command reads, and the one rule for those that it writes.

Nothing is lost but an earlier result of the same kind, replaced by a complete new one. A command
calls `require_output` before its work, and writes through `atomic_write`. Both take one of the
kinds in `output_kinds`.
"""

from __future__ import annotations

import errno
import filecmp
import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from edgedet.errors import EdgedetError
from edgedet.output_kinds import Kind

PathLike: TypeAlias = "str | os.PathLike[str]"

log = logging.getLogger(__name__)

_ADDRESS = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")  # A `Path` keeps one of the two slashes.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TORCH_WRITE_FAILED = re.compile("PytorchStreamWriter failed|unexpected pos")

_unfinished: set[Path] = set()  # The temporary files of the `atomic_write` blocks now open.


class WriteError(EdgedetError, OSError):
    """A file could not be written, most often because the disk is full."""

    @classmethod
    def of(cls, path: PathLike, reason: str | None) -> WriteError:
        return cls(f"Cannot write {path}: {reason}. Free some space, or choose another place.")


def require_file(path: PathLike, what: str) -> Path:
    """Return `path` if it is a file with content. `what` names its role, as in "checkpoint"."""
    file = Path(path)
    if file.is_dir():
        raise EdgedetError(f"{file} is a folder. Give the {what} file itself.")
    if _ADDRESS.match(os.fspath(path)) and not os.path.exists(path):  # It may hold a password.
        raise EdgedetError(f"The {what} cannot be read from an address. Download it first.")
    if not file.exists():
        raise EdgedetError(f"The {what} {file} does not exist. Check the path.")
    if file.stat().st_size == 0:
        raise EdgedetError(f"The {what} {file} is empty. Copy or make it again.")
    return file


def require_output(output: PathLike, inputs: Iterable[PathLike | None], kind: Kind) -> Path:
    """Return `output` if a result of `kind` may be written there. Call it before the work.

    It must be a file name in a place that can be written, and none of `inputs` under any name.
    A file that is already there must be empty, or an earlier result of the same kind.

    Args:
        inputs: The files that the command reads. None is one that was not given.
        kind: One of those in `output_kinds`.

    Raises:
        EdgedetError: Says which condition fails.
    """
    require_outputs([(output, kind)], inputs)
    return Path(output)


def require_outputs(
    outputs: Iterable[tuple[PathLike | None, Kind]], inputs: Iterable[PathLike | None] = ()
) -> None:
    """`require_output` for each (path, kind) of a command, which must also name different files.

    A path of None is an output that was not asked for, or an input that was not given.
    """
    input_ids = {_identity(path) for path in inputs if path is not None} - {None}
    named: set[str] = set()
    for output, kind in outputs:
        if output is None:
            continue
        file = local_path(output)
        if file.is_dir() or os.fspath(output).endswith(("/", os.sep)):
            raise EdgedetError(f"The output {file} is a folder. Give a file name.")
        if _identity(file) in input_ids:
            raise EdgedetError(f"The output {file} is also an input. Choose another name.")
        if is_stream(file):
            continue
        target = os.path.realpath(file)
        if os.path.normcase(target) in named:
            raise EdgedetError(f"{file} is named for two outputs. Choose another name.")
        named.add(os.path.normcase(target))
        _require_writable(file, Path(target).parent)
        if _has_content(file) and not kind.recognises(file):
            raise EdgedetError(
                f"{file} exists, and is not {kind.name} that edgedet wrote.\n"
                "Choose another name for the output, or move or delete that file."
            )


def require_folder(output: PathLike) -> Path:
    """Return `output` if it is a folder that files can be written in, or can be made one."""
    folder = local_path(output)
    _require_writable(folder, folder.absolute())
    return folder


def local_path(output: PathLike) -> Path:
    """Return `output` as a path, unless it is an address, whose secrets would name folders."""
    if _ADDRESS.match(os.fspath(output)):
        raise EdgedetError("Cannot write to an address. Give a path on this machine as the output.")
    return Path(output)


def _require_writable(output: Path, folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise EdgedetError(
            f"Cannot write {output}: {nearest} is not a folder. Choose another name."
        )
    for path in (nearest, output):
        if path.exists() and not os.access(path, os.W_OK):
            raise EdgedetError(f"Cannot write {output}: {path} is read-only. Choose another name.")


def _identity(path: PathLike) -> tuple[int, int] | None:
    """Return what all names of one file share, or None if `path` names no file."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None


def _has_content(file: Path) -> bool:
    return file.is_file() and file.stat().st_size > 0


def is_stream(path: PathLike) -> bool:
    """Whether `path` is stdout, a device or a pipe, which is written to and never replaced."""
    special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return special or os.fspath(path) == "/dev/stdout"


def is_temporary(path: PathLike) -> bool:
    """Whether an open `atomic_write` gave out `path`, and so will rename or delete it."""
    return Path(path) in _unfinished


@contextmanager
def atomic_write(
    path: PathLike, kind: Kind | None = None, *, earlier: list[Path] | None = None
) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` when the block ends without an error.

    The temporary name keeps the suffix, for writers that choose a format by it. It may be given
    to a function that itself writes atomically.

    Args:
        kind: What is written. The file gets that kind's mark, and `publish` decides what becomes
            of an earlier one. Leave it out only for edgedet's cache, scratch and work folders.
        earlier: As in `publish`.

    Raises:
        WriteError: If the disk is full.
    """
    if is_stream(path) or is_temporary(path):
        yield Path(path)
        return
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.stem[:50]}.{os.urandom(4).hex()}.tmp{target.suffix}")
    _unfinished.add(temporary)
    try:
        with explain_full_disk(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            if kind and kind.add_mark:
                kind.add_mark(temporary)
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            publish(temporary, target, kind, earlier=earlier)
    finally:
        _unfinished.discard(temporary)
        temporary.unlink(missing_ok=True)


def remove_temporaries(target: Path) -> None:
    """Delete what a killed `atomic_write` of `target` left. No other process may be writing it."""
    stem, suffix = glob.escape(target.stem[:50]), glob.escape(target.suffix)
    for temporary in target.parent.glob(f".{stem}.{'[0-9a-f]' * 8}.tmp{suffix}"):
        temporary.unlink()


def publish(
    new: Path,
    target: Path,
    kind: Kind | None,
    *,
    complete: bool = True,
    earlier: list[Path] | None = None,
) -> None:
    """Rename the finished file `new` to `target`. This is the only place where a file is replaced.

    A file at `target` is lost only if it is an earlier result of `kind` that can be made again
    and `new` is `complete`, or if the two are the same. Otherwise it becomes NAME.previous.EXT.

    Args:
        kind: What `new` is, or None for one of edgedet's own scratch files.
        complete: False if the run that wrote `new` was cut short.
        earlier: For a run of many files, which does not know yet whether it will be complete.
            A file that `new` would replace is renamed too, and its new name is added to this
            list, for the run to delete when it is.
    """
    if _has_content(target) and (kind or not complete):
        replaceable = complete and kind is not None and _replaceable(target, kind)
        replace_now = replaceable and earlier is None
        if not replace_now and not filecmp.cmp(new, target, shallow=False):
            kept = target.replace(unused_name(target, "previous"))
            if replaceable and earlier is not None:
                earlier.append(kept)
            else:
                log.warning("The earlier %s is now %s.", target, kept.name)
    new.replace(target)


def _replaceable(file: Path, kind: Kind) -> bool:
    return kind.recognises(file) and not (kind.irreplaceable and kind.irreplaceable(file))


def unused_name(path: Path, tag: str) -> Path:
    """Return NAME.TAG.EXT, or the first of NAME.TAG-2.EXT and so on that does not exist."""
    stem = os.fsdecode(os.fsencode(path.stem)[:220])  # A name may have 255 bytes.
    candidate = path.with_name(f"{stem}.{tag}{path.suffix}")
    number = 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{stem}.{tag}-{number}{path.suffix}")
    return candidate


@contextmanager
def explain_full_disk(path: PathLike) -> Iterator[None]:
    """Turn a library's failure to write `path` for lack of room into a `WriteError`."""
    try:
        yield
    except WriteError:
        raise
    except (OSError, RuntimeError) as error:
        # PyTorch answers a failed write with a RuntimeError of its own.
        for cause in (error, error.__context__):
            if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
                raise WriteError.of(path, cause.strerror) from None
        if _TORCH_WRITE_FAILED.search(str(error)):
            raise WriteError.of(path, "the disk took only a part of it") from None
        raise


def cache_root() -> Path:
    """Return the user's cache for edgedet, which may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "edgedet"


def cache_dir(name: str) -> Path:
    """Return the per-user folder `name`, for files that edgedet can make again."""
    folder = cache_root() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def model_label(checkpoint: PathLike) -> str:
    """Name what is made from a checkpoint. Every run has a best.pth, so that takes its folder."""
    file = Path(os.path.abspath(checkpoint))
    generic = file.stem in ("best", "last", "latest") or file.stem.startswith(("epoch_", "iter_"))
    return f"{file.parent.name}-{file.stem}" if generic else file.stem
