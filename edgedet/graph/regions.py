"""Marks the nodes of a graph that FP16 conversion and INT8 placement must leave in FP32.

A mark is a line in the node's doc string, so it is saved with the file, and copied with the node.
`models.fp32.keep_fp32` marks part of a PyTorch model.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from onnx import ModelProto, NodeProto

from edgedet.graph.edit import GraphIndex

_MARK = "edgedet: keep in FP32"


def mark_fp32(nodes: Iterable[NodeProto]) -> None:
    """Mark nodes in place: a graph's own, or the `nodes` of a `GraphWriter`."""
    for node in nodes:
        if not is_fp32(node):
            node.doc_string = f"{node.doc_string}\n{_MARK}".lstrip()


def is_fp32(node: NodeProto) -> bool:
    """Whether a node is marked."""
    return node.doc_string.endswith(_MARK)


def nodes_between(
    model: ModelProto, inputs: Collection[str], outputs: Collection[str]
) -> list[NodeProto]:
    """Return the nodes on the paths from some tensors to others, in the graph's order.

    Raises:
        ValueError: If the graph has no tensor of one of the names.
    """
    index = GraphIndex(model)
    if unknown := {*inputs, *outputs} - index.makers.keys() - index.values.keys():
        raise ValueError(f"The graph has no tensor named {', '.join(sorted(unknown))}.")
    reached, needed = set(inputs), _needed_for(model, outputs)
    nodes = []
    for node in model.graph.node:
        if reached.intersection(node.input):
            reached.update(node.output)
            if needed.intersection(node.output):
                nodes.append(node)
    return nodes


def nodes_after_weights(model: ModelProto) -> list[NodeProto]:
    """Return the nodes that come after the last weighted layers, as box decoding does.

    They have no weights, and no layer with weights depends on them. A marked layer does not count
    as one: fixed weights, such as those that sum a distribution's bins, are part of the decoding.
    """
    index = GraphIndex(model)
    layers = [node for node in model.graph.node if index.has_weights(node) and not is_fp32(node)]
    network = _needed_for(model, [layer.output[0] for layer in layers])
    return [node for node in model.graph.node if not network.intersection(node.output)]


def _needed_for(model: ModelProto, tensors: Iterable[str]) -> set[str]:
    """Return these tensors, and all that they are computed from."""
    needed = set(tensors)
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(filter(None, node.input))
    return needed
