"""The settings of a model's parts, under MMDetection's names and with its defaults.

These records are the list of what edgedet supports: a key or value that is not here is refused by
name. A field of type `object` is accepted because it cannot change the results.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from edgedet import spec
from edgedet.records import require
from edgedet.spec import Quad, Triple


@dataclass(frozen=True, kw_only=True)
class Norm:
    type: Literal["BN", "SyncBN", "GN"] = "BN"
    requires_grad: bool = True
    num_groups: int = 32
    eps: float = 1e-5
    momentum: float = 0.1


@dataclass(frozen=True, kw_only=True)
class Pretrained:
    type: Literal["Pretrained"] = "Pretrained"
    checkpoint: str
    prefix: str = ""


@dataclass(frozen=True, kw_only=True)
class ResNet:
    type: Literal["ResNet", "ResNeXt"]
    depth: Literal[18, 34, 50, 101, 152]
    groups: int = 1
    base_width: int = 4
    num_stages: Literal[1, 2, 3, 4] = 4
    strides: tuple[int, ...] = (1, 2, 2, 2)
    dilations: tuple[int, ...] = (1, 1, 1, 1)
    out_indices: tuple[int, ...] = (0, 1, 2, 3)
    style: Literal["pytorch", "caffe"] = "pytorch"
    frozen_stages: int = -1
    norm_cfg: Norm = Norm()
    norm_eval: bool = True
    zero_init_residual: bool = True
    init_cfg: Pretrained | None = None
    in_channels: Literal[3] = 3
    base_channels: Literal[64] = 64
    deep_stem: Literal[False] = False
    avg_down: Literal[False] = False
    dcn: None = None
    plugins: None = None
    conv_cfg: None = None
    stage_with_dcn: object = None
    with_cp: object = None

    def __post_init__(self) -> None:
        require(self.norm_cfg.type != "GN", "norm_cfg.type cannot be 'GN'")
        require(self.groups == 1 or self.depth >= 50, "groups need a depth of 50 or more")
        per_stage = len(self.strides) == len(self.dilations) == self.num_stages
        require(per_stage, "strides and dilations need one value for each stage")
        exist = all(0 <= index < self.num_stages for index in self.out_indices)
        require(self.out_indices and exist, "out_indices must name stages that exist")


@dataclass(frozen=True, kw_only=True)
class TimmBackbone:
    """Any timm model that gives feature maps. `frozen_stages` of them stay fixed, finest first."""

    type: Literal["TimmBackbone"]
    model_name: str
    out_indices: tuple[int, ...]
    pretrained: bool = True
    frozen_stages: int = 0


@dataclass(frozen=True, kw_only=True)
class Upsample:
    mode: Literal["nearest"] = "nearest"


@dataclass(frozen=True, kw_only=True)
class Fpn:
    type: Literal["FPN"]
    in_channels: tuple[int, ...] | None = None  # The backbone's, if left out.
    out_channels: int
    num_outs: int
    start_level: int = 0
    end_level: int = -1
    add_extra_convs: Literal[False, True, "on_input", "on_lateral", "on_output"] = False
    relu_before_extra_convs: bool = False
    no_norm_on_lateral: bool = False
    norm_cfg: Norm | None = None
    upsample_cfg: Upsample = Upsample()
    conv_cfg: None = None
    act_cfg: None = None


@dataclass(frozen=True, kw_only=True)
class DilatedEncoder:
    type: Literal["DilatedEncoder"]
    in_channels: int | None = None
    out_channels: int
    block_mid_channels: int
    num_residual_blocks: int
    block_dilations: tuple[int, ...] = (2, 4, 6, 8)  # Fixed at these in early releases.

    def __post_init__(self) -> None:
        enough = len(self.block_dilations) >= self.num_residual_blocks
        require(enough, "block_dilations needs one value for each block")


@dataclass(frozen=True, kw_only=True)
class Anchors:
    """torchvision's generator has whole sizes, rounded corners and strides of canvas // grid."""

    type: Literal["AnchorGenerator", "TorchvisionAnchorGenerator"] = "AnchorGenerator"
    strides: tuple[int, ...]
    ratios: tuple[float, ...]  # Height over width.
    scales: tuple[float, ...] | None = None
    octave_base_scale: float | None = None
    scales_per_octave: int | None = None
    base_sizes: tuple[float, ...] | None = None
    scale_major: bool = True
    center_offset: float = 0.0
    centers: tuple[tuple[float, float], ...] | None = None
    use_box_type: object = None

    def __post_init__(self) -> None:
        octaves = bool(self.octave_base_scale and self.scales_per_octave)
        require(
            octaves != bool(self.scales),
            "give either scales, or octave_base_scale and scales_per_octave",
        )
        for values in (self.strides, self.ratios, self.all_scales):
            require(values and min(values) > 0, "strides, ratios and scales must be above 0")
        for per_level in (self.base_sizes, self.centers):
            fits = per_level is None or len(per_level) == len(self.strides)
            require(fits, "base_sizes and centers need one value for each stride")

    @property
    def all_scales(self) -> tuple[float, ...]:
        base, steps = self.octave_base_scale or 0, self.scales_per_octave or 0
        return self.scales or tuple(base * 2 ** (step / steps) for step in range(steps))

    @property
    def per_cell(self) -> int:
        return len(self.ratios) * len(self.all_scales)


