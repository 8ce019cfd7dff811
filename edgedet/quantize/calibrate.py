"""Measures an FP32 graph of batch 1 on images, for its channel gains and its ranges."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto

from edgedet.errors import EdgedetError
from edgedet.graph.edit import GraphIndex
from edgedet.graph.half import HALF_MAX
from edgedet.quantize.equalise import choose_gains, equalise, find_links
from edgedet.quantize.options import Method
from edgedet.quantize.placement import Recipe, layers_to_quantize, scale_groups
from edgedet.quantize.probe import Probe, network_input
from edgedet.quantize.ranges import Histogram
from edgedet.quantize.samples import read_all
from edgedet.spec import ModelSpec
from edgedet.terminal import progress_bar

_GAIN_IMAGES = 32  # Gains are powers of two, so they need few.


def calibrate(
    model: ModelProto,
    spec: ModelSpec,
    files: Sequence[Path],
    method: Method,
    *,
    through_swish: bool = False,
) -> Recipe:
    """Return a recipe that has every layer in INT8 that is worth it.

    Args:
        model: An FP32 graph of batch 1, whose NMS mode is "runtime".
        files: The images to measure it on.
        method: How a tensor's range is chosen from its histogram.
        through_swish: Whether to equalise after a SiLU or HardSwish too. That adds a node, so a
            PyTorch model cannot take such gains.

    Raises:
        EdgedetError: If a layer's input is too large for FP16, which the scales are stored in.
    """
    gains, layers = _measure_gains(model, spec, files, through_swish), layers_to_quantize(model)
    tensors = {name: tensor for layer in layers for name, tensor in layer.tensors.items()}
    histograms = {tensor: Histogram() for tensor in tensors.values()}
    means = {tensor: np.zeros(1) for tensor in histograms}
    equalised = equalise(model, gains)
    for tensor, values in _observe(equalised, spec, list(histograms), files, "Calibrating"):
        histograms[tensor].add(values)
        all_but_channels = (0, *range(2, values.ndim))
        means[tensor] = means[tensor] + values.mean(all_but_channels) / len(files)
    for name, tensor in tensors.items():
        if not histograms[tensor].peak < HALF_MAX:  # A NaN fails too.
            raise EdgedetError(
                f"The input of {name} reaches {histograms[tensor].peak:.3g} on these images, "
                "over FP16's limit.\nExport this model in FP32."
            )
    ranges = {tensor: histogram.choose(method) for tensor, histogram in histograms.items()}
    for group in scale_groups(model, ranges):
        ranges |= dict.fromkeys(group, max(ranges[tensor] for tensor in group))
    return Recipe(
        ranges={name: _rounded(ranges[tensor]) for name, tensor in tensors.items()},
        gains=gains,
        means={layer.name: tuple(map(_rounded, means[layer.node.input[0]])) for layer in layers},
    )


def _measure_gains(
    model: ModelProto, spec: ModelSpec, files: Sequence[Path], through_swish: bool
) -> dict[str, tuple[int, ...]]:
    index = GraphIndex(model)
    links = {name: link for name, link in find_links(model) if through_swish or not link.has_swish}
    if not links:
        return {}
    peaks = {link.tensor: np.zeros(1) for link in links.values()}
    few = files[:: math.ceil(len(files) / _GAIN_IMAGES)]
    for tensor, values in _observe(model, spec, list(peaks), few, "Measuring the channels"):
        peaks[tensor] = np.maximum(peaks[tensor], np.abs(values).max(axis=(0, 2, 3)))
    gains = {name: choose_gains(index, link, peaks[link.tensor]) for name, link in links.items()}
    return {name: tuple(values) for name, values in gains.items() if any(values)}


def _observe(
    model: ModelProto, spec: ModelSpec, tensors: list[str], files: Sequence[Path], description: str
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each tensor's name and values, for one image after another."""
    probe = Probe(model, spec, tensors)
    with progress_bar() as bar:
        for image in bar.track(read_all(files), len(files), description=description):
            values = probe(network_input(image, spec))
            for tensor in tensors:
                yield tensor, values.pop(tensor)  # Popping frees each one as soon as it is used.


def _rounded(value: float) -> float:
    """Four digits are more than FP16 holds, and keep a table readable."""
    return float(f"{value:.4g}")
