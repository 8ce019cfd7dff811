"""How far each layer, quantized alone, moves the scores and boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import ModelProto

from edgedet.graph.edit import GraphEditor
from edgedet.graph.nodes import PROPOSALS
from edgedet.quantize.placement import QuantizableLayer, Recipe, insert_qdq
from edgedet.quantize.probe import Probe, Tensors, network_input
from edgedet.quantize.samples import read_all
from edgedet.spec import Decode, ModelSpec
from edgedet.terminal import progress_bar

_MOST_IMAGES = 8
_BUDGET_MACS = 3e10  # For each layer's trial. A large model gets fewer images.
_CANDIDATES_PER_IMAGE = 3  # About this many images are looked at for each that is used.
_BOX_WEIGHT = 10  # What a box's squared move counts for, beside a score's squared change.


@dataclass(frozen=True)
class _WatchedHead:
    """The names of a head's two main outputs, and how to read them."""

    decode: Decode
    class_tensor: str
    box_tensor: str

    def scores(self, tensors: Tensors) -> np.ndarray:
        """Return (1, N, C), from 0 to 1."""
        values = tensors[self.class_tensor]
        if self.decode.scores == "logits":
            return 0.5 + 0.5 * np.tanh(values / 2)  # The sigmoid, in a form that cannot overflow.
        return values

    def distortion(self, expected: Tensors, actual: Tensors) -> float:
        """Return the squared change of the scores, plus that of the high-scoring boxes."""
        before, after = self.scores(expected), self.scores(actual)
        moves = self._moves(expected[self.box_tensor], actual[self.box_tensor])
        score_change = np.square(after - before).sum()
        box_change = (np.square(before) * np.square(moves).sum(axis=3)).sum()
        return float(score_change + _BOX_WEIGHT * box_change)

    def _moves(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Return (1, N, 1 or C, 4): how far each box moved, in units of its own size."""
        moves = (after - before).reshape(*before.shape[:2], -1, 4)
        if self.decode.coder is not None:
            return moves * np.array(self.decode.coder.stds)
        sides = np.maximum(before[..., 2:] - before[..., :2], 1.0)  # Finished boxes are in pixels.
        return moves / np.tile(sides, 2)[:, :, None]


def measure_sensitivity(
    model: ModelProto,
    spec: ModelSpec,
    layers: list[QuantizableLayer],
    recipe: Recipe,
    files: Sequence[Path],
) -> dict[str, float]:
    """Return the harm that each layer does when it alone is in INT8, by the layer's name.

    Args:
        model: An FP32 graph of batch 1, with the recipe's gains applied.
        files: The calibration images, of which a few are used.
    """
    heads = [_WatchedHead(spec.decode, *spec.decode.tensors[:2])]
    # A trial is fed FP32's choice of queries or proposals: its own rows could not be compared.
    choices = [node.output[1] for node in model.graph.node if node.op_type == "TopK"]
    if spec.two_stage:
        node = next(node for node in model.graph.node if node.op_type == PROPOSALS)
        heads.append(_WatchedHead(spec.two_stage.proposals, *node.input[:2]))
        choices += node.output
    watched = [name for head in heads for name in (head.class_tensor, head.box_tensor)]

    count = int(np.clip(_BUDGET_MACS / sum(layer.macs for layer in layers), 1, _MOST_IMAGES))
    stride = len(files) // (_CANDIDATES_PER_IMAGE * count) + 1
    fp32 = Probe(model, spec, watched + choices)
    runs = [fp32(network_input(image, spec)) for image in read_all(files[::stride])]
    # An image with no objects says little about any layer, so the busiest are kept.
    runs.sort(key=lambda run: np.square(heads[0].scores(run)).sum(), reverse=True)
    del runs[count:]

    harm = {}
    with progress_bar() as bar:
        for layer in bar.track(layers, description="Ranking the layers"):
            others = tuple(other.name for other in layers if other is not layer)
            trial = insert_qdq(model, replace(recipe, fp16_layers=others))
            trial = _with_inputs(trial, choices)
            int8 = Probe(trial, replace(spec, precision="int8"), watched)
            harm[layer.name] = 0.0
            for expected in runs:
                actual = int8({value.name: expected[value.name] for value in trial.graph.input})
                harm[layer.name] += sum(head.distortion(expected, actual) for head in heads)
    return harm


def _with_inputs(model: ModelProto, tensors: list[str]) -> ModelProto:
    """Make inner tensors inputs of the graph."""
    op = GraphEditor(model)
    for node in model.graph.node:
        op.keep(node, outputs=[f"{n}.unused" if n in tensors else n for n in node.output])
    result = op.finish()
    result.graph.input.extend(value for value in model.graph.value_info if value.name in tensors)
    return result
