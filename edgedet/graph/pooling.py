"""RoIAlign over a feature pyramid, in standard ONNX operators."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from edgedet.graph.writer import GraphWriter
from edgedet.spec import RoiPooling

_FARTHEST = 1e18  # A coordinate past this, or NaN, counts as 0. Areas then stay finite.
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
        shape: B and R.
        static: Give every map all the RoIs, with those of other maps moved away. That is slower,
            but no shape then depends on the data, which suits TensorRT.
    """
    rois = op("Reshape", rois, [-1, 4])
    rois = op("Where", op("Less", op("Abs", rois), _FARTHEST), rois, 0.0)
    images = np.repeat(np.arange(shape[0]), shape[1])
    area = op("ReduceProd", op("Sub", op.slice(rois, 1, 2, 4), op.slice(rois, 1, 0, 2)), [1])
    scale = op(
        "Add", op("Div", op("Sqrt", op("Max", area, 0.0)), float(pooling.finest_scale)), 1e-6
    )
    bounds = 2.0 ** np.arange(1, len(pooling.strides) + 1)
    bounds[-1] = np.finfo(np.float32).max  # No RoI is too large for the last map.
    levels = op(
        "ReduceSum", op("Cast", op("GreaterOrEqual", scale, bounds), to=TensorProto.INT64), [1]
    )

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
        rows = [op("Squeeze", op.slice(op("NonZero", member), 0, 0, 1), [0]) for member in members]
        parts = [
            align(i, op("Gather", rois, r), op("Gather", images, r)) for i, r in enumerate(rows)
        ]
        steps = np.arange(len(images))
        places = op("ScatterElements", steps, op("Concat", *rows, axis=0), steps)
        pooled = op("Gather", op("Concat", *parts, axis=0), places)
    return op("CastLike", pooled, maps[0])
