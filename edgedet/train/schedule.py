"""The learning rate as a function of the step alone, so that a resumed run needs no state."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from edgedet.config.training import Scheduler


@dataclass(frozen=True)
class Schedule:
    """MMEngine's schedulers, in closed form. Each acts on the result of those before it."""

    schedulers: Sequence[Scheduler]
    steps_per_epoch: int
    steps: int

    def rate(self, base: float, step: int) -> float:
        """Return the rate at `step`, from 0, of parameters whose own rate is `base`."""
        for scheduler in self.schedulers:
            base = self._apply(scheduler, base, step)
        return base

    def _apply(self, rules: Scheduler, rate: float, step: int) -> float:
        unit = self.steps_per_epoch if rules.by_epoch else 1  # Steps in one of the rules' numbers.
        tick = 1 if rules.convert_to_iter_based else unit  # Steps between changes of the rate.
        begin = rules.begin * unit // tick
        end = math.ceil((self.steps if rules.end is None else rules.end * unit) / tick)
        # All in ticks. `now` counts from `begin`, and stays at `last` once the scheduler has ended.
        last = end - begin - 1
        now = min(step // tick - begin, last)
        if now < 0:
            return rate
        if rules.type == "LinearLR":
            rise = (rules.end_factor - rules.start_factor) * now / max(last, 1)
            return rate * (rules.start_factor + rise)
        if rules.type == "ConstantLR":
            return rate * rules.factor if now < last else rate
        if rules.type == "MultiStepLR":
            passed = sum(now >= milestone * unit // tick for milestone in rules.milestones)
            return rate * rules.gamma**passed
        # CosineAnnealingLR.
        period = rules.T_max * unit // tick if rules.T_max else end - begin
        floor = rate * rules.eta_min_ratio if rules.eta_min is None else rules.eta_min
        return floor + (rate - floor) * (1 + math.cos(math.pi * now / period)) / 2
