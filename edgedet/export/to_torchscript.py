"""Writes TorchScript files. docs/formats.md lists their methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgedet.export.network import Network, tracing
from edgedet.runtime.parity.check import Run, run_backend
from edgedet.runtime.torchscript import TorchScriptBackend
from edgedet.spec import TORCHSCRIPT_FILE, ModelSpec


class _Methods(nn.Module):
    """Each method takes its inputs to the weights' type, which can change after tracing."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def _typed(self, x: Tensor) -> Tensor:
        return x.type_as(next(self.parameters()))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.network(self._typed(images).contiguous(memory_format=torch.channels_last))

    def finish(
        self, pooled: Tensor, rois: Tensor, count: Tensor, carry: Tensor
    ) -> tuple[Tensor, ...]:
        assert self.network.model.roi_head is not None
        return self.network.model.roi_head.finish(self._typed(pooled), rois, count, carry)

    def refiner(self, stage: int) -> Callable[..., tuple[Tensor, Tensor]]:
        def refine(
            pooled: Tensor, rois: Tensor, geometry: Tensor, carry: Tensor
        ) -> tuple[Tensor, Tensor]:
            assert self.network.model.roi_head is not None
            return self.network.model.roi_head.refine(
                stage, self._typed(pooled), rois, geometry, carry
            )

        return refine


def write_torchscript(network: Network, spec: ModelSpec, path: Path) -> None:
    """Trace and save. For FP16 this leaves `network`, which shares the weights, in FP16 too."""
    module = _Methods(network).to(memory_format=torch.channels_last)
    examples: dict[str, Any] = {"forward": torch.zeros(spec.batch, 3, *spec.preprocess.canvas)}
    if second := spec.two_stage:
        count, side = second.proposals.selection.max_per_img, second.pooling.output_size
        pooled = torch.zeros(spec.batch * count, network.model.channels, side, side)
        rois, carry = torch.zeros(spec.batch, count, 4), torch.zeros(1)
        for stage in range(second.stages - 1):
            setattr(module, f"stage{stage}", module.refiner(stage))
            examples[f"stage{stage}"] = (pooled, rois, torch.ones(spec.batch, 4), carry)
        examples["finish"] = (pooled, rois, torch.zeros(spec.batch, dtype=torch.int32), carry)
    with tracing(), path.open("wb") as file:
        traced = torch.jit.trace_module(module, examples, check_trace=False)
        torch.jit.save(
            traced.half() if spec.precision == "fp16" else traced,
            file,
            {TORCHSCRIPT_FILE: spec.to_json()},
        )


def run_torchscript(path: Path, spec: ModelSpec, images: Sequence[np.ndarray]) -> list[Run]:
    """Run a file on (H, W, 3) uint8 images, for the parity check."""
    with closing(TorchScriptBackend(path, spec)) as backend:
        return run_backend(backend, images)
