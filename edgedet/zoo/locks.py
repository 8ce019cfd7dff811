"""Lets one process at a time make a file that several may want."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def making(file: Path) -> Iterator[None]:
    """Wait for the right to make `file`, which another may have made by then.

    The system frees the lock when its process ends, so a crash leaves nothing to clear up.

    Raises:
        OSError: The file's folder cannot be made or written in.
    """
    from filelock import FileLock, Timeout  # A file that is there needs neither import.

    from edgedet.terminal import console

    file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(file.with_name(f".{file.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        console.print(f"Waiting for another process, which is making {file}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
