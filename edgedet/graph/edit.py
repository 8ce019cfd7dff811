"""Reads and rebuilds ONNX graphs: who makes and reads each tensor, and an edited copy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from edgedet.graph.writer import GraphWriter

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class GraphIndex:
    """Looks up a graph's tensors by name.

    Attributes:
        constants: The initializers.
        values: The declared type and shape of every other tensor.
        outputs: The names of the graph's outputs.
        makers: The node that gives each tensor.
        readers: The nodes that take each tensor, in the graph's order.
    """

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        declared = (*graph.input, *graph.value_info, *graph.output)
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.values = {value.name: value.type.tensor_type for value in declared}
        self.outputs = {value.name for value in graph.output}
        self.makers = {name: node for node in graph.node for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)

    def array(self, name: str) -> np.ndarray:
        """Return a constant's values."""
        return numpy_helper.to_array(self.constants[name])

    def shape(self, name: str) -> list[int]:
        """Return a tensor's declared shape. An unknown side is 0, and an unknown shape is empty."""
        if name in self.constants:
            return list(self.constants[name].dims)
        if name not in self.values:
            return []
        return [side.dim_value for side in self.values[name].shape.dim]

    def element_type(self, name: str) -> int:
        """Return a tensor's `TensorProto` type, which is UNDEFINED if the graph does not say."""
        if name in self.constants:
            return self.constants[name].data_type
        return self.values[name].elem_type if name in self.values else TensorProto.UNDEFINED

    def made_by(self, name: str, *kinds: str) -> NodeProto | None:
        """Return the node that gives a tensor, if its operator is one of `kinds`."""
        node = self.makers.get(name)
        return node if node is not None and node.op_type in kinds else None

    def only_reader(self, name: str, *kinds: str) -> NodeProto | None:
        """Return the node of one of `kinds` that reads a tensor, if nothing else does."""
        readers = self.readers[name]
        alone = len(readers) == 1 and name not in self.outputs
        return readers[0] if alone and readers[0].op_type in kinds else None

    def has_weights(self, node: NodeProto) -> bool:
        """Whether a node is a convolution or a linear layer, with stored weights, INT8 or not."""
        if node.op_type not in _WEIGHTED:
            return False
        weight = node.input[1]
        if dequantise := self.made_by(weight, "DequantizeLinear"):
            weight = dequantise.input[0]
        return weight in self.constants


class GraphEditor(GraphWriter):
    """Builds an edited copy of a model, which itself is never changed.

    Go through the model's nodes in order. Either `keep` each, or write others in its place that
    give the same output names. A new constant replaces an old one of its name.

    Example:
        op = GraphEditor(model, "relu/")
        for node in model.graph.node:
            if node.op_type == "Relu":
                op("Max", node.input[0], 0.0, name=node.output[0])
            else:
                op.keep(node)
        edited = op.finish()
    """

    def __init__(self, model: ModelProto, prefix: str = "") -> None:
        super().__init__(prefix)
        self.model, self.index = model, GraphIndex(model)
        self._declared: list[ValueInfoProto] = []

    def keep(
        self,
        node: NodeProto,
        inputs: Iterable[str] | None = None,
        outputs: Iterable[str] | None = None,
    ) -> None:
        """Add a copy of a node, with other inputs or outputs if they are given."""
        copy = NodeProto()
        copy.CopyFrom(node)
        if inputs is not None:
            copy.input[:] = list(inputs)
        if outputs is not None:
            copy.output[:] = list(outputs)
        self.nodes.append(copy)

    def keep_all(self) -> None:
        """Add all the model's nodes as they are."""
        self.nodes.extend(self.model.graph.node)

    def declare(self, name: str, element_type: int, shape: Iterable[int] | None = None) -> None:
        """State the type of a new tensor, for the rewrites that come later."""
        sides = None if shape is None else list(shape)
        self._declared.append(helper.make_tensor_value_info(name, element_type, sides))

    def finish(
        self, *, outputs: Iterable[str] | None = None, types: Mapping[str, int] | None = None
    ) -> ModelProto:
        """Return the new model, without the nodes and constants that no output needs.

        Args:
            outputs: The tensors to give, in place of the model's own outputs.
            types: The new `TensorProto` type of each tensor whose type the edit changed.
        """
        source = self.model.graph
        results = list(source.output)
        if outputs is not None:
            results = [ValueInfoProto(name=name) for name in outputs]
        result_names = {value.name for value in results}
        needed, nodes = set(result_names), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(names_read(node))
                nodes.append(node)
        constants = {tensor.name: tensor for tensor in (*source.initializer, *self.constants)}
        inner = {name for node in nodes for name in node.output} - result_names

        model = ModelProto(ir_version=self.model.ir_version, producer_name="edgedet")
        model.opset_import.extend(self.model.opset_import)
        model.metadata_props.extend(self.model.metadata_props)
        model.functions.extend(self.model.functions)
        graph = model.graph
        graph.name = source.name
        graph.node.extend(reversed(nodes))
        graph.input.extend(source.input)
        graph.output.extend(results)
        graph.initializer.extend(tensor for name, tensor in constants.items() if name in needed)
        graph.value_info.extend(
            value for value in (*source.value_info, *self._declared) if value.name in inner
        )
        for value in (*graph.value_info, *graph.output):
            if types and value.name in types:
                value.type.tensor_type.elem_type = types[value.name]
        return model


def attributes(node: NodeProto) -> dict[str, Any]:
    """Return a node's attributes by name. Those that it leaves at their defaults are absent."""
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def copy_model(model: ModelProto) -> ModelProto:
    """Return a model that shares nothing with `model`."""
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def names_read(node: NodeProto) -> set[str]:
    """Return a node's inputs, and what the body of an If or a Loop reads beside them."""
    names = set(filter(None, node.input))
    for entry in node.attribute:
        for inner in entry.g.node:
            names |= names_read(inner)
    return names
