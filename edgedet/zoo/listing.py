"""Describes the named models, for `edgedet models` and `edgedet info`. It downloads nothing."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from edgedet.zoo import store
from edgedet.zoo.catalog import Entry


def describe_entry(entry: Entry) -> dict[str, Any]:
    """Return the entry's fields, whether its extra is `installed`, and its `cached` files."""
    files = [str(file) for file in store.cached(entry)]
    return {**asdict(entry), "installed": entry.convertible, "cached": files}


def format_table(models: list[dict[str, Any]]) -> str:
    """Return results of `describe_entry` as a table, one a line."""
    row = "{:<16}{:>7}{:>10}{:>12}  {:<12}{:<17}{}".format
    lines = [row("Name", "COCO AP", "Input", "Parameters", "Licence", "Extra", "Cached")]
    for model in models:
        figures = f"{model['ap']:.1f}", _size(model), f"{model['parameters']:.1f} M"
        cached = "yes" if model["cached"] else "no"
        lines.append(row(model["name"], *figures, model["licence"], _extra(model), cached))
    return "\n".join(lines)


def format_entry(model: dict[str, Any]) -> str:
    """Return one result of `describe_entry`, for a model that is not cached."""
    rows = {
        "Name": model["name"],
        "Origin": f"{model['maker']}, {model['source']}",
        "Licence": model["licence"],
        "Size": f"{_size(model)} (height x width), {model['parameters']:g} M parameters",
        "Classes": "COCO's 80",
        "COCO AP": f"{model['ap']:.1f}, as its makers give it",
        "Extra": _extra(model),
        "Cached": f"no. Its first use fetches it, as does: edgedet models --fetch {model['name']}",
    }
    return "\n".join(f"{name:<12}{text}" for name, text in rows.items())


def _size(model: dict[str, Any]) -> str:
    return "{}x{}".format(*model["size"])


def _extra(model: dict[str, Any]) -> str:
    return (model["extra"] or "none") + ("" if model["installed"] else " (missing)")
