"""Settings that MMDetection has renamed, dropped or qualified, restated under today's names."""

from __future__ import annotations

import re
from typing import Any

from edgedet.config.settings import Settings, without
from edgedet.errors import EdgedetError

# By the section's type: each old key and its new one.
_RENAMED = {
    "nms": {"iou_thr": "iou_threshold"},
    "RoIAlign": {"out_size": "output_size", "sample_num": "sampling_ratio"},
}
_SCOPE = re.compile(r"^(mmdet|mmcv|mmengine)\.")  # As in type="mmdet.RetinaNet".


def with_current_names(node: Any, where: str = "") -> Any:
    """Return a copy of a config, or of its part at the dotted path `where`, with today's keys."""
    if isinstance(node, (list, tuple)):
        items = [with_current_names(item, f"{where}.{index}") for index, item in enumerate(node)]
        return items if isinstance(node, list) else tuple(items)
    if not isinstance(node, dict):
        return node
    section = {
        key: with_current_names(value, f"{where}.{key}".lstrip("."))
        for key, value in without(node, "_scope_").items()
    }
    if isinstance(kind := section.get("type"), str):
        kind = section["type"] = _SCOPE.sub("", kind)
        for old, new in _RENAMED.get(kind, {}).items():
            _rename(section, old, new, where)
    # Until 2.12, a second flag said what an FPN's extra levels are made from.
    on_inputs = section.pop("extra_convs_on_inputs", True) if kind == "FPN" else True
    if not on_inputs and section.get("add_extra_convs") is True:
        section["add_extra_convs"] = "on_output"
    if where.endswith(("test_cfg.rpn", "train_cfg.rpn_proposal")):
        _restate_proposals(section, where)
    return section


def _restate_proposals(rules: Settings, where: str) -> None:
    """Read the RPN's early keys as the last 2.x release does, which ignores two of them."""
    if "nms_thr" in rules and isinstance(rules.setdefault("nms", {"type": "nms"}), dict):
        rules["nms"]["nms_thr"] = rules.pop("nms_thr")
        _rename(rules["nms"], "nms_thr", "iou_threshold", f"{where}.nms")
    _rename(rules, "max_num", "max_per_img", where)
    rules.pop("nms_across_levels", None)
    if "nms_post" in rules:
        rules.setdefault("max_per_img", rules.pop("nms_post"))


def _rename(section: Settings, old: str, new: str, where: str) -> None:
    if old not in section:
        return
    value = section.pop(old)
    if section.setdefault(new, value) != value:
        raise EdgedetError(
            f"Cannot use this config: {where}.{new} is {section[new]!r}, but its older name "
            f"{old} is {value!r}.\nGive both the same value, or delete {old}."
        )
