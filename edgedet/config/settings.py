"""A config as plain nested data: read from a file, changed by options, and looked up by path."""

from __future__ import annotations

import argparse
import ast
import copy
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from edgedet.config.mmengine_files import MissingPackageError, import_mmengine, run_config
from edgedet.errors import EdgedetError
from edgedet.files import PathLike, require_file
from edgedet.formats.other_tools import refuse_yolo_checkpoint, yolo_error
from edgedet.records import from_plain

T = TypeVar("T")
Settings = dict[str, Any]
Options = Mapping[str, Any] | Iterable[str]  # Dotted keys and their values, or "key=value" words.

CONFIG_SUFFIXES = (".py", ".json", ".yaml", ".yml")
# Sections that an option may add to a config that lacks them.
_SECTIONS = {
    "custom_hooks",
    "load_from",
    "metainfo",
    "test_dataloader",
    "param_scheduler",
    "teacher",
}


def read_settings(path: PathLike) -> Settings:
    """Run an MMDetection config file, with its `_base_` chain."""
    file = require_file(path, "config")
    if file.suffix not in CONFIG_SUFFIXES:
        refuse_yolo_checkpoint(file)
        raise EdgedetError(
            f"{file} is not a config. Give a preset or a .py config, then the checkpoint."
        )
    try:
        settings = run_config(file)
    except Exception as error:  # The file is a program, so it can raise anything.
        raise EdgedetError(f"Cannot read the config {file}: {_explain(error, file)}") from None
    if "model" not in settings and {"backbone", "head"} <= settings.keys():
        raise yolo_error(file, "config")
    return settings


def _explain(error: Exception, file: Path) -> str:
    if isinstance(error, MissingPackageError):
        return str(error)
    if b"with read_base()" in file.read_bytes():
        return (
            "it is in the pure Python style (`with read_base()`), which imports MMDetection.\n"
            "Give the copy that MMDetection wrote into the run's work_dir, or one with a _base_."
        )
    cause = (str(error).strip().splitlines() or [""])[0]
    return (
        f"{type(error).__name__}: {cause}\n"
        "Check it, and that the files in its _base_ are where it says."
    )


def parse_options(options: Options) -> dict[str, Any]:
    """Turn "key=value" words into values, as MMDetection's --cfg-options does."""
    if isinstance(options, Mapping):
        return dict(options)
    parsed: dict[str, Any] = {}
    for word in options:
        try:
            parsed |= _parse_option(word)
        except (ValueError, AssertionError, IndexError, RecursionError, SyntaxError, TypeError):
            raise EdgedetError(
                f"Cannot read the option {word!r}. Write it as a.b=1, a.b=[1,2] or a={{'b':1}}."
            ) from None
    return parsed


def _parse_option(word: str) -> dict[str, Any]:
    key, _, value = word.partition("=")
    if value.lstrip("[( ").startswith("{"):  # MMEngine would split a section at its commas.
        return {key: ast.literal_eval(value.strip())}
    result = argparse.Namespace()
    import_mmengine().DictAction([], "values")(argparse.ArgumentParser(), result, [word])
    return result.values


def with_options(settings: Settings, options: Mapping[str, Any]) -> Settings:
    """Return a copy with each dotted key set. A number in a key is a list index."""
    settings = copy.deepcopy(settings)
    for key, value in options.items():
        steps = key.split(".")
        if steps[0] not in settings and steps[0] not in _SECTIONS:
            raise EdgedetError(f"The option {key} changes nothing: the config has no {steps[0]!r}.")
        settings = _assign(settings, steps, value, key)
    return settings


def _assign(node: Any, steps: list[str], value: Any, key: str) -> Any:
    if not steps:
        return copy.deepcopy(value)
    step = steps[0]
    if isinstance(node, (list, tuple)) and step.isdecimal() and int(step) < len(node):
        items = list(node)
        items[int(step)] = _assign(items[int(step)], steps[1:], value, key)
        return items
    if node is None or isinstance(node, dict):
        return {**(node or {}), step: _assign((node or {}).get(step), steps[1:], value, key)}
    raise EdgedetError(
        f"The option {key} does not fit the config: there is no {step!r} in {repr(node)[:60]}."
    )


def lookup(settings: Any, path: str, default: Any = None) -> Any:
    """Return the value at a dotted path, or `default` if it is missing or None."""
    for step in path.split("."):
        if not isinstance(settings, dict) or settings.get(step) is None:
            return default
        settings = settings[step]
    return settings


def typed(kind: type[T] | Any, value: object, where: str) -> T:
    """Return a section as a record, or refuse it by the name of the setting that is at fault."""
    try:
        return from_plain(kind, value, where)
    except ValueError as problem:
        raise EdgedetError(f"Cannot use this config: {problem}.") from None


def without(section: Any, *keys: str) -> Any:
    """Return a copy of a section without these keys. Anything but a dict is returned as it is."""
    if not isinstance(section, dict):
        return section
    return {key: value for key, value in section.items() if key not in keys}


def innermost_dataset(settings: Settings, loader: str) -> Settings:
    """Return a loader's dataset, from inside any wrappers."""
    dataset = lookup(settings, f"{loader}.dataset", {})
    while isinstance(dataset, dict) and (dataset.get("dataset") or dataset.get("datasets")):
        dataset = dataset.get("dataset") or dataset["datasets"][0]
    return dataset if isinstance(dataset, dict) else {}


def differences(first: Any, second: Any, where: str) -> Iterator[tuple[str, Any, Any]]:
    """Yield each differing setting's key and its two values. A tuple equals a list, as in JSON."""
    if all(isinstance(x, (list, tuple)) for x in (first, second)) and len(first) == len(second):
        first, second = dict(enumerate(first)), dict(enumerate(second))
    if isinstance(first, dict) and isinstance(second, dict):
        first, second = ({str(k): v for k, v in side.items()} for side in (first, second))
        for key in first | second:
            yield from differences(first.get(key), second.get(key), f"{where}.{key}".lstrip("."))
    elif first != second:
        yield where, first, second
