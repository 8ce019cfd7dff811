"""Runs a new plan beside its ONNX file, and fails if they disagree."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from edgedet.engine.inspector import int8_note
from edgedet.errors import EdgedetError
from edgedet.runtime.check_images import RealImages
from edgedet.runtime.gpu.plan import PlanBackend
from edgedet.runtime.model_file import read_spec
from edgedet.runtime.onnx_runtime import OnnxBackend
from edgedet.runtime.parity import compare_detections, probe_image
from edgedet.spec import ModelSpec, Precision


def check_plan(
    plan: Path, spec: ModelSpec, source: Path, real: RealImages | None = None
) -> list[str]:
    """Compare the boxes on a generated image, and return notes on what was found."""
    exported = read_spec(source)
    if "onnx" not in (spec.nms, exported.nms):  # That mode has the threshold in the graph.
        # A trained model may see nothing in the image. With no threshold, its best guesses count.
        decode = replace(spec.decode, selection=replace(spec.decode.selection, score_thr=0.0))
        spec, exported = replace(spec, decode=decode), replace(exported, decode=decode)
    image = probe_image(*spec.preprocess.size)
    with closing(OnnxBackend(source, exported)) as reference:
        (expected,) = reference.detect([image])
    with closing(PlanBackend(plan, spec)) as backend:
        results = backend.detect([image] * spec.batch)
        layers = backend.layers() if spec.precision == "int8" else None

    # A GPU may convolve by other arithmetic, such as Winograd's, so FP32 gets FP16's tolerance.
    precision: Precision = "int8" if spec.precision == "int8" else "fp16"
    for actual in results:
        difference = compare_detections(
            expected,
            actual,
            precision=precision,
            selection=spec.decode.selection,
            two_stage=spec.two_stage is not None,
        )
        if difference:
            hint = "FP16 may have overflowed: try FP32, or" if spec.precision != "fp32" else "Try"
            raise EdgedetError(
                f"The plan's boxes differ from ONNX Runtime's: {difference}.\n"
                f"No plan was written. {hint} another --nms mode."
            )
    if len(expected):
        notes = [
            f"The plan agrees with ONNX Runtime on {len(expected)} boxes of a generated image."
        ]
    else:
        notes = ["The plan runs, but its boxes were not checked: the test image gave none."]
    return notes if layers is None else [*notes, int8_note(layers)]
