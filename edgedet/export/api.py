"""From a config and a checkpoint to a fused checkpoint, an ONNX or TorchScript file, or a plan."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from edgedet import output_kinds
from edgedet.config.presets import PRESETS
from edgedet.config.settings import Options, without
from edgedet.errors import EdgedetError
from edgedet.export.check import check_file, find_real_images, require_half_range
from edgedet.export.classes import keep_classes
from edgedet.export.from_graph import ExportResult, check_request, export_graph, require_batch_fits
from edgedet.export.network import Network, describe_export
from edgedet.export.reference import module_peaks, run_reference
from edgedet.export.to_onnx import trace_onnx
from edgedet.export.to_torchscript import run_torchscript, write_torchscript
from edgedet.files import PathLike, atomic_write, model_label, require_output
from edgedet.models.checkpoint import load_model
from edgedet.models.fuse import fuse_batch_norms
from edgedet.models.input_size import choose_size
from edgedet.models.weights_file import Checkpoint, write_checkpoint
from edgedet.quantize.options import Int8Options, ModelOrigin
from edgedet.records import digest
from edgedet.runtime.parity.check import Reference
from edgedet.spec import ModelSpec, NmsMode, Precision, Size

_TORCHSCRIPT_SUFFIXES = (".torchscript", ".ts", ".pt")
_MAX_PIXELS = 2**27  # In one batch: sixteen 4K frames.


def fuse_checkpoint(
    cfg: PathLike, ckpt: PathLike | None, output: PathLike, options: Options = ()
) -> int:
    """Write a checkpoint with no batch norms, and return how many were folded.

    Args:
        cfg: A preset or a config file. Or, with no `ckpt`, a checkpoint that edgedet trained.
        options: Changes to the config, as "key=value" words or a mapping.
    """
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
        cfg: A preset or a config file. Or, with no `ckpt`, a checkpoint that edgedet trained.
        size: The height and width that images are resized into. By default, the config's.
            One that is far from the scale that edgedet trained the weights at is refused.
        frame_size: In place of `size`: a camera's height and width, or a source to read them
            from. The input gets that shape, at the trained scale.
        force_size: Accept any `size`, and a `frame_size` that looks like width x height.
        batch: The most images in one run.
        nms: Where decoding and NMS run: in the runtime, in our plugin, or in ONNX operators.
        classes: Keep only these classes, and label them in this order.
        int8: How to calibrate, for the precision "int8".
        check_on: A dataset, a folder of images or a video to check the result on.
        rewrite: Whether an FP16 RetinaNet's coarse levels are packed into one map.
        options: Changes to the config, as "key=value" words or a mapping.

    Raises:
        EdgedetError: If an input is bad, or the result fails its check. Nothing is written then.
    """
    int8 = int8 or Int8Options()
    is_onnx = Path(output).suffix.lower() == ".onnx"
    kind = output_kinds.ONNX if is_onnx else output_kinds.TORCHSCRIPT
    target = require_output(output, [cfg, ckpt, int8.calib, int8.table, check_on], kind)
    check_request(precision, batch, nms, int8)
    _check_format(target, precision, nms)
    loaded = load_model(cfg, ckpt, options)
    if precision == "int8":
        # Only here: other exports work without PyAV and faster-coco-eval.
        from edgedet.quantize.api import require_source

        require_source(int8, has_learned_ranges=bool(loaded.checkpoint.ranges))
    model = loaded.model.requires_grad_(False)
    names = keep_classes(model, loaded.classes, classes) if classes else loaded.classes
    trained = loaded.checkpoint.trained_size
    size = choose_size(model.config, trained, size=size, frame_size=frame_size, force=force_size)
    preprocess = model.config.preprocess(size)
    require_batch_fits(batch, preprocess.canvas, _MAX_PIXELS)
    real = find_real_images(check_on, int8.calib, loaded.checkpoint.dataset)
    reference = run_reference(model, names, preprocess, real)  # Before fusing, to check that too.
    single = replace(
        describe_export(model, names, preprocess),
        best_threshold=loaded.checkpoint.best_threshold,
        trained_size=trained,
        trained_image_size=loaded.checkpoint.trained_image_size,
        holdout=loaded.checkpoint.holdout,
    )
    if ckpt is None and (preset := PRESETS.get(str(cfg))):  # Its published weights.
        single = replace(single, licence=preset.licence, origin=preset.weights_url)
    spec = replace(single, batch=batch)
    fuse_batch_norms(model)
    network = Network(model, spec, pack=rewrite and precision == "fp16")
    if not is_onnx:
        return _export_torchscript(network, replace(spec, precision=precision), reference, target)
    is_int8 = precision == "int8"
    return export_graph(
        trace_onnx(network, spec),
        spec,
        reference,
        target,
        precision=precision,
        nms=nms,
        int8=int8,
        origin=_origin_of(loaded.checkpoint, names, model_label(ckpt or cfg)) if is_int8 else None,
        single_image_graph=trace_onnx(network, single) if is_int8 and batch > 1 else None,
    )


def _export_torchscript(
    network: Network, spec: ModelSpec, reference: Reference, target: Path
) -> ExportResult:
    if spec.precision == "fp16":
        require_half_range(module_peaks(network.model, spec, reference.images))
    with atomic_write(target, output_kinds.TORCHSCRIPT) as temporary:
        write_torchscript(network, spec, temporary)
        note = check_file(temporary, spec.precision, reference, run_torchscript)
    return ExportResult(target, spec, (note,), reference.real)


def _origin_of(checkpoint: Checkpoint, classes: tuple[str, ...], label: str) -> ModelOrigin:
    """Stored calibration tables hold this digest, so what goes into it must never change."""
    weights = hashlib.sha256()
    for name, tensor in sorted(checkpoint.weights.items()):
        weights.update(name.encode() + tensor.double().numpy().tobytes())
    architecture = without((checkpoint.settings or {}).get("model"), "train_cfg", "test_cfg")
    return ModelOrigin(
        label=label,
        digest=digest([weights.hexdigest(), architecture, classes]),
        learned_ranges=checkpoint.ranges,
    )


def _check_format(target: Path, precision: Precision, nms: NmsMode) -> None:
    suffix = target.suffix.lower()
    if suffix not in (".onnx", *_TORCHSCRIPT_SUFFIXES):
        raise EdgedetError(
            f"Cannot tell what to write to {target}. End it with .onnx or .torchscript."
        )
    if suffix != ".onnx" and (precision == "int8" or nms != "runtime"):
        raise EdgedetError("TorchScript has no INT8, and no NMS inside. Export to ONNX.")
