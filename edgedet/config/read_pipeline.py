"""Reads the steps of a config's data pipelines."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from edgedet.config import pipeline
from edgedet.config.model import InputRules
from edgedet.config.settings import Settings, innermost_dataset, lookup, typed
from edgedet.errors import EdgedetError
from edgedet.spec import Triple

# Steps of a pipeline that only move data about.
PLUMBING = {"LoadImageFromFile", "LoadImageFromNDArray", "LoadAnnotations", "PackDetInputs"}


def read_steps(steps: Any, kind: Any, where: str) -> tuple[Any, ...]:
    """Read a pipeline's steps as `kind`, leaving out its plumbing and steps that are None."""
    listed: tuple[Settings | None, ...] = typed(tuple[dict[str, object] | None, ...], steps, where)
    for step in listed:
        if lookup(step, "color_type", "color") != "color":
            raise EdgedetError(f"Cannot use this config: {where} must load images in colour.")
    return tuple(
        typed(kind, step, f"{where}.{index}")
        for index, step in enumerate(listed)
        if step is not None and str(step.get("type")) not in PLUMBING
    )


def read_input(settings: Settings) -> InputRules:
    """Return what testing does to an image: a preset's `input_size`, or a config's pipeline."""
    if "input_size" in settings:
        return InputRules(
            size=typed(tuple[int, int], settings["input_size"], "input_size"),
            fixed=True,
            pad_color=typed(Triple | None, settings.get("pad_color"), "pad_color"),
        )
    loader = (
        "test_dataloader"
        if innermost_dataset(settings, "test_dataloader").get("pipeline")
        else "val_dataloader"
    )
    section = innermost_dataset(settings, loader).get("pipeline") or settings.get(
        "test_pipeline", ()
    )
    steps = read_steps(section, pipeline.Resize | pipeline.Pad, f"{loader}.dataset.pipeline")
    if [step.type for step in steps] not in (["Resize"], ["Resize", "Pad"]):
        raise EdgedetError(
            f"{loader}.dataset.pipeline must have one Resize, and then at most one Pad."
        )
    resize, (width, height) = steps[0], steps[0].scale
    size = (min(width, height), max(width, height)) if resize.keep_ratio else (height, width)
    rules = InputRules(size=size, keep_ratio=resize.keep_ratio)
    if len(steps) == 1:
        return rules
    pad: pipeline.Pad = steps[1]
    if pad.size_divisor not in (None, lookup(settings, "model.data_preprocessor.pad_size_divisor")):
        raise EdgedetError(
            "The test pipeline's Pad.size_divisor must equal data_preprocessor.pad_size_divisor."
        )
    if pad.size not in (None, size[::-1]):
        raise EdgedetError("The test pipeline's Pad.size must equal the scale of its Resize.")
    return replace(rules, fixed=pad.size is not None, pad_color=pad.color)
