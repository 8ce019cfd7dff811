"""Brings one batch slot's frames from host memory to where the letterbox kernel can read them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from edgedet.cuda.driver import Gpu, Resource, call, device_address, pack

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

    def staged(
        self, parts: Sequence[tuple[np.ndarray, np.ndarray | None]], stream: int
    ) -> list[int]:
        """Return the GPU's addresses of contiguous copies of a frame's arrays.

        Args:
            parts: Each uint8 array, with any strides, and the indices of the rows to copy from it,
                in order, or None for all.
            stream: The copies are complete for whatever comes next on this stream.
        """
        shapes = [(len(a if rows is None else rows), *a.shape[1:]) for a, rows in parts]
        offsets, size = pack(map(math.prod, shapes))
        if len(self._staging) < size:
            self._staging = self._gpu.pinned(size)
        shared, source = self._gpu.device.integrated, self._staging.ctypes.data
        target = self._gpu.mapped(self._staging) if shared else self._device_memory(size)
        for (array, rows), shape, offset in zip(parts, shapes, offsets, strict=True):
            staging: np.ndarray = np.ndarray(shape, np.uint8, self._staging, offset)
            for chunk in _copy_in_chunks(array, rows, staging):
                if not shared:
                    start = chunk.ctypes.data
                    call("cuMemcpyHtoDAsync", target + start - source, start, chunk.nbytes, stream)
        return [target + offset for offset in offsets]

    def _device_memory(self, size: int) -> int:
        if self._memory is None or self._capacity < size:
            self._memory, self._capacity = self._gpu.allocate(size), size
        return int(self._memory)


def _copy_in_chunks(
    array: np.ndarray, rows: np.ndarray | None, staging: np.ndarray
) -> Iterator[np.ndarray]:
    """Fill `staging` from `array`, and yield each chunk of it once that is written."""
    step = max(_CHUNK_BYTES // staging[0].nbytes, 1)
    for start in range(0, len(staging), step):
        chunk = staging[start : start + step]
        if rows is None:
            chunk[:] = array[start : start + step]
        elif array.flags.c_contiguous:  # Or `take` would first copy all of it.
            array.take(rows[start : start + step], axis=0, out=chunk, mode="clip")
        else:
            chunk[:] = array[rows[start : start + step]]
        yield chunk
