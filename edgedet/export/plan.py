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
from edgedet.quantize.options import Int8Options
from edgedet.spec import NmsMode


def build_from_checkpoint(
    cfg: PathLike,
    ckpt: PathLike | None,
    output: PathLike | None = None,
    *,
    nms: NmsMode | None = None,
    **options: Any,
) -> ModelResult:
    """Export a checkpoint to a temporary ONNX file, and build a TensorRT plan from that.

    Args:
        cfg: A preset or a config file. Or, with no `ckpt`, a checkpoint that edgedet trained.
        output: The plan's path. By default it goes in engines/.
        nms: Where decoding and NMS run. By default, `build_plan` chooses.
        options: Those of `export_model`.
    """
    load_builder()  # A missing TensorRT is reported before the export, and not after it.
    name = f"{model_label(ckpt or cfg)}-{options.get('precision', 'fp32')}"
    int8 = options.get("int8") or Int8Options()
    inputs = [cfg, ckpt, int8.table, int8.calib, options.get("check_on")]
    target = require_output(
        output or default_plan_path(name, ckpt or cfg), inputs, output_kinds.PLAN
    )
    with tempfile.TemporaryDirectory() as folder:
        exported = export_model(cfg, ckpt, Path(folder, f"{name}.onnx"), **options)
        built = build_plan(
            exported.path, target, nms=nms, origin=ckpt or cfg, check_on=exported.real_images
        )
    return replace(built, notes=exported.notes + built.notes)
