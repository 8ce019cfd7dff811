"""From a hub id or a fine-tuned folder to a checked ONNX file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from edgedet import output_kinds
from edgedet.errors import EdgedetError
from edgedet.export.check import find_real_images
from edgedet.export.from_graph import ExportResult, check_request, export_graph, require_batch_fits
from edgedet.export.hub.source import find_folder, hub_id, read_licence
from edgedet.files import PathLike, require_output
from edgedet.formats.names import choose_columns
from edgedet.media.frame_size import measure_frame, require_one_size
from edgedet.quantize.options import Int8Options
from edgedet.runtime.parity.check import Reference, choose_images
from edgedet.spec import NmsMode, Precision, Size

_MAX_PIXELS = 2**25  # In one batch: sixteen HD frames. Attention needs more memory than a CNN.


def export_hub(
    model: PathLike,
    output: PathLike,
    *,
    precision: Precision = "fp32",
    size: Size | None = None,
    frame_size: Size | PathLike | None = None,
    force_size: bool = False,
    batch: int = 1,
    nms: NmsMode = "runtime",
    classes: Sequence[str] | None = None,
    int8: Int8Options | None = None,
    check_on: PathLike | None = None,
) -> ExportResult:
    """Write an ONNX file of a transformers detector, once it agrees with transformers.

    The keywords are those of `edgedet.export_model`.

    Args:
        model: A hub id, or a folder that `save_pretrained` wrote. See `is_hub_model`.

    Raises:
        EdgedetError: If an input is bad, or the result fails its check. Nothing is written then.
    """
    int8 = int8 or Int8Options()
    if Path(output).suffix.lower() != ".onnx":
        raise EdgedetError(f"A hub model exports only to ONNX. End {output} with .onnx.")
    require_output(output, [int8.calib, int8.table, check_on], output_kinds.ONNX)
    check_request(precision, batch, nms, int8)
    require_one_size(size, frame_size)
    if not all(map(find_spec, ("torch", "transformers"))):
        raise EdgedetError(f"Exporting {model} needs transformers: pip install '.[hub]'")
    if precision == "int8":
        from edgedet.quantize.api import require_source

        require_source(int8, has_learned_ranges=False)
    frame = measure_frame(frame_size, force_size) if frame_size else None
    real = find_real_images(check_on, int8.calib)

    # Only now: these take seconds to load, and the hub's client reads this variable as it does.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from edgedet.export.hub.describe import class_names, describe_hub_model
    from edgedet.export.hub.load import load_hub_model
    from edgedet.export.hub.preprocess import describe_preprocess
    from edgedet.export.hub.reference import run_transformers
    from edgedet.export.hub.trace import trace_hub_model

    folder, name = find_folder(model), hub_id(model)
    loaded = load_hub_model(folder, name or os.fspath(model))
    columns = choose_columns(class_names(loaded), classes)
    preprocess = describe_preprocess(loaded, (size[0], size[1]) if size else None, frame)
    require_batch_fits(batch, preprocess.canvas, _MAX_PIXELS)
    single = replace(
        describe_hub_model(loaded, columns, preprocess),
        licence=read_licence(folder),
        # A snapshot's folder is named after its commit.
        origin=f"hf:{name}@{folder.name[:12]}" if name else folder.resolve().name,
    )
    images = choose_images(preprocess, real)
    try:
        runs = [run_transformers(loaded, single, columns, image) for image in images]
    except (RuntimeError, ValueError) as error:
        height, width = preprocess.canvas
        cause = str(error).partition("\n")[0][:200]
        raise EdgedetError(
            f"transformers cannot run this model at {height}x{width}: {cause}\nGive another --size."
        ) from None
    spec = replace(single, batch=batch)
    needs_single = precision == "int8" and batch > 1
    result = export_graph(
        trace_hub_model(loaded, spec, columns),
        spec,
        Reference(name="transformers", spec=single, images=images, runs=runs, real=real),
        output,
        precision=precision,
        nms=nms,
        int8=int8,
        single_image_graph=trace_hub_model(loaded, single, columns) if needs_single else None,
    )
    licence = spec.licence or "not named in a README.md beside the weights"
    return replace(result, notes=(*result.notes, f"Its licence is {licence}."))
