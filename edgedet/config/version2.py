"""MMDetection 2.x configs, restated in the 3.x layout as far as inference needs."""

from __future__ import annotations

from typing import Any

from edgedet.config.families import require_known_detector
from edgedet.config.settings import Settings, lookup, without
from edgedet.errors import EdgedetError

_PLUMBING = {"RandomFlip", "ImageToTensor", "DefaultFormatBundle", "Collect"}


def upgrade(settings: Settings) -> Settings:
    """Return a 2.x config in the 3.x layout, and any other config as it is."""
    steps = lookup(settings, "data.test.pipeline")
    if not steps or "test_dataloader" in settings:
        return settings
    require_known_detector(settings)  # Another detector's pipeline would only hide that cause.
    heads = (lookup(settings, f"model.{name}", {}) for name in ("bbox_head", "rpn_head"))
    if any("anchor_strides" in head for head in heads):
        raise EdgedetError(
            "This config is for MMDetection 1.x, whose anchors, boxes and labels differ.\n"
            "Give a config and a checkpoint of 2.x or 3.x."
        )
    wrapper: Settings = next((step for step in steps if step["type"] == "MultiScaleFlipAug"), {})
    scale = wrapper.get("img_scale")
    scale = scale[0] if isinstance(scale, list) and len(scale) == 1 else scale
    if not scale or wrapper.get("flip") or not isinstance(scale[0], int):
        raise EdgedetError(
            "data.test.pipeline needs a MultiScaleFlipAug with one img_scale and no flip."
        )
    preprocessor: dict[str, Any] = {}
    pipeline = []
    for step in wrapper["transforms"]:
        if step["type"] == "Normalize":
            preprocessor |= {
                "mean": step["mean"],
                "std": step["std"],
                "bgr_to_rgb": step.get("to_rgb", True),
            }
        elif step["type"] == "Pad" and preprocessor and set(step) == {"type", "size_divisor"}:
            preprocessor["pad_size_divisor"] = step["size_divisor"]
        elif step["type"] == "Resize":
            pipeline.append({"keep_ratio": True, **step, "scale": scale})
        elif step["type"] not in _PLUMBING:
            pipeline.append(step)
    model = {**settings["model"], "data_preprocessor": preprocessor}
    for section in ("train_cfg", "test_cfg"):  # At first, these stood beside the model.
        model[section] = model.get(section) or settings.get(section)
    dataset = {
        "type": lookup(settings, "data.test.type"),
        "metainfo": {"classes": lookup(settings, "data.test.classes")},
        "pipeline": pipeline,
    }
    rest = without(settings, "data", "train_cfg", "test_cfg")
    return {**rest, "model": model, "test_dataloader": {"dataset": dataset}}
