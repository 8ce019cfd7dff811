"""Rebuilds typed dataclasses from the plain data that `dataclasses.asdict` and JSON give."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import types
from dataclasses import MISSING
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")

_LARGEST_FLOAT = 1e30  # Well inside float32, which the networks and kernels compute in.


def from_plain(kind: type[T], value: object, where: str) -> T:
    """Return `value` as a `kind`, checking every field against its annotation.

    A field with a default may be absent, so adding one keeps stored files readable.

    Args:
        kind: A dataclass, or any type that its fields may have.
        value: Dictionaries, lists, text and numbers, as JSON gives them.
        where: What messages call `value`, such as "model".

    Raises:
        ValueError: Names the first field that does not fit, by its dotted path from `where`.
    """
    return _convert(kind, value, where)


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is object:
        return value
    if origin in (Union, types.UnionType):
        problems = []
        for option in _candidates(arguments, value, where):
            try:
                return _convert(option, value, where)
            except ValueError as problem:
                problems.append(problem)
        raise problems[0]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _record(kind, value, where)
    if origin is tuple and isinstance(value, (list, tuple)):
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(kinds) == len(value):
            return tuple(_convert(kinds[i], item, f"{where}.{i}") for i, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {str(k): _convert(arguments[1], v, f"{where}.{k}") for k, v in value.items()}
    if origin is Literal and value in arguments:
        return value
    if kind is float:
        if type(value) in (int, float) and abs(value) < _LARGEST_FLOAT and math.isfinite(value):
            return float(value)
    elif type(value) is kind:
        return value
    allowed = f" (supported: {', '.join(map(repr, arguments))})" if origin is Literal else ""
    raise ValueError(f"{where} cannot be {repr(value)[:60]}{allowed}")


def _candidates(options: tuple[Any, ...], value: Any, where: str) -> tuple[Any, ...]:
    """Narrow a union of records to the one whose `type` field names the value's type."""
    if not isinstance(value, dict) or "type" not in value:
        return options
    records = filter(dataclasses.is_dataclass, options)
    named = {name: kind for kind in records for name in get_args(get_type_hints(kind).get("type"))}
    if named and str(value["type"]) not in named:
        raise ValueError(
            f"{where}.type cannot be {value['type']!r} (supported: {', '.join(named)})"
        )
    return (named[value["type"]],) if named else options


def _record(kind: type, value: dict[str, Any], where: str) -> Any:
    hints = get_type_hints(kind)
    if "type" in value and "type" in hints:  # A wrong type is the cause of whatever else is wrong.
        _convert(hints["type"], value["type"], f"{where}.type")
    known = {k: _convert(hints[k], v, f"{where}.{k}") for k, v in value.items() if k in hints}
    for name in value:
        if name not in hints:
            raise ValueError(f"{where}.{name} is not a supported setting")
    for field in dataclasses.fields(kind):
        required = field.default is MISSING and field.default_factory is MISSING
        if required and field.name not in value:
            raise ValueError(f"{where}.{field.name} is missing")
    try:
        return kind(**known)
    except ValueError as problem:
        raise ValueError(f"in {where}, {problem}") from None


def digest(plain: object) -> str:
    """Return a SHA-256 of plain data, in hex, that does not depend on the order of keys."""
    return hashlib.sha256(json.dumps(plain, sort_keys=True, default=str).encode()).hexdigest()


def require(condition: object, problem: str) -> None:
    """Check a record's values, in its `__post_init__`."""
    if not condition:
        raise ValueError(problem)
