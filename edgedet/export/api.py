"""From a config and a checkpoint to a fused checkpoint, an ONNX or TorchScript file, or a plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from edgedet import output_kinds
from edgedet.config.settings import Options
from edgedet.errors import EdgedetError
from edgedet.export.check import check_file, find_real_images, require_half_range, run_reference
from edgedet.export.classes import keep_classes
from edgedet.export.network import Network, describe_export
from edgedet.export.to_onnx import trace_onnx
from edgedet.export.to_torchscript import write_torchscript
from edgedet.files import PathLike, atomic_write, model_label, require_output
from edgedet.graph.half import to_half
from edgedet.graph.nodes import with_nms, with_spec
from edgedet.models.checkpoint import load_model
from edgedet.models.fuse import fuse_batch_norms
from edgedet.models.input_size import choose_size
from edgedet.models.weights_file import write_checkpoint
from edgedet.quantize.options import Int8Options
from edgedet.runtime.parity.images import RealImages
from edgedet.spec import MAX_BATCH, ModelSpec, NmsMode, Precision, Size

_TORCHSCRIPT_SUFFIXES = (".torchscript", ".ts", ".pt")
_MAX_PIXELS = 2**27  # In one batch: sixteen 4K frames.


@dataclass(frozen=True)
class ExportResult:
    path: Path
    spec: ModelSpec
    notes: tuple[str, ...]  # What was checked and measured, for the user to read.
    real_images: RealImages | None = None  # Those that it was checked on.


def fuse_checkpoint(
    cfg: PathLike, ckpt: PathLike | None, output: PathLike, options: Options = ()
) -> int:
    """Write a checkpoint with no batch norms, and return how many were folded."""
    target = require_output(output, [cfg, ckpt], output_kinds.FUSED_CHECKPOINT)
    loaded = load_model(cfg, ckpt, options)
    count = fuse_batch_norms(loaded.model)
    with atomic_write(target, output_kinds.FUSED_CHECKPOINT) as temporary:
        write_checkpoint(temporary, replace(loaded.checkpoint, weights=loaded.model.state_dict()))
    return count


def export_model(
    cfg: PathLike,
    ckpt: PathLike | None,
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
    rewrite: bool = True,
    options: Options = (),
) -> ExportResult:
    """Write an ONNX or TorchScript file, as the suffix says, once it agrees with PyTorch.

    Args:
        size: The height and width that images are resized into. By default, the config's.
            One that is far from the scale that edgedet trained the weights at is refused.
        frame_size: In place of `size`: a camera's height and width, or a source to read them
            from. The input gets that shape, at the trained scale.
        force_size: Accept any `size`, and a `frame_size` that looks like width x height.
        classes: Keep only these classes, and label them in this order.
        int8: How to calibrate, for the precision "int8".
        check_on: A dataset, a folder of images or a video to check the result on.
        rewrite: Whether an FP16 RetinaNet's coarse levels are packed into one map.
        options: Changes to the config, as "key=value" words or a mapping.
    """
    int8 = int8 or Int8Options()
    is_onnx = Path(output).suffix.lower() == ".onnx"
    kind = output_kinds.ONNX if is_onnx else output_kinds.TORCHSCRIPT
    target = require_output(output, [cfg, ckpt, int8.calib, int8.table, check_on], kind)
    _check_request(target, precision, batch, nms, int8)
    loaded = load_model(cfg, ckpt, options)
    if precision == "int8":
        # Only here: other exports work without PyAV and faster-coco-eval.
        from edgedet.quantize.api import Quantizer, require_source, to_int8

        require_source(int8, loaded.checkpoint)
    model = loaded.model.requires_grad_(False)
    names = keep_classes(model, loaded.classes, classes) if classes else loaded.classes
    trained = loaded.checkpoint.trained_size
    size = choose_size(model.config, trained, size=size, frame_size=frame_size, force=force_size)
    preprocess = model.config.preprocess(size)
    if batch * preprocess.canvas[0] * preprocess.canvas[1] > _MAX_PIXELS:
        raise EdgedetError(
            f"A batch may hold at most {_MAX_PIXELS:,} pixels. Lower --size or --batch."
        )
    real = find_real_images(check_on, int8.calib, loaded.checkpoint.dataset)
    reference = run_reference(model, names, preprocess, real)  # Before fusing, to check that too.
    single = replace(
        describe_export(model, names, preprocess),
        best_threshold=loaded.checkpoint.best_threshold,
        trained_size=trained,
        holdout=loaded.checkpoint.holdout,
    )
    spec = replace(single, precision=precision, batch=batch)
    fuse_batch_norms(model)
    if precision != "fp32":
        require_half_range(model, names, preprocess, real)
    network = Network(model, spec, pack=rewrite and precision == "fp16")
    notes: list[str] = []
    with atomic_write(target, kind) as temporary:
        if is_onnx:
            graph = trace_onnx(network, spec)
            if precision == "int8":
                baseline = with_spec(graph, single) if batch == 1 else trace_onnx(network, single)
                quantizer = Quantizer(
                    baseline, single, loaded.checkpoint, int8, model_label(ckpt or cfg)
                )
                recipe, notes = quantizer.find_recipe()
                graph = to_int8(graph, spec, recipe)
            elif precision == "fp16":
                graph = to_half(graph)
            temporary.write_bytes(with_nms(graph, nms).SerializeToString())
            spec = replace(spec, nms=nms)
        else:
            write_torchscript(network, spec, temporary)
        notes.append(check_file(temporary, spec, reference))
    return ExportResult(target, spec, tuple(notes), real)


def _check_request(
    target: Path, precision: Precision, batch: int, nms: NmsMode, int8: Int8Options
) -> None:
    if target.suffix.lower() not in (".onnx", *_TORCHSCRIPT_SUFFIXES):
        raise EdgedetError(
            f"Cannot tell what to write to {target}. End it with .onnx or .torchscript."
        )
    if precision not in get_args(Precision):
        raise EdgedetError(f"The precision must be fp32, fp16 or int8, not {precision!r}.")
    if nms not in get_args(NmsMode):
        raise EdgedetError(f"The NMS mode must be runtime, plugin or onnx, not {nms!r}.")
    if not 1 <= batch <= MAX_BATCH:
        raise EdgedetError(f"The batch size must be 1 to {MAX_BATCH}, not {batch}.")
    if target.suffix.lower() != ".onnx" and (precision == "int8" or nms != "runtime"):
        raise EdgedetError("TorchScript has no INT8, and no NMS inside. Export to ONNX.")
    if precision != "int8" and int8 != Int8Options():
        raise EdgedetError("The calibration options need --int8.")
