"""One optimisation step, and the state that it changes: weights, optimizer and their average."""

from __future__ import annotations

import copy
from collections import defaultdict
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from edgedet.config.training import Optimizer, OptimWrapper, Paramwise, TrainConfig
from edgedet.data.loader import Batch, Normaliser
from edgedet.models.batch import Targets
from edgedet.models.detector import Model
from edgedet.train.cpu_gradients import FastGradients
from edgedet.train.muon import Muon, is_matrix
from edgedet.train.processes import Processes
from edgedet.train.schedule import Schedule
from edgedet.train.teacher import Imitation, Lesson


class _Objective(nn.Module):
    """DistributedDataParallel acts only on `forward`."""

    def __init__(self, model: Model, imitation: Imitation | None) -> None:
        super().__init__()
        self.model, self.imitation = model, imitation

    def forward(
        self, images: Tensor, targets: Targets, patches: Tensor | None
    ) -> dict[str, Tensor]:
        if self.imitation is None or patches is None:
            return self.model.loss(images, targets)
        terms, maps = self.model.loss_and_maps(images, targets)
        patches = patches.to(images.device, non_blocking=True)
        return terms | {"loss_teacher": self.imitation(maps, patches, images)}


class Learner:
    """Owns a model while it trains, with its optimizer, loss scaler and averaged weights.

    Args:
        lesson: What the config's teacher saw, if it has one.
    """

    def __init__(
        self,
        model: Model,
        config: TrainConfig,
        schedule: Schedule,
        processes: Processes,
        lesson: Lesson | None = None,
    ) -> None:
        device = processes.device
        self.model, self._imitation = model, None
        if config.teacher and lesson:
            channels = (model.neck or model.backbone).channels
            self._imitation = Imitation(config.teacher, lesson, channels, device)
        objective = _Objective(model, self._imitation)
        objective.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._average = copy.deepcopy(model).eval().requires_grad_(False) if config.ema else None
        self._config, self._schedule, self._processes = config, schedule, processes
        self._objective = processes.parallel(objective)
        self._normalise = Normaliser(model.config, device)
        self._half = half_type(config.optim, device)
        self._optimizer = _build_optimizer(objective, config.optim, self._half)
        self._gradients = FastGradients if device.type == "cpu" else nullcontext
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._half == torch.float16)
        self._trained = [weight for weight in objective.parameters() if weight.requires_grad]
        self._averaged = _floats(self._average) if self._average else []
        self._current = _floats(model)
        self.model.train()
        if device.type == "cuda" and model.config.input.fixed:
            torch.backends.cudnn.benchmark = True

    @property
    def result(self) -> Model:
        """The model to validate and to deploy."""
        return self._average or self.model

    def rate(self, step: int) -> float:
        """Return the learning rate at a step, before any parameter's multiplier."""
        return self._schedule.rate(self._config.optim.optimizer.lr, step)

    def step(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """Learn from a batch, and return its losses. They stay on the device, so nothing waits."""
        for group in self._optimizer.param_groups:
            group["lr"] = self._schedule.rate(group["base_lr"], step)
        mixed = torch.autocast(self._processes.device.type, self._half, enabled=bool(self._half))
        with mixed, self._gradients(), self._processes.shared_statistics():
            terms = self._objective(*self._normalise(batch), batch.patches)
        total = torch.stack([value for name, value in terms.items() if "loss" in name]).sum()
        self._optimizer.zero_grad()
        self._scaler.scale(total).backward()
        if clip := self._config.optim.clip_grad:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._trained, clip.max_norm, clip.norm_type, foreach=True)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        if self._config.ema:
            momentum = self._config.ema.momentum_at(step)
            torch._foreach_lerp_(self._averaged, self._current, momentum)
        return {name: value.detach() for name, value in {"loss": total, **terms}.items()}

    def is_finite(self) -> bool:
        return bool(torch.stack([value.isfinite().all() for value in _floats(self.model)]).all())

    def state(self) -> dict[str, Any]:
        """Return what a resumed run needs."""
        return {
            "weights": self.model.state_dict(),
            "result": self.result.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "imitation": self._imitation.state_dict() if self._imitation else {},
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.result.load_state_dict(state["result"])
        self.model.load_state_dict(state["weights"])
        self._optimizer.load_state_dict(state["optimizer"])
        if self._imitation:
            self._imitation.load_state_dict(state["imitation"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def _floats(model: nn.Module) -> list[Tensor]:
    """Return the weights and statistics, each once, though levels may share some."""
    return [x.detach() for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]


def half_type(settings: OptimWrapper, device: torch.device) -> torch.dtype | None:
    """Return the type for mixed precision, or None to train in FP32."""
    if settings.type != "AmpOptimWrapper":
        return None
    if settings.dtype:
        return getattr(torch, settings.dtype)
    if device.type == "cpu":  # Without these instructions, BF16 is slower than FP32.
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None
    return (
        torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    )


def _build_optimizer(
    objective: _Objective, settings: OptimWrapper, half: torch.dtype | None
) -> torch.optim.Optimizer:
    base = settings.optimizer
    decay = base.weight_decay
    if decay is None:  # PyTorch's defaults.
        decay = 0.01 if base.type in ("AdamW", "Muon") else 0.0
    by_multipliers: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    rules = settings.paramwise_cfg or Paramwise()
    for part in objective.children():  # The rules name a weight as its own model does.
        for name, weight in part.named_parameters():
            if weight.requires_grad:
                owner = part.get_submodule(name.rpartition(".")[0])
                by_multipliers[_multipliers(name, owner, rules)].append(weight)
    groups = [
        {"params": weights, "base_lr": base.lr * rate, "weight_decay": decay * decay_share}
        for (rate, decay_share), weights in by_multipliers.items()
    ]
    arguments = {"lr": base.lr, "fused": True, **_arguments(base)}
    if base.type == "Muon":
        # A rare class's row must not be made to move as far as a common one's.
        by_class = (layer.parameters() for layer, *_ in objective.model.class_layers())
        matrices = filter(is_matrix, set(objective.parameters()).difference(*by_class))
        dtype = half if half == torch.bfloat16 else torch.float32
        return Muon(groups, matrices=matrices, dtype=dtype, **arguments)
    optimizer = getattr(torch.optim, base.type)(groups, **arguments)
    if base.type == "SGD" and base.momentum:
        # Fused SGD would leave these unset if FP16's loss scaling skipped its first step.
        for weight in chain(*by_multipliers.values()):
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer


def _arguments(settings: Optimizer) -> dict[str, Any]:
    if settings.type == "SGD":
        return {"momentum": settings.momentum, "nesterov": settings.nesterov}
    return {"betas": settings.betas, "eps": settings.eps}


def _multipliers(name: str, owner: nn.Module, rules: Paramwise) -> tuple[float, float]:
    """Return a parameter's multipliers of rate and decay. As in MMEngine, the longest key wins."""
    for key in sorted(sorted(rules.custom_keys), key=len, reverse=True):
        if key in name:
            return rules.custom_keys[key].lr_mult, rules.custom_keys[key].decay_mult
    norm, bias = isinstance(owner, (nn.BatchNorm2d, nn.GroupNorm)), name.endswith(".bias")
    rate = rules.bias_lr_mult if bias and not norm else 1.0
    if norm and rules.norm_decay_mult is not None:
        return rate, rules.norm_decay_mult
    return rate, rules.bias_decay_mult if bias else 1.0
