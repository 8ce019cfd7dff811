"""Makes any exporter's graph plain: FP32, with fixed shapes, and nothing left to work out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from graphlib import TopologicalSorter

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.shape_inference import infer_shapes

from edgedet.graph.edit import GraphEditor, attributes, names_read
from edgedet.graph.half import to_float32
from edgedet.onnx_setup import default_threads, load_onnxruntime

Feeds = Mapping[str, np.ndarray]

# The shapes of what these give, and of all that follows, depend on the image.
_IRREGULAR = ("NonZero", "NonMaxSuppression", "Compress", "Unique")
_FREE_INITIALIZERS = 4  # The IR version from which an initializer need not be an input too.


def tensor_reader(model: ModelProto, names: Iterable[str]) -> Callable[[Feeds], Feeds]:
    """Return a function that runs the model as it is written, and gives the named tensors."""
    runtime, wanted = load_onnxruntime(), list(dict.fromkeys(names))
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4  # An error is raised, and need not be printed too.
    options.intra_op_num_threads = default_threads()
    op = GraphEditor(model)
    op.keep_all()
    data = op.finish(outputs=wanted).SerializeToString()
    session = runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    return lambda feeds: dict(zip(wanted, session.run(wanted, dict(feeds)), strict=True))


def tidy(model: ModelProto) -> None:
    """In place, make all that is FP16 FP32, order the nodes, and list no weights as inputs."""
    _sort_nodes(model.graph)
    weights = {tensor.name for tensor in model.graph.initializer}
    for place in reversed(range(len(model.graph.input))):
        if model.graph.input[place].name in weights:
            del model.graph.input[place]
    model.ir_version = max(model.ir_version, _FREE_INITIALIZERS)
    for graph in _graphs(model.graph):
        entries = [entry for node in graph.node for entry in node.attribute]
        for tensor in (*graph.initializer, *(entry.t for entry in entries)):
            if tensor.data_type == TensorProto.FLOAT16:
                widened = numpy_helper.to_array(tensor).astype(np.float32)
                tensor.CopyFrom(numpy_helper.from_array(widened, tensor.name))
        for entry in entries:
            if entry.name == "to" and entry.i == TensorProto.FLOAT16:
                entry.i = TensorProto.FLOAT
        del graph.value_info[:]  # Edited files often hold shapes that are no longer true.
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT


def make_static(model: ModelProto, image: str, feeds: Feeds) -> ModelProto:
    """Return a copy for inputs of one shape, in which what no image can change is a constant.

    The tensors that remain keep their names, and have their shapes declared.

    Args:
        image: The input that stays one. The others become the constants in `feeds`.
        feeds: A value for every input.
    """
    op = GraphEditor(model)
    op.keep_all()
    for name in feeds.keys() - {image}:
        op.constant(feeds[name], name)
    model = op.finish(outputs=[value.name for value in model.graph.output])
    del model.graph.input[:], model.graph.value_info[:]
    declared = helper.make_tensor_value_info(image, TensorProto.FLOAT, feeds[image].shape)
    model.graph.input.append(declared)
    while True:
        model, took_branch = _fold(model, {image: feeds[image]})
        if not took_branch:
            return to_float32(infer_shapes(model))  # That drops casts from FP32 to FP32.


def with_batch_of_one(model: ModelProto) -> ModelProto:
    """Return a static graph for one image, with the same tensors' names. Check its results.

    It undoes only the usual way in which exporters fix a batch: as a Reshape's first side.
    """
    op = GraphEditor(model, "single/")
    image = model.graph.input[0].name
    batch, *sides = op.index.shape(image)
    for node in model.graph.node:
        inputs = list(node.input)
        if node.op_type == "Reshape" and inputs[1] in op.index.constants:
            shape = op.index.array(inputs[1]).copy()
            if len(shape) and shape[0] > 0 and shape[0] % batch == 0:
                shape[0] //= batch
                inputs[1] = op.constant(shape)
        op.keep(node, inputs)
    return make_static(op.finish(), image, {image: np.zeros((1, *sides), np.float32)})


def _fold(model: ModelProto, feeds: Feeds) -> tuple[ModelProto, bool]:
    """Return the folded model, and whether an If gave way to a branch that is not yet folded."""
    op = GraphEditor(model)
    outputs = op.index.outputs
    fixed, irregular, live = set(op.index.constants), set[str](), []
    for node in model.graph.node:
        read = names_read(node)
        if node.op_type in _IRREGULAR or read & irregular:
            irregular.update(node.output)
        measures = node.op_type in ("Shape", "Size") and not read & irregular
        if (measures or read <= fixed) and not outputs.intersection(node.output):
            fixed.update(node.output)
            irregular.difference_update(node.output)
        else:
            live.append(node)
    needed = sorted(set().union(*map(names_read, live)) & (fixed - op.index.constants.keys()))
    values = tensor_reader(model, needed)(feeds) if needed else {}
    for name, value in values.items():
        op.constant(value, name)

    took_branch, same_as = False, dict[str, str]()
    read_in_bodies = {name for node in live for name in names_read(node) - set(node.input)}
    for node in live:
        inputs = [same_as.get(name, name) for name in node.input]
        if node.op_type == "If" and inputs[0] in fixed:
            holds = values[inputs[0]] if inputs[0] in values else op.index.array(inputs[0])
            _write_branch(op, node, attributes(node)["then_branch" if holds else "else_branch"])
            took_branch = True
        elif node.op_type == "Identity" and node.output[0] not in outputs | read_in_bodies:
            same_as[node.output[0]] = inputs[0]
        else:
            op.keep(node, inputs)
    return op.finish(), took_branch


def _write_branch(op: GraphEditor, node: NodeProto, branch: GraphProto) -> None:
    op.nodes.extend(branch.node)
    op.constants.extend(branch.initializer)
    for result, name in zip(branch.output, node.output, strict=True):
        op("Identity", result.name, name=name, label=f"{name}/branch")


def _sort_nodes(graph: GraphProto) -> None:
    """Put each node after those that it reads. FP16 converters leave their casts at the end."""
    makers = {name: place for place, node in enumerate(graph.node) for name in node.output}
    needs = [{makers[name] for name in names_read(node) & makers.keys()} for node in graph.node]
    if all(earlier < place for place, need in enumerate(needs) for earlier in need):
        return
    order = list(TopologicalSorter(dict(enumerate(needs))).static_order())
    graph.node.extend([graph.node[place] for place in order])
    del graph.node[: len(order)]


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for entry in node.attribute:
            if entry.HasField("g"):
                yield from _graphs(entry.g)
