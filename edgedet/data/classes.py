"""Class names: cleaning them, and matching the data's with a model's."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence

from edgedet.data.leftovers import first_few
from edgedet.errors import EdgedetError


def class_name(value: object) -> str:
    """Return a name from an annotation file in one spelling, or raise a `ValueError`."""
    text = unicodedata.normalize("NFC", str(value)) if type(value) in (str, int) else ""
    name = " ".join(re.sub("[\u200b\ufeff]", "", text).split())  # Without invisible differences.
    if not name or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise ValueError(f"a class name cannot be {value!r:.40}")
    return name


def find_classes(names: Collection[str], among: Sequence[str]) -> dict[str, int]:
    """Return the index in `among` of each of `names` that it has.

    Case, spaces, `_` and `-` do not count, unless they tell two classes apart on either side, as
    with the chess pieces "K" and "k".
    """
    exact = {name: index for index, name in enumerate(among)}
    alike = defaultdict(list)
    for name, index in exact.items():
        if name not in names:
            alike[_loose(name)].append(index)
    found = {}
    for name in names:
        if name in exact:
            found[name] = exact[name]
        elif len(candidates := alike[_loose(name)]) == 1:
            found[name] = candidates[0]
    return found


def match_classes(
    classes: Sequence[str], declared: Collection[str], used: Collection[str], where: object
) -> dict[str, int]:
    """Return the label of each of the data's names that is one of `classes`.

    Args:
        classes: The model's names, in label order.
        declared: All of the data's names.
        used: Those of them that have boxes.
        where: The dataset, for messages.

    Raises:
        EdgedetError: Each side has classes that the other lacks, so that two names may stand for
            one class. Or `classes` holds a name twice.
    """
    exact = {name: label for label, name in enumerate(classes)}
    if len(exact) < len(classes):
        raise EdgedetError(f"The classes {_quoted(classes)} hold a name twice. Rename one of them.")
    labels = find_classes(declared, classes)
    matched = set(labels.values())
    data_only = [name for name in declared if name in used and name not in labels]
    model_only = [name for name, label in exact.items() if label not in matched]
    if data_only and model_only:
        raise EdgedetError(
            f"{where} has the classes {_quoted(data_only)}, which the model lacks, and "
            f"the model has {_quoted(model_only)}, which the data lacks.\n"
            "Classes are matched by name: give them the same names on both sides."
        )
    return labels


def _loose(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def _quoted(names: Sequence[str]) -> str:
    return first_few([f"{name!r:.40}" for name in names], limit=6)
