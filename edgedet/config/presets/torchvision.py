"""torchvision's RetinaNets as presets, and the converter of their checkpoints."""

from __future__ import annotations

import re
from functools import partial

from edgedet.config.class_names import coco_categories
from edgedet.config.presets.base import (
    IMAGENET,
    SKIP_CROWDS,
    Converted,
    Converter,
    Preset,
    Weights,
    nms_rules,
    with_recipe,
)
from edgedet.config.settings import Settings

_DOWNLOADS = "https://download.pytorch.org/models"
_V1_FILE = "retinanet_resnet50_fpn_coco-eeacb38b.pth"
_V2_FILE = "retinanet_resnet50_fpn_v2_coco-5905b1c5.pth"
_CLASSIFIER = "head.classification_head.cls_logits.bias"
_V2_ONLY = "head.regression_head.conv.0.1.weight"  # A GroupNorm's.
_ANCHORS_PER_CELL = 9
_RENAMES = [
    (r"backbone\.body\.", "backbone."),
    (r"backbone\.fpn\.inner_blocks\.(\d)\.(?:0\.)?", r"neck.lateral_convs.\1.conv."),
    (r"backbone\.fpn\.layer_blocks\.(\d)\.(?:0\.)?", r"neck.fpn_convs.\1.conv."),
    (r"backbone\.fpn\.extra_blocks\.p6\.", "neck.fpn_convs.3.conv."),
    (r"backbone\.fpn\.extra_blocks\.p7\.", "neck.fpn_convs.4.conv."),
    (r"head\.classification_head\.cls_logits\.", "bbox_head.retina_cls."),
    (r"head\.regression_head\.bbox_reg\.", "bbox_head.retina_reg."),
    (r"head\.classification_head\.conv\.", "bbox_head.cls_convs."),
    (r"head\.regression_head\.conv\.", "bbox_head.reg_convs."),
    (r"(bbox_head\.\w+_convs\.\d)\.0\.", r"\1.conv."),
    (r"(bbox_head\.\w+_convs\.\d)\.1\.", r"\1.gn."),
]


def torchvision_retinanet(version: int, num_classes: int = 91) -> Settings:
    """The model of torchvision's `retinanet_resnet50_fpn` (version 1) or `..._v2`."""
    anchors = {
        "type": "TorchvisionAnchorGenerator",
        "strides": [8, 16, 32, 64, 128],
        "octave_base_scale": 4,
        "scales_per_octave": 3,
        "ratios": [0.5, 1.0, 2.0],
    }
    model = {
        "type": "RetinaNet",
        "data_preprocessor": {
            "type": "TorchvisionPreprocessor",
            **IMAGENET,
            "pad_size_divisor": 32,
        },
        "backbone": {
            "type": "ResNet",
            "depth": 50,
            "out_indices": [1, 2, 3],
            "frozen_stages": 1,
            # Version 1 runs with no eps, so a dead channel's gradient would have no bound.
            "norm_cfg": {"type": "BN", "requires_grad": False},
        },
        "neck": {
            "type": "FPN",
            "out_channels": 256,
            "num_outs": 5,
            "add_extra_convs": "on_output" if version == 1 else "on_input",
            "relu_before_extra_convs": True,
        },
        "bbox_head": {
            "type": "RetinaHead",
            "num_classes": num_classes,
            "norm_cfg": None if version == 1 else {"type": "GN"},
            "anchor_generator": anchors,
            "bbox_coder": {"type": "TorchvisionBoxCoder"},
            "loss_cls": {"type": "FocalLoss"},
            "loss_bbox": {"type": "L1Loss" if version == 1 else "GIoULoss"},
            "reg_decoded_bbox": version == 2,
        },
        "train_cfg": {
            "assigner": {
                "type": "MaxIoUAssigner",
                "pos_iou_thr": 0.5,
                "neg_iou_thr": 0.4,
                **SKIP_CROWDS,
            }
        },
        "test_cfg": nms_rules(0.5, min_bbox_size=-1, max_per_img=300),
    }
    return {**with_recipe(model, lr=1e-4), "input_size": [800, 1333]}


def _convert(weights: Weights, file_name: str) -> Converted:
    """The weights themselves show their version and their number of classes."""
    count = len(weights[_CLASSIFIER]) // _ANCHORS_PER_CELL
    settings = torchvision_retinanet(2 if _V2_ONLY in weights else 1, count)
    if file_name == _V1_FILE:
        # torchvision runs this one file with an eps of 0, which some releases of PyTorch refuse.
        settings["model"]["backbone"]["norm_cfg"]["eps"] = 1e-30
    coco = coco_categories()
    classes = coco if count == len(coco) else tuple(map(str, range(count)))
    return Converted(weights=_renamed(weights), settings=settings, classes=classes)


def _renamed(weights: Weights) -> Weights:
    renamed = {}
    for key, value in weights.items():
        # Files from before torchvision 0.13 number a tower's convolutions and ReLUs in one row.
        if old := re.fullmatch(r"(head\.\w+\.conv)\.(\d)\.(weight|bias)", key):
            key = f"{old[1]}.{int(old[2]) // 2}.0.{old[3]}"
        for pattern, replacement in _RENAMES:
            key = re.sub(f"^{pattern}", replacement, key)
        renamed[key] = value
    return renamed


_CONVERTER = Converter(
    origin="a torchvision RetinaNet",
    recognises=lambda weights: _CLASSIFIER in weights,
    convert=_convert,
)
TORCHVISION_PRESETS = {
    name: Preset(
        partial(torchvision_retinanet, version),
        weights_url=f"{_DOWNLOADS}/{file}",
        weights_name="the COCO weights",
        converter=_CONVERTER,
    )
    for name, version, file in [
        ("retinanet-r50-coco", 1, _V1_FILE),
        ("retinanet-r50-coco-v2", 2, _V2_FILE),
    ]
}
