"""Evens out the sizes of a tensor's channels, which all have to share one INT8 scale.

The convolution that makes a channel is multiplied by a power of two, and those that read it are
divided by the same. A ReLU between them does not mind, so in float nothing changes at all. A swish
(SiLU or HardSwish) does mind, so there the factors are a Mul after it, which only channels of very
unlike sizes get.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from edgedet.graph.edit import GraphEditor, GraphIndex
from edgedet.graph.patterns import grouped_weight, swish_of
from edgedet.quantize.placement import Recipe, find_layers

Gains = Mapping[str, Sequence[int]]  # A layer's name -> log2 of each output channel's factor.

_LARGEST_GAIN = 5  # A channel that calibration hardly saw must not be raised without bound.
# Some of YOLOX-Nano's channels are 1000 times smaller than their neighbours, and matter as much.
_LARGEST_SWISH_GAIN = 10
_WORTH_A_NODE = 1.0  # The bits that the mean channel must win, to pay for a Mul after a swish.
_NEGLIGIBLE = 1e-4  # The smallest share of the largest peak or weight that is taken at its word.
_TINY = 1e-30  # Keeps logarithms and quotients finite.


@dataclass(frozen=True)
class Link:
    """A convolution whose output only other convolutions read, all with weights of their own."""

    maker: NodeProto
    tensor: str  # What the readers take: the maker's output, or that of its ReLU or swish.
    readers: list[NodeProto]
    has_swish: bool


def find_links(model: ModelProto) -> Iterator[tuple[str, Link]]:
    """Yield each link whose channels can be scaled freely, after the name of its maker's layer."""
    index = GraphIndex(model)

    def is_unshared_conv(node: NodeProto) -> bool:
        return node.op_type == "Conv" and all(
            name in index.constants and len(index.readers[name]) == 1 for name in node.input[1:]
        )

    for layer in find_layers(model):
        maker = layer.node
        relu = index.only_reader(maker.output[0], "Relu")
        swish = swish_of(index, maker.output[0])
        tensor = swish or (relu or maker).output[0]
        readers = index.readers[tensor]
        is_inner = bool(readers) and tensor not in index.outputs
        if is_inner and all(map(is_unshared_conv, [maker, *readers])):
            yield layer.name, Link(maker, tensor, readers, has_swish=swish is not None)


def choose_gains(index: GraphIndex, link: Link, peaks: np.ndarray) -> list[int]:
    """Balance each channel's peak against the weights that read it.

    What a gain gives the channel, its readers' weights lose. A depthwise reader loses nothing, as
    its weights have a scale for each channel.

    Args:
        peaks: (C,), the largest magnitude seen in each channel of the link's tensor.

    Returns:
        Log2 of each channel's factor. The largest channel's is 0.
    """
    weights = [np.abs(grouped_weight(node, index.array(node.input[1]))) for node in link.readers]
    log_size = np.log2(np.maximum(peaks, peaks.max() * _NEGLIGIBLE) + _TINY)
    all_depthwise = all(weight.shape[2] == 1 for weight in weights)
    if not all_depthwise:
        used = np.max([_range_used(weight) for weight in weights], axis=0)
        log_size = (log_size - np.log2(used + _NEGLIGIBLE)) / 2  # The two meet halfway.
    largest = _LARGEST_SWISH_GAIN if link.has_swish else _LARGEST_GAIN
    gains = np.rint(log_size.max() - log_size).clip(0, largest).astype(int)
    if link.has_swish and gains.mean() < _WORTH_A_NODE:
        return [0] * len(gains)
    return gains.tolist()


def _range_used(magnitudes: np.ndarray) -> np.ndarray:
    """Return the most of any output's INT8 range that each input channel's weights fill."""
    shares = magnitudes / (magnitudes.max(axis=(2, 3), keepdims=True) + _TINY)
    return shares.max(axis=(1, 3)).ravel()


def useful_gains(model: ModelProto, recipe: Recipe) -> Gains:
    """Return a recipe's gains, without those that would add a node for no INT8 layer's sake."""
    rounded = {layer.node.input[0] for layer in find_layers(model) if recipe.covers(layer)}
    idle = {
        name for name, link in find_links(model) if link.has_swish and link.tensor not in rounded
    }
    return {name: gains for name, gains in recipe.gains.items() if name not in idle}


def equalised_weights(model: ModelProto, gains: Gains) -> dict[str, np.ndarray]:
    """Return the weights and biases that the gains change, by their names in the graph."""
    index, changed = GraphIndex(model), dict[str, np.ndarray]()

    def current(name: str) -> np.ndarray:
        """A layer in a chain is changed twice: as a reader, and then as a maker."""
        return changed[name] if name in changed else index.array(name)

    for layer, link in find_links(model):
        if layer not in gains:
            continue
        factors = _factors(gains[layer])
        if not link.has_swish:
            for name in link.maker.input[1:]:  # Its weight and bias have the output channels first.
                changed[name] = (current(name).T * factors).T
        for reader in link.readers:
            weight = current(reader.input[1])
            grouped = grouped_weight(reader, weight)
            divided = grouped / factors.reshape(len(grouped), 1, -1, 1)
            changed[reader.input[1]] = divided.reshape(weight.shape)
    return changed


def _factors(gains: Sequence[int]) -> np.ndarray:
    return np.exp2(np.array(gains, np.float32))


def equalise(model: ModelProto, gains: Gains) -> ModelProto:
    """Return a copy of an FP32 graph with the gains applied. Its outputs are the same."""
    op = GraphEditor(model, "equalise/")
    after_swish = {
        link.tensor: _factors(gains[layer]).reshape(1, -1, 1, 1)
        for layer, link in find_links(model)
        if link.has_swish and layer in gains
    }
    for node in model.graph.node:
        if (tensor := node.output[0]) in after_swish:
            plain = f"{tensor}.unequalised"
            op.keep(node, outputs=[plain])
            op.declare(plain, TensorProto.FLOAT, op.index.shape(tensor))
            op("Mul", plain, after_swish[tensor], name=tensor)
        else:
            op.keep(node)
    for name, values in equalised_weights(model, gains).items():
        op.constant(values, name)
    return op.finish()
