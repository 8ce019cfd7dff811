"""Spares an FP32 graph the copies of channels that YOLOs make around their convolutions.

On a CPU, a Split takes a tensor out of the convolutions' layout and back. And a 1x1 convolution of
an enlarged map computes each result four times. YOLO26n takes 8% less time without them.
"""

from __future__ import annotations

import math
from functools import reduce

from onnx import ModelProto, NodeProto, TensorProto

from edgedet.graph.edit import GraphEditor, GraphIndex, attributes
from edgedet.graph.patterns import channel_ranges, on_channels, selected_inputs, silu_of


def with_fewer_copies(model: ModelProto) -> ModelProto:
    """Return a copy of a static FP32 graph. It differs only in the order of some sums."""
    return _convolve_before_enlarging(_split_convolutions(model))


def _split_convolutions(model: ModelProto) -> ModelProto:
    """Give each part of a Split after a convolution and a SiLU a convolution of its own."""
    op = GraphEditor(model, "parts/")
    index = op.index
    before_silu = {
        result: node
        for node in model.graph.node
        if _is_plain_conv(index, node) and (result := silu_of(index, node.output[0]))
    }
    for node in model.graph.node:
        is_split = node.op_type == "Split" and index.only_reader(node.input[0], "Split")
        conv = before_silu.get(node.input[0]) if is_split else None
        if conv is None or not on_channels(index, node, node.output):
            op.keep(node)
            continue
        for number, (part, channels) in enumerate(channel_ranges(index, node.output)):
            weights = [index.array(name)[channels] for name in conv.input[1:] if name]
            label = f"{conv.name or conv.output[0]}.part{number}"
            summed = op("Conv", conv.input[0], *weights, label=label, **attributes(conv))
            op.declare(summed, TensorProto.FLOAT, index.shape(part))
            op("Mul", summed, op("Sigmoid", summed), name=part)
    return op.finish()


def _convolve_before_enlarging(model: ModelProto) -> ModelProto:
    """Write a 1x1 convolution of a Concat with an enlarged map as a sum over its parts."""
    op = GraphEditor(model, "small/")
    index = op.index
    for node in model.graph.node:
        concat = index.made_by(node.input[0], "Concat") if _is_pointwise(index, node) else None
        if not (
            concat
            and on_channels(index, concat, concat.input)
            and any(_enlargement(index, part) for part in concat.input)
        ):
            op.keep(node)
            continue
        terms: list[str] = []
        for part, channels in channel_ranges(index, concat.input):
            weight, bias = index.array(node.input[1])[:, channels], [] if terms else node.input[2:]
            resize = _enlargement(index, part)
            label = f"{node.name or node.output[0]}.part{len(terms)}"
            term = op("Conv", resize.input[0] if resize else part, weight, *bias, label=label)
            if resize:
                term = op("Resize", term, *resize.input[1:3], **attributes(resize))
            terms.append(term)
        earlier = reduce(lambda total, term: op("Add", term, total), terms[:-1])
        op("Add", terms[-1], earlier, name=node.output[0])
    return op.finish()


def _is_plain_conv(index: GraphIndex, node: NodeProto) -> bool:
    if node.op_type != "Conv" or attributes(node).get("group", 1) != 1:
        return False
    return all(name in index.constants for name in node.input[1:] if name)


def _is_pointwise(index: GraphIndex, node: NodeProto) -> bool:
    if not _is_plain_conv(index, node) or index.shape(node.input[1])[2:] != [1, 1]:
        return False
    settings = attributes(node)
    return not any(settings.get("pads", ())) and math.prod(settings.get("strides", ())) == 1


def _enlargement(index: GraphIndex, tensor: str) -> NodeProto | None:
    """Return the Resize that gives a map, if it only repeats pixels, by stated factors."""
    resize = index.made_by(tensor, "Resize")
    if resize is None or not selected_inputs(resize) or any(resize.input[3:]):
        return None
    before, after = index.shape(resize.input[0]), index.shape(tensor)
    crops = attributes(resize).get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    grows = before[:2] == after[:2] and math.prod(before) < math.prod(after)
    return resize if grows and not crops else None
