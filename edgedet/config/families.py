"""The values that a config's `model.type` may have."""

from __future__ import annotations

from typing import Literal

from edgedet.config.settings import Settings, lookup, typed
from edgedet.errors import EdgedetError

Family = Literal[
    "RetinaNet",
    "ATSS",
    "YOLOF",
    "RTMDet",
    "SingleStageDetector",
    "RPN",
    "FasterRCNN",
    "CascadeRCNN",
]


def require_known_detector(settings: Settings) -> None:
    """Refuse another detector by its name, and a mask head, before any setting that they bring."""
    if "model" not in settings:
        raise EdgedetError(
            "The config has no `model`. Give a detector's config, or a preset's name."
        )
    typed(Family, lookup(settings, "model.type"), "model.type")
    if lookup(settings, "model.roi_head.mask_head"):
        raise EdgedetError(
            "Cannot use this config: model.roi_head.mask_head is set, and edgedet has no masks."
        )
