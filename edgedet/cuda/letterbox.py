"""Launches letterbox.cu: from frames of any size to the network's `images` and `geometry`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from ctypes import Structure, c_float, c_int, c_void_p
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from edgedet.cuda.arrays import read_gpu_image
from edgedet.cuda.driver import Gpu, attempt, call, pack
from edgedet.cuda.upload import Uploader
from edgedet.resize import TAP, fill_pillow_taps, fill_taps
from edgedet.spec import Geometry, Preprocess, Size
from edgedet.yuv import YuvImage

_THREADS = 128
_UPLOAD_ALL = 0.8  # If the taps read more than this share of a frame's rows, all are uploaded.
_UPLOAD_ALL_YUV = 0.7  # The same for YUV, where a chosen row brings its own colour.
_RESAMPLING = {"torch": 0, "opencv": 1, "pillow": 2}
_GAIN_ONE = 1 << 13
_CHROMA = np.dtype(
    [
        ("planes", np.uint64, 2),
        ("strides", np.int32, 2),
        ("row_shift", np.int32),
        ("black", np.int32),
        ("gains", np.int32, 5),
        ("is_yuv", np.int32),
    ]
)
_NO_CHROMA = tuple(np.zeros((), _CHROMA).item())
_FRAME = np.dtype(
    [
        ("pixels", np.uint64),
        ("strides", np.int64, 3),
        ("size", np.int32, 2),
        ("offset", np.int32, 2),
        ("chroma", _CHROMA),
    ]
)


class _LetterboxJob(Structure):
    _fields_ = (
        ("frames", c_void_p),
        ("taps", c_void_p),
        ("images", c_void_p),
        ("height", c_int),
        ("width", c_int),
        ("resampling", c_int),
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
        # While the kernel reads one batch, `prefetch` brings the next through these.
        self._spare_uploaders = [Uploader(gpu) for _ in range(batch)]
        self._crops_uploader = Uploader(gpu)
        self._copy_stream = gpu.stream()
        self._prefetched: list[_Loaded] = []
        self._written: list[np.ndarray | None] = [None] * batch  # Each slot's taps.
        self.images = int(self._images)
        self.geometry, frames, taps = (int(self._header_copy) + offset for offset in offsets)
        self._job = _LetterboxJob(
            frames=frames,
            taps=taps,
            images=self.images,
            height=height,
            width=width,
            resampling=_RESAMPLING[preprocess.resample],
            rgb=preprocess.rgb,
            mean=preprocess.mean,
            deviation=preprocess.std,
            pad=preprocess.pad,
        )

    def load(self, images: Sequence[Any], stream: int) -> None:
        """Upload host frames, and wait for GPU ones. They must live until `stream` is done."""
        if self._prefetched and [id(f.image) for f in self._prefetched] == list(map(id, images)):
            frames, self._prefetched = self._prefetched, []
            self._uploaders, self._spare_uploaders = self._spare_uploaders, self._uploaders
            self._gpu.wait(stream, int(self._copy_stream))
        else:
            frames = self._upload_all(images, self._uploaders, stream)
        for slot, frame in enumerate(frames):
            plan = frame.plan
            self._frames[slot] = (
                frame.address,
                frame.strides,
                plan.size,
                plan.offset,
                frame.chroma,
            )
            if self._written[slot] is not frame.taps:
                self._taps[slot] = self._written[slot] = frame.taps
                self._geometry[slot] = plan.geometry
        self._frames["size"][len(images) :] = 0  # All padding: their old pixels may be gone.

    def crops(self, image: Any, windows: Sequence[Sequence[int]], stream: int) -> list[Any]:
        """Upload all of a frame, and return its (x1, y1, x2, y2) windows as images for `load`.

        They hold until the next call. In a `YuvImage`, the corners must be even.
        """
        whole = self._upload(image, self._crops_uploader, stream, all_rows=True)
        return [_crop(whole, self._preprocess, *window) for window in windows]

    def run(self, stream: int) -> None:
        """Enqueue the copy of what `load` wrote, and the kernel."""
        header = self._header
        call("cuMemcpyHtoDAsync", int(self._header_copy), header.ctypes.data, len(header), stream)
        grid = (math.ceil(self._job.width / _THREADS), self._job.height, len(self._frames))
        self._gpu.launch("letterbox", grid, _THREADS, self._job, stream)

    def prefetch(self, images: Sequence[Any]) -> None:
        """Start to upload what a later `load` will be given, while the loaded batch runs.

        The images must not change until then.
        """
        self.forget_prefetched()
        if all(isinstance(image, (np.ndarray, YuvImage)) for image in images):
            stream = int(self._copy_stream)
            self._prefetched = self._upload_all(images, self._spare_uploaders, stream)

    def forget_prefetched(self) -> None:
        """Wait for an upload that no `load` has used, and let its images go."""
        attempt("cuStreamSynchronize", int(self._copy_stream))
        self._prefetched = []

    def _upload_all(
        self, images: Sequence[Any], uploaders: list[Uploader], stream: int
    ) -> list[_Loaded]:
        return [self._upload(image, uploaders[slot], stream) for slot, image in enumerate(images)]

    def _upload(
        self, image: Any, uploader: Uploader, stream: int, *, all_rows: bool = False
    ) -> _Loaded:
        if isinstance(image, _Loaded):
            return image
        if not isinstance(image, (np.ndarray, YuvImage)):
            on_gpu = read_gpu_image(image)
            self._gpu.wait(stream, on_gpu.stream)
            plan = _resizing(self._preprocess, *on_gpu.shape[:2])
            return _Loaded(image, plan, plan.taps, on_gpu.address, on_gpu.strides)
        plan = _resizing(self._preprocess, *image.shape[:2])
        if all_rows:
            plan = plan._replace(rows=None, staged_taps=plan.taps)
        if isinstance(image, YuvImage):
            return _upload_yuv(image, plan, uploader, stream)
        if (address := uploader.in_place(image, stream)) is not None:
            return _Loaded(image, plan, plan.taps, address, image.strides)
        [address] = uploader.staged([(image, plan.rows)], stream)
        return _Loaded(image, plan, plan.staged_taps, address, (image.shape[1] * 3, 3, 1))


class _Resizing(NamedTuple):
    """How frames of one size are resized and placed."""

    size: Size
    offset: tuple[int, int]
    geometry: Geometry
    taps: np.ndarray
    rows: np.ndarray | None  # The source rows to upload, if the taps skip many. None is all.
    staged_taps: np.ndarray  # The taps within those rows.


class _Loaded(NamedTuple):
    """A frame where the kernel can read it."""

    image: Any
    plan: _Resizing
    taps: np.ndarray
    address: int
    strides: tuple[int, ...]
    chroma: tuple[Any, ...] = _NO_CHROMA


def _crop(whole: _Loaded, preprocess: Preprocess, x1: int, y1: int, x2: int, y2: int) -> _Loaded:
    """Return a window of a frame of which all rows were uploaded."""
    plan = _resizing(preprocess, y2 - y1, x2 - x1)
    address = whole.address + y1 * whole.strides[0] + x1 * whole.strides[1]
    chroma = whole.chroma
    if isinstance(whole.image, YuvImage):
        planes, strides, *rest = chroma
        shift = y1 // 2 * strides[0] + x1 // 2 * strides[1]
        chroma = ([plane + shift for plane in planes], strides, *rest)
    return _Loaded(whole.image, plan, plan.taps, address, whole.strides, chroma)


def _upload_yuv(image: YuvImage, plan: _Resizing, uploader: Uploader, stream: int) -> _Loaded:
    height, width = image.shape[:2]
    luma, *colour = image.stored_planes
    rows = (
        plan.rows if plan.rows is not None and len(plan.rows) < _UPLOAD_ALL_YUV * height else None
    )
    colour_rows = None if rows is None else rows // 2
    address, *planes = uploader.staged([(luma, rows), *((p, colour_rows) for p in colour)], stream)
    strides = (width // 2, 1)
    if len(planes) == 1:  # NV12
        planes, strides = [planes[0], planes[0] + 1], (width, 2)
    black, gains = image.coefficients()
    chroma = (planes, strides, rows is None, black, [round(g * _GAIN_ONE) for g in gains], True)
    taps = plan.taps if rows is None else plan.staged_taps
    return _Loaded(image, plan, taps, address, (width, 1, 0), chroma)


@lru_cache(maxsize=64)
def _resizing(preprocess: Preprocess, height: int, width: int) -> _Resizing:
    new_height, new_width = preprocess.resized(height, width)
    taps = np.zeros(sum(preprocess.canvas), TAP)
    opencv, columns = preprocess.resample == "opencv", taps[preprocess.canvas[0] :]
    placed = (
        (new_height, new_width),
        preprocess.offset(height, width),
        preprocess.geometry(height, width),
    )
    if preprocess.resample == "pillow":  # It reads every row.
        fill_pillow_taps(taps[:new_height], height)
        fill_pillow_taps(columns[:new_width], width)
        return _Resizing(*placed, taps, rows=None, staged_taps=taps)
    fill_taps(taps[:new_height], height, opencv, blend_edges=opencv)
    fill_taps(columns[:new_width], width, opencv, blend_edges=False)
    unread = taps["weights"][:, 1] == 0  # As at a third of the size, where each tap is one pixel.
    taps["cells"][unread, 1] = taps["cells"][unread, 0]
    rows = np.unique(taps["cells"][:new_height])
    if len(rows) > _UPLOAD_ALL * height:
        return _Resizing(*placed, taps, rows=None, staged_taps=taps)
    staged = taps.copy()
    staged["cells"][:new_height] = np.searchsorted(rows, taps["cells"][:new_height])
    return _Resizing(*placed, taps, rows=rows, staged_taps=staged)
