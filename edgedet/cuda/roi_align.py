"""Launches roi_align.cu."""

from __future__ import annotations

import math
from collections.abc import Sequence
from ctypes import Structure, c_float, c_int, c_void_p
from typing import NamedTuple

from edgedet.cuda.driver import Gpu, Tensor
from edgedet.errors import EdgedetError
from edgedet.spec import RoiPooling

# roi_align.cu has the same three numbers.
_MAX_MAPS = 8
_POOL_CHANNELS = 8  # How many channels of one output cell a thread pools.
_THREADS = 256


class FeatureMap(NamedTuple):
    """One level of a feature pyramid, in GPU memory."""

    address: int
    shape: Sequence[int]  # (B, C, H, W)
    channels_last: bool = False  # Whether memory holds it as (B, H, W, C).


class _Map(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("height", c_int),
        ("width", c_int),
        ("channels_last", c_int),
        ("scale", c_float),
    )


class _RoiAlignJob(Structure):
    _fields_ = (
        ("maps", _Map * _MAX_MAPS),
        ("rois", c_void_p),
        ("pooled", Tensor),
        ("num_maps", c_int),
        ("rois_per_image", c_int),
        ("channels", c_int),
        ("size", c_int),
        ("sampling_ratio", c_int),
        ("finest_scale", c_float),
    )


def roi_align(
    gpu: Gpu,
    pooling: RoiPooling,
    rois: int,
    rois_per_image: int,
    maps: Sequence[FeatureMap],
    pooled: Tensor,
    stream: int,
) -> None:
    """Enqueue the pooling of each RoI from the feature map that suits its size.

    Args:
        rois: The address of (B, R, 4) float32 boxes, xyxy in network input pixels.
        rois_per_image: R.
        maps: Finest first. Those past `pooling.strides` are not read.
        pooled: Receives (B * R, C, S, S) values of the maps' type. S is `pooling.output_size`.

    Raises:
        EdgedetError: `pooling` needs more maps than there are, or than the kernel takes.
    """
    if len(pooling.strides) > min(_MAX_MAPS, len(maps)):
        raise EdgedetError(
            f"RoIAlign is set to read {len(pooling.strides)} feature maps, but the model gives "
            f"{len(maps)} and the GPU takes up to {_MAX_MAPS}.\nExport it with fewer strides."
        )
    batch, channels = maps[0].shape[:2]
    job = _RoiAlignJob(
        rois=rois,
        pooled=pooled,
        num_maps=len(pooling.strides),
        rois_per_image=rois_per_image,
        channels=channels,
        size=pooling.output_size,
        sampling_ratio=pooling.sampling_ratio,
        finest_scale=pooling.finest_scale,
    )
    for index, (level, stride) in enumerate(zip(maps, pooling.strides, strict=False)):
        job.maps[index] = _Map(level.address, *level.shape[2:], level.channels_last, 1 / stride)
    tasks = pooling.output_size**2 * math.ceil(channels / _POOL_CHANNELS)
    grid = (batch * rois_per_image, math.ceil(tasks / _THREADS), 1)
    gpu.launch("roi_align", grid, _THREADS, job, stream)
