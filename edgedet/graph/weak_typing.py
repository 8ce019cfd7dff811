"""The second way to build an INT8 graph on TensorRT 10: FP32 types, and builder flags.

On an Orin, TensorRT 10.16 can fail on the FP16 scales of a strongly typed graph
(https://github.com/NVIDIA/TensorRT/issues/4832). In a weakly typed network the Q/DQ nodes still
fix what is INT8, and TensorRT chooses between FP16 and FP32 for the rest.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from edgedet.graph.nodes import DOMAIN, ROI_ALIGN


def widen(model: ModelProto) -> set[str]:
    """Make every FP16 tensor of `model` FP32, in place. No constant changes its value.

    Returns:
        The names of the standard nodes that read no FP16 tensor before, such as those of box
        decoding and of norms' statistics. They must stay out of FP16.
    """
    graph, half, exact_nodes = model.graph, set(), set()
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            half.add(tensor.name)
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for node in graph.node:
        node.name = node.name or node.output[0]  # TensorRT's layers are found by these names.
        if node.op_type == "Cast":
            target = next(entry for entry in node.attribute if entry.name == "to")
            if target.i == TensorProto.FLOAT16:
                target.i = TensorProto.FLOAT
                half.update(node.output)
        elif node.domain == DOMAIN:  # A plugin states its own types.
            half.update(node.output if node.op_type == ROI_ALIGN else ())
        elif half.intersection(node.input):
            half.update(node.output)
        else:
            exact_nodes.add(node.name)
    for value in (*graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return exact_nodes


def allow_low_precision(api: Any, network: Any, config: Any, exact_nodes: set[str]) -> None:
    """Let TensorRT use INT8 and FP16, except in the layers of `exact_nodes`."""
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
