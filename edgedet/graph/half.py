"""Turns an FP32 graph, with or without Q/DQ nodes, into a typed FP16 one.

The network becomes FP16. The input, norms' statistics and all that a box head computes after its
last layers (softmax, moved boxes) stay FP32.
"""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from edgedet.graph.edit import GraphIndex, rebuilt, rewired
from edgedet.graph.nodes import DOMAIN, ROI_ALIGN

_ALWAYS_HALF = {"Conv", "Gemm", "QuantizeLinear", "DequantizeLinear"}
_STATISTICS = {"InstanceNormalization", "LayerNormalization"}  # Sums of squares overflow in FP16.


def to_half(model: ModelProto) -> ModelProto:
    return _Converter(model).convert()


class _Converter:
    def __init__(self, model: ModelProto) -> None:
        self._model, self._index = model, GraphIndex(model)
        self._half: set[str] = set()
        self._nodes: list[NodeProto] = []
        self._constants: dict[str, TensorProto] = {}
        self._casts: set[str] = set()

    def convert(self) -> ModelProto:
        for node in self._model.graph.node:
            self._convert(node)
        result = rebuilt(self._model, self._nodes, self._constants.values())
        for value in (*result.graph.value_info, *result.graph.output):
            if value.name in self._half:
                value.type.tensor_type.elem_type = TensorProto.FLOAT16
        return result

    def _convert(self, node: NodeProto) -> None:
        kind, floats = node.op_type, [name for name in node.output if self._is_float(name)]
        if node.domain == DOMAIN:  # They take either type, and pooling returns that of its maps.
            self._nodes.append(node)
            self._half.update(floats if kind == ROI_ALIGN else ())
            return
        data = node.input[:1] if kind == "Resize" else node.input  # Its scales are always FP32.
        variable = [n for n in data if self._is_float(n) and n not in self._index.constants]
        follows = bool(variable) and self._half.issuperset(variable) and kind != "Cast"
        computes_half = (kind in _ALWAYS_HALF or follows) and kind not in _STATISTICS
        gives_half = kind in _ALWAYS_HALF or follows
        if kind == "Gemm" and self._index.only_reader(node.output[0], "Reshape"):
            gives_half = False  # A box head's scores or deltas.
        inputs = [self._as(name, computes_half) for name in data] + node.input[len(data) :]
        self._half.update(floats if gives_half else ())
        if computes_half == gives_half:
            self._nodes.append(rewired(node, inputs))
        else:
            self._nodes.append(rewired(node, inputs, [f"{node.output[0]}.uncast"]))
            self._cast(f"{node.output[0]}.uncast", node.output[0], gives_half)

    def _is_float(self, name: str) -> bool:
        if name in self._index.constants:
            return self._index.constants[name].data_type == TensorProto.FLOAT
        return (
            name in self._index.values and self._index.values[name].elem_type == TensorProto.FLOAT
        )

    def _as(self, name: str, half: bool) -> str:
        """Return the name of a tensor's FP16 or FP32 form, which is made on first use."""
        if not self._is_float(name) or (name in self._half) == half:
            return name
        other = f"{name}.fp{16 if half else 32}"
        if name in self._index.constants:
            if other not in self._constants:
                self._constants[other] = numpy_helper.from_array(
                    self._index.array(name).astype(np.float16), other
                )
        elif other not in self._casts:
            self._cast(name, other, half)
        return other

    def _cast(self, source: str, target: str, half: bool) -> None:
        kind = TensorProto.FLOAT16 if half else TensorProto.FLOAT
        self._nodes.append(helper.make_node("Cast", [source], [target], f"{target}/Cast", to=kind))
        self._casts.add(target)
