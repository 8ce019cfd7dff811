"""edgedet's own presets: small detectors on timm's backbones."""

from __future__ import annotations

from functools import partial

from edgedet.config.presets.base import SKIP_CROWDS, Preset, nms_rules, with_recipe
from edgedet.config.settings import Settings, with_options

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


def _coder(shift: float, **more: object) -> Settings:
    return {
        "type": "DeltaXYWHBBoxCoder",
        "target_stds": [shift, shift, 2 * shift, 2 * shift],
        **more,
    }


def _fpn(*, width: int, levels: int) -> Settings:
    return {
        "type": "FPN",
        "out_channels": width,
        "num_outs": levels,
        "add_extra_convs": "on_output",
        "norm_cfg": _BN,
    }


def _anchors(levels: int, scale: float = 4, ratios: tuple[float, ...] = (1.0,)) -> Settings:
    strides = [8 * 2**level for level in range(levels)]
    return {
        "type": "AnchorGenerator",
        "strides": strides,
        "scales": [scale],
        "ratios": list(ratios),
        "center_offset": 0.5,
    }


def _retinanet(backbone: Settings, *, width: int, depth: int, levels: int, lr: float) -> Settings:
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
        "neck": _fpn(width=width, levels=levels),
        "bbox_head": head,
        "train_cfg": {"assigner": {"type": "AlignedAssigner"}},
        "test_cfg": nms_rules(),
    }
    return with_recipe(model, lr=lr)


def _small() -> Settings:
    """About as fast as YOLO26n. At 64 channels its head would make it slower."""
    backbone = {**_MOBILE, "model_name": "mobilenetv3_large_100.ra_in1k", "frozen_stages": 2}
    crop, jitter = (f"train_dataloader.dataset.pipeline.{step}" for step in (0, 2))
    changes = {
        "model.bbox_head.loss_bbox.loss_weight": 2.5,
        "optim_wrapper.optimizer.type": "Muon",
        "optim_wrapper.optimizer.weight_decay": 0.1,
        "optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult": 0.3,
        "teacher": {"model_name": "vit_small_patch14_dinov2.lvd142m", "loss_weight": 2.0},
        "train_cfg.max_epochs": 100,
        f"{crop}.size": [384, 384],
        f"{crop}.scale_range": [0.55, 1.9],
        f"{crop}.mosaic": 0.8,
        f"{crop}.fade": 0.2,
        f"{crop}.whole": 0.1,
        f"{jitter}.brightness": 0.4,
        f"{jitter}.saturation": 0.6,
        f"{jitter}.hue": 0.04,
    }
    return with_options(_retinanet(backbone, width=48, depth=2, levels=4, lr=2e-3), changes)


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
    train = {"assigner": {"type": "ATSSAssigner", "topk": 9, **SKIP_CROWDS}}
    model = {
        "type": "ATSS",
        "backbone": _MOBILE,
        "neck": _fpn(width=64, levels=4),
        "bbox_head": head,
    }
    return with_recipe({**model, "train_cfg": train, "test_cfg": nms_rules()})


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
            **SKIP_CROWDS,
        }
    }
    model = {
        "type": "YOLOF",
        "backbone": {**_MOBILE, "out_indices": [4]},
        "neck": neck,
        "bbox_head": head,
    }
    return with_recipe({**model, "train_cfg": train, "test_cfg": nms_rules()})


def _stage_rules(
    *, positive: float, negative: float, samples: int, positive_share: float, low_quality: bool
) -> Settings:
    assigner = {
        "pos_iou_thr": positive,
        "neg_iou_thr": negative,
        "min_pos_iou": 0.1,
        "match_low_quality": low_quality,
    }
    return {
        "assigner": {"type": "MaxIoUAssigner", **assigner, **SKIP_CROWDS},
        "sampler": {"type": "RandomSampler", "num": samples, "pos_fraction": positive_share},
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
        "neck": _fpn(width=64, levels=4),
        "rpn_head": head,
        "train_cfg": {
            "rpn": _stage_rules(
                positive=0.6, negative=0.3, samples=256, positive_share=0.5, low_quality=True
            )
        },
        "test_cfg": {"rpn": nms_rules(0.7, score_thr=0, max_per_img=300)},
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
    rules = [
        _stage_rules(positive=iou, negative=iou, samples=64, positive_share=0.25, low_quality=False)
        for iou in (0.5, 0.6, 0.7)[:stages]
    ]
    model = _rpn_model()
    model["train_cfg"] |= {
        "rpn_proposal": nms_rules(0.7, score_thr=0, nms_pre=300, max_per_img=300),
        "rcnn": rules if stages > 1 else rules[0],
    }
    model["test_cfg"] = {
        "rpn": nms_rules(0.7, score_thr=0, nms_pre=300, max_per_img=150),
        "rcnn": nms_rules(0.5),
    }
    return with_recipe(
        {**model, "type": "CascadeRCNN" if stages > 1 else "FasterRCNN", "roi_head": roi_head}
    )


NATIVE_PRESETS = {
    "retinanet-nano": Preset(partial(_retinanet, _MOBILE, width=64, depth=2, levels=4, lr=2e-3)),
    "retinanet-small": Preset(_small),
    "retinanet-r18": Preset(
        partial(_retinanet, _resnet(18), width=128, depth=2, levels=4, lr=1e-3)
    ),
    "retinanet-r50": Preset(
        partial(_retinanet, _resnet(50), width=256, depth=4, levels=5, lr=5e-4)
    ),
    "atss-nano": Preset(_atss),
    "yolof-nano": Preset(_yolof),
    "rpn-nano": Preset(lambda: with_recipe(_rpn_model())),
    "faster-rcnn-nano": Preset(partial(_rcnn, stages=1)),
    "cascade-rcnn-nano": Preset(partial(_rcnn, stages=3)),
}
