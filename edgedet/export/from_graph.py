"""From an FP32 ONNX graph to a checked file of any precision and NMS mode, with no PyTorch."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from onnx import ModelProto, shape_inference

from edgedet import output_kinds
from edgedet.engine.onnx_check import run_onnx
from edgedet.errors import EdgedetError
from edgedet.export.check import check_file, graph_peaks, require_half_range
from edgedet.files import PathLike, atomic_write, require_output
from edgedet.formats.result import ModelResult
from edgedet.graph.channel_copies import with_fewer_copies
from edgedet.graph.edit import GraphIndex
from edgedet.graph.half import to_half
from edgedet.graph.nodes import with_nms, with_opset, with_spec
from edgedet.quantize.options import Int8Options, ModelOrigin
from edgedet.records import digest
from edgedet.runtime.parity.check import Reference
from edgedet.runtime.parity.images import RealImages
from edgedet.spec import MAX_BATCH, ModelSpec, NmsMode, Precision, Size

_INT8_MODULES = ("cv2", "faster_coco_eval")


@dataclass(frozen=True)
class ExportResult(ModelResult):
    """A written model, with what a build that follows can be checked on."""

    real_images: RealImages | None = None  # Those that it was checked on.


def export_graph(
    graph: ModelProto,
    spec: ModelSpec,
    reference: Reference,
    output: PathLike,
    *,
    precision: Precision = "fp32",
    nms: NmsMode = "runtime",
    int8: Int8Options | None = None,
    origin: ModelOrigin | None = None,
    single_image_graph: ModelProto | None = None,
) -> ExportResult:
    """Write an ONNX file in edgedet's form, once it agrees with the reference.

    Args:
        graph: In FP32, with fixed shapes and the inputs and outputs that `spec` describes. Nodes
            that `graph.regions` has marked stay in FP32. The graph itself is not changed.
        spec: The graph's own: its precision is "fp32", and its NMS mode "runtime".
        reference: What the model's source made of the images from `choose_images`.
        int8: How to calibrate, for the precision "int8".
        origin: What ties a calibration table to this model. By default, a digest of the graph.
        single_image_graph: The same graph at batch 1. INT8 needs it for a larger batch.

    Raises:
        EdgedetError: If the model does not fit the precision or the accuracy budget, or the file
            disagrees with the reference. `output` is then left as it was.
    """
    if (spec.precision, spec.nms) != ("fp32", "runtime"):
        raise ValueError(f"The graph must be fp32 with no NMS, not {spec.precision}, {spec.nms}.")
    if precision == "int8" and spec.batch > 1 and single_image_graph is None:
        raise ValueError("INT8 at a batch above 1 needs `single_image_graph` to calibrate on.")
    int8 = int8 or Int8Options()
    check_request(precision, spec.batch, nms, int8)
    target = require_output(output, [int8.calib, int8.table], output_kinds.ONNX)
    graph = _normalised(graph, spec)
    if precision != "fp32":
        require_half_range(graph_peaks(graph, spec, reference.images))
    notes: list[str] = []
    with atomic_write(target, output_kinds.ONNX) as temporary:
        if precision == "int8":
            # Only here: other exports work without PyAV and faster-coco-eval.
            from edgedet.quantize.api import Quantizer, require_source, to_int8

            single = replace(spec, batch=1)
            baseline = _normalised(single_image_graph, single) if single_image_graph else graph
            origin = origin or _origin_of(baseline, spec, target)
            require_source(int8, has_learned_ranges=bool(origin.learned_ranges))
            recipe, notes = Quantizer(baseline, single, origin, int8).find_recipe()
            graph = to_int8(graph, spec, recipe)
        elif precision == "fp16":
            graph = to_half(graph, finished_boxes=spec.decode.boxes == "finished")
        else:
            graph = with_fewer_copies(graph)
        spec = replace(spec, precision=precision)
        temporary.write_bytes(with_nms(with_spec(graph, spec), nms).SerializeToString())
        notes.append(check_file(temporary, precision, reference, run_onnx))
    return ExportResult(target, replace(spec, nms=nms), tuple(notes), reference.real)


def require_batch_fits(batch: int, canvas: Size, max_pixels: int) -> None:
    """Refuse `batch` inputs of `canvas` (height, width) that hold over `max_pixels` in all."""
    if batch * canvas[0] * canvas[1] > max_pixels:
        raise EdgedetError(
            f"A batch may hold at most {max_pixels:,} pixels. Lower --size or --batch."
        )


def check_request(precision: Precision, batch: int, nms: NmsMode, int8: Int8Options) -> None:
    """Refuse choices that no model could be exported with. Call it before any slow work."""
    if precision not in get_args(Precision):
        raise EdgedetError(f"The precision must be fp32, fp16 or int8, not {precision!r}.")
    if nms not in get_args(NmsMode):
        raise EdgedetError(f"The NMS mode must be runtime, plugin or onnx, not {nms!r}.")
    if not 1 <= batch <= MAX_BATCH:
        raise EdgedetError(f"The batch size must be 1 to {MAX_BATCH}, not {batch}.")
    if precision != "int8" and int8 != Int8Options():
        raise EdgedetError("The calibration options need --int8.")
    if precision == "int8" and not all(map(find_spec, _INT8_MODULES)):
        raise EdgedetError(
            "INT8 needs an extra to calibrate. In edgedet's folder, run: pip install '.[train]'\n"
            "Or export on a machine that has it: the file then runs on the plain install."
        )


def _normalised(graph: ModelProto, spec: ModelSpec) -> ModelProto:
    """Return a copy as the rewrites need it: of our opset or later, typed, and with the spec."""
    graph = with_opset(graph)
    index = GraphIndex(graph)
    if index.makers.keys() - index.values.keys():
        graph = shape_inference.infer_shapes(graph)
    return with_spec(graph, spec)


def _origin_of(model: ModelProto, spec: ModelSpec, target: Path) -> ModelOrigin:
    contents = hashlib.sha256()
    for part in (*model.graph.node, *model.graph.initializer):
        contents.update(part.SerializeToString(deterministic=True))
    return ModelOrigin(label=target.stem, digest=digest([contents.hexdigest(), spec.classes]))
