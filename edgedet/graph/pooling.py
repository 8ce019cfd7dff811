"""RoIAlign over a feature pyramid, in standard ONNX operators."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from edgedet.graph.writer import GraphWriter
from edgedet.spec import RoiPooling

_FARTHEST = 1e18  # A coordinate past this, or NaN, counts as 0. Areas then stay finite.
_NUDGE = 1e-6  # As in training: a RoI exactly on a bound goes to the coarser map.
_OFF_THE_MAP = (-4096.0, -4096.0, -4095.0, -4095.0)  # Pools to zeros, from one sample a bin.


def write_pooling(
    op: GraphWriter,
    pooling: RoiPooling,
    shape: tuple[int, int],
    rois: str,
    maps: Sequence[str],
    *,
    static: bool,
) -> str:
    """Return (B * R, C, S, S) in the maps' type. The sampling itself is float32.

    Args:
        shape: B and R: the images in a batch, and the RoIs of each.
        rois: (B, R, 4), xyxy in network input pixels.
        maps: (B, C, H, W) for each of the pooling's strides.
        static: Give every map all the RoIs, with those of other maps moved away. That is slower,
            but no shape then depends on the data, which suits TensorRT.
    """
    rois = op("Reshape", rois, [-1, 4])
    rois = op("Where", op("Less", op("Abs", rois), _FARTHEST), rois, 0.0)
    images = np.repeat(np.arange(shape[0]), shape[1])
    levels = _choose_levels(op, pooling, rois)

    def align(level: int, boxes: str, owners: str | np.ndarray) -> str:
        return op(
            "RoiAlign",
            op("Cast", maps[level], to=TensorProto.FLOAT),
            boxes,
            owners,
            coordinate_transformation_mode="half_pixel",
            output_height=pooling.output_size,
            output_width=pooling.output_size,
            sampling_ratio=pooling.sampling_ratio,
            spatial_scale=1 / pooling.strides[level],
        )

    members = [op("Equal", levels, level) for level in range(len(pooling.strides))]
    if static:
        own = [op("Where", member, rois, _OFF_THE_MAP) for member in members]
        pooled = op("Sum", *(align(level, boxes, images) for level, boxes in enumerate(own)))
    else:
        # Pool each map's own RoIs, then put the results back in the RoIs' order.
        rows = [op("Squeeze", op.slice(op("NonZero", member), 0, 0, 1), [0]) for member in members]
        parts = [
            align(level, op("Gather", rois, chosen), op("Gather", images, chosen))
            for level, chosen in enumerate(rows)
        ]
        steps = np.arange(len(images))
        places = op("ScatterElements", steps, op("Concat", *rows, axis=0), steps)
        pooled = op("Gather", op("Concat", *parts, axis=0), places)
    return op("CastLike", pooled, maps[0])


def _choose_levels(op: GraphWriter, pooling: RoiPooling, rois: str) -> str:
    """Return (N, 1): each RoI's map, which is floor(log2(its side / `finest_scale`)), clamped."""
    sides = op("Sub", op.slice(rois, 1, 2, 4), op.slice(rois, 1, 0, 2))
    mean_side = op("Sqrt", op("Max", op("ReduceProd", sides, [1]), 0.0))
    scale = op("Add", op("Div", mean_side, float(pooling.finest_scale)), _NUDGE)
    bounds = 2.0 ** np.arange(1, len(pooling.strides) + 1)
    bounds[-1] = np.finfo(np.float32).max  # No RoI is too large for the last map.
    passed = op("Cast", op("GreaterOrEqual", scale, bounds), to=TensorProto.INT64)
    return op("ReduceSum", passed, [1])
