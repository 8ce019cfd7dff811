"""A validation split for data that has none."""

from __future__ import annotations

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgedet.data.dataset import Split
from edgedet.data.folders import UNNAMED, Tree, fold
from edgedet.data.layout import Part
from edgedet.errors import EdgedetError

HOLDOUT = 2  # The rule's version. A model must be scored by the rule that it was trained with.
VAL_FRACTION = 0.2

_RULE_1_MAX_IMAGES = 5_000
_RULE_1_MAX_DEPTH = 5  # Folders below the dataset's own.
_ROBOFLOW_COPY = r"\.rf\.[0-9a-f]{32}\.\w+$"  # Augmented copies of a photograph stay on one side.


def hold_out(split: Split, labelled: np.ndarray, seed: int, rule: int) -> tuple[Split, Split]:
    """Divide `split` into (train, val), each with at least one labelled image.

    Args:
        labelled: (N,) bool: which images have a box.
        rule: The version of the rule that chooses: `HOLDOUT`, or a stored model's own.

    Raises:
        EdgedetError: The rule is unknown, or fewer than two photographs have boxes.
    """
    if rule not in (1, HOLDOUT):
        raise EdgedetError(f"Hold-out rule {rule} is from a later edgedet. Upgrade edgedet.")
    choose = _by_rank if rule == 1 else _by_name
    in_val = choose(split.paths.tolist(), labelled, seed)
    note = (
        f"The data has no validation split, so {in_val.sum()} of its {len(split)} images are held "
        f"out as one (seed {seed})."
    )
    if rule == 1:
        note += (
            " The model is of format 1, whose hold-out depends on all of the images. Unless its "
            f"training read these same {len(split)}, it may have been trained on some of them."
        )
    train, val = split.subset(np.flatnonzero(~in_val)), split.subset(np.flatnonzero(in_val))
    return train, replace(val, skipped={}, notes=(*split.notes, note))


def require_rule_1_images(tree: Tree, parts: Sequence[Part]) -> None:
    """Refuse training `parts` that a model of rule 1 cannot have been trained on as a whole.

    Its reader took any folder with a split's word in its name for that split, trained on one
    split alone, and searched less deep. More images give another hold-out by that rule.
    """
    by_split = defaultdict(list)
    for part in parts:
        if not part.inferred:
            by_split[part.split].append(part)
            continue
        folder = part.place if part.place.is_dir() else part.place.parent
        if len(folder.relative_to(tree.root).parts) <= _RULE_1_MAX_DEPTH:
            by_split[tree.split_of(part.place)].append(part)
    read = by_split["train"] or by_split["trainval"] or by_split[UNNAMED]
    if read and len(read) < len(parts):
        unread = next(part for part in parts if part not in read)
        raise EdgedetError(
            f"This model is of format 1. Its training on {tree.root} would have read "
            f"{read[0].place} but not {unread.place}, so the images held out now may be ones that "
            "it was trained on.\n"
            "Give only the data that it was trained on, or data that it never saw with --split all."
        )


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
    key = f"{seed}/{fold(name)}"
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
