"""Graphs that no checkpoint of ours made, and the regions of them that stay in FP32."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

from edgedet.engine.onnx_check import run_onnx
from edgedet.errors import EdgedetError
from edgedet.export.from_graph import export_graph
from edgedet.export.to_onnx import trace_onnx
from edgedet.formats.model_file import input_shapes, output_shapes, read_spec
from edgedet.graph.edit import GraphIndex
from edgedet.graph.half import to_half
from edgedet.graph.nodes import with_spec
from edgedet.graph.regions import is_fp32, mark_fp32, nodes_between
from edgedet.graph.weak_typing import widen
from edgedet.graph.writer import GraphWriter
from edgedet.media.images import write_image
from edgedet.models.fp32 import keep_fp32
from edgedet.quantize.options import Int8Options
from edgedet.quantize.placement import Recipe, find_layers, insert_qdq
from edgedet.quantize.sensitivity import measure_sensitivity
from edgedet.runtime.parity.check import Reference, choose_images, probe_image
from edgedet.spec import Decode, ModelSpec, Preprocess, Selection

FP16, FP32 = TensorProto.FLOAT16, TensorProto.FLOAT
SPEC = ModelSpec(
    classes=("a", "b"),
    family="Other",
    preprocess=Preprocess(size=(64, 64), canvas=(64, 64), mean=(128.0,) * 3, std=(64.0,) * 3),
    decode=Decode(num_classes=2, boxes="finished", rows=(64,), selection=Selection()),
)


def foreign_graph(gain=1.0):
    """Of an older opset, with no names of ours, no declared types and no default attributes."""
    rng, op = np.random.default_rng(0), GraphWriter("")

    def conv(x, shape, name, scale=1.0, **settings):
        weight = rng.normal(size=shape) * scale / np.sqrt(np.prod(shape[1:]))
        return op("Conv", x, weight, name=name, label=name, **settings)

    def rows(x, columns, name=""):
        return op("Transpose", op("Reshape", x, [1, columns, 64]), perm=[0, 2, 1], name=name)

    x = op("Relu", conv("images", (8, 3, 8, 8), "stem", gain, strides=[8, 8]))
    x = op("Relu", conv(x, (8, 8, 3, 3), "neck", 1 / gain, pads=[1] * 4), name="features")
    rows(conv(x, (2, 8, 1, 1), "classes"), 2, "logits")
    sides = op("Mul", op("Sigmoid", rows(conv(x, (4, 8, 1, 1), "sides"), 4)), [-9.0, -9, 9, 9])
    op("Add", sides, np.tile(np.indices((8, 8)).reshape(2, 64).T * 8.0 + 4, 2), name="corners")
    inputs, outputs = (
        [helper.make_tensor_value_info(name, FP32, shape) for name, shape in shapes.items()]
        for shapes in (input_shapes(SPEC), output_shapes(SPEC))
    )
    graph = helper.make_graph(op.nodes, "theirs", inputs, outputs, op.constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])


def reference_of(graph, folder):
    onnx.save(with_spec(graph, SPEC), folder / "theirs.onnx")
    images = choose_images(SPEC.preprocess, None)
    runs = run_onnx(folder / "theirs.onnx", SPEC, images)
    return Reference(name="its source", spec=SPEC, images=images, runs=runs, real=None)


def input_types(model):
    """Return the float types that each node reads, by the node's name."""
    index = GraphIndex(onnx.shape_inference.infer_shapes(model, strict_mode=True))
    return {n.name: set(map(index.element_type, n.input)) & {FP16, FP32} for n in model.graph.node}


@pytest.fixture
def pictures(tmp_path):
    (tmp_path / "pictures").mkdir()
    for seed in range(4):
        write_image(tmp_path / "pictures" / f"{seed}.png", probe_image(64, 64, seed))
    return tmp_path / "pictures"


