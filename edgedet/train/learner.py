"""One optimisation step, and the state that it changes: weights, optimizer and their average."""

from __future__ import annotations

import copy
from collections import defaultdict
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from edgedet.config.training import Optimizer, OptimWrapper, Paramwise, TrainConfig
from edgedet.data.loader import Batch, Normaliser
from edgedet.models.batch import Targets
from edgedet.models.detector import Model
from edgedet.train.processes import Processes
from edgedet.train.schedule import Schedule


class _Objective(nn.Module):
    """DistributedDataParallel acts only on `forward`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        return self.model.loss(images, targets)


class Learner:
    """Owns a model while it trains, with its optimizer, loss scaler and averaged weights."""

    def __init__(
        self, model: Model, config: TrainConfig, schedule: Schedule, processes: Processes
    ) -> None:
        device = processes.device
        self.model = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._average = copy.deepcopy(model).eval().requires_grad_(False) if config.ema else None
        self._config, self._schedule, self._processes = config, schedule, processes
        self._optimizer = _build_optimizer(model, config.optim)
        self._objective = processes.parallel(_Objective(model))
        self._normalise = Normaliser(model.config, device)
        self._half = _half_type(config.optim, device)
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._half == torch.float16)
        self._trained = [weight for weight in model.parameters() if weight.requires_grad]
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
        with mixed, self._processes.shared_statistics():
            terms = self._objective(*self._normalise(batch))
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
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.result.load_state_dict(state["result"])
        self.model.load_state_dict(state["weights"])
        self._optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def _floats(model: nn.Module) -> list[Tensor]:
    """Return the weights and statistics, each once, though levels may share some."""
    return [x.detach() for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]


def _half_type(settings: OptimWrapper, device: torch.device) -> torch.dtype | None:
    """Return the type for mixed precision, or None to train in FP32."""
    if settings.type != "AmpOptimWrapper":
        return None
    if settings.dtype:
        return getattr(torch, settings.dtype)
    if device.type == "cpu":
        return None
    return (
        torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    )


def _build_optimizer(model: nn.Module, settings: OptimWrapper) -> torch.optim.Optimizer:
    base = settings.optimizer
    decay = base.weight_decay
    if decay is None:  # PyTorch's defaults.
        decay = 0.01 if base.type == "AdamW" else 0.0
    by_multipliers: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            owner = model.get_submodule(name.rpartition(".")[0])
            by_multipliers[_multipliers(name, owner, settings.paramwise_cfg or Paramwise())].append(
                weight
            )
    groups = [
        {"params": weights, "base_lr": base.lr * rate, "weight_decay": decay * decay_share}
        for (rate, decay_share), weights in by_multipliers.items()
    ]
    optimizer = getattr(torch.optim, base.type)(groups, lr=base.lr, fused=True, **_arguments(base))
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
