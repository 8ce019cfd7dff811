"""What training changes in a preset to suit a dataset. `train/fit.py` chooses the values."""

from __future__ import annotations

import copy
from dataclasses import dataclass

from edgedet.config.settings import Settings
from edgedet.spec import Size


@dataclass(frozen=True, kw_only=True)
class AnchorShapes:
    ratios: tuple[float, ...]
    scales: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class BoxLimits:
    """How many boxes go into NMS and come out of it."""

    candidates: int | None  # For each level. None keeps the preset's.
    boxes: int  # For each image.


@dataclass(frozen=True, kw_only=True)
class PresetFit:
    """A field that is None keeps the preset's value. Sizes are height, width."""

    input_size: Size
    crop_size: Size | None = None
    anchors: AnchorShapes | None = None
    detections: BoxLimits | None = None
    proposals: BoxLimits | None = None  # Of a two-stage model, in training and in testing.
    nms_across_classes: bool | None = None
    backbone_lr_mult: float | None = None
    epochs: int | None = None
    val_interval: int | None = None

    def applied_to(self, preset: Settings) -> Settings:
        """Return a copy of a preset's plain settings, which checkpoints store, with this fit."""
        settings = copy.deepcopy(preset)
        settings["input_size"] = list(self.input_size)
        self._apply_to_model(settings["model"])
        if self.crop_size is not None:
            height, width = self.crop_size
            settings["train_dataloader"]["dataset"]["pipeline"][0]["size"] = [width, height]
        if self.backbone_lr_mult is not None:
            multipliers = settings["optim_wrapper"]["paramwise_cfg"]["custom_keys"]
            multipliers["backbone"]["lr_mult"] = self.backbone_lr_mult
        if self.epochs is not None:
            settings["train_cfg"]["max_epochs"] = self.epochs
        if self.val_interval is not None:
            settings["train_cfg"]["val_interval"] = self.val_interval
        return settings

    def _apply_to_model(self, model: Settings) -> None:
        test = model["test_cfg"]
        last_stage = test.get("rcnn") or test.get("rpn") or test
        if self.anchors is not None:
            head = model.get("rpn_head") or model["bbox_head"]
            shapes = {"ratios": list(self.anchors.ratios), "scales": list(self.anchors.scales)}
            head["anchor_generator"] = {**(head.get("anchor_generator") or {}), **shapes}
        if self.detections is not None:
            _set_limits(last_stage, self.detections)
        if self.proposals is not None:
            _set_limits(test["rpn"], self.proposals)
            _set_limits(model["train_cfg"]["rpn_proposal"], self.proposals)
        if self.nms_across_classes is not None:
            last_stage["nms"]["class_agnostic"] = self.nms_across_classes


def _set_limits(rules: Settings, limits: BoxLimits) -> None:
    rules["max_per_img"] = limits.boxes
    if limits.candidates is not None:
        rules["nms_pre"] = limits.candidates
