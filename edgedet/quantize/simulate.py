"""A PyTorch model that rounds as its INT8 graph will, and whose ranges can be learned."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from edgedet.config.model import ModelConfig
from edgedet.models.batch import Targets
from edgedet.models.detector import Model
from edgedet.models.postprocess import Boxes
from edgedet.quantize.placement import LIMIT, SKIP, layer_name

RANGES = "log_ranges"  # The name of their parameter.


class SimulatedModel(Model):
    """A plain model until `start_rounding` is called, which is after its norms are fused."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.rows: dict[str, int] = {}  # A range's name -> its place in `log_ranges`.

    def start_rounding(self, ranges: dict[str, float]) -> None:
        """Begin to round. `ranges` gives the largest magnitude of each rounded tensor, by name."""
        self.rows = {name: row for row, name in enumerate(ranges)}
        self.log_ranges = nn.Parameter(torch.tensor(list(ranges.values())).clamp(min=1e-4).log())

    def loss_and_maps(
        self, images: Tensor, targets: Targets
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        with _Rounding(self):
            return super().loss_and_maps(images, targets)

    def predict(self, images: Tensor, geometry: Tensor) -> list[Boxes]:
        with _Rounding(self):
            return super().predict(images, geometry)

    def stored(self) -> tuple[dict[str, Tensor], dict[str, float]]:
        weights = self.state_dict()
        values = weights.pop(RANGES).exp().tolist()
        return weights, {name: values[row] for name, row in self.rows.items()}


def _round_through(x: Tensor, scale: Tensor) -> Tensor:
    """Gradients pass the rounding unchanged. Through `scale`, they also teach the range."""
    steps = (x / scale).clamp(-LIMIT - 1, LIMIT)
    return (steps + (steps.round() - steps).detach()) * scale


class _Rounding(TorchFunctionMode):
    """For one pass, rounds the tensors that `placement` puts Q/DQ nodes on."""

    def __init__(self, model: SimulatedModel) -> None:
        super().__init__()
        self._model, self._scales = model, model.log_ranges.exp() / LIMIT
        self._modules = {
            weight: name.removesuffix(".weight") for name, weight in model.named_parameters()
        }
        self._calls: Counter[str] = Counter()  # Each call of a shared layer has its own range.
        self._makers: dict[Tensor, str] = {}  # A tensor -> the layer that made it.
        self._rounded: dict[Tensor, tuple[Tensor, int]] = {}  # -> it rounded, and its range's row.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = None
        if func in (F.conv2d, F.linear) and (module := self._modules.get(args[1])):
            name, weight = layer_name(module, self._calls[module]), args[1]
            self._calls[module] += 1
            if name in self._model.rows:
                peaks = weight.detach().abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
                rounded = _round_through(weight, peaks.clamp(min=1e-8) / LIMIT)
                args = (self._activation(args[0], name), rounded, *args[2:])
        elif func in (Tensor.add, Tensor.add_):
            first, second = (self._makers.get(term, "") + SKIP for term in args[:2])
            if first in self._model.rows:  # The other branch of a residual sum is rounded.
                args = (args[0], self._activation(args[1], first))
            elif second in self._model.rows:
                term = self._activation(args[0], second)
                args = (term.clone() if func is Tensor.add_ else term, args[1])
        elif func is F.silu:
            name = self._makers.get(args[0])
        result = func(*args, **(kwargs or {}))
        if name:
            self._makers[result] = name
        return result

    def _activation(self, x: Tensor, name: str) -> Tensor:
        """A tensor is rounded once, so all its readers come to share the first one's range."""
        if x not in self._rounded:
            row = self._model.rows[name]
            self._rounded[x] = _round_through(x, self._scales[row]), row
        rounded, self._model.rows[name] = self._rounded[x]
        return rounded
