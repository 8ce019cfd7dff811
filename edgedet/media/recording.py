"""An output file that grows for hours, and may be cut off at any moment."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path

from edgedet.files import PathLike, WriteError, is_stream, is_temporary, publish, unused_name
from edgedet.output_kinds import Kind

log = logging.getLogger(__name__)

_SYNC_S = 5  # The most that a power cut takes of what was written.


class Recording:
    """Writes NAME.partial.EXT, and renames it to NAME.EXT when finished.

    Unlike `atomic_write`, it keeps what a failed run wrote. A live recording has no natural end,
    so it takes its name with its first bytes. "-", a pipe or a device is written directly.

    Args:
        kind, earlier: As in `files.publish`, which decides what becomes of a file at `path`.
    """

    def __init__(
        self,
        path: PathLike,
        kind: Kind | None = None,
        *,
        live: bool = False,
        earlier: list[Path] | None = None,
    ) -> None:
        self.name = os.fspath(path)
        self.size = 0
        self._kind = kind
        self._live = live
        self._earlier = earlier
        self._synced = time.monotonic()
        self._target = Path(os.path.realpath(path))
        self._partial: Path | None = None
        self.direct = self.name == "-" or is_stream(path)
        try:
            if self.name in ("-", "/dev/stdout"):
                sys.stdout.flush()
                self._file = FileIO(os.dup(1), "w")
            elif self.direct or is_temporary(path):
                self._file = FileIO(path, "w")
            else:
                self._target.parent.mkdir(parents=True, exist_ok=True)
                # A restart after a power cut must not write over what the last run left.
                self._partial = unused_name(self._target, "partial")
                self._file = FileIO(self._partial, "x")
        except OSError as error:
            raise WriteError.of(self.name, error.strerror) from None
        self.closed = False

    def write(self, data: bytes) -> None:
        """Append all of `data` with no buffering, or, on a full disk, none of it."""
        try:
            if self._live and self._partial:
                self._publish(complete=False)
                self._file = FileIO(self._target, "r+")
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]
            self.size += len(data)
            if not self.direct and time.monotonic() > self._synced + _SYNC_S:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except BrokenPipeError:
            raise
        except OSError as error:
            if not self.direct and not self._file.closed:
                with suppress(OSError):
                    self._file.truncate(self.size)
            raise WriteError.of(self.name, error.strerror) from None

    def overwrite(self, changes: Sequence[tuple[int, bytes]]) -> None:
        """Put bytes at earlier offsets, once all that was appended is on the disk."""
        try:
            if changes:
                os.fsync(self._file.fileno())
            for offset, data in changes:
                self._file.seek(offset)
                self._file.write(data)
                self._file.seek(self.size)
        except OSError as error:
            raise WriteError.of(self.name, error.strerror) from None

    def finish(self, *, keep_earlier: bool = False) -> None:
        """Give the file its name. `keep_earlier` first renames one there to NAME.previous.EXT."""
        if self.closed:
            return
        try:
            if not self.direct and self.size:
                os.fsync(self._file.fileno())
                self._publish(complete=not keep_earlier)
        except OSError as error:
            raise WriteError.of(self.name, error.strerror) from None
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Close the file, and leave what was written under its partial name."""
        if self.closed:
            return
        self.closed = True
        self._file.close()
        if self._partial and self.size:
            log.warning("What was written so far is in %s.", self._partial)
        elif self._partial:
            self._partial.unlink(missing_ok=True)

    def _publish(self, *, complete: bool) -> None:
        self._file.close()  # Windows cannot rename an open file.
        if self._partial:
            publish(
                self._partial, self._target, self._kind, complete=complete, earlier=self._earlier
            )
            self._partial = None
