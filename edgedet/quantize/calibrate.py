"""Measures an FP32 graph of batch 1 on images, for its channel gains and its ranges."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto

from edgedet.errors import EdgedetError
from edgedet.graph.edit import GraphIndex
from edgedet.quantize.equalise import choose_gains, equalise, find_links
from edgedet.quantize.options import Method
from edgedet.quantize.placement import Recipe, find_layers
from edgedet.quantize.probe import Probe, network_input
from edgedet.quantize.ranges import Histogram
from edgedet.quantize.samples import read_all
from edgedet.spec import ModelSpec
from edgedet.terminal import progress_bar

_GAIN_IMAGES = 32  # Gains are powers of two, so they need few.


def _observe(
    model: ModelProto, spec: ModelSpec, tensors: list[str], files: Sequence[Path], what: str
) -> Iterator[tuple[str, np.ndarray]]:
    probe = Probe(model, spec, tensors)
    with progress_bar() as bar:
        for image in bar.track(read_all(files), len(files), description=what):
            values = probe(network_input(image, spec))
            yield from ((tensor, values.pop(tensor)) for tensor in tensors)


def _measure_gains(
    model: ModelProto, spec: ModelSpec, files: Sequence[Path]
) -> dict[str, tuple[int, ...]]:
    links, index = dict(find_links(model)), GraphIndex(model)
    peaks = {link.tensor: np.zeros(1) for link in links.values()}
    few = files[:: (len(files) - 1) // _GAIN_IMAGES + 1]
    for tensor, values in _observe(model, spec, list(peaks), few, "Measuring the channels"):
        peaks[tensor] = np.maximum(peaks[tensor], np.abs(values).max((0, 2, 3)))
    return {
        name: tuple(choose_gains(index, link, peaks[link.tensor])) for name, link in links.items()
    }


def calibrate(model: ModelProto, spec: ModelSpec, files: Sequence[Path], method: Method) -> Recipe:
    """Return a recipe that has every layer in INT8."""
    gains, layers = _measure_gains(model, spec, files), find_layers(model)
    tensors = {name: tensor for layer in layers for name, tensor in layer.tensors.items()}
    histograms = {tensor: Histogram() for tensor in tensors.values()}
    means = {tensor: np.zeros(1) for tensor in histograms}
    for tensor, values in _observe(
        equalise(model, gains), spec, list(histograms), files, "Calibrating"
    ):
        histograms[tensor].add(values)
        means[tensor] = means[tensor] + values.mean((0, *range(2, values.ndim))) / len(files)
    for name, tensor in tensors.items():
        if not histograms[tensor].peak < np.finfo(np.float16).max:
            raise EdgedetError(
                f"The input of {name} reaches {histograms[tensor].peak:.3g} on these images, "
                "over FP16's limit.\nExport this model in FP32."
            )
    ranges = {tensor: histogram.choose(method) for tensor, histogram in histograms.items()}
    return Recipe(
        ranges={name: _short(ranges[tensor]) for name, tensor in tensors.items()},
        gains=gains,
        means={layer.name: tuple(map(_short, means[layer.node.input[0]])) for layer in layers},
    )


def _short(value: float) -> float:
    """Four digits are more than FP16 holds, and keep a table readable."""
    return float(f"{value:.4g}")
