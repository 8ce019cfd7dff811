"""Export and build in one step."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgedet import output_kinds
from edgedet.engine.builder import build_plan, load_builder
from edgedet.engine.plan_names import default_plan_path
from edgedet.export.from_graph import ExportResult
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
    from edgedet.export.api import export_model  # Only here: it needs PyTorch.

    int8 = options.get("int8") or Int8Options()
    return export_and_build(
        lambda path: export_model(cfg, ckpt, path, **options),
        output,
        name=f"{model_label(ckpt or cfg)}-{options.get('precision', 'fp32')}",
        source=ckpt or cfg,
        inputs=[cfg, int8.table, int8.calib, options.get("check_on")],
        nms=nms,
    )


def export_and_build(
    export: Callable[[Path], ExportResult],
    output: PathLike | None,
    *,
    name: str,
    source: PathLike,
    inputs: Iterable[PathLike | None],
    nms: NmsMode | None,
) -> ModelResult:
    """Build a plan from the temporary ONNX file that `export` writes at the path it is given.

    Args:
        name: The plan's, in engines/, if there is no `output`.
        source: What the model is made from.
        inputs: The other files that `export` reads.
    """
    load_builder()  # A missing TensorRT is reported before the export, and not after it.
    output = output or default_plan_path(name, source)
    target = require_output(output, [source, *inputs], output_kinds.PLAN)
    with tempfile.TemporaryDirectory() as folder:
        exported = export(Path(folder, f"{name}.onnx"))
        built = build_plan(
            exported.path, target, nms=nms, origin=source, check_on=exported.real_images
        )
    return replace(built, notes=exported.notes + built.notes)
