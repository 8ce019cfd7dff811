"""Restates a Q/DQ graph, written for TensorRT, in the form that OpenVINO runs fastest.

Three things change. A Q/DQ pair that only repeats a rounding goes, as OpenVINO would compute it. A
SiLU whose result is about to be rounded becomes a polynomial: OpenVINO's own SiLU takes a third of
a YOLO's time in INT8. And activations become uint8, which holds the same numbers: around 128, or
from 0 after a ReLU, which spares the next convolution a correction. Left to make that change
itself, OpenVINO 2026.5 computes a Conv after a Concat of Split parts wrongly.
"""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from edgedet.graph.edit import GraphEditor, GraphIndex, attributes
from edgedet.graph.half import to_float32
from edgedet.graph.patterns import never_negative, selected_inputs, silu_of

# silu(x) = max(x, 0) - a * sigmoid(-a), with a = |x|. The sigmoid is fitted as p(a) ** 4.
_COEFFICIENTS = (-2.45894266e-4, 3.98673996e-3, -1.27105732e-2, -0.117425133, 0.845802885)
_FIT_END = 9.0  # Beyond this, a * sigmoid(-a) is within the error of 0.
SILU_ERROR = 0.00125  # The most by which the polynomial's SiLU is wrong, for any x.
_FINEST_STEP = 10 * SILU_ERROR  # Before a finer rounding than this, a SiLU stays exact.


def for_openvino(model: ModelProto) -> ModelProto:
    """Return a copy of a Q/DQ graph, with FP32 in place of FP16."""
    op = GraphEditor(to_float32(model), "openvino/")
    index, nodes = op.index, op.model.graph.node
    before_silu = {
        result: node.output[0]
        for node in nodes
        if node.op_type == "Conv"
        and _step_of(index, node.input[0])
        and (result := silu_of(index, node.output[0]))
        and _step_after(index, result) >= _FINEST_STEP
    }
    unrounded: dict[str, str] = {}  # The output of a pair that goes -> its input.
    for node in nodes:
        output = node.output[0]
        if output in before_silu:
            _write_silu(op, before_silu[output], output)
            continue
        if node.op_type == "QuantizeLinear" and _repeats_rounding(index, node):
            unrounded |= {reader.output[0]: node.input[0] for reader in index.readers[output]}
        op.keep(node, [unrounded.get(name, name) for name in node.input])
    return _with_unsigned_activations(op.finish())


def reverse_input_channels(model: ModelProto) -> bool:
    """Change a result of `for_openvino` to take BGR for RGB, if it can be. Return whether it was.

    It can if one INT8 convolution alone reads the image, whose weights are then reordered.
    """
    index, tensor = GraphIndex(model), "images"
    while node := index.only_reader(
        tensor, "Cast", "Identity", "QuantizeLinear", "DequantizeLinear"
    ):
        if node.input[1:] and index.array(node.input[1]).size > 1:
            return False
        tensor = node.output[0]
    conv = index.only_reader(tensor, "Conv")
    if conv is None or attributes(conv).get("group", 1) != 1:
        return False
    scaled = index.made_by(conv.input[1], "DequantizeLinear")
    if scaled is None or attributes(scaled).get("axis") != 0:
        return False
    name = scaled.input[0]
    if not (
        index.only_reader(name, "DequantizeLinear") and index.only_reader(conv.input[1], "Conv")
    ):
        return False
    index.constants[name].CopyFrom(numpy_helper.from_array(index.array(name)[:, ::-1], name))
    return True


def _with_unsigned_activations(model: ModelProto) -> ModelProto:
    op = GraphEditor(model, "unsigned/")
    index = op.index
    zeros: dict[str, str] = {}  # The output of a Q -> its zero point.
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear":
            tensor, scale, zero = node.input[0], node.input[1], 128
            if never_negative(index, tensor):  # int8 stops at 127, where uint8 would go on to 255.
                tensor, zero = op("Clip", tensor, 0.0, 127 * float(index.array(scale))), 0
            zeros[node.output[0]] = op.constant(np.array(zero, np.uint8))
            op.keep(node, [tensor, scale, zeros[node.output[0]]])
        elif node.op_type == "DequantizeLinear" and node.input[0] in zeros:
            op.keep(node, [*node.input[:2], zeros[node.input[0]]])
        else:
            op.keep(node)
    return op.finish(types=dict.fromkeys(zeros, TensorProto.UINT8))


def _step_of(index: GraphIndex, tensor: str) -> float:
    """Return the scale to which a tensor has been rounded, or 0 if it has not."""
    dequantise = index.made_by(tensor, "DequantizeLinear")
    return float(index.array(dequantise.input[1])) if dequantise else 0.0


def _step_after(index: GraphIndex, tensor: str) -> float:
    """Return the scale of the Q that takes a tensor, or its residual sum. It is 0 for others."""
    if add := index.only_reader(tensor, "Add"):
        tensor = add.output[0]
    quantise = index.only_reader(tensor, "QuantizeLinear")
    return float(index.array(quantise.input[1])) if quantise else 0.0


def _repeats_rounding(index: GraphIndex, quantise: NodeProto) -> bool:
    maker = index.makers.get(quantise.input[0])
    steps = {_step_of(index, name) for name in selected_inputs(maker)} if maker else set()
    return steps == {float(index.array(quantise.input[1]))}


def _write_silu(op: GraphEditor, x: str, result: str) -> None:
    size = op("Min", op("Abs", x), _FIT_END)
    root = op("Add", op("Mul", size, _COEFFICIENTS[0]), _COEFFICIENTS[1])
    for coefficient in _COEFFICIENTS[2:]:
        root = op("Add", op("Mul", root, size), coefficient)
    square = op("Mul", root, root)
    sigmoid = op("Mul", square, square)
    op("Sub", op("Max", x, 0.0), op("Mul", sigmoid, size), name=result)
