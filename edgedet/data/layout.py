"""The parts of a dataset, and which split each belongs to."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from edgedet.data.annotations import Annotations
from edgedet.data.folders import UNNAMED, Tree, split_name, without_split

# What a split's name may hold besides the split, as in train_images or val2017.
_FILLER = re.compile(
    r"(jpeg)?images?|imgs?|labels?|annot(ation)?s?|xmls?|instances|data(set)?|split|coco|json|obj"
    r"|[\W\d_]"
)


@dataclass(frozen=True)
class Part:
    """Images that are read together: those of one folder, list or COCO file."""

    place: Path
    read: Callable[[], Annotations]
    size: Callable[[], int]  # Roughly how many images it labels. Cheaper than `read`.
    split: str | None = None  # If the user states it, in a list or in data.yaml.
    inferred: bool = False  # Whether `with_splits` took the split from the names of folders.


def with_splits(tree: Tree, parts: Sequence[Part]) -> list[Part]:
    """Return `parts`, with the splits that are not stated taken from the names of their places."""
    if len(parts) == 1 and parts[0].place.is_file():
        return [replace(parts[0], split=parts[0].split or tree.split_of(parts[0].place))]
    paths = {p.place: p.place.relative_to(tree.root).parts for p in parts if p.split is None}
    splits = dict(_descend(list(paths.values()), 0, tree.split_of(tree.root), settled=False))
    return [
        part if part.split else replace(part, split=splits[paths[part.place]], inferred=True)
        for part in parts
    ]


def _descend(
    paths: list[tuple[str, ...]], depth: int, split: str, *, settled: bool
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each path, a tuple of names, with its split.

    Args:
        depth: How many leading names all `paths` share.
        split: The split that those names say.
        settled: Whether a folder above was one of several splits. Then only a training and a
            validation folder together change it, so that val/train is validation data on trains.
    """
    below = defaultdict(list)
    for path in paths:
        if len(path) == depth:
            yield path, split
        else:
            below[path[depth]].append(path)
    named = _splits_among(list(below))
    if settled and not _has_train_and_held_out(set(named.values())):
        named = {}
    for name, group in below.items():
        chosen = name in named and len(below) > 1
        yield from _descend(group, depth + 1, named.get(name, split), settled=settled or chosen)


def _splits_among(siblings: list[str]) -> dict[str, str]:
    """Return the split of each of a folder's entries that is one.

    The others decide: test_track is a split beside train and val, and a place beside highway.
    """
    named = {name: split for name in siblings if (split := split_name(name)) != UNNAMED}
    if len(named) == len(siblings) and len(set(named.values())) > 1:
        return named
    rests = {name: _FILLER.sub("", without_split(name)) for name in named}
    alike = defaultdict(set)  # signs_train and signs_val confirm each other.
    for name, rest in rests.items():
        alike[rest].add(named[name])
    if len(siblings) > 1 and alike[""] == {"val"}:  # As in valid and expired.
        named = {name: split for name, split in named.items() if name.lower() != "valid"}
    sure = {n: split for n, split in named.items() if not rests[n] or len(alike[rests[n]]) > 1}
    return named if _has_train_and_held_out(set(sure.values())) else sure


def _has_train_and_held_out(splits: set[str]) -> bool:
    return bool(splits & {"train", "trainval"} and splits & {"val", "test"})
