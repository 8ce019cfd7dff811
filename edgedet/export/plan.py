"""Export and build in one step."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgedet import output_kinds
from edgedet.engine.builder import build_plan, load_builder
from edgedet.engine.plan_names import default_plan_path
from edgedet.export.api import export_model
from edgedet.files import PathLike, model_label, require_output
from edgedet.formats.result import ModelResult
from edgedet.spec import NmsMode


def build_from_checkpoint(
    cfg: PathLike,
    ckpt: PathLike | None,
    output: PathLike | None = None,
    *,
    nms: NmsMode | None = None,
    **options: Any,
) -> ModelResult:
    """Build a plan, by default in engines/. `options` are those of `export_model`."""
    load_builder()  # A missing TensorRT is reported before the export, and not after it.
    name = f"{model_label(ckpt or cfg)}-{options.get('precision', 'fp32')}"
    table = getattr(options.get("int8"), "table", None)
    calib = getattr(options.get("int8"), "calib", None)
    inputs = [cfg, ckpt, table, calib, options.get("check_on")]
    target = require_output(
        output or default_plan_path(name, ckpt or cfg), inputs, output_kinds.PLAN
    )
    with tempfile.TemporaryDirectory() as folder:
        exported = export_model(cfg, ckpt, Path(folder, f"{name}.onnx"), **options)
        built = build_plan(
            exported.path, target, nms=nms, origin=ckpt or cfg, check_on=exported.real_images
        )
    return replace(built, notes=exported.notes + built.notes)
