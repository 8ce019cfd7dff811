"""Tells a PyTorch checkpoint from an exported model, with no PyTorch."""

from __future__ import annotations

import zipfile

from edgedet.files import PathLike


def is_checkpoint(path: PathLike) -> bool:
    """Say whether `path` is a checkpoint, by its content. A URL can only be one.

    A file that is missing or damaged is not, and is left for a model's reader to report.
    """
    if str(path).startswith(("http://", "https://")):
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            # PyTorch puts everything in one folder, named after the file as it was first saved.
            names = {name.partition("/")[2] for name in archive.namelist()}
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False
    return "data.pkl" in names and "constants.pkl" not in names  # TorchScript has both.
