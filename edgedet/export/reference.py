"""Runs the PyTorch model, for what its exports are checked against."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from edgedet.export.network import describe_export
from edgedet.models.detector import Model
from edgedet.runtime.parity.check import Reference, Run, choose_images
from edgedet.runtime.parity.images import RealImages
from edgedet.spec import ModelSpec, Preprocess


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


def module_peaks(model: Model, spec: ModelSpec, images: Sequence[np.ndarray]) -> dict[str, float]:
    """Return the largest magnitude in each layer's weights, input and output. NaN counts as inf."""
    kinds = (nn.Conv2d, nn.Linear)
    names: dict[nn.Module, str] = {
        layer: name for name, layer in model.named_modules() if isinstance(layer, kinds)
    }
    peaks = dict.fromkeys(names.values(), 0.0)

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        for tensor in (*inputs, output, *layer.parameters()):
            peak = float(tensor.abs().nan_to_num(torch.inf).max())
            peaks[names[layer]] = max(peaks[names[layer]], peak)

    hooks = [layer.register_forward_hook(watch) for layer in names]
    for image in images:
        model.detect(image, spec.classes, spec.preprocess)
    for hook in hooks:
        hook.remove()
    return peaks
