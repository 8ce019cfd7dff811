"""The second way to build an INT8 graph on TensorRT 10: FP32 types, and builder flags.

On an Orin, TensorRT 10.16 can fail on the FP16 scales of a strongly typed graph
(https://github.com/NVIDIA/TensorRT/issues/4832). In a weakly typed network the Q/DQ nodes still
fix what is INT8, and TensorRT chooses between FP16 and FP32 for the rest.
"""

from __future__ import annotations

from typing import Any

from onnx import ModelProto, TensorProto

from edgedet.graph.edit import attributes
from edgedet.graph.half import to_float32
from edgedet.graph.nodes import DOMAIN, ROI_ALIGN


def widen(model: ModelProto) -> set[str]:
    """Make every FP16 tensor of `model` FP32, in place. No constant changes its value.

    Returns:
        The names of the standard nodes that read no FP16 tensor before, such as those of box
        decoding and of norms' statistics. They must stay out of FP16.
    """
    for node in model.graph.node:
        node.name = node.name or node.output[0]  # TensorRT's layers are found by these names.
    exact_nodes = _nodes_without_half(model)
    model.CopyFrom(to_float32(model, keep_casts=True))
    return exact_nodes


def _nodes_without_half(model: ModelProto) -> set[str]:
    """Types are followed from the constants and casts, as a file need not declare them."""
    graph, names = model.graph, set()
    half = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT16}
    for node in graph.node:
        if node.op_type == "Cast":
            gives_half = attributes(node)["to"] == TensorProto.FLOAT16
        elif node.domain == DOMAIN:  # A plugin states its own types.
            gives_half = node.op_type == ROI_ALIGN
        else:
            gives_half = not half.isdisjoint(node.input)
            if not gives_half:
                names.add(node.name)
        if gives_half:
            half.update(node.output)
    return names


def allow_low_precision(api: Any, network: Any, config: Any, exact_nodes: set[str]) -> None:
    """Let TensorRT use INT8 and FP16, except in some layers.

    Args:
        api: The `tensorrt` module.
        network: What it parsed from the widened graph.
        config: The builder's settings.
        exact_nodes: The result of `widen`.
    """
    for flag in ("INT8", "FP16", "OBEY_PRECISION_CONSTRAINTS"):
        config.set_flag(getattr(api.BuilderFlag, flag))
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name not in exact_nodes:
            continue
        floats = [i for i in range(layer.num_outputs) if layer.get_output(i).dtype == api.float32]
        if floats:  # TensorRT refuses a float precision for a layer of indices.
            layer.precision = api.float32
        for index in floats:
            layer.set_output_type(index, api.float32)
