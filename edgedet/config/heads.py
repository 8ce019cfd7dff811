"""The settings that heads share, and those of a two-stage model's RoI head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from edgedet import spec
from edgedet.config.objective import BoxLoss, ClassLoss
from edgedet.config.parts import Anchors, BoxCoder, Norm, PartSettings
from edgedet.records import require


@dataclass(frozen=True, kw_only=True)
class HeadSettings(PartSettings):
    """What a model needs to know of any head."""

    num_classes: int
    in_channels: int | None = None  # The neck's, if left out.

    def __post_init__(self) -> None:
        require(self.num_classes >= 1, "num_classes must be 1 or more")

    @property
    def level_strides(self) -> tuple[int, ...]:
        """The stride of each map that the head reads. Empty if it takes any maps."""
        return ()


@dataclass(frozen=True, kw_only=True)
class GridSettings(HeadSettings):
    """Of a head that predicts at every cell of its maps."""

    feat_channels: int = 256
    loss_cls: ClassLoss = ClassLoss()
    loss_bbox: BoxLoss = BoxLoss(type="SmoothL1Loss", beta=1 / 9)
    conv_cfg: None = None


@dataclass(frozen=True, kw_only=True)
class DenseSettings(GridSettings):
    """Of a head with anchors. Each such head extends this in its own file."""

    anchor_generator: Anchors
    bbox_coder: BoxCoder = BoxCoder()
    reg_decoded_bbox: bool = False

    @property
    def level_strides(self) -> tuple[int, ...]:
        return self.anchor_generator.strides


@dataclass(frozen=True, kw_only=True)
class PointSettings(GridSettings):
    """Of a head with one point in each cell, and no anchors."""

    strides: tuple[int, ...]
    center_offset: float = 0.5  # Where the point lies in its cell, in strides.
    loss_bbox: BoxLoss = BoxLoss(type="GIoULoss")
    # Accepted so that options can put this head in the place of one with anchors.
    anchor_generator: None = None
    bbox_coder: None = None
    reg_decoded_bbox: Literal[True] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.strides and min(self.strides) > 0, "strides must be above 0")

    @property
    def level_strides(self) -> tuple[int, ...]:
        return self.strides


@dataclass(frozen=True, kw_only=True)
class RoiAlign:
    type: Literal["RoIAlign"]
    output_size: int
    sampling_ratio: int = 0
    aligned: Literal[True] = True
    pool_mode: Literal["avg"] = "avg"
    use_torchvision: object = None


@dataclass(frozen=True, kw_only=True)
class RoiExtractor:
    type: Literal["SingleRoIExtractor"]
    roi_layer: RoiAlign
    featmap_strides: tuple[int, ...]
    finest_scale: float = 56.0
    out_channels: object = None

    def __post_init__(self) -> None:
        self.to_spec()

    def to_spec(self) -> spec.RoiPooling:
        return spec.RoiPooling(
            strides=self.featmap_strides,
            output_size=self.roi_layer.output_size,
            sampling_ratio=self.roi_layer.sampling_ratio,
            finest_scale=self.finest_scale,
        )


@dataclass(frozen=True, kw_only=True)
class BoxHeadSettings:
    type: Literal["Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead"]
    num_classes: int = 80
    in_channels: int | None = None
    conv_out_channels: int = 256
    fc_out_channels: int = 1024
    roi_feat_size: int = 7
    norm_cfg: Norm | None = None
    bbox_coder: BoxCoder = BoxCoder(target_stds=(0.1, 0.1, 0.2, 0.2))
    reg_class_agnostic: bool = False
    reg_decoded_bbox: bool = False
    loss_cls: ClassLoss = ClassLoss()
    loss_bbox: BoxLoss = BoxLoss(type="SmoothL1Loss")

    def __post_init__(self) -> None:
        require(self.num_classes >= 1, "num_classes must be 1 or more")
        require(self.loss_cls.type == "CrossEntropyLoss", "loss_cls must be CrossEntropyLoss")


@dataclass(frozen=True, kw_only=True)
class RoiHeadSettings:
    type: Literal["StandardRoIHead", "CascadeRoIHead"]
    shared_head: None = None
    mask_head: None = None
    mask_roi_extractor: None = None
    bbox_roi_extractor: RoiExtractor
    bbox_head: tuple[BoxHeadSettings, ...]  # One for each stage.
    num_stages: int = 1
    stage_loss_weights: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        per_stage = len(self.bbox_head) == len(self.stage_loss_weights) == self.num_stages > 0
        require(per_stage, "bbox_head and stage_loss_weights need one value for each stage")
        same = len({head.num_classes for head in self.bbox_head}) == 1
        require(same, "every stage must have the same num_classes")
        size = self.bbox_roi_extractor.roi_layer.output_size
        fits = all(head.roi_feat_size == size for head in self.bbox_head)
        require(fits, "roi_feat_size must equal the RoI layer's output_size")
