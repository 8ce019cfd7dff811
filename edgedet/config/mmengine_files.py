"""MMEngine's config reader, kept from the things that make it fail on a sound config."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import IO, Any
from unittest.mock import patch

_PATCHING = threading.RLock()


class MissingPackageError(Exception):
    """A `_base_` names a config in a package that is not installed."""


def import_yapf() -> None:
    """Import yapf, as MMEngine will, without the cache that all of a user's processes share.

    On import yapf unpickles its grammar from that cache, which it writes in place. A process that
    finds the file half written fails, and so does every later one if the writer was killed.
    """
    with _PATCHING:
        if "yapf" not in sys.modules:
            with (
                tempfile.TemporaryDirectory() as folder,
                patch("platformdirs.user_cache_dir", return_value=folder),
            ):
                import_module("yapf")


def import_mmengine() -> ModuleType:
    import_yapf()
    return import_module("mmengine")


def run_config(file: Path) -> dict[str, Any]:
    """Return the variables of a config and its `_base_` chain. It can raise anything."""
    reader = import_mmengine().Config
    with (
        _PATCHING,
        patch.object(reader, "_get_cfg_path", _find_base),
        patch("mmengine.config.config.open", _open_past_bom),
    ):
        return reader.fromfile(file, import_custom_modules=False, lazy_import=False).to_dict()


def _open_past_bom(file: str, mode: str = "r", encoding: str | None = None) -> IO[Any]:
    """Python runs a file that starts with a byte-order mark, so such a config must load too."""
    return open(file, mode, encoding="utf-8-sig" if mode == "r" else encoding)


def _find_base(base: str, config: str) -> tuple[str, None]:
    """Return the path of an entry in a config's `_base_`, and no registry scope.

    MMEngine's own search for `mmdet::...` needs pkg_resources, which setuptools has dropped.
    """
    package, marker, name = base.partition("::")
    if not marker:
        return os.path.join(os.path.dirname(config), base), None
    found = find_spec(package) if package.isidentifier() else None  # This imports nothing.
    if found is None or not found.submodule_search_locations:
        raise MissingPackageError(
            f"its _base_ {base!r} needs the files of {package}, which is not installed.\n"
            f"`pip install --no-deps {package}` is enough."
        )
    root = Path(next(iter(found.submodule_search_locations)))
    installed, beside_source = root / ".mim" / "configs", root.parent / "configs"
    return str((installed if installed.is_dir() else beside_source) / name), None
