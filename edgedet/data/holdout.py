"""A validation split for data that has none."""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import replace

import numpy as np

from edgedet.data.dataset import Split
from edgedet.errors import EdgedetError

HOLDOUT = 2  # The rule's version. A model must be scored by the rule that it was trained with.
VAL_FRACTION = 0.2

_RULE_1_MAX_IMAGES = 5_000
_ROBOFLOW_COPY = r"\.rf\.[0-9a-f]{32}\.\w+$"  # Augmented copies of a photograph stay on one side.


def hold_out(split: Split, labelled: np.ndarray, seed: int, rule: int) -> tuple[Split, Split]:
    """Return (train, val). Each has an image that is `labelled`, which is (N,) bool."""
    if rule not in (1, HOLDOUT):
        raise EdgedetError(f"Hold-out rule {rule} is from a later edgedet. Upgrade edgedet.")
    in_val = (_by_rank if rule == 1 else _by_name)(split.paths.tolist(), labelled, seed)
    note = (
        f"The data has no validation split, so {in_val.sum()} of its {len(split)} images are held "
        f"out as one (seed {seed})."
    )
    train, val = split.subset(np.flatnonzero(~in_val)), split.subset(np.flatnonzero(in_val))
    return train, replace(val, skipped={}, notes=(*split.notes, note))


def _by_name(paths: list[bytes], labelled: np.ndarray, seed: int) -> np.ndarray:
    """An image's own name decides, so adding, removing or moving images changes no one's side."""
    draws = np.array([_draw(os.fsdecode(path), seed) for path in paths])
    with_boxes = np.unique(draws[labelled])
    _require_two(len(with_boxes))
    in_val = draws < VAL_FRACTION
    # Among a handful of images, all may fall on one side.
    in_val[draws == with_boxes[0]] = True
    in_val[draws == with_boxes[-1]] = False
    return in_val


def _draw(path: str, seed: int) -> float:
    """Return a number from 0 to 1 that depends on the seed and the file's name alone."""
    folder, name = os.path.split(path)
    name = re.sub(rf"{_ROBOFLOW_COPY}|\.\w+$", "", name)
    if not re.search("[0-9]", name):  # A name such as left.png may recur in every folder.
        name = f"{os.path.basename(folder)}/{name}"
    key = f"{seed}/{unicodedata.normalize('NFC', name).casefold()}"
    return int.from_bytes(hashlib.sha256(os.fsencode(key)).digest()[:6], "big") / 2**48


def _by_rank(paths: list[bytes], labelled: np.ndarray, seed: int) -> np.ndarray:
    """Rule 1, which stored models were trained with: the first fifth in a seeded order."""
    groups = defaultdict(list)
    start = len(os.path.commonpath(list(map(os.path.dirname, paths)))) + 1
    for index, path in enumerate(paths):
        name = re.sub(_ROBOFLOW_COPY.encode(), b"", path[start:]).replace(b"\\", b"/")
        groups[hashlib.sha256(b"%d/%b" % (seed, name)).digest()].append(index)
    shuffled = [groups[key] for key in sorted(groups)]
    full = [group for group in shuffled if labelled[group].any()]
    empty = [group for group in shuffled if not labelled[group].any()]
    _require_two(len(full))
    fraction = min(VAL_FRACTION, _RULE_1_MAX_IMAGES / len(paths))
    chosen = full[: max(round(len(full) * fraction), 1)] + empty[: round(len(empty) * fraction)]
    in_val = np.zeros(len(paths), bool)
    in_val[np.concatenate(chosen)] = True
    return in_val


def _require_two(photographs: int) -> None:
    if photographs < 2:
        raise EdgedetError(
            "The data has no validation split, and making one takes two images with boxes and "
            "different names. Label more images, or put some in a folder called val."
        )
