"""Turns an FP32 graph, with or without Q/DQ nodes, into a typed FP16 one, and back.

The network becomes FP16. These stay FP32: the input, norms' statistics, all that a box head
computes after its last layers (softmax, moved boxes), and the nodes that `regions` has marked.
"""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from edgedet.graph.edit import GraphEditor, attributes
from edgedet.graph.nodes import DOMAIN, ROI_ALIGN
from edgedet.graph.regions import is_fp32, nodes_after_weights

HALF_MAX = float(np.finfo(np.float16).max)
_HIDDEN = -HALF_MAX / 2  # A masked attention score. It leaves room for the score that is added.
_FP16, _FP32 = TensorProto.FLOAT16, TensorProto.FLOAT
_ALWAYS_HALF = {"Conv", "Gemm", "QuantizeLinear", "DequantizeLinear"}
# Their sums of squares overflow in FP16.
_STATISTICS = {"InstanceNormalization", "LayerNormalization", "GroupNormalization"}


def to_half(model: ModelProto, *, finished_boxes: bool = False) -> ModelProto:
    """Return an FP16 copy of an FP32 graph, whose tensors' types must all be declared.

    Args:
        finished_boxes: Whether the graph decodes its own boxes. Then its outputs, and all the
            arithmetic after its last weighted layers, are FP32: from 1024 on, FP16 has only whole
            numbers.
    """
    return _HalfConverter(model, finished_boxes).convert()


def to_float32(model: ModelProto, *, keep_casts: bool = False) -> ModelProto:
    """Return a copy with FP32 wherever the graph has FP16. No constant changes its value.

    Args:
        keep_casts: Keep the casts between FP16 and FP32, which then do nothing.
    """
    op = GraphEditor(model)
    index = op.index
    for name in index.constants:
        if index.element_type(name) == _FP16:
            op.constant(index.array(name).astype(np.float32), name)
    before_cast: dict[str, str] = {}  # The output of a dropped cast -> its input.
    for node in model.graph.node:
        inputs = [before_cast.get(name, name) for name in node.input]
        if node.op_type != "Cast" or attributes(node)["to"] not in (_FP16, _FP32):
            op.keep(node, inputs)
            continue
        output = node.output[0]
        from_float = index.element_type(node.input[0]) in (_FP16, _FP32)
        if from_float and not keep_casts and output not in index.outputs:
            before_cast[output] = inputs[0]
        else:
            op("Cast", *inputs, name=output, label=node.name, to=_FP32)
    halves = [name for name in index.values if index.element_type(name) == _FP16]
    return op.finish(types=dict.fromkeys(halves, _FP32))


def with_float_outputs(model: ModelProto) -> ModelProto:
    """Return a copy whose FP16 outputs are cast to FP32, as the NMS inside a file casts them.

    On a CPU with no FP16 arithmetic, ONNX Runtime then skips their rounding in both files alike.
    """
    op = GraphEditor(model, "float_outputs/")
    halves = [
        value.name for value in model.graph.output if op.index.element_type(value.name) == _FP16
    ]
    inner = {name: f"{name}.half" for name in halves}
    for node in model.graph.node:
        op.keep(
            node,
            inputs=[inner.get(name, name) for name in node.input],
            outputs=[inner.get(name, name) for name in node.output],
        )
    for name in halves:
        op.declare(inner[name], _FP16, op.index.shape(name))
        op("Cast", inner[name], name=name, to=_FP32)
    return op.finish(types=dict.fromkeys(halves, _FP32))


