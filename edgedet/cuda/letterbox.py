"""Launches letterbox.cu: from frames of any size to the network's `images` and `geometry`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from ctypes import Structure, c_float, c_int, c_void_p
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from edgedet.cuda.arrays import read_gpu_image
from edgedet.cuda.driver import Gpu, call, pack
from edgedet.cuda.upload import Uploader
from edgedet.resize import TAP, fill_taps
from edgedet.spec import Geometry, Preprocess, Size

_THREADS = 128
_UPLOAD_ALL = 0.8  # If the taps read more than this share of a frame's rows, all are uploaded.
_FRAME = np.dtype(
    [
        ("pixels", np.uint64),
        ("strides", np.int64, 3),
        ("size", np.int32, 2),
        ("offset", np.int32, 2),
    ]
)


class _LetterboxJob(Structure):
    _fields_ = (
        ("frames", c_void_p),
        ("taps", c_void_p),
        ("images", c_void_p),
        ("height", c_int),
        ("width", c_int),
        ("fixed_point", c_int),
        ("rgb", c_int),
        ("mean", c_float * 3),
        ("deviation", c_float * 3),
        ("pad", c_float * 3),
    )


class Letterbox:
    """`load` describes a batch in pinned memory, so what `run` launches never changes.

    Attributes:
        images: The address of the (B, 3, *canvas) float32 result.
        geometry: That of the (B, `geometry_columns`) float32 geometry.
    """

    def __init__(self, gpu: Gpu, preprocess: Preprocess, batch: int) -> None:
        self._gpu, self._preprocess = gpu, preprocess
        height, width = preprocess.canvas
        layout: list[tuple[np.dtype, tuple[int, ...]]]
        layout = [
            (np.dtype("f4"), (batch, preprocess.geometry_columns)),
            (_FRAME, (batch,)),
            (TAP, (batch, height + width)),
        ]
        offsets, size = pack(np.dtype(part).itemsize for part in layout)
        self._header, self._header_copy = gpu.pinned(size), gpu.allocate(size)
        self._header[:] = 0
        self._geometry, self._frames, self._taps = (
            np.ndarray(shape, kind, self._header, offset)
            for (kind, shape), offset in zip(layout, offsets, strict=True)
        )
        self._geometry[:] = 1
        self._images = gpu.allocate(batch * 3 * height * width * 4)
        self._uploaders = [Uploader(gpu) for _ in range(batch)]
        self._written: list[np.ndarray | None] = [None] * batch  # Each slot's taps.
        self.images = int(self._images)
        self.geometry, frames, taps = (int(self._header_copy) + offset for offset in offsets)
        self._job = _LetterboxJob(
            frames=frames,
            taps=taps,
            images=self.images,
            height=height,
            width=width,
            fixed_point=preprocess.resample == "opencv",
            rgb=preprocess.rgb,
            mean=preprocess.mean,
            deviation=preprocess.std,
            pad=preprocess.pad,
        )

    def load(self, images: Sequence[Any], stream: int) -> None:
        """Upload host frames, and wait for GPU ones. They must live until `stream` is done."""
        for slot, image in enumerate(images):
            if isinstance(image, np.ndarray):
                plan, strides = _resizing(self._preprocess, *image.shape[:2]), image.strides
                address, taps = self._uploaders[slot].in_place(image, stream), plan.taps
                if address is None:
                    address = self._uploaders[slot].staged(image, plan.rows, stream)
                    strides, taps = (image.shape[1] * 3, 3, 1), plan.staged_taps
            else:
                address, shape, strides, producer = read_gpu_image(image)
                self._gpu.wait(stream, producer)
                plan = _resizing(self._preprocess, *shape[:2])
                taps = plan.taps
            self._frames[slot] = (address, strides, plan.size, plan.offset)
            if self._written[slot] is not taps:
                self._taps[slot] = self._written[slot] = taps
                self._geometry[slot] = plan.geometry
        self._frames["size"][len(images) :] = 0  # All padding: their old pixels may be gone.

    def run(self, stream: int) -> None:
        """Enqueue the copy of what `load` wrote, and the kernel."""
        header = self._header
        call("cuMemcpyHtoDAsync", int(self._header_copy), header.ctypes.data, len(header), stream)
        grid = (math.ceil(self._job.width / _THREADS), self._job.height, len(self._frames))
        self._gpu.launch("letterbox", grid, _THREADS, self._job, stream)


class _Resizing(NamedTuple):
    """How frames of one size are resized and placed."""

    size: Size
    offset: tuple[int, int]
    geometry: Geometry
    taps: np.ndarray
    rows: np.ndarray | None  # The source rows to upload, if the taps skip many. None is all.
    staged_taps: np.ndarray  # The taps within those rows.


@lru_cache(maxsize=64)
def _resizing(preprocess: Preprocess, height: int, width: int) -> _Resizing:
    new_height, new_width = preprocess.resized(height, width)
    taps = np.zeros(sum(preprocess.canvas), TAP)
    opencv, columns = preprocess.resample == "opencv", taps[preprocess.canvas[0] :]
    fill_taps(taps[:new_height], height, opencv, blend_edges=opencv)
    fill_taps(columns[:new_width], width, opencv, blend_edges=False)
    placed = (
        (new_height, new_width),
        preprocess.offset(height, width),
        preprocess.geometry(height, width),
    )
    rows = np.unique(taps["cells"][:new_height])
    if len(rows) > _UPLOAD_ALL * height:
        return _Resizing(*placed, taps, rows=None, staged_taps=taps)
    staged = taps.copy()
    staged["cells"][:new_height] = np.searchsorted(rows, taps["cells"][:new_height])
    return _Resizing(*placed, taps, rows=rows, staged_taps=staged)
