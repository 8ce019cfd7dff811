"""Restates a Q/DQ graph, written for TensorRT, in ONNX Runtime's integer operators.

The integers are the Q/DQ graph's own, and no rounding step is added. So a CPU shows what the plan
will compute. A layer that feeds a Q becomes a QLinearConv. One whose result stays in float, before
a residual Add or as an output, becomes an integer matrix product.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from edgedet.graph.edit import GraphIndex, attributes, rebuilt, rewired
from edgedet.onnx_setup import load_onnxruntime

_MICROSOFT = "com.microsoft"
_KEEPS_SIGN = ("MaxPool", "Resize", "Flatten", "Reshape")


def for_cpu(model: ModelProto) -> ModelProto:
    """Return the graph in uint8, int8 and FP32."""
    return _Converter(to_float32(model)).convert()


def to_float32(model: ModelProto) -> ModelProto:
    """Return the graph with FP32 wherever it has FP16, its outputs included."""
    index = GraphIndex(model)
    halves = [
        name for name, tensor in index.constants.items() if tensor.data_type == TensorProto.FLOAT16
    ]
    widened = [
        numpy_helper.from_array(index.array(name).astype(np.float32), name) for name in halves
    ]
    nodes, same = [], dict[str, str]()
    for node in model.graph.node:
        inputs = [same.get(name, name) for name in node.input]
        to = attributes(node)["to"] if node.op_type == "Cast" else None
        source = index.values.get(node.input[0]) if node.input else None
        from_float = source is not None and source.elem_type in (
            TensorProto.FLOAT,
            TensorProto.FLOAT16,
        )
        if (
            to in (TensorProto.FLOAT, TensorProto.FLOAT16)
            and from_float
            and node.output[0] not in index.outputs
        ):
            same[node.output[0]] = inputs[0]
        elif to == TensorProto.FLOAT16:
            nodes.append(
                helper.make_node("Cast", inputs, node.output, node.name, to=TensorProto.FLOAT)
            )
        else:
            nodes.append(rewired(node, inputs))
    result = rebuilt(model, nodes, widened)
    for value in (*result.graph.value_info, *result.graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return result


@dataclass(frozen=True)
class _Bytes:
    """A uint8 tensor that stands for (value - zero) * scale."""

    name: str
    scale: np.ndarray
    zero: np.uint8  # 128, or 0 for a tensor that is never negative.


class _Converter:
    def __init__(self, model: ModelProto) -> None:
        self._model, self._index = model, GraphIndex(model)
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._bytes: dict[str, _Bytes] = {}  # By the name of a Q's output.

    def convert(self) -> ModelProto:
        index = self._index
        for node in self._model.graph.node:
            if node.op_type == "QuantizeLinear":
                if node.output[0] not in self._bytes:  # Or a convolution has made it already.
                    result = self._plan_bytes(node)
                    self._finish(
                        node,
                        result,
                        self._op("QuantizeLinear", node.input[0], result.scale, result.zero),
                    )
            elif node.op_type == "DequantizeLinear":
                self._dequantise(node)
            elif node.op_type in ("Conv", "Gemm") and all(
                index.made_by(n, "DequantizeLinear") for n in node.input[:2]
            ):
                self._layer(node)
            else:
                self._nodes.append(node)
        result = rebuilt(self._model, self._nodes, self._constants)
        result.opset_import.append(helper.make_opsetid(_MICROSOFT, 1))
        return result

    def _op(
        self, kind: str, *inputs: Any, output: str = "", label: str = "", **settings: Any
    ) -> str:
        names = []
        for value in inputs:
            if not isinstance(value, str):
                self._constants.append(
                    numpy_helper.from_array(
                        np.asarray(value), f"cpu/constant{len(self._constants)}"
                    )
                )
            names.append(value if isinstance(value, str) else self._constants[-1].name)
        own = f"cpu/{kind}{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, names, [output or own], label or own, **settings))
        return output or own

    def _plan_bytes(self, quantise: NodeProto) -> _Bytes:
        tensor = quantise.input[0]
        while node := self._index.made_by(tensor, *_KEEPS_SIGN):
            tensor = node.input[0]
        zero = 0 if self._index.made_by(tensor, "Relu") else 128
        return _Bytes("", self._index.array(quantise.input[1]), np.uint8(zero))

    def _finish(self, quantise: NodeProto, result: _Bytes, tensor: str) -> None:
        if result.zero == 0:  # uint8 alone would go on to 255.
            tensor = self._op("Clip", tensor, np.uint8(0), np.uint8(127))
        self._bytes[quantise.output[0]] = replace(result, name=tensor)

    def _dequantise(self, node: NodeProto) -> None:
        """Keep it for any reader that stays in float. If there is none, it is dropped later."""
        if x := self._bytes.get(node.input[0]):
            self._op("DequantizeLinear", x.name, x.scale, x.zero, output=node.output[0])
        else:
            self._nodes.append(node)

    def _layer(self, node: NodeProto) -> None:
        index, settings = self._index, attributes(node)
        x = self._bytes[index.makers[node.input[0]].input[0]]
        weight, scale = map(index.array, index.makers[node.input[1]].input[:2])
        bias = index.array(node.input[2]) if len(node.input) > 2 else np.zeros_like(scale)
        whole_bias = np.rint(bias.astype(np.float64) / x.scale / scale)
        pools, quantise = self._path_to_quantise(node.output[0])
        if quantise and node.op_type == "Conv" and np.abs(whole_bias).max() < 2**30:
            y, (weight, zero) = self._plan_bytes(quantise), _safe_weight(weight, x)
            arguments = (
                x.name,
                x.scale,
                x.zero,
                weight,
                scale,
                zero,
                y.scale,
                y.zero,
                whole_bias.astype(np.int32),
            )
            tensor = self._op("QLinearConv", *arguments, label=node.name, **settings)
            for pool in pools:
                tensor = self._op("MaxPool", tensor, **attributes(pool))
            self._finish(quantise, y, tensor)
        elif settings.get("group", 1) == 1:
            self._product(node, x, weight, scale, bias)
        else:
            values = weight * scale[:, None, None, None]
            self._op(
                "Conv",
                node.input[0],
                values,
                bias,
                output=node.output[0],
                label=node.name,
                **settings,
            )

    def _path_to_quantise(self, tensor: str) -> tuple[list[NodeProto], NodeProto | None]:
        """Return the Q that alone reads a tensor, if only a ReLU and max pools come between."""
        pools = []
        while node := self._index.only_reader(tensor, "Relu", "MaxPool"):
            pools += [node] * (node.op_type == "MaxPool")
            tensor = node.output[0]
        return pools, self._index.only_reader(tensor, "QuantizeLinear")

    def _product(
        self, node: NodeProto, x: _Bytes, weight: np.ndarray, scale: np.ndarray, bias: np.ndarray
    ) -> None:
        rows, convolves = x.name, node.op_type == "Conv"
        if convolves:
            rows, weight = self._patches(node, x), weight.transpose(0, 2, 3, 1)
        matrix, zero = _safe_weight(weight.reshape(len(weight), -1).T, x)
        arguments = (rows, matrix, x.scale, scale, x.zero, zero, bias)
        output = "" if convolves else node.output[0]
        result = self._op(
            "MatMulIntegerToFloat", *arguments, output=output, label=node.name, domain=_MICROSOFT
        )
        if convolves:
            self._op("Transpose", result, output=node.output[0], perm=[0, 3, 1, 2])

    def _patches(self, conv: NodeProto, x: _Bytes) -> str:
        """Return (B, H, W, kernel rows * columns * C): what a convolution reads for each output."""
        settings, size = attributes(conv), np.array(self._index.shape(conv.output[0])[2:])
        steps, kernel = np.array(settings["strides"]), settings["kernel_shape"]
        tensor = self._op("Transpose", x.name, perm=[0, 2, 3, 1])
        if any(pads := settings["pads"]):
            tensor = self._op("Pad", tensor, [0, *pads[:2], 0, 0, *pads[2:], 0], x.zero)
        if kernel == [1, 1] and (steps == 1).all():
            return tensor
        starts = np.array(list(product(*map(range, kernel)))) * settings["dilations"]
        views = [
            self._op("Slice", tensor, at, at + (size - 1) * steps + 1, [1, 2], steps)
            for at in starts
        ]
        return self._op("Concat", *views, axis=3)


def _safe_weight(weight: np.ndarray, x: _Bytes) -> tuple[np.ndarray, np.generic]:
    """Return a weight and its zero point, in a type whose products with `x` are exact."""
    if x.zero == 0 or not _saturates():  # Two products of 127 by 127 fit in 16 bits.
        return weight, np.int8(0)
    return weight.view(np.uint8) ^ np.uint8(128), np.uint8(128)


@cache
def _saturates() -> bool:
    """Whether pairs of uint8 by int8 products are summed in 16 bits, as on x86 without VNNI."""
    values = {"a": np.full((4, 64), 255, np.uint8), "b": np.full((64, 16), 127, np.int8)}
    inputs = [helper.make_tensor_value_info("a", TensorProto.UINT8, None)]
    output = helper.make_tensor_value_info("c", TensorProto.INT32, None)
    node = helper.make_node("MatMulInteger", ["a", "b"], ["c"])
    graph = helper.make_graph(
        [node], "probe", inputs, [output], [numpy_helper.from_array(values["b"], "b")]
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    onnxruntime = load_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return bool((session.run(None, {"a": values["a"]})[0] != 255 * 127 * 64).any())
