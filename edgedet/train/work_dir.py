"""A run's folder: its checkpoints and log, and the lock that keeps other runs out."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout

from edgedet import __version__
from edgedet.analysis.log_reader import LOG_FORMAT
from edgedet.errors import EdgedetError
from edgedet.files import (
    PathLike,
    explain_full_disk,
    local_path,
    remove_temporaries,
    require_folder,
)


class WorkDir:
    """The paths of a run's files, and the writer of its log."""

    def __init__(self, path: PathLike) -> None:
        self.path = local_path(path)
        self.best = self.path / "best.pth"
        self.last = self.path / "last.pth"
        self.log = self.path / "log.json"
        self.curves = self.path / "curves.png"
        self.predictions = self.path / "predictions.jpg"
        self._files = (self.last, self.best, self.log, self.curves, self.predictions)

    def check(self, resume: bool) -> None:
        """Refuse a folder that holds a run, unless it is to be resumed and can be."""
        if self.path.is_file():
            raise EdgedetError(f"The work folder {self.path} is a file. Choose another --work-dir.")
        require_folder(self.path)
        used = [file.name for file in self._files if file.exists()]
        if used and not resume:
            raise EdgedetError(
                f"{self.path} already holds a run ({used[0]}).\n"
                "Add --resume to continue it, or choose another --work-dir."
            )
        if used and not self.last.exists():  # A run writes last.pth before anything else.
            raise EdgedetError(
                f"{self.path} has no last.pth to resume from. Choose another --work-dir."
            )

    @contextmanager
    def locked(self, resume: bool) -> Iterator[None]:
        """Check and make the folder, and keep other runs out of it."""
        self.check(resume)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise EdgedetError(
                f"Another run is training in {self.path}. Choose another --work-dir."
            ) from None
        with lock:
            self.check(resume)
            for file in self._files:
                remove_temporaries(file)
            yield

    def start_log(self, size: int) -> None:
        """Cut the log back to the `size` that it had at the checkpoint that the run starts from."""
        if self.log.exists():
            last_line_end = self.log.read_bytes()[:size].rfind(b"\n")
            os.truncate(self.log, last_line_end + 1)
        if not self.log_size():
            self.append({"format": LOG_FORMAT, "edgedet": __version__})

    def append(self, row: dict[str, Any]) -> None:
        with explain_full_disk(self.log), self.log.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(row) + "\n")

    def log_size(self) -> int:
        return self.log.stat().st_size if self.log.exists() else 0
