"""The built-in configs, in the same layout as a config file's, so that options work on them too.

Training fits a preset's classes, input size, anchors and length to the data (`train/fit.py`), and
stores the result in the checkpoint. So a change here does not affect stored checkpoints.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from edgedet.config.settings import Settings

_IMAGENET = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375], "bgr_to_rgb": True}
_SKIP_CROWDS = {"ignore_iof_thr": 0.5}  # An anchor mostly inside one is not background.
_BN = {"type": "BN"}
_MOBILE = {
    "type": "TimmBackbone",
    "model_name": "mobilenetv4_conv_small.e2400_r224_in1k",
    "out_indices": [2, 3, 4],
    "frozen_stages": 1,
}


def _resnet(depth: int) -> Settings:
    name = f"resnet{depth}.a1_in1k"
    return {**_MOBILE, "model_name": name, "frozen_stages": 2}


def _test(iou: float = 0.6, **more: float) -> Settings:
    nms = {"type": "nms", "iou_threshold": iou}
    return {
        "nms_pre": 1000,
        "min_bbox_size": 0,
        "score_thr": 0.05,
        "nms": nms,
        "max_per_img": 100,
        **more,
    }


def _coder(shift: float, **more: object) -> Settings:
    return {
        "type": "DeltaXYWHBBoxCoder",
        "target_stds": [shift, shift, 2 * shift, 2 * shift],
        **more,
    }


def _fpn(width: int, levels: int) -> Settings:
    return {
        "type": "FPN",
        "out_channels": width,
        "num_outs": levels,
        "add_extra_convs": "on_output",
        "norm_cfg": _BN,
    }


def _anchors(levels: int, scale: float = 4, ratios: tuple[float, ...] = (1.0,)) -> Settings:
    strides = [8 << level for level in range(levels)]
    return {
        "type": "AnchorGenerator",
        "strides": strides,
        "scales": [scale],
        "ratios": list(ratios),
        "center_offset": 0.5,
    }


def _preset(model: Settings, *, lr: float = 2e-3, backbone_lr: float = 0.5) -> Settings:
    """Add the training recipe that all the presets share."""
    preprocessor = {"type": "DetDataPreprocessor", **_IMAGENET, "pad_size_divisor": 32}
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
                "custom_keys": {"backbone": {"lr_mult": backbone_lr}},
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


def _retinanet(
    backbone: Settings, width: int, depth: int, levels: int, **recipe: float
) -> Settings:
    head = {
        "type": "RetinaSepBNHead",
        "num_classes": 80,
        "feat_channels": width,
        "stacked_convs": depth,
        "norm_cfg": _BN,
        "anchor_generator": _anchors(levels),
        "bbox_coder": _coder(0.25),
        "reg_decoded_bbox": True,
        "loss_cls": {"type": "QualityFocalLoss"},
        "loss_bbox": {"type": "GIoULoss", "loss_weight": 2.0},
    }
    model = {
        "type": "RetinaNet",
        "backbone": backbone,
        "neck": _fpn(width, levels),
        "bbox_head": head,
        "train_cfg": {"assigner": {"type": "AlignedAssigner"}},
        "test_cfg": _test(),
    }
    return _preset(model, **recipe)


def _atss() -> Settings:
    head = {
        "type": "ATSSHead",
        "num_classes": 80,
        "feat_channels": 64,
        "stacked_convs": 2,
        "norm_cfg": {"type": "GN", "num_groups": 16},
        "anchor_generator": _anchors(4, scale=6),
        "bbox_coder": _coder(0.1),
        "loss_cls": {"type": "FocalLoss"},
        "loss_bbox": {"type": "GIoULoss", "loss_weight": 2.0},
    }
    train = {"assigner": {"type": "ATSSAssigner", "topk": 9, **_SKIP_CROWDS}}
    model = {"type": "ATSS", "backbone": _MOBILE, "neck": _fpn(64, 4), "bbox_head": head}
    return _preset({**model, "train_cfg": train, "test_cfg": _test()})


def _yolof() -> Settings:
    neck = {
        "type": "DilatedEncoder",
        "out_channels": 128,
        "block_mid_channels": 32,
        "num_residual_blocks": 4,
        "block_dilations": [1, 2, 3, 4],
    }
    head = {
        "type": "YOLOFHead",
        "num_classes": 80,
        "num_cls_convs": 2,
        "num_reg_convs": 2,
        "anchor_generator": {**_anchors(1), "strides": [32], "scales": [1, 2, 4, 8, 16]},
        "bbox_coder": _coder(0.25, add_ctr_clamp=True, ctr_clamp=32),
        "reg_decoded_bbox": True,
        "loss_cls": {"type": "FocalLoss"},
        "loss_bbox": {"type": "GIoULoss"},
    }
    train = {
        "assigner": {
            "type": "UniformAssigner",
            "pos_ignore_thr": 0.15,
            "neg_ignore_thr": 0.7,
            **_SKIP_CROWDS,
        }
    }
    model = {
        "type": "YOLOF",
        "backbone": {**_MOBILE, "out_indices": [4]},
        "neck": neck,
        "bbox_head": head,
    }
    return _preset({**model, "train_cfg": train, "test_cfg": _test()})


def _stage_rules(
    positive: float, negative: float, num: int, share: float, rescue: bool
) -> Settings:
    assigner = {
        "pos_iou_thr": positive,
        "neg_iou_thr": negative,
        "min_pos_iou": 0.1,
        "match_low_quality": rescue,
    }
    return {
        "assigner": {"type": "MaxIoUAssigner", **assigner, **_SKIP_CROWDS},
        "sampler": {"type": "RandomSampler", "num": num, "pos_fraction": share},
    }


def _rpn_model() -> Settings:
    head = {
        "type": "RPNHead",
        "feat_channels": 64,
        "anchor_generator": _anchors(4, ratios=(0.5, 1.0, 2.0)),
        "bbox_coder": _coder(0.25),
        "loss_bbox": {"type": "L1Loss"},
    }
    return {
        "type": "RPN",
        "backbone": _MOBILE,
        "neck": _fpn(64, 4),
        "rpn_head": head,
        "train_cfg": {"rpn": _stage_rules(0.6, 0.3, 256, 0.5, rescue=True)},
        "test_cfg": {"rpn": _test(0.7, score_thr=0, max_per_img=300)},
    }


def _rcnn(stages: int) -> Settings:
    heads = [
        {
            "type": "Shared2FCBBoxHead",
            "num_classes": 80,
            "fc_out_channels": 256,
            "bbox_coder": _coder(0.1 / (stage + 1)),
            "reg_class_agnostic": stages > 1,
            "loss_bbox": {"type": "L1Loss"},
        }
        for stage in range(stages)
    ]
    layer = {"type": "RoIAlign", "output_size": 7, "sampling_ratio": 2}
    roi_head = {
        "type": "CascadeRoIHead" if stages > 1 else "StandardRoIHead",
        "num_stages": stages,
        "stage_loss_weights": [0.5**stage for stage in range(stages)],
        "bbox_roi_extractor": {
            "type": "SingleRoIExtractor",
            "roi_layer": layer,
            "featmap_strides": [8, 16, 32],
        },
        "bbox_head": heads if stages > 1 else heads[0],
    }
    rules = [_stage_rules(iou, iou, 64, 0.25, rescue=False) for iou in (0.5, 0.6, 0.7)[:stages]]
    model = _rpn_model()
    model["train_cfg"] |= {
        "rpn_proposal": _test(0.7, score_thr=0, nms_pre=300, max_per_img=300),
        "rcnn": rules if stages > 1 else rules[0],
    }
    model["test_cfg"] = {
        "rpn": _test(0.7, score_thr=0, nms_pre=300, max_per_img=150),
        "rcnn": _test(0.5),
    }
    return _preset(
        {**model, "type": "CascadeRCNN" if stages > 1 else "FasterRCNN", "roi_head": roi_head}
    )


def torchvision_retinanet(version: int) -> Settings:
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
            **_IMAGENET,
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
            "num_classes": 91,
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
                **_SKIP_CROWDS,
            }
        },
        "test_cfg": _test(0.5, min_bbox_size=-1, max_per_img=300),
    }
    return {**_preset(model, lr=1e-4), "input_size": [800, 1333]}


# The presets that come with published weights -> their version of torchvision's RetinaNet.
TORCHVISION = {"retinanet-r50-coco": 1, "retinanet-r50-coco-v2": 2}

PRESETS: dict[str, Callable[[], Settings]] = {
    "retinanet-nano": lambda: _retinanet(_MOBILE, 64, 2, 4),
    "retinanet-r18": lambda: _retinanet(_resnet(18), 128, 2, 4, lr=1e-3),
    "retinanet-r50": lambda: _retinanet(_resnet(50), 256, 4, 5, lr=5e-4),
    "atss-nano": _atss,
    "yolof-nano": _yolof,
    "rpn-nano": lambda: _preset(_rpn_model()),
    "faster-rcnn-nano": partial(_rcnn, 1),
    "cascade-rcnn-nano": partial(_rcnn, 3),
    **{name: partial(torchvision_retinanet, version) for name, version in TORCHVISION.items()},
}
