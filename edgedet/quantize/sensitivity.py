"""How far each layer, quantized alone, moves the scores and boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import ModelProto

from edgedet.graph.edit import rebuilt
from edgedet.graph.nodes import PROPOSALS
from edgedet.quantize.placement import Layer, Recipe, insert_qdq
from edgedet.quantize.probe import Probe, Tensors, network_input
from edgedet.quantize.samples import read_all
from edgedet.spec import Decode, ModelSpec
from edgedet.terminal import progress_bar

_MOST_IMAGES = 8
_BUDGET_MACS = 3e10  # For each layer's trial. A large model gets fewer images.


def measure_sensitivity(
    model: ModelProto, spec: ModelSpec, layers: list[Layer], recipe: Recipe, files: Sequence[Path]
) -> dict[str, float]:
    count = int(np.clip(_BUDGET_MACS / sum(layer.macs for layer in layers), 1, _MOST_IMAGES))
    heads = [(spec.decode, spec.decode.tensors[:2])]
    proposals = next((node for node in model.graph.node if node.op_type == PROPOSALS), None)
    if proposals and spec.two_stage:
        heads.append((spec.two_stage.proposals, tuple(proposals.input[:2])))
    watched, held = (
        [name for _, names in heads for name in names],
        list(proposals.output if proposals else ()),
    )
    exact = Probe(model, spec, watched + held)
    expected = _busiest(
        [
            exact(network_input(image, spec))
            for image in read_all(files[:: len(files) // (3 * count) + 1])
        ],
        heads,
        count,
    )

    sensitivity = {}
    with progress_bar() as bar:
        for layer in bar.track(layers, description="Ranking the layers"):
            others = tuple(other.name for other in layers if other is not layer)
            alone = insert_qdq(model, replace(recipe, fp16_layers=others))
            trial = _with_inputs(
                alone, held
            )  # Other proposals would give rows that cannot be compared.
            probe = Probe(trial, replace(spec, precision="int8"), watched)
            results = (
                probe({value.name: row[value.name] for value in trial.graph.input})
                for row in expected
            )
            sensitivity[layer.name] = sum(
                _distortion(decode, [row[n] for n in names], [result[n] for n in names])
                for row, result in zip(expected, results, strict=True)
                for decode, names in heads
            )
    return sensitivity


def _busiest(
    rows: list[Tensors], heads: list[tuple[Decode, tuple[str, ...]]], count: int
) -> list[Tensors]:
    """An image with no objects says little about any layer."""
    decode, (scores, _) = heads[0]
    return sorted(rows, key=lambda row: -np.square(_scores(decode, row[scores])).sum())[:count]


def _with_inputs(model: ModelProto, tensors: list[str]) -> ModelProto:
    """Make inner tensors inputs of the graph."""
    declared = [value for value in model.graph.value_info if value.name in tensors]
    result = rebuilt(model, [node for node in model.graph.node if node.output[0] not in tensors])
    result.graph.input.extend(declared)
    return result


def _scores(decode: Decode, values: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(values / 2) if decode.levels else values


def _distortion(decode: Decode, expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    """The squared change of the scores, and of the high-scoring boxes in units of their size."""
    before, after = _scores(decode, expected[0]), _scores(decode, actual[0])
    shift = (actual[1] - expected[1]).reshape(*before.shape[:2], -1, 4) * np.array(
        decode.coder.stds
    )
    return float(
        np.square(after - before).sum() + 10 * (np.square(before) * np.square(shift).sum(3)).sum()
    )
