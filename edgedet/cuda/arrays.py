"""Reads PyCUDA, CuPy and PyTorch arrays through `__cuda_array_interface__`."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from edgedet.cuda.driver import LEGACY_STREAM, device_address
from edgedet.errors import EdgedetError


class GpuImage(NamedTuple):
    """A caller's image in GPU memory. The strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    stream: int  # On which its pixels may still be being written.


def read_gpu_image(array: Any) -> GpuImage:
    """Describe a (H, W, 3) uint8 GPU array, if kernels of the current context can read it."""
    interface = array.__cuda_array_interface__
    shape = tuple(interface["shape"])
    address = device_address(int(interface["data"][0]))
    if address is None:
        raise EdgedetError(
            "This GPU array belongs to another GPU or CUDA context than the detector.\n"
            "Open the detector while the array's is current. Beside CuPy or PyTorch, PyCUDA "
            "must use pycuda.autoprimaryctx."
        )
    stream = interface.get("stream")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):  # Its interface names no stream.
        stream = torch.cuda.current_stream(array.device).cuda_stream
    strides = interface.get("strides") or (shape[1] * 3, 3, 1)
    return GpuImage(address, shape, tuple(strides), int(stream or LEGACY_STREAM))
