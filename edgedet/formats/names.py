"""Class names for a model that carries none: COCO's, or those in a user's file."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import TypeAlias

from edgedet.errors import EdgedetError
from edgedet.files import PathLike, require_file
from edgedet.spec import Selection

Names: TypeAlias = "PathLike | Sequence[str]"  # "coco", a file, or the names themselves.

UNUSED = "N/A"  # The name of a column that is no class.
_COCO = (
    "N/A,person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,"
    "N/A,stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,"
    "N/A,backpack,umbrella,N/A,N/A,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,"
    "baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,N/A,wine glass,cup,"
    "fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,"
    "chair,couch,potted plant,bed,N/A,dining table,N/A,N/A,toilet,N/A,tv,laptop,mouse,remote,"
    "keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,N/A,book,clock,vase,scissors,"
    "teddy bear,hair drier,toothbrush"
)
COCO_BY_ID = tuple(_COCO.split(","))
COCO = tuple(name for name in COCO_BY_ID if name != UNUSED)
_FORMS = "Give one name on each line, a JSON list, or a YOLO dataset's YAML file."


def column_names(names: Names, columns: int) -> tuple[str, ...]:
    """Return one name for each of a model's score columns. Some may be `UNUSED`."""
    source = "The list of names"
    if names == "coco":
        found, source = (COCO_BY_ID if columns == len(COCO_BY_ID) else COCO), "COCO"
    elif isinstance(names, Sequence) and not isinstance(names, str):
        found = tuple(names)
    else:
        found, source = _read_names(require_file(names, "names file")), str(names)
    if len(found) != columns:
        raise EdgedetError(
            f"{source} has {len(found)} names, and the model scores {columns} classes.\n"
            f"Give --names a file with {columns} lines, and {UNUSED} for each that is not used."
        )
    require_distinct(found, source)
    return found


def require_distinct(names: Sequence[str], source: str) -> None:
    """Refuse columns' names that repeat, or are all `UNUSED`. `source` starts the message."""
    counts = Counter(name for name in names if name != UNUSED)
    if not counts:
        raise EdgedetError(f"{source} names no class: all are {UNUSED}.")
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise EdgedetError(f"{source} has {repeated[0]!r} twice. Give names that all differ.")


def choose_columns(names: Sequence[str], wanted: Sequence[str] | None) -> list[int]:
    """Return the columns of the `wanted` classes, in that order. By default, of all classes."""
    columns = {name: column for column, name in enumerate(names) if name != UNUSED}
    if not wanted:
        return list(columns.values())
    wanted = list(dict.fromkeys([wanted] if isinstance(wanted, str) else wanted))
    for name in wanted:
        if name not in columns:
            near = ", ".join(get_close_matches(name, columns, 5, 0.0))
            raise EdgedetError(f"The model has no class {name!r}. Its nearest are: {near}.")
    return [columns[name] for name in wanted]


def rest_columns(count: int, kept: Sequence[int], selection: Selection) -> list[int]:
    """Return those of `count` columns that are not kept, if they can still take a row's box.

    Where a row has only its best class, a truck must not become a car because trucks are not
    wanted. The best of these columns becomes `Decode.rest_column`.
    """
    return sorted(set(range(count)) - set(kept)) if selection.best_class_only else []


def did_you_mean(text: str, known: Iterable[str]) -> str:
    """Return a question that lists the known names most like `text`, and a space. Or nothing."""
    word = re.sub(r"\.\w+$", "", Path(text).name).lower().replace("_", "-")
    names = list(known)
    close = [word] if word in names else get_close_matches(word, names, n=3, cutoff=0.7)
    return f"Did you mean {' or '.join(close)}? " if close else ""


def listed_names(value: object) -> tuple[str, ...]:
    """Return the names in a list, or in a mapping from 0, 1, 2... Raises ValueError otherwise."""
    if isinstance(value, dict):
        by_number = {str(number): name for number, name in value.items()}
        if by_number.keys() != {str(number) for number in range(len(value))}:
            raise ValueError("its names are not numbered from 0 with no gaps")
        value = [by_number[str(number)] for number in range(len(value))]
    if not isinstance(value, list) or not all(isinstance(name, (str, int)) for name in value):
        raise ValueError("it holds no list of names")
    names = tuple(str(name).strip() for name in value)
    if "" in names:
        raise ValueError(f"name {names.index('') + 1} is blank")
    return names


def _read_names(file: Path) -> tuple[str, ...]:
    try:
        text = file.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError
        value: object = text.strip().splitlines()
        if file.suffix.lower() == ".json":
            value = json.loads(text)
        elif file.suffix.lower() in (".yaml", ".yml"):
            value = _parse_yaml(text)
        return listed_names(value.get("names", value) if isinstance(value, dict) else value)
    except UnicodeError:
        raise EdgedetError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as problem:
        raise EdgedetError(f"Cannot read names from {file}: {problem}.\n{_FORMS}") from None


def _parse_yaml(text: str) -> object:
    try:
        import yaml
    except ImportError:
        raise ValueError("a YAML file needs `pip install pyyaml`") from None
    try:
        return yaml.load(text, yaml.BaseLoader)  # All is text: a class may be named "no".
    except yaml.YAMLError:
        raise ValueError("it is not valid YAML") from None
