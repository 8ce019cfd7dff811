"""What a preset is, and the settings that all presets share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from edgedet.config.settings import Settings

Weights = dict[str, Any]  # A state_dict. Presets are listed without importing PyTorch.

IMAGENET = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375], "bgr_to_rgb": True}
SKIP_CROWDS = {"ignore_iof_thr": 0.5}  # An anchor mostly inside one is not background.


@dataclass(frozen=True, kw_only=True)
class Converted:
    """Another tool's checkpoint in edgedet's terms."""

    weights: Weights  # Under edgedet's parameter names.
    settings: Settings  # Of the model that these weights fit.
    classes: tuple[str, ...]  # Used if the file names none.


@dataclass(frozen=True, kw_only=True)
class Converter:
    """Reads the checkpoints of another tool."""

    origin: str  # For messages, as in "a torchvision RetinaNet".
    recognises: Callable[[Weights], bool]
    convert: Callable[[Weights, str], Converted]  # Takes the weights and their file's name.


@dataclass(frozen=True)
class Preset:
    settings: Callable[[], Settings]
    weights_url: str | None = None  # Downloaded where no checkpoint is given.
    converter: Converter | None = None  # For weights with another tool's parameter names.
    weights_name: str = "the published weights"  # For messages.
    licence: str | None = None  # Of the published weights.
    # Dotted keys that training changes, where `settings` follow the published model's.
    training_options: dict[str, Any] = field(default_factory=dict)


def nms_rules(iou: float = 0.6, **more: float) -> Settings:
    """Return a `test_cfg` with this NMS threshold, and any `more` settings."""
    nms = {"type": "nms", "iou_threshold": iou}
    return {
        "nms_pre": 1000,
        "min_bbox_size": 0,
        "score_thr": 0.05,
        "nms": nms,
        "max_per_img": 100,
        **more,
    }


def with_recipe(model: Settings, *, lr: float = 2e-3) -> Settings:
    """Add the training recipe that all the presets share."""
    preprocessor = {"type": "DetDataPreprocessor", **IMAGENET, "pad_size_divisor": 32}
    pipeline = [
        {
            "type": "ScaleCrop",
            "size": [448, 448],
            "scale_range": [0.75, 1.33],
            "mosaic": 0.2,
            "fade": 0.5,
        },
        {"type": "RandomFlip", "prob": 0.5},
        {"type": "ColorJitter", "brightness": 0.3, "contrast": 0.2, "saturation": 0.4, "hue": 0.02},
    ]
    return {
        "model": {"data_preprocessor": preprocessor, **model},
        "input_size": [512, 512],
        "train_dataloader": {
            "batch_size": 8,
            "per_process": False,
            "num_workers": 8,
            "balance": 0.25,
            "dataset": {"pipeline": pipeline},
        },
        "optim_wrapper": {
            "type": "AmpOptimWrapper",
            "optimizer": {"type": "AdamW", "lr": lr, "weight_decay": 0.05},
            "paramwise_cfg": {
                "norm_decay_mult": 0,
                "bias_decay_mult": 0,
                "custom_keys": {"backbone": {"lr_mult": 0.5}},
            },
            "clip_grad": {"max_norm": 10},
        },
        "param_scheduler": [
            {"type": "LinearLR", "start_factor": 0.05, "by_epoch": False, "end": 40},
            {"type": "CosineAnnealingLR", "eta_min_ratio": 0.02, "convert_to_iter_based": True},
        ],
        "train_cfg": {"type": "EpochBasedTrainLoop", "max_epochs": 40, "val_interval": 5},
        "custom_hooks": [{"type": "EMAHook", "momentum": 0.002}],
    }
