"""Runs an exported file beside the PyTorch model that it was made from."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from edgedet.detections import Detections
from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.models.detector import Model
from edgedet.runtime.check_images import REAL_IMAGES, RealImages, read_real_images
from edgedet.runtime.cpu import CpuBackend
from edgedet.runtime.detector import Detector
from edgedet.runtime.parity import compare_detections, probe_image
from edgedet.spec import ModelSpec, Preprocess

# Half of FP16's largest value: other images drive a layer further than the probe does.
_FP16_SAFE = 32752.0
# The largest error in a head's output, as its root mean square over the output's own spread.
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.05}


@dataclass(frozen=True)
class Reference:
    """What PyTorch makes of a generated image, which leaves some of the input as padding."""

    image: np.ndarray
    outputs: Sequence[np.ndarray]  # The dense head's. A trained model may see no object here.
    detections: Detections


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
    height, width = preprocess.size
    image = probe_image(max(height * 5 // 4, 8), max(width * 6 // 5, 8))
    outputs: list[Tensor] = []
    with model.head.register_forward_hook(lambda *call: outputs.extend(call[2])):
        detections = model.detect(image, classes, preprocess)
    return Reference(image, [x[0].numpy() for x in outputs], detections)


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
    run_reference(model, classes, preprocess)
    for hook in hooks:
        hook.remove()
    peak, name = max(peaks)
    if peak > _FP16_SAFE:
        raise EdgedetError(
            f"{name} reaches {peak:.3g}, too near or over FP16's "
            "limit of 65504.\nExport this model in FP32."
        )


def check_file(path: Path, spec: ModelSpec, reference: Reference) -> str:
    """Return what was checked, or raise an error that says how the file differs from PyTorch."""
    with Detector(path, device="cpu") as detector:
        found, problem = detector(reference.image), None
        if spec.precision == "int8":  # A generated image is outside what it was calibrated for.
            return "The file loads and runs."
        if spec.nms == "runtime" and spec.two_stage is None:
            outputs = cast(CpuBackend, detector.backend).run_network([reference.image])
            for name, actual, expected in zip(
                spec.decode.tensors, outputs, reference.outputs, strict=True
            ):
                error = np.sqrt(np.mean(np.square(actual[0] - expected)))
                rounding = np.abs(expected).max() * (1e-3 if spec.precision == "fp16" else 1e-6)
                if not error <= _TOLERANCES[spec.precision] * expected.std() + rounding:
                    problem = (
                        f"its {name} are off by {error:.3g}, with a spread of {expected.std():.3g}"
                    )
    problem = problem or compare_detections(
        reference.detections,
        found,
        precision=spec.precision,
        selection=spec.decode.selection,
        two_stage=spec.two_stage is not None,
    )
    if problem:
        advice = (
            "Export it in FP32."
            if spec.precision == "fp16"
            else "Please report this, with the config."
        )
        raise EdgedetError(
            f"The exported model disagrees with PyTorch: {problem}.\nNothing was written. {advice}"
        )
    return f"It agrees with PyTorch on a generated image ({len(found)} boxes)."
