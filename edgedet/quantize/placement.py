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

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from edgedet.graph.edit import GraphEditor, GraphIndex, attributes
from edgedet.graph.regions import is_fp32

LIMIT = 127  # The integer that the end of a range becomes.
SKIP = "+skip"  # After a layer's name, it names the range of what is added to the layer's output.
_SMALLEST_SCALE = 2.0**-22  # Above 0 in FP16.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that turns an FP32 graph into an INT8 one. Layers go by `QuantizableLayer.name`.

    Attributes:
        ranges: The magnitude of each layer's input that becomes `LIMIT`.
        fp16_layers: The layers that stay out of INT8, although they have a range.
        gains: Log2 of the factor on each of a layer's output channels. See `equalise`.
        means: The mean of each channel of a layer's input. With them, its bias cancels the mean
            effect of rounding its weights.
    """

    ranges: dict[str, float]
    fp16_layers: tuple[str, ...] = ()
    gains: dict[str, tuple[int, ...]] = field(default_factory=dict)
    means: dict[str, tuple[float, ...]] = field(default_factory=dict)

    def covers(self, layer: QuantizableLayer) -> bool:
        """Whether the layer runs in INT8."""
        return layer.name in self.ranges and layer.name not in self.fp16_layers


@dataclass(frozen=True)
class QuantizableLayer:
    """A Conv or Gemm node that can run in INT8."""

    name: str  # Its module's, from `layer_name`. It is the same at every batch size.
    node: NodeProto = field(repr=False)
    macs: int  # Multiply-adds in one run of the graph.
    add: NodeProto | None = field(repr=False)  # The residual Add whose first input it is.

    @property
    def tensors(self) -> dict[str, str]:
        """The tensors that are quantized for it, by the names of their ranges."""
        tensors = {self.name: self.node.input[0]}
        if self.add:
            tensors[self.name + SKIP] = self.add.input[1]
        return tensors


def parameter_name(constant: str) -> str:
    """Return a constant's name in the PyTorch model, or "" if simplifying the graph made it."""
    return constant.partition("model.")[2]


def module_name(node: NodeProto) -> str:
    """Return the PyTorch module that a weighted node came from, or else the node's own name."""
    return parameter_name(node.input[1]).removesuffix(".weight") or node.name or node.output[0]


def layer_name(module: str, earlier_calls: int) -> str:
    """Name one call of a module. One that the levels share is a layer of its own on each level."""
    return f"{module}#{earlier_calls}" if earlier_calls else module


def find_layers(model: ModelProto) -> list[QuantizableLayer]:
    """Return an FP32 graph's layers that can run in INT8, in order. Those marked FP32 cannot."""
    index, layers = GraphIndex(model), []
    calls: Counter[str] = Counter()
    for node in model.graph.node:
        if not _has_int8_form(index, node):
            continue
        module = module_name(node)
        name = layer_name(module, calls[module])
        calls[module] += 1
        if is_fp32(node):
            continue
        layers.append(QuantizableLayer(name, node, _macs(index, node), _residual_add(index, node)))
    return layers


def total_macs(model: ModelProto) -> int:
    """Return the multiply-adds in one run of an FP32 graph, also where INT8 is not possible."""
    index = GraphIndex(model)
    return sum(_macs(index, node) for node in model.graph.node)


def _macs(index: GraphIndex, node: NodeProto) -> int:
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return 0
    data, weight, output = map(index.shape, (*node.input[:2], node.output[0]))
    if node.op_type == "Conv":
        return math.prod(output) * math.prod(weight[1:])
    if node.op_type == "ConvTranspose":
        return math.prod(data) * math.prod(weight[1:])
    summed_axis = 0 if attributes(node).get("transA") else -1
    return math.prod(output) * data[summed_axis] if data else 0


