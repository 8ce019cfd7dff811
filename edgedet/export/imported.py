"""Exports another tool's ONNX detector, in any precision and NMS mode, with no PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from edgedet import output_kinds
from edgedet.convert import convert, single_image_graph
from edgedet.errors import EdgedetError
from edgedet.export.check import find_real_images
from edgedet.export.from_graph import ExportResult, check_request, export_graph
from edgedet.files import PathLike, require_output
from edgedet.formats.foreign import ImportOptions, preprocess_of, read_description, weight_files
from edgedet.media.frame_size import measure_frame, require_one_size
from edgedet.quantize.options import Int8Options
from edgedet.spec import NmsMode, Precision, Size


def export_imported(
    model: PathLike,
    output: PathLike,
    described: ImportOptions | None = None,
    *,
    precision: Precision = "fp32",
    size: Size | None = None,
    frame_size: Size | PathLike | None = None,
    force_size: bool = False,
    batch: int | None = None,
    nms: NmsMode = "runtime",
    classes: Sequence[str] | None = None,
    int8: Int8Options | None = None,
    check_on: PathLike | None = None,
) -> ExportResult:
    """Write another tool's ONNX file in our form, once it agrees with the original.

    Args:
        described: What the file does not say of itself. The rest is as in `export_model`.
    """
    path, int8, described = Path(model), int8 or Int8Options(), described or ImportOptions()
    inputs = [path, *weight_files(path), int8.calib, int8.table, check_on]
    target = require_output(output, inputs, output_kinds.ONNX)
    if target.suffix.lower() != ".onnx":
        raise EdgedetError(f"An ONNX file exports only to ONNX. End {target} with .onnx.")
    check_request(precision, 1 if batch is None else batch, nms, int8)
    require_one_size(size, frame_size)
    if frame_size:
        size = _size_for_frames(path, frame_size, force_size)
    real = find_real_images(check_on, int8.calib)
    made = convert(path, described, size=size, batch=batch, classes=classes, real=real)
    single = None
    if precision == "int8" and made.spec.batch > 1:  # Calibration runs one image at a time.
        if read_description(path).input_shape[0] > 0:
            single = single_image_graph(made, path)
        else:
            single = convert(path, described, size=size, batch=1, classes=classes).graph
    result = export_graph(
        made.graph,
        made.spec,
        made.reference,
        target,
        precision=precision,
        nms=nms,
        int8=int8,
        single_image_graph=single,
    )
    return replace(result, notes=made.notes + result.notes)


def _size_for_frames(path: Path, frames: Size | PathLike, force: bool) -> Size:
    """Return the least input that holds the frames with the long side of the file's own export."""
    stated = read_description(path)
    if not (stated.layout and stated.size):
        if min(sides := stated.input_shape[2:], default=0) > 0:
            raise EdgedetError(
                f"{path} has a fixed size of {sides[0]}x{sides[1]}. Leave out --frame-size, or "
                "export it again from its own tool, in the camera's shape."
            )
        raise EdgedetError(f"{path} does not say what size it was trained at. Give --size.")
    if not preprocess_of(stated.layout, stated.size, stated).keep_ratio:
        return stated.size
    height, width = measure_frame(frames, force)
    ratio, stride = max(stated.size) / max(height, width), stated.stride
    rows, columns = (math.ceil(max(round(side * ratio), 1) / stride) for side in (height, width))
    return rows * stride, columns * stride
