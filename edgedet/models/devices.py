"""The device that PyTorch trains or evaluates on."""

from __future__ import annotations

import os
import re

import torch

from edgedet.cuda.torch_support import require_torch_kernels
from edgedet.errors import EdgedetError


def pick_device(name: str = "auto") -> torch.device:
    """Return the device for "auto", "cpu", "cuda" or "cuda:N", and make a GPU the current one."""
    named = re.fullmatch(r"auto|cpu|cuda(?::([0-9]+))?", name)
    if not named:
        raise EdgedetError(f"The device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if named[1] and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise EdgedetError(
            f"Each of torchrun's processes needs a GPU of its own, so they cannot share {name}.\n"
            "Use --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    index = int(named[1] or os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        step = "Name one of them, from cuda:0" if named[1] else "Start one process for each GPU"
        raise EdgedetError(
            f"This needs GPU {index}, and PyTorch finds {torch.cuda.device_count()}.\n"
            f"{step}, or use --device cpu."
        )
    torch.cuda.set_device(index)
    require_torch_kernels(device := torch.device("cuda", index))
    return device
