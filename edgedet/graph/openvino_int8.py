"""Restates a Q/DQ graph, written for TensorRT, in the form that OpenVINO runs fastest.

Four things change. A Q/DQ pair that only repeats a rounding goes, as OpenVINO would compute it. A
SiLU whose result is about to be rounded becomes a short formula. A Concat of a Split's parts reads
the whole. And activations become uint8, which holds the same numbers: around 128, or from 0 after a
ReLU, which spares the next convolution a correction. Left to make that change itself, OpenVINO
2026.5 computes a Conv after a Concat of Split parts wrongly.
"""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from edgedet.graph.edit import GraphEditor, GraphIndex, attributes
from edgedet.graph.fitted_silu import with_fitted_silus
from edgedet.graph.half import to_float32
from edgedet.graph.patterns import (
    channel_ranges,
    never_negative,
    on_channels,
    rounding_step,
    selected_inputs,
)


def for_openvino(model: ModelProto) -> ModelProto:
    """Return a copy of a Q/DQ graph, with FP32 in place of FP16."""
    unsigned = _with_unsigned_activations(to_float32(model))
    return _with_whole_concats(_without_repeated_rounding(with_fitted_silus(unsigned)))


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


def _without_repeated_rounding(model: ModelProto) -> ModelProto:
    op = GraphEditor(model)
    index = op.index
    unrounded: dict[str, str] = {}  # The output of a pair that goes -> its input.
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear" and _repeats_rounding(index, node):
            readers = index.readers[node.output[0]]
            unrounded |= {reader.output[0]: node.input[0] for reader in readers}
        op.keep(node, [unrounded.get(name, name) for name in node.input])
    return op.finish()


def _with_whole_concats(model: ModelProto) -> ModelProto:
    """Let a Concat of all a Split's parts read the whole, and slice only what others read.

    With channels last, each part is copied pixel by pixel, both out of a tensor and into one.
    """
    op = GraphEditor(model, "whole/")
    index = op.index
    for node in model.graph.node:
        if node.op_type == "Concat" and (split := _split_at_start(index, node)):
            op.keep(node, [split.input[0], *node.input[len(split.output) :]])
        elif node.op_type == "Split" and any(
            reader.op_type == "Concat" and _split_at_start(index, reader) is node
            for reader in index.readers[node.output[0]]
        ):
            for part, channels in channel_ranges(index, node.output):
                op("Slice", node.input[0], [channels.start], [channels.stop], [1], name=part)
        else:
            op.keep(node)
    return op.finish()


def _split_at_start(index: GraphIndex, concat: NodeProto) -> NodeProto | None:
    """Return the Split of rounded channels whose parts, in order, are a Concat's first inputs."""
    split = index.made_by(concat.input[0], "Split")
    if split is None or concat.input[: len(split.output)] != split.output[:]:
        return None
    both_on_channels = all(on_channels(index, node, split.output) for node in (split, concat))
    return split if both_on_channels and rounding_step(index, split.input[0]) else None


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


def _repeats_rounding(index: GraphIndex, quantise: NodeProto) -> bool:
    maker = index.makers.get(quantise.input[0])
    steps = {rounding_step(index, name) for name in selected_inputs(maker)} if maker else set()
    return steps == {float(index.array(quantise.input[1]))}