class _HalfConverter:
    """Goes through the nodes in order. One without weights takes the type of its inputs."""

    def __init__(self, model: ModelProto, finished_boxes: bool) -> None:
        self._op = GraphEditor(model, "half/")
        self._index = self._op.index
        self._finished_boxes = finished_boxes
        decoding = nodes_after_weights(model) if finished_boxes else []
        self._decoding = {node.output[0] for node in decoding}
        self._half: set[str] = set()  # The graph's own tensors that have become FP16.
        self._copies: set[str] = set()  # Tensors that were added, as copies in the other type.

    def convert(self) -> ModelProto:
        for node in self._op.model.graph.node:
            self._convert(node)
        return self._op.finish(types=dict.fromkeys(self._half, _FP16))

    def _convert(self, node: NodeProto) -> None:
        floats = [name for name in node.output if self._is_float(name)]
        if node.domain == DOMAIN:  # They take either type, and pooling returns that of its maps.
            self._op.keep(node)
            if node.op_type == ROI_ALIGN:
                self._half.update(floats)
            return
        if self._adds_attention_mask(node):
            self._add_mask(node)
            return
        # A Resize's scales are FP32 whatever its data is.
        data = node.input[:1] if node.op_type == "Resize" else node.input[:]
        in_half = self._belongs_in_half(node, data)
        computes_half = in_half and node.op_type not in _STATISTICS
        gives_half = in_half and not self._must_give_float(node)
        inputs = [self._as(name, computes_half) for name in data] + node.input[len(data) :]
        if gives_half:
            self._half.update(floats)
        if computes_half == gives_half:
            self._op.keep(node, inputs)
        else:
            output, *others = node.output
            self._op.keep(node, inputs, [f"{output}.uncast", *others])
            self._cast(f"{output}.uncast", output, gives_half)

    def _adds_attention_mask(self, node: NodeProto) -> bool:
        """Whether a node adds FP32 values to the FP16 scores of an attention layer."""
        if node.op_type != "Add" or is_fp32(node) or node.output[0] in self._decoding:
            return False
        softmax = self._index.only_reader(node.output[0], "Softmax")
        product = softmax and self._index.only_reader(softmax.output[0], "MatMul")
        attends = product is not None and not self._index.has_weights(product)
        return attends and len(self._half.intersection(node.input)) == 1

    def _add_mask(self, node: NodeProto) -> None:
        """Limit the mask to what FP16 holds, so that it does not turn all attention to FP32."""
        scores, mask = sorted(node.input, key=lambda name: name not in self._half)
        limited = f"{mask}.limited"
        if limited not in self._copies:
            self._copies.add(limited)
            self._cast(self._op("Max", mask, _HIDDEN, name=f"{limited}.fp32"), limited, True)
        self._op.keep(node, [scores, limited])
        self._half.add(node.output[0])

    def _belongs_in_half(self, node: NodeProto, data: list[str]) -> bool:
        if is_fp32(node) or node.output[0] in self._decoding or node.op_type == "Cast":
            return False
        if node.op_type in _ALWAYS_HALF or self._index.has_weights(node):
            return True
        floats = set(filter(self._is_float, data))
        constants = floats & self._index.constants.keys()
        variables = floats - constants
        follows_half = bool(variables) and variables <= self._half
        return follows_half and all(map(self._fits_half, constants))

    def _must_give_float(self, node: NodeProto) -> bool:
        output = node.output[0]
        if self._finished_boxes:
            return output in self._index.outputs
        # A box head's scores or deltas, which a softmax or the next stage's boxes come from.
        return node.op_type == "Gemm" and self._index.only_reader(output, "Reshape") is not None

    def _fits_half(self, constant: str) -> bool:
        """A huge number that masks scores or boxes would become infinite, and then give NaN."""
        values = self._index.array(constant)
        return bool((np.abs(values[np.isfinite(values)]) <= HALF_MAX).all())

    def _is_float(self, name: str) -> bool:
        return self._index.element_type(name) == _FP32

    def _as(self, name: str, half: bool) -> str:
        """Return the name of a tensor's FP16 or FP32 form, which is made on first use."""
        if not self._is_float(name) or (name in self._half) == half:
            return name
        copy = f"{name}.fp16" if half else f"{name}.fp32"
        if copy not in self._copies:
            self._copies.add(copy)
            if name in self._index.constants:
                self._op.constant(self._index.array(name).astype(np.float16), copy)
            else:
                self._cast(name, copy, half)
        return copy

    def _cast(self, source: str, target: str, half: bool) -> None:
        self._op("Cast", source, name=target, label=f"{target}/Cast", to=_FP16 if half else _FP32)
