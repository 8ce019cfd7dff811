"""Turns what the user named as a model into a file in edgedet's own form."""

from __future__ import annotations

from pathlib import Path

from edgedet.converted import own_form
from edgedet.files import PathLike
from edgedet.zoo import catalog, store


def resolve_model(model: PathLike, *, device: str = "cpu") -> Path:
    """Return the plan, ONNX or TorchScript file to open for `model`. One of ours is itself.

    Args:
        model: A file of ours, another tool's ONNX file that describes itself, or one of the names
            that `edgedet models` lists.
        device: Where the model will run: "auto", "cpu", "cuda" or "cuda:N".
    """
    if entry := catalog.find(model):
        return store.model_file(entry, device)
    catalog.refuse_mistyped(model)
    return own_form(model)
