"""Runs a new plan beside its ONNX file, and fails if they disagree."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgedet.engine.check_process import CannotCheckError
from edgedet.engine.inspector import EngineLayer, int8_note
from edgedet.engine.onnx_check import run_onnx
from edgedet.engine.plan_backend import PlanBackend
from edgedet.errors import EdgedetError
from edgedet.formats.model_file import read_spec
from edgedet.runtime.parity.check import (
    ParityError,
    Reference,
    Run,
    check_boxes_only,
    check_parity,
    choose_images,
    run_backend,
)
from edgedet.runtime.parity.images import RealImages
from edgedet.spec import ModelSpec


def check_plan(
    plan: Path, spec: ModelSpec, source: Path, real: RealImages | None = None
) -> list[str]:
    """Run the parity check on a plan, and return notes on what was found.

    Args:
        spec: The plan's own.
        source: The ONNX file that the plan was built from, of any NMS mode.
        real: Images to use beside the generated ones.

    Raises:
        CannotCheckError: ONNX Runtime could not give the reference.
        EdgedetError: The plan failed the check.
    """
    images = choose_images(spec.preprocess, real)
    exported = replace(read_spec(source), nms="runtime")
    try:
        runs = run_onnx(source, exported, images)
    except EdgedetError as problem:
        raise CannotCheckError(str(problem)) from None
    reference = Reference(name="ONNX Runtime", spec=exported, images=images, runs=runs, real=real)
    layers: list[EngineLayer] = []

    def run_plan(settings: ModelSpec, inputs: Sequence[np.ndarray]) -> list[Run]:
        with closing(PlanBackend(plan, settings)) as backend:
            if spec.precision == "int8":
                layers[:] = backend.layers()
            return run_backend(backend, inputs)

    try:
        # A plan with NMS mode "onnx" is for other servers, and has no outputs but its boxes.
        check = check_boxes_only if spec.nms == "onnx" else check_parity
        checked = check(reference, spec, run_plan)
    except ParityError as problem:
        hint = "FP16 may have overflowed: try FP32, or" if spec.precision != "fp32" else "Try"
        raise EdgedetError(
            f"The plan disagrees with ONNX Runtime: {problem}.\n"
            f"No plan was written. {hint} another --nms mode."
        ) from None
    notes = [f"The plan {checked}"]
    if spec.precision == "int8":
        notes.append(int8_note(layers))
    return notes
