"""Evens out the sizes of a tensor's channels, which all have to share one INT8 scale.

The convolution that makes a channel is multiplied by a power of two, and those that read it are
divided by the same. A ReLU between them does not mind, so in float nothing changes at all.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from edgedet.graph.edit import GraphIndex, rebuilt
from edgedet.quantize.placement import by_input, find_layers

Gains = Mapping[str, Sequence[int]]  # A layer's name -> log2 of each output channel's factor.

_MOST = 5  # A channel that calibration hardly saw must not be raised without bound.


@dataclass(frozen=True)
class Link:
    """A convolution whose output only other convolutions read, all with weights of their own."""

    maker: NodeProto
    tensor: str
    readers: list[NodeProto]


def find_links(model: ModelProto) -> Iterator[tuple[str, Link]]:
    index = GraphIndex(model)

    def own(node: NodeProto) -> bool:
        private = (
            name in index.constants and len(index.readers[name]) == 1 for name in node.input[1:]
        )
        return node.op_type == "Conv" and all(private)

    for layer in find_layers(model):
        maker = layer.node
        relu = index.only_reader(maker.output[0], "Relu")
        tensor = (relu or maker).output[0]
        readers = index.readers[tensor]
        if own(maker) and readers and tensor not in index.outputs and all(map(own, readers)):
            yield layer.name, Link(maker, tensor, readers)


def choose_gains(index: GraphIndex, link: Link, peaks: np.ndarray) -> list[int]:
    """Balance each channel's peak against the weights that read it.

    What a gain gives the channel, its readers' weights lose. A depthwise reader loses nothing, as
    its weights have a scale for each channel.
    """
    views = [np.abs(by_input(node, index.array(node.input[1]))) for node in link.readers]
    size = np.log2(np.maximum(peaks, peaks.max() * 1e-4) + 1e-30)
    if any(view.shape[2] > 1 for view in views):
        shares = [view / (view.max((2, 3), keepdims=True) + 1e-30) for view in views]
        reach = np.max([share.max((1, 3)).ravel() for share in shares], 0)
        size = (size - np.log2(reach + 1e-4)) / 2
    return np.rint(size.max() - size).clip(0, _MOST).astype(int).tolist()


def equalised_weights(model: ModelProto, gains: Gains) -> dict[str, np.ndarray]:
    """Return the weights and biases that the gains change, by their names in the graph."""
    index, changed = GraphIndex(model), dict[str, np.ndarray]()
    for name, link in find_links(model):
        if name not in gains:
            continue
        factors = np.exp2(np.array(gains[name], np.float32))
        for key in link.maker.input[1:]:
            changed[key] = (changed.get(key, index.array(key)).T * factors).T
        for reader in link.readers:
            weight = changed.get(reader.input[1], index.array(reader.input[1]))
            view = by_input(reader, weight)
            changed[reader.input[1]] = (view / factors.reshape(len(view), 1, -1, 1)).reshape(
                weight.shape
            )
    return changed


def equalise(model: ModelProto, gains: Gains) -> ModelProto:
    changed = equalised_weights(model, gains)
    constants = [numpy_helper.from_array(values, name) for name, values in changed.items()]
    return rebuilt(model, list(model.graph.node), constants)
