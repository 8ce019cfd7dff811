"""The settings of a training run: optimizer, schedule and loading."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from edgedet.config.pipeline import Transform
from edgedet.records import require


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    type: Literal["SGD", "Adam", "AdamW", "Muon"]  # Muon is edgedet's own, and extends AdamW.
    lr: float
    momentum: float = 0.0
    nesterov: bool = False
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float | None = None  # PyTorch's default for the type, if left out.

    def __post_init__(self) -> None:
        require(min(self.lr, self.momentum, self.weight_decay or 0) >= 0, "no value may be below 0")


@dataclass(frozen=True, kw_only=True)
class Multipliers:
    lr_mult: float = 1.0
    decay_mult: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Paramwise:
    custom_keys: dict[str, Multipliers] = field(default_factory=dict)
    bias_lr_mult: float = 1.0
    bias_decay_mult: float = 1.0
    norm_decay_mult: float | None = None
    bypass_duplicate: object = None


@dataclass(frozen=True, kw_only=True)
class ClipGrad:
    max_norm: float
    norm_type: float = 2.0


@dataclass(frozen=True, kw_only=True)
class OptimWrapper:
    type: Literal["OptimWrapper", "AmpOptimWrapper"] = "OptimWrapper"
    optimizer: Optimizer
    paramwise_cfg: Paramwise | None = None
    clip_grad: ClipGrad | None = None
    dtype: Literal["float16", "bfloat16"] | None = None  # By default, the device's best.
    accumulative_counts: Literal[1] = 1
    loss_scale: object = None  # Scaling is always dynamic.


@dataclass(frozen=True, kw_only=True)
class Scheduler:
    """One factor of the learning rate. `end` and `T_max` default to the end of the run."""

    type: Literal["LinearLR", "ConstantLR", "MultiStepLR", "CosineAnnealingLR"]
    begin: int = 0
    end: int | None = None
    by_epoch: bool = True
    convert_to_iter_based: bool = False
    start_factor: float = 1 / 3
    end_factor: float = 1.0
    factor: float = 1 / 3
    milestones: tuple[int, ...] = ()
    gamma: float = 0.1
    T_max: int | None = None
    eta_min: float | None = None
    eta_min_ratio: float = 0.0


# MMDetection's names for the metrics of a validation, and edgedet's.
_MONITORED = {
    **{name: name for name in ("AP", "AP50", "AP75", "APs", "APm", "APl")},
    **{f"AR@{limit}": f"AR@{limit}" for limit in (100, 300, 1000)},
    **{f"bbox_mAP_{part}": f"AP{part}" for part in ("50", "75", "s", "m", "l")},
    "bbox_mAP": "AP",
    "mAP": "AP50",  # Pascal VOC's.
}


@dataclass(frozen=True, kw_only=True)
class EarlyStopping:
    """End the run after `patience` validations that do not beat the best by `min_delta`."""

    type: Literal["EarlyStoppingHook"] = "EarlyStoppingHook"
    monitor: str = "coco/bbox_mAP"
    rule: Literal["greater", "less"] | None = None
    min_delta: float = 0.1
    patience: int = 5
    stopping_threshold: float | None = None  # End it at once on a score beyond this.
    strict: object = None  # A monitor that is never measured is always an error.
    check_finite: object = None
    priority: object = None

    def __post_init__(self) -> None:
        known = self.monitor.rpartition("/")[2] in _MONITORED
        require(known, f"monitor cannot be {self.monitor!r} (supported: {', '.join(_MONITORED)})")

    @property
    def metric(self) -> str:
        """The key of the monitored score in a validation's summary."""
        return _MONITORED[self.monitor.rpartition("/")[2]]


