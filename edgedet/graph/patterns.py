"""Finds the small patterns of nodes that INT8 placement and the CPU's integer form both rely on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import NodeProto

from edgedet.graph.edit import GraphIndex, attributes
from edgedet.graph.regions import is_fp32

_KEEPS_SIGN = ("MaxPool", "Resize", "Flatten", "Reshape", "Split", "Slice")


def selected_inputs(node: NodeProto) -> list[str]:
    """Return the inputs whose values a node only picks and rearranges. Most nodes have none.

    Rounding before such a node gives the same as rounding after it, so it can run on integers.
    """
    if is_fp32(node):
        return []
    if node.op_type == "Concat":
        return list(node.input)
    is_nearest = node.op_type == "Resize" and attributes(node).get("mode", b"nearest") == b"nearest"
    is_pool = node.op_type == "MaxPool" and len(node.output) == 1
    return [node.input[0]] if is_nearest or is_pool or node.op_type in ("Split", "Slice") else []


def on_channels(index: GraphIndex, node: NodeProto, parts: Sequence[str]) -> bool:
    """Whether a Split or Concat has several parts, which are known ranges of a map's channels."""
    are_maps = all(len(shape) == 4 and all(shape) for shape in map(index.shape, parts))
    return attributes(node).get("axis") == 1 and len(parts) > 1 and are_maps


def channel_ranges(index: GraphIndex, parts: Sequence[str]) -> Iterator[tuple[str, slice]]:
    """Yield each part of a Split or Concat, with its channels in the whole."""
    end = 0
    for part in parts:
        start, end = end, end + index.shape(part)[1]
        yield part, slice(start, end)


def grouped_weight(layer: NodeProto, weight: np.ndarray) -> np.ndarray:
    """View a weight as (groups, outputs, inputs, kernel). Axes 0 and 2 are its input channels."""
    groups = attributes(layer).get("group", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def rounding_step(index: GraphIndex, tensor: str) -> float:
    """Return the scale to which a tensor has been rounded, or 0 if it has not."""
    dequantise = index.made_by(tensor, "DequantizeLinear")
    return float(index.array(dequantise.input[1])) if dequantise else 0.0


def never_negative(index: GraphIndex, tensor: str) -> bool:
    """Whether a tensor is a ReLU's result, or only rearranges one."""
    while node := index.made_by(tensor, *_KEEPS_SIGN):
        tensor = node.input[0]
    return index.made_by(tensor, "Relu") is not None


def silu_of(index: GraphIndex, tensor: str) -> str | None:
    """Return the result of x * sigmoid(x), if nothing else reads the tensor x."""
    readers = index.readers[tensor]
    if [node.op_type for node in readers] != ["Sigmoid", "Mul"] or tensor in index.outputs:
        return None
    sigmoid, product = readers
    is_silu = index.only_reader(sigmoid.output[0], "Mul") is product
    return product.output[0] if is_silu else None


def swish_of(index: GraphIndex, tensor: str) -> str | None:
    """Return the result of a SiLU or a HardSwish, if nothing else reads the tensor."""
    hard = index.only_reader(tensor, "HardSwish")
    return hard.output[0] if hard else silu_of(index, tensor)
