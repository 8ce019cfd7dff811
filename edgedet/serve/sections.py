"""Reads settings from YAML. Mistakes name their key, and never show a value that may be secret."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from edgedet.errors import EdgedetError
from edgedet.files import require_file

_MAX_FILE_BYTES = 1 << 20
_VARIABLE = re.compile(r"\$(\$?)\{([^}]*)\}")
_NOTHING = (None, "", "~", "null")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_yaml(path: Path) -> Any:
    """Return a file's mappings and lists. All else stays text, so `no` and `0123` are not lost."""
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    line = key.start_mark.line + 1
                    raise EdgedetError(f"Line {line} repeats the key {_shown(str(key.value))}.")
                seen.add(str(key.value))
            mapping = super().construct_mapping(node, deep=True)
            merged = mapping.pop("<<", [])
            for defaults in merged if isinstance(merged, list) else [merged]:
                mapping = Section(defaults, "<<").values | mapping
            return mapping

    if require_file(path, "site file").stat().st_size > _MAX_FILE_BYTES:
        raise EdgedetError("This is too large for a site file. After a model, name a source.")
    try:
        return yaml.load(path.read_bytes(), Loader)
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, with any password.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        problem = re.sub(r" '\w{2,}.*'", "", error.problem or "")
        advice = 'Indent with spaces, and put quotes around addresses and "${NAMES}".'
        raise EdgedetError(f"Line {line} is not valid YAML: {problem}. {advice}") from None
    except (yaml.YAMLError, RecursionError):
        raise EdgedetError("This is not YAML in UTF-8. After a model, name a source.") from None


class Section:
    """One mapping of the file. An empty value counts as not given.

    Args:
        where: Its dotted path, or "" for the whole file.
        keys: Those that it may have. With none, it maps names that the user chooses.
    """

    def __init__(self, values: Any, where: str, *keys: str) -> None:
        self.where = where
        self.values: dict[str, Any] = {} if values in _NOTHING else values
        if not isinstance(self.values, dict):
            raise EdgedetError(f"{where or 'The file'} must be a mapping, with `key: value` lines.")
        for key in self.values if keys else ():
            if key not in keys:
                close = get_close_matches(key.lower(), keys, n=1)
                advice = f"Did you mean {close[0]}?" if close else f"Use {', '.join(keys)}."
                raise self.error(key, f"is not a setting. {advice}")

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) not in _NOTHING

    def path_of(self, key: str) -> str:
        return f"{self.where}.{_shown(key)}" if self.where else _shown(key)

    def error(self, key: str, problem: str) -> EdgedetError:
        return EdgedetError(f"{self.path_of(key)} {problem}")

    def section(self, key: str, *keys: str) -> Section:
        return Section(self.values.get(key), self.path_of(key), *keys)

    def text(self, key: str, default: str | None = None) -> str:
        """Return text with each ${NAME} filled in from the environment. $${ stands for ${."""
        if key not in self:
            if default is None:
                raise self.error(key, "is missing.")
            return default
        if not isinstance(self.values[key], str):
            raise self.error(key, "must be one piece of text. Put quotes around it.")

        def fill(found: re.Match[str]) -> str:
            if found[1]:
                return found[0][1:]
            if not os.environ.get(found[2]):
                name = _shown(found[2])
                raise self.error(key, f"needs the environment variable {name}, which is not set.")
            return os.environ[found[2]]

        return _VARIABLE.sub(fill, self.values[key])

    def filled_in(self, key: str) -> tuple[str, ...]:
        """Return the values that `text` takes from the environment."""
        found = _VARIABLE.findall(self.values[key])
        return tuple(os.environ[name] for escaped, name in found if not escaped)

    def texts(self, key: str) -> tuple[str, ...]:
        """Return a list of texts. One may stand alone."""
        given = self.values[key] if key in self else []
        items = given if isinstance(given, list) else [given]
        return tuple(Section({key: item}, self.where).text(key) for item in items)

    def number(self, key: str, default: float, lowest: float, highest: float) -> float:
        try:
            value = float(self.text(key, str(default)))
        except ValueError:
            value = math.nan
        if key in self and not lowest <= value <= highest:
            raise self.error(key, f"must be a number from {lowest:g} to {highest:g}.")
        return value

    def whole(self, key: str, default: int, lowest: int, highest: int) -> int:
        value = self.number(key, default, lowest, highest)
        if not value.is_integer():
            raise self.error(key, "must be a whole number.")
        return int(value)

    def flag(self, key: str, default: bool) -> bool:
        value = _FLAGS.get(self.text(key, str(default)).lower())
        if value is None:
            raise self.error(key, "must be true or false.")
        return value


@contextmanager
def blame(where: object) -> Iterator[None]:
    """Put `where` before the message of an `EdgedetError`."""
    try:
        yield
    except EdgedetError as error:
        raise EdgedetError(f"{where}: {error}") from None


def _shown(key: str) -> str:
    """An address without quotes can fall apart into keys, and one of them holds its password."""
    return "(an address)" if "@" in key or "://" in key or "=" in key else key[:100]