@pytest.mark.parametrize("nms", ["runtime", "plugin", "onnx"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_finished_boxes_are_decoded_in_fp32(tmp_path, pictures, precision, nms):
    graph, output = foreign_graph(), tmp_path / "m.onnx"
    reference, before = reference_of(graph, tmp_path), graph.SerializeToString()
    int8 = Int8Options(calib=pictures, table=tmp_path / "t.json", max_drop=100)
    options = {"precision": precision, "nms": nms, "int8": int8 if precision == "int8" else None}
    result = export_graph(graph, SPEC, reference, output, **options)
    assert read_spec(output) == result.spec == replace(SPEC, precision=precision, nms=nms)
    assert graph.SerializeToString() == before
    model = onnx.load(output)
    types, index = input_types(model), GraphIndex(model)
    assert types["sides"] == {FP32 if precision == "fp32" else FP16}
    decoding = nodes_between(graph, ["sides", "classes"], ["corners", "logits"])
    assert len(decoding) == 7 and all(types[node.name] == {FP32} for node in decoding)
    assert index.element_type("corners") == index.element_type("logits") == FP32


def test_a_marked_region_stays_out_of_int8_and_fp16():
    graph = onnx.shape_inference.infer_shapes(foreign_graph())
    recipe = Recipe(ranges={layer.name: 4.0 for layer in find_layers(graph)})
    assert input_types(to_half(graph))["neck"] == {FP16}
    region = nodes_between(graph, ["stem"], ["features"])
    mark_fp32(region)
    model = to_half(insert_qdq(graph, recipe))
    model.opset_import[0].version, model.ir_version = 19, 9
    types, index = input_types(model), GraphIndex(model)
    assert [types[node.name] for node in region] == [{FP32}] * 3
    assert types["stem"] == types["sides"] == {FP16}
    assert index.array(region[1].input[1]).dtype == np.float32
    assert index.makers["neck"].input[1] == region[1].input[1]
    assert {node.name for node in region} <= widen(model)
    with pytest.raises(ValueError, match="no tensor named stern"):
        nodes_between(graph, ["stern"], ["features"])


def test_the_reported_int8_share_counts_the_layers_that_cannot_be_int8(tmp_path, pictures):
    graph = foreign_graph()
    reference = reference_of(graph, tmp_path)
    mark_fp32(nodes_between(graph, ["images"], ["stem"]))
    int8 = Int8Options(calib=pictures, table=tmp_path / "t.json", max_drop=100)
    result = export_graph(graph, SPEC, reference, tmp_path / "m.onnx", precision="int8", int8=int8)
    stem, others = 8 * 3 * 8 * 8, 8 * 8 * 3 * 3 + 6 * 8  # Their outputs have equally many cells.
    assert f"{others / (stem + others):.1%} of the multiply-adds" in " ".join(result.notes)


def test_large_values_are_refused_unless_their_region_is_marked(tmp_path):
    graph, output = foreign_graph(gain=1e5), tmp_path / "m.onnx"
    reference = reference_of(graph, tmp_path)
    with pytest.raises(EdgedetError, match="stem reaches"):
        export_graph(graph, SPEC, reference, output, precision="fp16")
    mark_fp32(nodes_between(graph, ["images"], ["features"]))
    assert export_graph(graph, SPEC, reference, output, precision="fp16").path.exists()


def test_a_graph_that_differs_from_its_reference_is_not_written(tmp_path):
    graph = foreign_graph()
    reference = reference_of(graph, tmp_path)
    next(node for node in graph.graph.node if node.op_type == "Sigmoid").op_type = "Tanh"
    with pytest.raises(EdgedetError, match="disagrees with its source"):
        export_graph(graph, SPEC, reference, tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()


def test_sensitivity_sees_finished_boxes_move(pictures):
    graph = onnx.shape_inference.infer_shapes(foreign_graph())
    layers = find_layers(graph)
    recipe = Recipe(ranges={layer.name: 4.0 for layer in layers} | {"sides": 0.01})
    harm = measure_sensitivity(graph, SPEC, layers, recipe, sorted(pictures.iterdir()))
    assert max(harm, key=harm.get) == "sides"


def test_part_of_a_traced_module_can_be_marked():
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = SimpleNamespace(roi_head=None)
            self.first, self.last = torch.nn.Conv2d(3, 6, 8, 8), torch.nn.Conv2d(6, 6, 1)

        def forward(self, images):
            x = self.first(images).relu()
            with keep_fp32():
                x = self.last(x).exp()
            return x.flatten(2).transpose(1, 2).split([2, 4], 2)

    graph = trace_onnx(Network(), SPEC)
    marked = [node for node in graph.graph.node if is_fp32(node)]
    assert [node.op_type for node in marked] == ["Conv", "Exp"]
    types = input_types(to_half(graph))
    assert [types[node.name] for node in (graph.graph.node[0], *marked)] == [{FP16}, {FP32}, {FP32}]


def test_it_needs_no_pytorch():
    program = "import sys, edgedet.export.from_graph, edgedet.quantize.api; print(*sys.modules)"
    assert (
        "torch" not in subprocess.check_output([sys.executable, "-c", program], text=True).split()
    )
