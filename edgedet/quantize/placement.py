"""Puts Q/DQ nodes into an FP32 graph, where TensorRT fuses them.

Each Conv and Gemm gets int8 weights with a scale for each output channel, and a Q/DQ pair on its
input. A residual Add gets a pair on its other input. Nothing comes between a layer and its ReLU,
SiLU or Add. Where the input comes through Concat, Split, Slice, MaxPool or Resize, the same pair
also stands before those, so that the layers which feed them can give integers.

Every scale is symmetric and exact in FP16, and biases stay in float.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from edgedet.graph.edit import GraphEditor, GraphIndex, attributes
from edgedet.graph.patterns import grouped_weight, selected_inputs, silu_of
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
    add: NodeProto | None = field(repr=False)  # The residual Add that its result goes to.
    skip_input: int = 1  # Which of that Add's inputs comes from elsewhere.

    @property
    def tensors(self) -> dict[str, str]:
        """The tensors that are quantized for it, by the names of their ranges."""
        tensors = {self.name: self.node.input[0]}
        if self.add:
            tensors[self.name + SKIP] = self.add.input[self.skip_input]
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
        layers.append(QuantizableLayer(name, node, _macs(index, node), *_residual(index, node)))
    # Where two layers meet in an Add, it belongs to the first input's.
    claimed = {layer.add.output[0] for layer in layers if layer.add and layer.skip_input == 1}
    return [
        replace(layer, add=None)
        if layer.add and layer.skip_input == 0 and layer.add.output[0] in claimed
        else layer
        for layer in layers
    ]


def layers_to_quantize(model: ModelProto) -> list[QuantizableLayer]:
    """Return those of `find_layers` that are worth it. The others lose much and gain nothing.

    They are a transformer's linear layers, channel attention, and the sum over a softmax that
    decodes a box's sides.
    """
    index = GraphIndex(model)
    has_attention = any(
        node.op_type == "Attention" or (node.op_type == "MatMul" and _follows_softmax(index, node))
        for node in model.graph.node
    )

    def is_worth_it(node: NodeProto) -> bool:
        if node.op_type == "Gemm":
            return not has_attention
        is_pooled = index.made_by(node.input[0], "GlobalAveragePool", "ReduceMean") is not None
        return not (is_pooled or _follows_softmax(index, node))

    return [layer for layer in find_layers(model) if is_worth_it(layer.node)]


def _follows_softmax(index: GraphIndex, node: NodeProto) -> bool:
    tensor = node.input[0]
    while maker := index.made_by(tensor, "Transpose", "Reshape", "Cast"):
        tensor = maker.input[0]
    return index.made_by(tensor, "Softmax") is not None


def scale_groups(model: ModelProto, tensors: Iterable[str]) -> list[set[str]]:
    """Sort tensors into groups that need one scale, as they hold some of the same values.

    With two scales, the layer that makes those values could not give them as integers.
    """
    index = GraphIndex(model)
    groups: list[set[str]] = []  # These also hold the tensors that the values come through.
    wanted = dict.fromkeys(tensors)
    for tensor in wanted:
        origins = _origins(index, tensor)
        joined = origins.union(*(group for group in groups if group & origins))
        groups = [group for group in groups if not group & origins] + [joined]
    return [group.intersection(wanted) for group in groups]


def _origins(index: GraphIndex, tensor: str) -> set[str]:
    """Return a tensor, and all those that its values are picked from."""
    return {tensor}.union(*(_origins(index, name) for name in _rounded_early(index, tensor)))


def _rounded_early(index: GraphIndex, tensor: str) -> list[str]:
    """Return the inputs of a tensor's maker that are rounded when the tensor is."""
    inputs = selected_inputs(index.makers[tensor]) if tensor in index.makers else []
    return inputs if all(_is_computed(index, name) for name in inputs) else []


def _is_computed(index: GraphIndex, tensor: str) -> bool:
    """Whether it is more than a constant or a part of the image, which no layer could round."""
    while part := index.made_by(tensor, "Slice"):
        tensor = part.input[0]
    return tensor in index.makers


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


def _residual(index: GraphIndex, node: NodeProto) -> tuple[NodeProto | None, int]:
    """Return the Add that takes a layer's result, or its SiLU's, and which input is the other."""
    result = silu_of(index, node.output[0]) or node.output[0]
    add = index.only_reader(result, "Add")
    if add is None or is_fp32(add):
        return None, 1
    other = 1 if add.input[0] == result else 0
    return (add, other) if add.input[other] in index.makers else (None, 1)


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
    skips = {layer.add.output[0]: layer for layer in layers.values() if layer.add}
    for node in model.graph.node:
        inputs, output = list(node.input), node.output[0]
        if output in layers:
            name = layers[output].name
            inputs[0] = op.activation(inputs[0], recipe.ranges[name])
            inputs[1], error = op.weight(inputs[1])
            if name in recipe.means:
                inputs[2:] = [op.corrected_bias(node, error, recipe.means[name])]
        elif output in skips and (name := skips[output].name + SKIP) in recipe.ranges:
            skip = skips[output].skip_input
            inputs[skip] = op.activation(inputs[skip], recipe.ranges[name])
        op.keep(node, inputs)
    return op.finish()


class _QdqEditor(GraphEditor):
    """Each method adds what one input of a layer needs, and returns the tensor to read instead."""

    def __init__(self, model: ModelProto) -> None:
        super().__init__(model)
        self._dequantised: set[str] = set()
        self._picked: set[str] = set()
        self._scales: dict[str, list[float]] = defaultdict(list)  # Those of each tensor's pairs.

    def activation(self, tensor: str, magnitude: float) -> str:
        """All the INT8 readers of a tensor that have the same range share one Q/DQ pair."""
        stem = self._stem(tensor, magnitude)
        result, name = f"{stem}.dequantised", f"{stem}.int8"
        if result not in self._dequantised:
            source = self._picked_from_rounded(tensor, magnitude)
            parameters = self._parameters(stem, scale_for(magnitude))
            self("QuantizeLinear", source, *parameters, name=name, label=f"{name}/QuantizeLinear")
            self._dequantise(name, parameters, result)
        return result

    def _stem(self, tensor: str, magnitude: float) -> str:
        """Return how the names of a tensor's forms at this range begin."""
        scales, scale = self._scales[tensor], float(scale_for(magnitude))
        if scale not in scales:
            scales.append(scale)
        return f"{tensor}.{scales.index(scale)}" if scales.index(scale) else tensor

    def _picked_from_rounded(self, tensor: str, magnitude: float) -> str:
        """Repeat a Concat or the like on rounded inputs. Float readers keep the original."""
        early = _rounded_early(self.index, tensor)
        if not early:
            return tensor
        maker = self.index.makers[tensor]
        copies = {name: f"{self._stem(name, magnitude)}.picked" for name in maker.output}
        if copies[tensor] not in self._picked:
            inputs = [self.activation(name, magnitude) for name in early]
            self.keep(maker, [*inputs, *maker.input[len(early) :]], copies.values())
            self.nodes[-1].name = f"{copies[tensor]}/{maker.op_type}"
            for name, copy in copies.items():
                self.declare(copy, TensorProto.FLOAT, self.index.shape(name) or None)
            self._picked.update(copies.values())
        return copies[tensor]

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
