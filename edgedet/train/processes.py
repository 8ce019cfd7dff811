"""The processes of a run: one, or the several that torchrun starts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from edgedet.errors import EdgedetError
from edgedet.models.devices import pick_device

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    """This process's place among those of the run, and what they exchange."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def first(self) -> bool:
        """Whether this is the process that prints and writes."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return every process's `value`, by rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def from_first(self, action: Callable[[], T]) -> T:
        """Run `action` in the first process, and give all of them its result or its error."""
        result: Any = None
        try:
            result = action() if self.first else None
        except (EdgedetError, OSError) as error:
            result = error
        result = self.gather(result)[0]
        if isinstance(result, Exception):
            raise result
        return result

    def parallel(self, module: nn.Module) -> nn.Module:
        """Wrap a module so that the processes share their gradients."""
        if self.count == 1:
            return module
        on_gpu = self.device.type == "cuda"
        return DistributedDataParallel(
            convert_sync_batchnorm(module) if on_gpu else module,
            device_ids=[self.device] if on_gpu else None,
            static_graph=True,
        )

    def shared_statistics(self) -> AbstractContextManager[object]:
        """In this block batch norms see all processes' images, as `parallel` has it on a GPU."""
        if self.count > 1 and self.device.type == "cpu":
            return _SharedStatistics()
        return nullcontext()


@contextmanager
def join_processes(device_name: str) -> Iterator[Processes]:
    """Join the processes that torchrun started, if any, on a device such as "auto" or "cpu"."""
    device = pick_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Processes(device)
        return
    ours = not dist.is_initialized()
    if ours:  # The others wait while the first scores a validation, which is slow on large sets.
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=1)
        )
    try:
        yield Processes(device, dist.get_rank(), dist.get_world_size())
    finally:
        if ours:
            dist.destroy_process_group()


class _AllReduce(torch.autograd.Function):
    """The sum over processes, whose gradient is the sum of theirs."""

    @staticmethod
    def forward(_: Any, value: Tensor) -> Tensor:
        total = value.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return _AllReduce.forward(None, gradient)


class _SharedStatistics(TorchFunctionMode):
    """Batch norm over all processes' images on a CPU, where PyTorch's SyncBatchNorm cannot run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm or not kwargs["training"]:
            return func(*args, **(kwargs or {}))
        x, running_mean, running_var = args
        count = _AllReduce.apply(torch.tensor(x[:, 0].numel()))
        mean = _AllReduce.apply(x.float().sum((0, 2, 3))) / count
        centred = x - mean[:, None, None]
        variance = _AllReduce.apply(centred.square().sum((0, 2, 3))) / count
        running_mean.lerp_(mean.detach(), kwargs["momentum"])
        running_var.lerp_(variance.detach() * count / (count - 1), kwargs["momentum"])
        gain = kwargs["weight"] * (variance + kwargs["eps"]).rsqrt()
        return torch.addcmul(kwargs["bias"][:, None, None], centred, gain[:, None, None])
