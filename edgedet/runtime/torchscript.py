"""Runs TorchScript files on the CPU, and holds the steps that the GPU back end shares."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgedet.formats.model_file import check_outputs, check_shapes, damaged
from edgedet.runtime.backend import LayerTime
from edgedet.runtime.cpu_backend import CpuBackend, failure
from edgedet.runtime.postprocess import Postprocessor
from edgedet.spec import ModelSpec

Propose = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
Pool = Callable[[Tensor, Sequence[Tensor]], Tensor]


def load_module(path: Path, device: str | torch.device) -> Any:
    """Load a TorchScript file. Like any program, it runs code: load only files that you trust."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*torch.jit.*")  # PyTorch has deprecated it.
        try:
            return torch.jit.load(str(path), map_location=device).eval()
        except (RuntimeError, ValueError, IndexError) as problem:
            raise damaged(path, problem) from None


def run_module(
    module: Any,
    spec: ModelSpec,
    images: Tensor,
    geometry: Tensor,
    propose: Propose | None,
    pool: Pool | None,
) -> tuple[Tensor, ...]:
    """Return `spec.decode.tensors` for a batch. Only a two-stage model needs the two functions.

    Args:
        images: (B, 3, H, W) float32, letterboxed and normalised.
        geometry: float32, a row of `Preprocess.geometry` for each image.
        propose: (logits, deltas, geometry) -> count (B,) int32, rois (B, R, 4) float32.
        pool: (rois, feature maps) -> (B * R, C, S, S).
    """
    if spec.two_stage is None:
        return tuple(module(images))
    assert propose is not None and pool is not None
    logits, deltas, *maps = module(images)
    if len(maps) < len(spec.two_stage.pooling.strides):
        raise RuntimeError("it has fewer feature maps than its spec")
    count, rois = propose(logits, deltas, geometry)
    carry = images.new_zeros(1)  # What a cascade's stages pass on, beside the RoIs.
    for stage in range(spec.two_stage.stages - 1):
        rois, carry = getattr(module, f"stage{stage}")(pool(rois, maps), rois, geometry, carry)
    return tuple(module.finish(pool(rois, maps), rois, count, carry))


class TorchScriptBackend(CpuBackend):
    """Runs a TorchScript file in FP32, on `threads` threads or as many as PyTorch is set to."""

    def __init__(self, path: Path, spec: ModelSpec, *, threads: int | None = None) -> None:
        super().__init__(spec, f"TorchScript (PyTorch {torch.__version__}) on the CPU")
        self._path, self._threads = path, threads
        self._module = load_module(path, "cpu").float()  # Half convolutions crawl on most CPUs.
        self._pool: Pool | None = None
        if spec.two_stage:
            from edgedet.runtime.torch_pooling import pool_rois  # torchvision is slow to import.

            self._pool = partial(pool_rois, spec.two_stage.pooling)
            self._proposals = Postprocessor(spec.two_stage.proposals)

    def _forward(self) -> Sequence[np.ndarray]:
        images, geometry = torch.from_numpy(self._images), torch.from_numpy(self._geometry)
        # The JIT's optimiser spends seconds on the first calls, and gains nothing on a CPU.
        with torch.inference_mode(), torch.jit.optimized_execution(False), self._thread_count():
            try:
                outputs = run_module(
                    self._module, self.spec, images, geometry, self._propose, self._pool
                )
            except (RuntimeError, AttributeError) as problem:
                raise failure(self._path, problem) from None
        check_outputs(self._path, (output.shape for output in outputs), self.spec)
        return [output.numpy() for output in outputs]

    def _propose(self, logits: Tensor, deltas: Tensor, geometry: Tensor) -> tuple[Tensor, Tensor]:
        decode, batch = self._proposals.decode, self.spec.batch
        anchors = sum(decode.level_rows)
        check_shapes(self._path, {"logits": logits.shape}, {"logits": (batch, anchors, 1)})
        count = torch.zeros(batch, dtype=torch.int32)
        rois = torch.zeros(batch, decode.selection.max_per_img, 4, dtype=torch.float32)
        for slot, (height, width, _, _) in enumerate(geometry.tolist()):
            outputs = logits[slot].numpy(), deltas[slot].numpy()
            # A scale of 1: RoIs stay in the network's pixels.
            boxes = self._proposals(outputs, (height, width, 1, 1))[0]
            count[slot] = len(boxes)
            rois[slot, : len(boxes)] = torch.from_numpy(boxes)
        return count, rois

    @contextmanager
    def _thread_count(self) -> Iterator[None]:
        """PyTorch's setting belongs to the calling program, so it is changed only for the call."""
        before = torch.get_num_threads()
        if self._threads in (None, before):
            yield
            return
        torch.set_num_threads(self._threads or before)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def time_layers(self, images: Sequence[np.ndarray], runs: int) -> list[LayerTime]:
        self._load(images)
        return time_operators(self._forward, runs, "fp32")

    def close(self) -> None:
        self._module = None
        super().close()


def time_operators(
    forward: Callable[[], object], runs: int, precision: str, *, on_gpu: bool = False
) -> list[LayerTime]:
    """Time the outermost PyTorch operators of `forward`, as `Backend.time_layers` returns them.

    A trace keeps no layer names at run time, so each is named by its place and input shapes.

    Args:
        forward: Runs the network once. It is called to warm up, and then `runs` times.
        precision: Reported for every operator.
        on_gpu: Whether to take the GPU's time in place of the CPU's.
    """
    kinds = torch.profiler.ProfilerActivity
    activities = [kinds.CPU, kinds.CUDA] if on_gpu else [kinds.CPU]
    layers: dict[str, float] = {}
    forward()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.profiler")
        with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
            for _ in range(runs):
                with torch.profiler.record_function("edgedet run"):
                    forward()

    def operators(event: Any) -> Iterator[Any]:
        for child in event.cpu_children:
            if "::" in child.name:  # An operator, such as aten::conv2d.
                yield child
            else:
                yield from operators(child)

    for run in (event for event in profiler.events() if event.name == "edgedet run"):
        for place, event in enumerate(operators(run)):
            shapes = ", ".join("x".join(map(str, s)) for s in event.input_shapes[:2] if s)
            name = f"{place} {event.name.partition('::')[2].lstrip('_')} {shapes}".strip()
            micros = event.device_time_total if on_gpu else event.cpu_time_total
            layers[name] = layers.get(name, 0.0) + micros / 1000 / runs
    return [LayerTime(name, precision, mean_ms) for name, mean_ms in layers.items()]
