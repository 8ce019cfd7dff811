"""The output folder: what is in it, whether it may be replaced, and how a new dataset moves in."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgedet.data.leftovers import first_few
from edgedet.errors import EdgedetError
from edgedet.files import PathLike, atomic_write, require_folder

FORMAT = 1
_FORMAT_KEY = "edgedet_label"
_NAMES_SHOWN = 3


class DatasetFolder:
    """A folder that holds nothing, or what `label` wrote. label.json lists that, with checksums.

    Attributes:
        work: A hidden folder, for the journal and the dataset in the making.
        staging: Where the new dataset is written, until `publish`.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = require_folder(path)
        self.work = self.path / ".labelling"
        self.staging = self.work / "new"
        self._record = self.path / "label.json"
        # Exists while files move in. It lists the old and the new ones, as either may be there.
        self._moving = self.work / "moving.json"

    def record(self) -> dict[str, Any] | None:
        """Return the label.json of a finished dataset, or None if there is none."""
        try:
            record = json.loads(self._record.read_bytes())
            version, _ = int(record[_FORMAT_KEY]), dict(record["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        if version > FORMAT:
            raise EdgedetError(f"A later edgedet wrote {self._record}. Upgrade edgedet.")
        return dict(record)

    def require_replaceable(self, inputs: Iterable[PathLike] = ()) -> None:
        """Refuse a folder that holds anything that a new run could not make again."""
        record = self.record()
        if record and record.get("live"):
            raise EdgedetError(
                f"{self.path} holds a dataset from a camera, which cannot be made again. "
                "Choose another folder."
            )
        present, written = _checksums(self.path), self._written()
        changed = [name for name, checksum in present.items() if (name, checksum) not in written]
        if record:
            changed.remove(self._record.name)
            changed += [name for name in record["files"] if name not in present]
        if changed:
            what = "changes since `edgedet label` wrote it" if record else "other files"
            raise EdgedetError(
                f"{self.path} has {what}: {first_few(changed, _NAMES_SHOWN)}.\n"
                "Choose another folder, or move or delete this one."
            )
        root = os.path.realpath(self.path)
        if any(Path(os.path.realpath(item)).is_relative_to(root) for item in inputs):
            raise EdgedetError(f"The output {self.path} holds an input. Choose another folder.")

    def clear_staging(self) -> None:
        if self.staging.exists():
            shutil.rmtree(self.staging)

    def publish(self, facts: Mapping[str, Any]) -> None:
        """Put the staged dataset in place of the earlier one, and write `facts` to label.json.

        After a kill at any point, the next run can tell every file as its own, and do it again.
        """
        self.require_replaceable()  # The user may have made corrections during the run.
        old, new = self._written(), _checksums(self.staging)
        _write_json(self._moving, sorted(old | set(new.items())))
        self._record.unlink(missing_ok=True)
        # Annotations go first and come last, so that they never describe the wrong images.
        for name in sorted(_checksums(self.path)):
            if any(name == known for known, _ in old):
                (self.path / name).unlink()
                with suppress(OSError):  # It is not empty yet.
                    (self.path / name).parent.rmdir()
        for name in sorted(new, reverse=True):
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.staging / name).replace(self.path / name)
        staged_record = self.staging / self._record.name
        _write_json(staged_record, {_FORMAT_KEY: FORMAT, **facts, "files": new})
        staged_record.replace(self._record)
        self._moving.unlink()

    def remove_work(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)

    def _written(self) -> set[tuple[str, str]]:
        """Return the name and checksum of each file that `label` may have left in the folder."""
        written = set((self.record() or {}).get("files", {}).items())
        if self._moving.exists():
            written.update(map(tuple, json.loads(self._moving.read_bytes())))
        return written


def _checksums(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each file below `folder` that is not hidden. A link has none."""
    found = {}
    for place, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(place, name) for name in folders + files if not name.startswith(".")):
            name = path.relative_to(folder).as_posix()
            if path.is_file() and not path.is_symlink() and _may_be_ours(name):
                found[name] = hashlib.sha256(path.read_bytes()).hexdigest()
            elif path.is_symlink() or not path.is_dir():
                found[name] = ""
    return dict(sorted(found.items()))


def _may_be_ours(name: str) -> bool:
    """Spares reading a folder of videos that was named by mistake."""
    return name.startswith(("annotations/", "sheets/", "train/", "val/")) and name.endswith(
        (".json", ".jpg")
    )


def _write_json(path: Path, value: object) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1), encoding="utf-8")
