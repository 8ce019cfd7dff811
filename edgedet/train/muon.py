"""Muon (Jordan et al., 2024): an optimizer that moves a matrix equally far in all directions."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
# Five rounds of this odd polynomial take all but the least singular values to between 0.7 and 1.2.
_POLYNOMIAL, _ROUNDS = (3.4445, -4.775, 2.0315), 5
_ADAM_STEP = 0.2  # The usual size of AdamW's step, in learning rates. So one rate suits both.
_FEWEST_OUTPUTS, _FEWEST_INPUTS = 16, 8


def is_matrix(weight: Tensor) -> bool:
    """Whether a weight mixes many channels into many. A depthwise filter or an image's does not."""
    return weight.ndim >= 2 and len(weight) >= _FEWEST_OUTPUTS and weight.shape[1] >= _FEWEST_INPUTS


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _POLYNOMIAL
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.AdamW):
    """Muon for `matrices`, and AdamW for the other weights. PyTorch's own takes no convolutions.

    Args:
        matrices: Those of the groups' weights to take Muon's step, with their outputs first.
        dtype: In which they are orthogonalised.
    """

    def __init__(
        self, groups: Any, *, matrices: Iterable[Tensor], dtype: torch.dtype, **adamw: Any
    ) -> None:
        super().__init__(groups, **adamw)
        self._matrices, self._dtype = set(matrices), dtype
        self._step_supports_amp_scaling = False  # So FP16's loss scaler skips a bad step for us.

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self._matrices and weight.grad is not None:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(self._direction(weight, weight.grad), alpha=group["lr"])
                    weight.grad = None  # AdamW then passes it by.
        super().step()

    def _direction(self, weight: Tensor, gradient: Tensor) -> Tensor:
        state = self.state[weight]
        if not state:  # AdamW loads no state that lacks a step.
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        ahead = gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
        channels_last = ahead.movedim(1, -1)  # As it lies in memory, so the matrix is a view.
        matrix = orthogonalised(channels_last.reshape(len(weight), -1).to(self._dtype))
        size = _ADAM_STEP * math.sqrt(max(matrix.shape))
        return matrix.reshape(channels_last.shape).movedim(-1, 1) * size
