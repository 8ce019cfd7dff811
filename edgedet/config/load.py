"""Finds the settings that CFG stands for: a preset's name, or the path of a config file."""

from __future__ import annotations

import json
import os

from edgedet.config.old_names import with_current_names
from edgedet.config.presets import PRESETS
from edgedet.config.settings import CONFIG_SUFFIXES, Settings, lookup, read_settings, with_options
from edgedet.config.version2 import upgrade
from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.formats.names import did_you_mean


def is_preset(cfg: PathLike) -> bool:
    return str(cfg) in PRESETS


def is_config(cfg: PathLike) -> bool:
    return is_preset(cfg) or os.path.splitext(cfg)[1] in CONFIG_SUFFIXES


def preset_advice(cfg: PathLike) -> str:
    """Return what to tell a user whose CFG is no preset."""
    return f"{did_you_mean(str(cfg), PRESETS)}The presets are {', '.join(PRESETS)}."


def published_weights_url(cfg: PathLike) -> str | None:
    """Return where the weights of a preset are published, or None if CFG has none."""
    return PRESETS[str(cfg)].weights_url if is_preset(cfg) else None


def load_settings(cfg: PathLike) -> Settings:
    """Return the plain settings of a preset or a config file, in MMDetection 3.x's layout."""
    if is_preset(cfg):
        # Through JSON, so that no section is shared with another, or with the preset.
        return json.loads(json.dumps(PRESETS[str(cfg)].settings()))
    if not os.path.exists(cfg) and not os.path.splitext(cfg)[1]:
        raise EdgedetError(f"{cfg} is neither a config file nor a preset.\n{preset_advice(cfg)}")
    return upgrade(with_current_names(read_settings(cfg)))


def with_class_count(settings: Settings, count: int) -> Settings:
    """Return the settings with `count` classes in each head that tells classes apart."""
    heads = lookup(settings, "model.roi_head.bbox_head")
    if isinstance(heads, (list, tuple)):
        paths = [f"model.roi_head.bbox_head.{stage}" for stage in range(len(heads))]
    else:
        paths = [p for p in ("model.roi_head.bbox_head", "model.bbox_head") if lookup(settings, p)]
    return with_options(settings, {f"{path}.num_classes": count for path in paths})
