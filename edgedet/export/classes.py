"""Cuts a model down to some of its classes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from torch import nn

from edgedet.errors import EdgedetError
from edgedet.models.detector import Model


def keep_classes(model: Model, classes: tuple[str, ...], wanted: Sequence[str]) -> tuple[str, ...]:
    """Change the model in place, and return its new classes, in the order of `wanted`."""
    names = tuple(dict.fromkeys([wanted] if isinstance(wanted, str) else wanted))
    for name in names:
        if name not in classes:
            near = get_close_matches(name, classes, 5, 0.0)
            raise EdgedetError(
                f"The model has no class {name!r}. Its nearest are: {', '.join(near)}."
            )
    rows = [classes.index(name) for name in names]
    if model.roi_head is not None:  # Its softmax needs every class, so the cut comes after that.
        model.roi_head.reported = rows
        return names
    if len(classes) > 1 and not model.class_layers():
        raise EdgedetError(
            f"{model.config.head.type} names no class layers, so it cannot be cut to some classes."
        )
    layer: Any
    for layer, groups, _ in model.class_layers():
        for kind in ("weight", "bias"):
            kept = getattr(layer, kind).unflatten(0, (groups, -1))[:, rows].flatten(0, 1)
            setattr(layer, kind, nn.Parameter(kept.detach().clone()))
        layer.out_channels = groups * len(rows)
    model.head.settings = replace(model.head.settings, num_classes=len(rows))
    return names
