"""Checks that PyTorch and torchvision were built for the GPU that they are about to use."""

from __future__ import annotations

import torch
import torchvision

from edgedet.errors import EdgedetError


def require_torch_kernels(device: str | torch.device = "cuda") -> None:
    """Run one operator of each library, so that a wrong build fails now and is named."""
    library = f"PyTorch {torch.__version__}"
    try:
        boxes = torch.ones(2, 4, device=device).cumsum(1)
        library = f"torchvision {torchvision.__version__}"
        torchvision.ops.nms(boxes, boxes[:, 0], 0.5).cpu()
    except RuntimeError as problem:
        reason = str(problem).strip().partition("\n")[0][:150].rstrip(".")
        raise EdgedetError(
            f"{library} cannot run on this GPU: {reason}.\n"
            "Install torch and torchvision together, from a build for this GPU and its CUDA."
        ) from None
