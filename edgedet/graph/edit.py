"""What the rewrites of an ONNX graph share: finding tensors' makers and readers, and rebuilding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper


class GraphIndex:
    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.values = {
            v.name: v.type.tensor_type for v in (*graph.input, *graph.value_info, *graph.output)
        }
        self.outputs = {value.name for value in graph.output}
        self.makers = {name: node for node in graph.node for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)

    def array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def shape(self, name: str) -> list[int]:
        return [side.dim_value for side in self.values[name].shape.dim]

    def made_by(self, name: str, *kinds: str) -> NodeProto | None:
        node = self.makers.get(name)
        return node if node is not None and node.op_type in kinds else None

    def only_reader(self, name: str, *kinds: str) -> NodeProto | None:
        """Return the node of one of `kinds` that reads a tensor, if nothing else does."""
        readers = self.readers[name]
        alone = len(readers) == 1 and name not in self.outputs
        return readers[0] if alone and readers[0].op_type in kinds else None


def attributes(node: NodeProto) -> dict[str, Any]:
    return {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}


def rewired(
    node: NodeProto, inputs: Iterable[str], outputs: Iterable[str] | None = None
) -> NodeProto:
    """Return a copy of a node with other inputs, and perhaps outputs."""
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.input[:], copy.output[:] = list(inputs), list(node.output if outputs is None else outputs)
    return copy


def rebuilt(
    model: ModelProto,
    nodes: list[NodeProto],
    constants: Iterable[TensorProto] = (),
    outputs: Iterable[Any] | None = None,
) -> ModelProto:
    """Return a model like `model` with these nodes and more constants, less all that is unused."""
    graph = model.graph
    results = list(graph.output if outputs is None else outputs)
    needed, kept = {value.name for value in results}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    result = ModelProto(ir_version=model.ir_version, producer_name="edgedet")
    result.opset_import.extend(model.opset_import)
    result.metadata_props.extend(model.metadata_props)
    result.graph.name = graph.name
    result.graph.node.extend(reversed(kept))
    result.graph.input.extend(graph.input)
    result.graph.output.extend(results)
    named = {tensor.name: tensor for tensor in (*graph.initializer, *constants)}
    result.graph.initializer.extend(tensor for name, tensor in named.items() if name in needed)
    inner = {name for node in kept for name in node.output} - {value.name for value in results}
    result.graph.value_info.extend(value for value in graph.value_info if value.name in inner)
    return result
