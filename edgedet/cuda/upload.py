"""Brings one batch slot's frames from host memory to where the letterbox kernel can read them."""

from __future__ import annotations

import numpy as np

from edgedet.cuda.driver import Gpu, Resource, call, device_address

_CHUNK_BYTES = 2 << 20  # One chunk crosses the bus while the next is staged.


class Uploader:
    """Uploads one frame at a time. The stream must be idle between frames.

    Its buffers grow to the largest frame seen.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._staging = np.empty(0, np.uint8)
        self._memory: Resource | None = None
        self._capacity = 0

    def in_place(self, image: np.ndarray, stream: int) -> int | None:
        """Return the GPU's address of a frame that is already pinned, or None if it is not.

        A GPU that shares the CPU's memory reads it where it is.
        """
        shared = self._gpu.device.integrated
        if not (shared or image.flags.c_contiguous):
            return None
        address = device_address(image.ctypes.data)
        if address is None or shared:
            return address
        target = self._device_memory(image.nbytes)
        call("cuMemcpyHtoDAsync", target, image.ctypes.data, image.nbytes, stream)
        return target

    def staged(self, image: np.ndarray, rows: np.ndarray | None, stream: int) -> int:
        """Return the GPU's address of a contiguous copy of `image`, or of only its `rows`.

        Args:
            image: (H, W, 3) uint8, with any strides.
            rows: The indices of the rows to copy, in order, or None for all.
            stream: The copy is complete for whatever comes next on this stream.
        """
        height = len(image) if rows is None else len(rows)
        row_bytes = image.shape[1] * 3
        size = height * row_bytes
        if len(self._staging) < size:
            self._staging = self._gpu.pinned(size)
        staging = self._staging[:size].reshape(height, -1, 3)
        shared, source = self._gpu.device.integrated, staging.ctypes.data
        target = self._gpu.mapped(staging) if shared else self._device_memory(size)
        step = max(_CHUNK_BYTES // row_bytes, 1)
        for start in range(0, height, step):
            part, offset = staging[start : start + step], start * row_bytes
            if rows is None:
                part[:] = image[start : start + step]
            elif image.flags.c_contiguous:  # Or `take` would first copy all of it.
                image.take(rows[start : start + step], axis=0, out=part, mode="clip")
            else:
                part[:] = image[rows[start : start + step]]
            if not shared:
                call("cuMemcpyHtoDAsync", target + offset, source + offset, part.nbytes, stream)
        return target

    def _device_memory(self, size: int) -> int:
        if self._memory is None or self._capacity < size:
            self._memory, self._capacity = self._gpu.allocate(size), size
        return int(self._memory)