@dataclass(frozen=True, kw_only=True)
class Loop:
    type: Literal["EpochBasedTrainLoop", "IterBasedTrainLoop"] = "EpochBasedTrainLoop"
    max_epochs: int | None = None
    max_iters: int | None = None
    val_interval: int = 1  # In the unit of the run's length.
    val_begin: int = 1
    dynamic_intervals: tuple[tuple[int, int], ...] | None = None  # From when, and which interval.
    early_stopping: EarlyStopping | None = None  # MMDetection has it among the custom_hooks.

    def __post_init__(self) -> None:
        require((self.length or 0) >= 1, "max_epochs or max_iters must be 1 or more")
        require(self.val_interval >= 1, "val_interval must be 1 or more")
        later = [interval for _, interval in self.dynamic_intervals or ()]
        require(min(later, default=1) >= 1, "dynamic_intervals must be 1 or more")

    def validates_after(self, done: int) -> bool:
        """Whether a validation follows this many epochs, or iterations in such a loop."""
        interval = self.val_interval
        for start, later in sorted(self.dynamic_intervals or ()):
            if done >= start:
                interval = later
        return done >= self.val_begin and done % interval == 0

    @property
    def by_epoch(self) -> bool:
        return self.type == "EpochBasedTrainLoop"

    @property
    def length(self) -> int:
        return (self.max_epochs if self.by_epoch else self.max_iters) or 0


@dataclass(frozen=True, kw_only=True)
class Ema:
    """Weight averaging: each step moves the average by at least `momentum` towards the weights."""

    type: Literal["EMAHook"]
    ema_type: Literal["ExponentialMovingAverage", "ExpMomentumEMA"] = "ExponentialMovingAverage"
    momentum: float = 0.0002
    gamma: float = 2000.0  # In steps: how slowly ExpMomentumEMA's momentum falls from 1.
    update_buffers: object = None
    strict_load: object = None
    priority: object = None

    def __post_init__(self) -> None:
        require(self.gamma > 0, "gamma must be above 0")

    def momentum_at(self, step: int) -> float:
        """Return the share of the way that the average moves after `step`, counted from 0."""
        if self.ema_type == "ExpMomentumEMA" and step > 0:
            return self.momentum + (1 - self.momentum) * math.exp(-(step + 1) / self.gamma)
        # Early on, the average covers only the last tenth of the steps so far.
        return max(self.momentum, 10 / (step + 10))


@dataclass(frozen=True, kw_only=True)
class Teacher:
    """A vision transformer of timm's, whose features the model learns beside its boxes."""

    model_name: str
    loss_weight: float = 1.0
    pretrained: bool = True

    def __post_init__(self) -> None:
        require(self.loss_weight > 0, "loss_weight must be above 0")


@dataclass(frozen=True, kw_only=True)
class PipelineSwitch:
    """Once `switch_epoch` epochs are done, another pipeline takes the dataset's place."""

    type: Literal["PipelineSwitchHook"]
    switch_epoch: int
    switch_pipeline: tuple[object, ...]  # As the config has it. `Loading` holds it as read.
    priority: object = None


@dataclass(frozen=True, kw_only=True)
class LaterPipeline:
    first_epoch: int  # Counted from 0.
    steps: tuple[Transform, ...]


@dataclass(frozen=True, kw_only=True)
class ImageFilter:
    filter_empty_gt: bool = False
    min_size: int = 0


@dataclass(frozen=True, kw_only=True)
class Loading:
    batch_size: int
    per_process: bool = True  # If False, the processes of a run share `batch_size` between them.
    num_workers: int = 0
    group_by_shape: bool = False  # Whether a batch holds only wide images or only tall ones.
    repeat: int = 1
    balance: float = 0.0  # Draw an image by its rarest class's frequency to the power -balance.
    filter_cfg: ImageFilter = ImageFilter()
    pipeline: tuple[Transform, ...]
    later_pipelines: tuple[LaterPipeline, ...] = ()  # The earliest first.

    def __post_init__(self) -> None:
        require(self.batch_size >= 1 and self.repeat >= 1, "batch_size and times must be 1 or more")

    def pipeline_in(self, epoch: int) -> tuple[Transform, ...]:
        """Return the pipeline of an epoch, counted from 0."""
        begun = [later.steps for later in self.later_pipelines if later.first_epoch <= epoch]
        return begun[-1] if begun else self.pipeline


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    optim: OptimWrapper
    schedulers: tuple[Scheduler, ...]
    loop: Loop
    loading: Loading
    ema: Ema | None
    teacher: Teacher | None = None
    base_batch_size: int | None = None  # If set, the learning rate is scaled by batch size / this.
