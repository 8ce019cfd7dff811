"""edgedet's own ONNX nodes, and the move of a graph from one `--nms` mode to another.

    EdgedetNMS(*decode.tensors, geometry) -> count, boxes, scores, labels
    EdgedetProposals(logits, deltas, geometry) -> count, rois
    EdgedetRoiAlign(rois, *maps) -> pooled

They have no attributes: the spec holds their settings.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, helper, version_converter

from edgedet.errors import EdgedetError
from edgedet.formats.model_file import input_shapes, output_shapes
from edgedet.graph.edit import copy_model
from edgedet.graph.pooling import write_pooling
from edgedet.graph.postprocess import write_postprocess
from edgedet.graph.writer import GraphWriter
from edgedet.spec import ONNX_KEY, ModelSpec, NmsMode

OPSET = 19  # The first with FP16 scales in Q/DQ.
IR_VERSION = 9  # That of the opset. Older runtimes refuse a newer one.
DOMAIN = "edgedet"
NMS, PROPOSALS, ROI_ALIGN = "EdgedetNMS", "EdgedetProposals", "EdgedetRoiAlign"

# What `lower` adds is named from this, and the last node of each group describes the one that the
# group replaces. That makes it reversible.
_LOWERED = "edgedet.lowered/"
_INTEGERS = ("count", "labels")


def with_nms(model: ModelProto, mode: NmsMode) -> ModelProto:
    """Return a copy of a model of any mode in `mode`, with its spec updated.

    Raises:
        EdgedetError: If the model has no spec, or another tool has rewritten its NMS.
    """
    texts = {entry.key: entry.value for entry in model.metadata_props}
    spec = ModelSpec.from_json(texts.get(ONNX_KEY, ""), "the ONNX model")
    model = copy_model(model)
    if spec.nms == mode:
        return model
    wanted = replace(spec, nms=mode)
    if spec.nms == "onnx":
        _restore(model)
    if spec.nms == "runtime":
        _add_nms(model, wanted)
    elif mode == "runtime":
        _remove_nms(model, wanted)
    helper.set_model_props(model, texts | {ONNX_KEY: wanted.to_json()})
    if mode == "onnx":
        _lower(model, wanted)
    _declare_domain(model)
    return model


def lower(model: ModelProto, spec: ModelSpec) -> ModelProto:
    """Return a copy of `model` in which standard operators do the work of our nodes."""
    model = copy_model(model)
    _lower(model, spec)
    _declare_domain(model)
    return model


def _add_nms(model: ModelProto, spec: ModelSpec) -> None:
    graph, results = model.graph, output_shapes(spec)
    for node in graph.node:  # An exporter may have given these names to inner tensors.
        for names in (node.input, node.output):
            names[:] = [f"{name}.inner" if name in results else name for name in names]
    for value in (*graph.value_info, *graph.initializer):
        if value.name in results:
            value.name += ".inner"
    if all(value.name != "geometry" for value in graph.input):
        shape = input_shapes(spec)["geometry"]
        graph.input.append(helper.make_tensor_value_info("geometry", TensorProto.FLOAT, shape))
    _remove(graph.value_info, lambda value: value.name in spec.decode.tensors)
    graph.value_info.extend(graph.output)
    del graph.output[:]
    for name, shape in results.items():
        kind = TensorProto.INT32 if name in _INTEGERS else TensorProto.FLOAT
        graph.output.append(helper.make_tensor_value_info(name, kind, shape))
    inputs = [*spec.decode.tensors, "geometry"]
    op = GraphWriter("")
    op.several(NMS, list(results), *inputs, label=NMS, domain=DOMAIN)
    graph.node.extend(op.nodes)


def _remove_nms(model: ModelProto, spec: ModelSpec) -> None:
    graph = model.graph
    declared = {value.name: value for value in graph.value_info}
    if not declared.keys() >= set(spec.decode.tensors):
        raise _edited()
    del graph.output[:]
    graph.output.extend(declared[name] for name in spec.decode.tensors)
    _remove(graph.value_info, lambda value: value.name in spec.decode.tensors)
    _remove(graph.node, lambda node: node.op_type == NMS)
    _remove(graph.input, lambda value: value.name not in input_shapes(spec))


def _lower(model: ModelProto, spec: ModelSpec) -> None:
    graph = model.graph
    nodes: list[NodeProto] = []
    for place, node in enumerate(graph.node):
        if node.domain != DOMAIN:
            nodes.append(node)
            continue
        op = GraphWriter(f"{_LOWERED}{place}/")
        for result, name in zip(_write(op, node, spec), node.output, strict=False):
            op("Identity", result, name=name)
        op.nodes[-1].doc_string = json.dumps(
            [node.op_type, [*node.input], [*node.output], node.name]
        )
        nodes += op.nodes
        graph.initializer.extend(op.constants)
    _replace(graph.node, nodes)


def _write(op: GraphWriter, node: NodeProto, spec: ModelSpec) -> tuple[str, ...]:
    inputs, second, batch = list(node.input), spec.two_stage, spec.batch
    if node.op_type == NMS and len(inputs) == len(spec.decode.tensors) + 1:
        return write_postprocess(op, spec.decode, batch, spec.rows, inputs[:-1], inputs[-1])
    if second and node.op_type == PROPOSALS and len(inputs) == len(second.proposals.tensors) + 1:
        unscaled = op("Pad", op.slice(inputs[-1], 1, 0, 2), [0, 0, 0, 2], 1.0)
        rows = sum(level.count for level in second.proposals.levels)
        return write_postprocess(op, second.proposals, batch, rows, inputs[:-1], unscaled)[:2]
    if second and node.op_type == ROI_ALIGN and len(inputs) > len(second.pooling.strides):
        shape, static = (batch, second.proposals.selection.max_per_img), spec.nms == "onnx"
        return (write_pooling(op, second.pooling, shape, inputs[0], inputs[1:], static=static),)
    raise EdgedetError(
        f"The model's {node.op_type!r} node does not match its spec.\nExport the model again."
    )


def _restore(model: ModelProto) -> None:
    """Undo `_lower`."""
    graph, op = model.graph, GraphWriter("")
    for node in graph.node:
        if not node.name.startswith(_LOWERED):
            op.nodes.append(node)
        elif node.doc_string:
            kind, inputs, outputs, name = json.loads(node.doc_string)
            op.several(kind, outputs, *inputs, label=name, domain=DOMAIN)
    _replace(graph.node, op.nodes)
    for values in (graph.initializer, graph.value_info):
        _remove(values, lambda value: value.name.startswith(_LOWERED))
    known = {"", *(value.name for value in (*graph.input, *graph.initializer))}
    known.update(name for node in graph.node for name in node.output)
    needed = {name for node in graph.node for name in node.input}
    if not known >= needed | {value.name for value in graph.output}:
        raise _edited()


def _declare_domain(model: ModelProto) -> None:
    _remove(model.opset_import, lambda opset: opset.domain == DOMAIN)
    if any(node.domain == DOMAIN for node in model.graph.node):
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))


def _edited() -> EdgedetError:
    return EdgedetError(
        "Another tool has changed this ONNX model, so its NMS cannot be moved.\n"
        "Export it again with the --nms that you want."
    )


def _remove(field: Any, unwanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(field))):
        if unwanted(field[index]):
            del field[index]


def _replace(field: Any, items: Iterable[Any]) -> None:
    """The items may be the field's own, so they are copied before it is cleared."""
    before = len(field)
    field.extend(items)
    del field[:before]


def opset_of(model: ModelProto) -> int:
    """Return the version of the standard operators that a model uses."""
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def with_opset(model: ModelProto) -> ModelProto:
    """Return a copy of our opset, or of its own if that is later."""
    opset = opset_of(model)
    model = copy_model(model) if opset >= OPSET else version_converter.convert_version(model, OPSET)
    model.ir_version = max(model.ir_version, IR_VERSION)
    return model


def with_spec(model: ModelProto, spec: ModelSpec) -> ModelProto:
    """Make the spec the model's only metadata, in place."""
    helper.set_model_props(model, {ONNX_KEY: spec.to_json()})
    return model