def _has_int8_form(index: GraphIndex, node: NodeProto) -> bool:
    """Whether it is a plain 2-D convolution or linear layer, with its output channels first."""
    if node.op_type not in ("Conv", "Gemm"):
        return False
    if not all(name in index.constants for name in node.input[1:]):
        return False
    settings = attributes(node)
    if node.op_type == "Conv":
        pads_are_stated = settings.get("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
        return pads_are_stated and len(index.constants[node.input[1]].dims) == 4
    unscaled = settings.get("alpha", 1) == settings.get("beta", 1) == 1
    return unscaled and settings.get("transB") == 1 and not settings.get("transA")


def _residual_add(index: GraphIndex, node: NodeProto) -> NodeProto | None:
    add = index.only_reader(node.output[0], "Add")
    if add is None or is_fp32(add):
        return None
    return add if add.input[0] == node.output[0] and add.input[1] in index.makers else None


def grouped_weight(layer: NodeProto, weight: np.ndarray) -> np.ndarray:
    """View a weight as (groups, outputs, inputs, kernel). Axes 0 and 2 are its input channels."""
    groups = attributes(layer).get("group", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def int8_share(layers: list[QuantizableLayer], recipe: Recipe) -> float:
    """Return the share of the layers' multiply-adds that the recipe runs in INT8, from 0 to 1."""
    in_int8 = sum(layer.macs for layer in layers if recipe.covers(layer))
    return in_int8 / sum(layer.macs for layer in layers)


def scale_for(magnitude: np.ndarray | float) -> np.ndarray:
    """Return the float32 scale, exact in FP16, that takes `magnitude` to `LIMIT`."""
    scale = np.maximum(np.asarray(magnitude) / LIMIT, _SMALLEST_SCALE)
    return scale.astype(np.float16).astype(np.float32)


def insert_qdq(model: ModelProto, recipe: Recipe) -> ModelProto:
    """Return the graph with the layers that the recipe covers in INT8. The rest is still FP32."""
    op = _QdqEditor(model)
    layers = {layer.node.output[0]: layer for layer in find_layers(model) if recipe.covers(layer)}
    skips = {layer.add.output[0]: layer.name + SKIP for layer in layers.values() if layer.add}
    for node in model.graph.node:
        inputs, output = list(node.input), node.output[0]
        if output in layers:
            name = layers[output].name
            inputs[0] = op.activation(inputs[0], recipe.ranges[name])
            inputs[1], error = op.weight(inputs[1])
            if name in recipe.means:
                inputs[2:] = [op.corrected_bias(node, error, recipe.means[name])]
        elif skips.get(output) in recipe.ranges:
            inputs[1] = op.activation(inputs[1], recipe.ranges[skips[output]])
        op.keep(node, inputs)
    return op.finish()


class _QdqEditor(GraphEditor):
    """Each method adds what one input of a layer needs, and returns the tensor to read instead."""

    def __init__(self, model: ModelProto) -> None:
        super().__init__(model)
        self._dequantised: set[str] = set()

    def activation(self, tensor: str, magnitude: float) -> str:
        """All the INT8 readers of a tensor share one Q/DQ pair."""
        result = f"{tensor}.dequantised"
        if result not in self._dequantised:
            parameters, name = self._parameters(tensor, scale_for(magnitude)), f"{tensor}.int8"
            self("QuantizeLinear", tensor, *parameters, name=name, label=f"{name}/QuantizeLinear")
            self._dequantise(name, parameters, result)
        return result

    def weight(self, name: str) -> tuple[str, np.ndarray]:
        """Also return the rounding error. Each use has its own DQ, for TensorRT to fuse with it."""
        values = self.index.array(name)
        scale = scale_for(np.abs(values).reshape(len(values), -1).max(axis=1))
        # Transposed, the output channels come last, where `scale` broadcasts over them.
        steps = np.rint(values.T / scale).clip(-LIMIT, LIMIT)
        stored = self.constant(steps.T.astype(np.int8), f"{name}.int8")
        result = f"{name}.dequantised.{len(self._dequantised)}"
        self._dequantise(stored, self._parameters(name, scale), result, axis=0)
        return result, (steps * scale).T - values

    def corrected_bias(self, node: NodeProto, error: np.ndarray, means: Sequence[float]) -> str:
        """Take from the bias what the weights' `error` adds to each channel, on the mean input."""
        errors = grouped_weight(node, error)
        mean_input = np.reshape(means, (len(errors), 1, -1, 1))
        shift = (errors * mean_input).sum(axis=(2, 3)).ravel()
        bias = self.index.array(node.input[2]) if len(node.input) > 2 else 0
        return self.constant((bias - shift).astype(np.float32), f"{node.output[0]}.bias")

    def _parameters(self, name: str, scale: np.ndarray) -> list[str]:
        zero = np.zeros(scale.shape, np.int8)
        return [self.constant(scale, f"{name}.scale"), self.constant(zero, f"{name}.zero")]

    def _dequantise(
        self, tensor: str, parameters: list[str], result: str, axis: int | None = None
    ) -> None:
        label = f"{result}/DequantizeLinear"
        self("DequantizeLinear", tensor, *parameters, name=result, label=label, axis=axis)
        self.declare(result, TensorProto.FLOAT)
        self._dequantised.add(result)
