"""Turns a Q/DQ graph back into FP32, for models that ONNX Runtime's integers would slow down.

It has no integer kernel for a depthwise layer before a swish. Each of those goes to float and to
another layout, and back, and most of that is on one thread.
"""

from __future__ import annotations

import math

import numpy as np
from onnx import ModelProto, NodeProto

from edgedet.graph.channel_copies import with_fewer_copies
from edgedet.graph.edit import GraphEditor, GraphIndex, attributes
from edgedet.graph.half import to_float32
from edgedet.graph.patterns import grouped_weight, swish_of

# The share of the INT8 layers' results that such layers may give. In YOLO26n they give 8%, and
# integers gain. In MobileNetV3 and YOLOX-Nano it is 11% to 23%, and on two threads they lose.
_MOST_DETOURS = 0.1


def is_slow_in_integers(model: ModelProto) -> bool:
    """Whether ONNX Runtime would run a Q/DQ graph more slowly than `without_rounding` of it."""
    index = GraphIndex(model)
    values = detours = 0
    for node in model.graph.node:
        if node.op_type == "Conv" and index.made_by(node.input[1], "DequantizeLinear"):
            size = math.prod(index.shape(node.output[0]))
            values += size
            if attributes(node).get("group", 1) > 1 and swish_of(index, node.output[0]):
                detours += size
    return detours > _MOST_DETOURS * values


def without_rounding(model: ModelProto) -> ModelProto:
    """Return a Q/DQ graph in the form of an FP32 export, but with its rounded weights."""
    op = GraphEditor(to_float32(model), "unrounded/")
    index = op.index
    for node in op.model.graph.node:
        inputs = [_before_rounding(index, name) for name in node.input]
        if index.has_weights(node):
            weight = _float_weight(index, node.input[1])
            if node.op_type == "Conv" and (product := _channel_gains(index, inputs[0])):
                grouped = grouped_weight(node, weight)  # The gains served only the rounding.
                gains = index.array(product.input[1]).reshape(len(grouped), 1, -1, 1)
                inputs[0] = _before_rounding(index, product.input[0])
                weight = (grouped * gains).reshape(weight.shape)
            inputs[1] = op.constant(weight)
        op.keep(node, inputs)
    return with_fewer_copies(op.finish())


def _before_rounding(index: GraphIndex, tensor: str) -> str:
    dequantise = index.made_by(tensor, "DequantizeLinear")
    quantise = dequantise and index.made_by(dequantise.input[0], "QuantizeLinear")
    return _before_rounding(index, quantise.input[0]) if quantise else tensor


def _float_weight(index: GraphIndex, tensor: str) -> np.ndarray:
    """A rounded weight has its output channels first, with a scale for each."""
    dequantise = index.made_by(tensor, "DequantizeLinear")
    if dequantise is None:
        return index.array(tensor)
    return (index.array(dequantise.input[0]).T * index.array(dequantise.input[1])).T


def _channel_gains(index: GraphIndex, tensor: str) -> NodeProto | None:
    """Return the Mul that gives an image-like tensor, if it has one constant for each channel."""
    product, shape = index.made_by(tensor, "Mul"), index.shape(tensor)
    if product is None or product.input[1] not in index.constants or len(shape) != 4:
        return None
    return product if index.shape(product.input[1]) == [1, shape[1], 1, 1] else None
