"""The settings of assigners, samplers and losses. Only training reads them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from edgedet.records import require


@dataclass(frozen=True, kw_only=True)
class MaxIouAssigner:
    type: Literal["MaxIoUAssigner"] = "MaxIoUAssigner"
    pos_iou_thr: float
    neg_iou_thr: float
    min_pos_iou: float = 0.0
    match_low_quality: bool = True
    ignore_iof_thr: float = -1.0
    gt_max_assign_all: Literal[True] = True
    ignore_wrt_candidates: Literal[True] = True
    gpu_assign_thr: object = None


@dataclass(frozen=True, kw_only=True)
class AtssAssigner:
    type: Literal["ATSSAssigner"]
    topk: int
    ignore_iof_thr: float = -1.0


@dataclass(frozen=True, kw_only=True)
class UniformAssigner:
    type: Literal["UniformAssigner"]
    pos_ignore_thr: float
    neg_ignore_thr: float
    match_times: int = 4
    ignore_iof_thr: float = -1.0


@dataclass(frozen=True, kw_only=True)
class AlignedAssigner:
    """Gives each box the `topk` anchors inside it with the best score**alpha * IoU**beta."""

    type: Literal["AlignedAssigner"]
    topk: int = 13
    alpha: float = 1.0
    beta: float = 6.0


Assigner = MaxIouAssigner | AtssAssigner | UniformAssigner | AlignedAssigner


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

    assigner: Assigner = MaxIouAssigner(pos_iou_thr=0.5, neg_iou_thr=0.4)
    sampler: PseudoSampler | RandomSampler = PseudoSampler()
    allowed_border: float = -1.0
    pos_weight: Literal[-1, 0, 1] = -1
    debug: object = None
    mask_size: object = None


@dataclass(frozen=True, kw_only=True)
class ClassLoss:
    type: Literal["CrossEntropyLoss", "FocalLoss", "QualityFocalLoss"] = "CrossEntropyLoss"
    use_sigmoid: bool | None = None
    gamma: float = 2.0
    alpha: float = 0.25
    beta: float = 2.0  # QualityFocalLoss's name for gamma.
    loss_weight: float = 1.0
    reduction: Literal["mean"] = "mean"


@dataclass(frozen=True, kw_only=True)
class BoxLoss:
    type: Literal["L1Loss", "SmoothL1Loss", "IoULoss", "GIoULoss", "DIoULoss", "CIoULoss"] = (
        "L1Loss"
    )
    beta: float = 1.0
    eps: float = 1e-6
    loss_weight: float = 1.0
    reduction: Literal["mean"] = "mean"

    def __post_init__(self) -> None:
        require(self.beta > 0, "beta must be above 0")
