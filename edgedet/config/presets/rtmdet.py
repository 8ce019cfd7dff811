"""RTMDet with MMDetection's COCO weights, and edgedet's recipe to fine-tune it by."""

from __future__ import annotations

from functools import partial

from edgedet.config.presets.base import SKIP_CROWDS, Preset, nms_rules, with_recipe
from edgedet.config.settings import Settings

_DOWNLOADS = "https://download.openmmlab.com/mmdetection/v3.0/rtmdet"
_BN = {"type": "BN"}


def _rtmdet(*, depth: float, width: float) -> Settings:
    """Return the stock model of that size. `depth` and `width` are shares of RTMDet-l's."""
    channels = int(256 * width)
    model = {
        "type": "RTMDet",
        "data_preprocessor": {
            "type": "DetDataPreprocessor",
            "mean": [103.53, 116.28, 123.675],
            "std": [57.375, 57.12, 58.395],
        },
        "backbone": {
            "type": "CSPNeXt",
            "deepen_factor": depth,
            "widen_factor": width,
            "frozen_stages": 1,
            "norm_cfg": _BN,
        },
        "neck": {
            "type": "CSPNeXtPAFPN",
            "out_channels": channels,
            "num_csp_blocks": 1,
            "norm_cfg": _BN,
        },
        "bbox_head": {
            "type": "RTMDetSepBNHead",
            "num_classes": 80,
            "feat_channels": channels,
            "stacked_convs": 2,
            "with_objectness": False,
            "norm_cfg": _BN,
            "anchor_generator": {"type": "MlvlPointGenerator", "offset": 0, "strides": [8, 16, 32]},
            "loss_cls": {"type": "QualityFocalLoss"},
            "loss_bbox": {"type": "GIoULoss", "loss_weight": 2.0},
        },
        "train_cfg": {"assigner": {"type": "DynamicSoftLabelAssigner", **SKIP_CROWDS}},
        "test_cfg": nms_rules(0.65, nms_pre=30000, score_thr=0.001, max_per_img=300),
    }
    return {
        **with_recipe(model, lr=5e-4),
        "input_size": [640, 640],
        "pad_color": [114, 114, 114],
        "test_dataloader": {"dataset": {"type": "CocoDataset"}},  # For its class names.
    }


def _preset(config: str, stamp: str, *, depth: float, width: float) -> Preset:
    return Preset(
        partial(_rtmdet, depth=depth, width=width),
        weights_url=f"{_DOWNLOADS}/{config}/{config}_{stamp}.pth",
        weights_name="the COCO weights",
        licence="Apache-2.0",
        # A new class scores over 0.001 almost everywhere, and NMS would take seconds an image.
        training_options={"model.test_cfg": nms_rules(0.65)},
    )


RTMDET_PRESETS = {
    "rtmdet-tiny-coco": _preset(
        "rtmdet_tiny_8xb32-300e_coco", "20220902_112414-78e30dcc", depth=0.167, width=0.375
    ),
    "rtmdet-s-coco": _preset(
        "rtmdet_s_8xb32-300e_coco", "20220905_161602-387a891e", depth=0.33, width=0.5
    ),
}