@dataclass(frozen=True, kw_only=True)
class BoxCoder:
    type: Literal["DeltaXYWHBBoxCoder", "TorchvisionBoxCoder"] = "DeltaXYWHBBoxCoder"
    target_means: Quad = (0.0, 0.0, 0.0, 0.0)
    target_stds: Quad = (1.0, 1.0, 1.0, 1.0)
    clip_border: bool = True
    add_ctr_clamp: bool = False
    ctr_clamp: float = 32.0
    use_box_type: object = None

    def __post_init__(self) -> None:
        self.to_spec()

    def to_spec(self) -> spec.Coder:
        return spec.Coder(
            means=self.target_means,
            stds=self.target_stds,
            limit_shrink=self.type == "DeltaXYWHBBoxCoder" and not self.add_ctr_clamp,
            max_shift=self.ctr_clamp if self.add_ctr_clamp else None,
        )

    @property
    def clip(self) -> spec.Clip:
        return "before_nms" if self.clip_border else "never"


@dataclass(frozen=True, kw_only=True)
class Nms:
    type: Literal["nms"] = "nms"
    iou_threshold: float
    class_agnostic: bool = False
    split_thr: object = None


@dataclass(frozen=True, kw_only=True)
class TestRules:
    """A `test_cfg`."""

    nms: Nms
    max_per_img: int
    score_thr: float = 0.0
    nms_pre: int = -1
    min_bbox_size: float = -1.0
    mask_thr_binary: object = None  # Left over where a config drops its base's masks.

    def __post_init__(self) -> None:
        self.to_spec()

    def to_spec(self, group: Literal["class", "level"] = "class") -> spec.Selection:
        return spec.Selection(
            score_thr=self.score_thr,
            nms_pre=self.nms_pre if self.nms_pre > 0 else None,
            min_size=self.min_bbox_size if self.min_bbox_size >= 0 else None,
            iou_thr=self.nms.iou_threshold,
            nms_group="all" if self.nms.class_agnostic else group,
            max_per_img=self.max_per_img if self.max_per_img != -1 else spec.MAX_DETECTIONS,
        )


@dataclass(frozen=True, kw_only=True)
class FixedSizePad:
    type: Literal["BatchFixedSizePad"]
    size: tuple[int, int]  # Height, width.
    img_pad_value: Literal[0] = 0
    pad_mask: object = None


@dataclass(frozen=True, kw_only=True)
class Preprocessor:
    type: Literal["DetDataPreprocessor", "TorchvisionPreprocessor"] = "DetDataPreprocessor"
    mean: Triple = (0.0, 0.0, 0.0)
    std: Triple = (1.0, 1.0, 1.0)
    bgr_to_rgb: bool = False
    rgb_to_bgr: bool = False
    pad_size_divisor: int = 1
    pad_value: float = 0.0
    batch_augments: tuple[FixedSizePad, ...] | None = None
    pad_mask: object = None
    non_blocking: object = None
    boxtype2tensor: object = None

    def __post_init__(self) -> None:
        require(self.pad_size_divisor >= 1, "pad_size_divisor must be 1 or more")
        require(min(self.std) > 0, "std must be above 0")

    def padded(self, height: int, width: int) -> spec.Size:
        step = self.pad_size_divisor
        return math.ceil(height / step) * step, math.ceil(width / step) * step
