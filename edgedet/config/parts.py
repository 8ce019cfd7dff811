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
class PartSettings:
    """The base of the settings of a backbone, neck, head or assigner, which stand beside it."""

    type: str  # The part's key in its table, such as `HEADS`.


@dataclass(frozen=True, kw_only=True)
class Norm:
    type: Literal["BN", "SyncBN", "GN"] = "BN"
    requires_grad: bool = True
    num_groups: int = 32
    eps: float = 1e-5
    momentum: float = 0.1


@dataclass(frozen=True, kw_only=True)
class Activation:
    type: Literal["SiLU", "Swish", "ReLU"] = "SiLU"  # Swish is another name for SiLU.
    inplace: object = None


@dataclass(frozen=True, kw_only=True)
class Pretrained:
    type: Literal["Pretrained"] = "Pretrained"
    checkpoint: str
    prefix: str = ""


@dataclass(frozen=True, kw_only=True)
class BackboneSettings(PartSettings):
    init_cfg: Pretrained | None = None  # The weights that training starts from.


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
