"""The settings of assigners, samplers and losses. Only training reads them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from edgedet.config.parts import PartSettings
from edgedet.records import require


@dataclass(frozen=True, kw_only=True)
class MaxIouSettings(PartSettings):
    """Of the default assigner, which is also that of every RoI stage."""

    type: str = "MaxIoUAssigner"
    pos_iou_thr: float
    neg_iou_thr: float
    min_pos_iou: float = 0.0
    match_low_quality: bool = True
    ignore_iof_thr: float = -1.0
    gt_max_assign_all: Literal[True] = True
    ignore_wrt_candidates: Literal[True] = True
    gpu_assign_thr: object = None


@dataclass(frozen=True, kw_only=True)
class PseudoSampler:
    type: Literal["PseudoSampler"] = "PseudoSampler"


@dataclass(frozen=True, kw_only=True)
class RandomSampler:
    type: Literal["RandomSampler"]
    num: int
    pos_fraction: float
    neg_pos_ub: float = -1.0
    add_gt_as_proposals: bool = True


@dataclass(frozen=True, kw_only=True)
class TrainRules:
    """A head's `train_cfg`."""

    assigner: PartSettings = MaxIouSettings(pos_iou_thr=0.5, neg_iou_thr=0.4)
    sampler: PseudoSampler | RandomSampler = PseudoSampler()
    allowed_border: float = -1.0
    pos_weight: Literal[-1, 0, 1] = -1
    debug: object = None
    mask_size: object = None


@dataclass(frozen=True, kw_only=True)
class ClassLoss:
    type: str = "CrossEntropyLoss"  # A key of `models.losses.CLASS_LOSSES`.
    use_sigmoid: bool | None = None
    gamma: float = 2.0
    alpha: float = 0.25
    beta: float = 2.0  # QualityFocalLoss's name for gamma.
    loss_weight: float = 1.0
    reduction: Literal["mean"] = "mean"


@dataclass(frozen=True, kw_only=True)
class BoxLoss:
    type: str = "L1Loss"  # A key of `models.losses.BOX_LOSSES`.
    beta: float = 1.0
    eps: float = 1e-6
    loss_weight: float = 1.0
    reduction: Literal["mean"] = "mean"

    def __post_init__(self) -> None:
        require(self.beta > 0, "beta must be above 0")
