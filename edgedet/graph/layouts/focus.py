"""Turns the Focus stem of YOLOX and early YOLOv5 into one convolution.

Focus stacks an image's four sub-grids of every second pixel as channels, and convolves those. A
kernel of twice the size, at stride 2, computes the same with no strided copies.
"""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, NodeProto

from edgedet.graph.edit import GraphEditor, GraphIndex, attributes

_SUB_GRIDS = [(0, 0), (0, 1), (1, 0), (1, 1)]


def fuse_focus(model: ModelProto) -> ModelProto:
    """Return a copy of a static graph, with any Focus on its input folded into the next Conv."""
    op = GraphEditor(model, "focus/")
    image = model.graph.input[0].name
    for node in model.graph.node:
        offsets = _focus_offsets(op.index, node, image)
        if offsets is None:
            op.keep(node)
            continue
        weight = op.index.array(node.input[1])
        outputs, channels, height, width = weight.shape
        wide = np.zeros((outputs, channels // 4, 2 * height, 2 * width), weight.dtype)
        for (row, column), part in zip(offsets, np.split(weight, 4, axis=1), strict=True):
            wide[:, :, row::2, column::2] = part
        op(
            "Conv",
            image,
            op.constant(wide),
            *node.input[2:],
            name=node.output[0],
            label=node.name,
            kernel_shape=wide.shape[2:],
            strides=[2, 2],
            pads=[2 * pad for pad in attributes(node).get("pads", [0] * 4)],
        )
    return op.finish()


def _focus_offsets(index: GraphIndex, conv: NodeProto, image: str) -> list[tuple[int, int]] | None:
    """Return the first row and column of each sub-grid that a plain Conv reads, in their order."""
    if conv.op_type != "Conv" or conv.input[1] not in index.constants:
        return None
    stack, settings = index.made_by(conv.input[0], "Concat"), attributes(conv)
    steps = {*settings.get("strides", ()), *settings.get("dilations", ()), settings.get("group", 1)}
    is_plain = steps == {1} and settings.get("auto_pad", b"NOTSET") == b"NOTSET"
    if not (is_plain and stack and attributes(stack)["axis"] == 1):
        return None
    offsets = [found for name in stack.input if (found := _sub_grid(index, name, image))]
    return offsets if len(stack.input) == 4 and sorted(offsets) == _SUB_GRIDS else None


def _sub_grid(index: GraphIndex, tensor: str, image: str) -> tuple[int, int] | None:
    """Return (row, column) if the tensor is image[..., row::2, column::2]."""
    batch, channels, height, width = index.shape(image)
    if index.shape(tensor) != [batch, channels, height / 2, width / 2]:
        return None
    starts: list[tuple[int, int, int]] = []  # The axis, the step and the start of each cut.
    while node := index.made_by(tensor, "Slice"):
        if len(node.input) != 5 or not index.constants.keys() >= set(node.input[1:]):
            return None
        first, _, axes, steps = (index.array(name).tolist() for name in node.input[1:])
        starts += zip([axis % 4 for axis in axes], steps, first, strict=True)
        tensor = node.input[0]
    starts.sort()
    if tensor != image or [cut[:2] for cut in starts] != [(2, 2), (3, 2)]:
        return None
    return starts[0][2], starts[1][2]
