"""Puts Q/DQ nodes into an FP32 graph, where TensorRT fuses them.

Each Conv and Gemm gets int8 weights with a scale for each output channel, and a Q/DQ pair on its
input. A residual Add gets a pair on its other input. Nothing comes between a layer and its ReLU or
Add. Every scale is symmetric and exact in FP16, and biases stay in float.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from edgedet.graph.edit import GraphIndex, attributes, rebuilt, rewired

LIMIT = 127
SKIP = "+skip"  # After a layer's name, it names the range of what is added to the layer's output.
_SMALLEST_SCALE = 2.0**-22  # Above 0 in FP16.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    ranges: dict[str, float]  # A layer's name -> the magnitude of its input that becomes LIMIT.
    fp16_layers: tuple[str, ...] = ()
    gains: dict[str, tuple[int, ...]] = field(default_factory=dict)  # See `equalise`.
    # Of each channel of a layer's input. They let its bias cancel the weights' rounding error.
    means: dict[str, tuple[float, ...]] = field(default_factory=dict)

    def covers(self, layer: Layer) -> bool:
        return layer.name in self.ranges and layer.name not in self.fp16_layers


@dataclass(frozen=True)
class Layer:
    name: str
    node: NodeProto = field(repr=False)
    macs: int  # Multiply-adds in one run of the graph.
    add: NodeProto | None = field(repr=False)  # The residual Add whose first input it is.

    @property
    def tensors(self) -> dict[str, str]:
        """The names of its ranges -> their tensors."""
        skip = {self.name + SKIP: self.add.input[1]} if self.add else {}
        return {self.name: self.node.input[0], **skip}


def parameter_name(constant: str) -> str:
    """Return a constant's name in the PyTorch model, or "" if simplifying the graph made it."""
    return constant.partition("model.")[2]


def layer_name(module: str, earlier_calls: int) -> str:
    """A module that the levels share is one layer for each level."""
    return f"{module}#{earlier_calls}" if earlier_calls else module


def find_layers(model: ModelProto) -> list[Layer]:
    index, layers = GraphIndex(model), []
    calls: Counter[str] = Counter()
    for node in model.graph.node:
        if node.op_type not in ("Conv", "Gemm") or node.input[1] not in index.constants:
            continue
        weight, output = node.input[1], node.output[0]
        module = parameter_name(weight).removesuffix(".weight") or node.name
        add = index.only_reader(output, "Add")
        residual = add is not None and add.input[0] == output and add.input[1] in index.makers
        macs = math.prod(index.shape(output)) * math.prod(index.constants[weight].dims[1:])
        layers.append(
            Layer(layer_name(module, calls[module]), node, macs, add if residual else None)
        )
        calls[module] += 1
    return layers


def by_input(layer: NodeProto, weight: np.ndarray) -> np.ndarray:
    """View a weight as (groups, outputs, inputs, kernel). Axes 0 and 2 are its input channels."""
    groups = attributes(layer).get("group", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def int8_share(layers: list[Layer], recipe: Recipe) -> float:
    """Return the share of the multiply-adds that the recipe runs in INT8."""
    return sum(layer.macs for layer in layers if recipe.covers(layer)) / sum(
        layer.macs for layer in layers
    )


def scale_for(magnitude: np.ndarray | float) -> np.ndarray:
    return (
        np.maximum(np.asarray(magnitude) / LIMIT, _SMALLEST_SCALE)
        .astype(np.float16)
        .astype(np.float32)
    )


def insert_qdq(model: ModelProto, recipe: Recipe) -> ModelProto:
    """Return the graph with the layers that the recipe covers in INT8. The rest is still FP32."""
    writer = _Writer(GraphIndex(model))
    layers = {layer.node.output[0]: layer for layer in find_layers(model) if recipe.covers(layer)}
    skips = {layer.add.output[0]: layer.name + SKIP for layer in layers.values() if layer.add}
    for node in model.graph.node:
        inputs, output = list(node.input), node.output[0]
        if output in layers:
            name = layers[output].name
            inputs[0] = writer.activation(inputs[0], recipe.ranges[name])
            inputs[1], error = writer.weight(inputs[1])
            if name in recipe.means:
                inputs[2:] = [writer.corrected_bias(node, error, recipe.means[name])]
        elif skips.get(output) in recipe.ranges:
            inputs[1] = writer.activation(inputs[1], recipe.ranges[skips[output]])
        writer.nodes.append(rewired(node, inputs))
    result = rebuilt(model, writer.nodes, writer.constants.values())
    for name in writer.dequantised:
        result.graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    return result


class _Writer:
    def __init__(self, index: GraphIndex) -> None:
        self._index = index
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, TensorProto] = {}
        self.dequantised: list[str] = []

    def activation(self, tensor: str, magnitude: float) -> str:
        """All the INT8 readers of a tensor share one pair."""
        result = f"{tensor}.dequantised"
        if result not in self.dequantised:
            parameters = self._parameters(tensor, scale_for(magnitude))
            self._node("QuantizeLinear", [tensor, *parameters], f"{tensor}.int8")
            self._dequantise([f"{tensor}.int8", *parameters], result)
        return result

    def weight(self, name: str) -> tuple[str, np.ndarray]:
        """Return the rounded weight, and its error. Each level has a DQ of its own, to fuse."""
        values = self._index.array(name)
        scale = scale_for(np.abs(values).reshape(len(values), -1).max(1))
        steps = np.rint(values.T / scale).clip(-LIMIT, LIMIT)
        stored = self._constant(f"{name}.int8", steps.T.astype(np.int8))
        result = f"{name}.dequantised.{len(self.dequantised)}"
        self._dequantise([stored, *self._parameters(name, scale)], result, axis=0)
        return result, (steps * scale).T - values

    def corrected_bias(self, node: NodeProto, error: np.ndarray, means: Sequence[float]) -> str:
        view = by_input(node, error)
        shift = (view * np.reshape(means, (len(view), 1, -1, 1))).sum((2, 3)).ravel()
        bias = self._index.array(node.input[2]) if len(node.input) > 2 else 0
        return self._constant(f"{node.output[0]}.bias", (bias - shift).astype(np.float32))

    def _parameters(self, name: str, scale: np.ndarray) -> list[str]:
        zero = np.zeros(scale.shape, np.int8)
        return [self._constant(f"{name}.scale", scale), self._constant(f"{name}.zero", zero)]

    def _constant(self, name: str, values: np.ndarray) -> str:
        self.constants[name] = numpy_helper.from_array(np.asarray(values), name)
        return name

    def _dequantise(self, inputs: list[str], output: str, **settings: Any) -> None:
        self._node("DequantizeLinear", inputs, output, **settings)
        self.dequantised.append(output)

    def _node(self, kind: str, inputs: list[str], output: str, **settings: Any) -> None:
        self.nodes.append(helper.make_node(kind, inputs, [output], f"{output}/{kind}", **settings))
