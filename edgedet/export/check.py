"""Runs an exported file beside the PyTorch model that it was made from."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from edgedet.engine.onnx_check import run_onnx
from edgedet.errors import EdgedetError
from edgedet.export.network import describe_export
from edgedet.files import PathLike
from edgedet.formats.model_file import model_kind, read_spec
from edgedet.models.detector import Model
from edgedet.runtime.parity.check import (
    ParityError,
    Reference,
    Run,
    check_parity,
    choose_images,
    run_backend,
)
from edgedet.runtime.parity.images import REAL_IMAGES, RealImages, read_real_images
from edgedet.runtime.torchscript import TorchScriptBackend
from edgedet.spec import ModelSpec, Preprocess

# Half of FP16's largest value: other images may drive a layer further than the check's do.
_FP16_SAFE = 32752.0
_ADVICE = {
    "fp32": "Please report this, with the config.",
    "fp16": "Export it in FP32.",
    "int8": "Give --calib and --check-on images like those that it will see, or use --fp16.",
}


def find_real_images(check_on: PathLike | None, *others: PathLike | None) -> RealImages | None:
    """Read images from `check_on` or, with none, from the first of `others` that has some.

    Each is a dataset, a folder of images or a video. The others may be gone, or be no source of
    images at all, as a calibration table is. The check's result names the source that was used.
    """
    if check_on is not None:
        return _read_source(check_on)
    for source in others:
        if source is not None and Path(source).exists():
            with suppress(EdgedetError):
                return _read_source(source)
    return None


def _read_source(source: PathLike) -> RealImages | None:
    from edgedet.data.read import is_dataset, load_split
    from edgedet.media.video import spread

    if not is_dataset(source):
        return read_real_images(source)
    try:
        split = load_split(source, "train")
    except EdgedetError:
        split = load_split(source, "all")
    chosen = split.subset(spread(len(split), REAL_IMAGES))
    return RealImages([sample.read() for sample in chosen], str(source))


def run_reference(
    model: Model, classes: tuple[str, ...], preprocess: Preprocess, real: RealImages | None = None
) -> Reference:
    """Run the PyTorch model on the check's images, and keep its last head's outputs."""
    images, runs = choose_images(preprocess, real), []
    outputs: list[Tensor] = []
    with (model.roi_head or model.head).register_forward_hook(
        lambda *call: outputs.extend(call[2])
    ):
        for image in images:
            outputs.clear()
            detections = model.detect(image, classes, preprocess)
            runs.append(Run([x[0].numpy() for x in outputs], detections))
    spec = describe_export(model, classes, preprocess)
    return Reference(name="PyTorch", spec=spec, images=images, runs=runs, real=real)


def require_half_range(
    model: Model, classes: tuple[str, ...], preprocess: Preprocess, real: RealImages | None = None
) -> None:
    """Refuse a model if a weight, or a layer's input or output, is too large for FP16."""
    names = {module: name for name, module in model.named_modules()}
    peaks: list[tuple[float, str]] = []

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        tensors = (*inputs, output, *layer.parameters())
        peaks.append(
            (max(float(x.abs().nan_to_num(torch.inf).max()) for x in tensors), names[layer])
        )

    hooks = [m.register_forward_hook(watch) for m in names if isinstance(m, (nn.Conv2d, nn.Linear))]
    for image in choose_images(preprocess, real):
        model.detect(image, classes, preprocess)
    for hook in hooks:
        hook.remove()
    peak, name = max(peaks)
    if peak > _FP16_SAFE:
        raise EdgedetError(
            f"{name} reaches {peak:.3g}, too near or over FP16's "
            "limit of 65504.\nExport this model in FP32."
        )


def check_file(path: Path, spec: ModelSpec, reference: Reference) -> str:
    """Return what was checked, or raise an error that says how the file differs from PyTorch.

    Args:
        spec: What the file is meant to be. It runs by the spec that it holds, as it will for users.
    """
    run = run_onnx if model_kind(path) == "onnx" else _run_torchscript
    try:
        return f"It {check_parity(reference, read_spec(path), partial(run, path))}"
    except ParityError as problem:
        raise EdgedetError(
            f"The exported model disagrees with PyTorch: {problem}.\n"
            f"Nothing was written. {_ADVICE[spec.precision]}"
        ) from None


def _run_torchscript(path: Path, spec: ModelSpec, images: Sequence[np.ndarray]) -> list[Run]:
    with closing(TorchScriptBackend(path, spec)) as backend:
        return run_backend(backend, images)
