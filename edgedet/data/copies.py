"""Finding the photographs that two sets of files share."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np


def copies(paths: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """Return (len(paths),) bool: which files are among `others`, or have the bytes of one."""
    same = set(others)
    suspects, originals = [path for path in paths if path not in same], list(same)
    for measure in (os.path.getsize, _middle, _digest):  # Each costs more, and sees fewer files.
        if not suspects or not originals:
            suspects = []
            break
        key = cache(measure)
        shared = set(map(key, suspects)) & set(map(key, originals))
        suspects = [path for path in suspects if key(path) in shared]
        originals = [path for path in originals if key(path) in shared]
    same.update(suspects)
    return np.array([path in same for path in paths], bool)


def _middle(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return file.read(256)


def _digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()
