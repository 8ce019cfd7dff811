"""The second try at an INT8 graph. No TensorRT 10 builder takes part: that needs a GPU."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support.heads import dense_decode, head_spec

from edgedet.engine import builder, trt
from edgedet.errors import EdgedetError
from edgedet.graph.weak_typing import allow_low_precision, widen

IMAGES = np.random.default_rng(0).integers(-9, 9, (1, 2, 4, 4)).astype(np.float32) / 8


def typed_graph():
    """An INT8 convolution in FP16, and then FP32 arithmetic that FP16 would overflow."""
    constants = {
        "scale": np.float16(1 / 8),
        "zero": np.int8(0),
        "weight": np.int8([[3, -2], [1, 5]]).reshape(2, 2, 1, 1),
        "bias": np.float16([0.5, -1]),
        "large": np.float32([1e6]).reshape(1, 1, 1, 1),
    }
    steps = [
        ("Cast", ["images"], "half", {"to": TensorProto.FLOAT16}),
        ("QuantizeLinear", ["half", "scale", "zero"], "q", {}),
        ("DequantizeLinear", ["q", "scale", "zero"], "dq", {}),
        ("DequantizeLinear", ["weight", "scale", "zero"], "w", {}),
        ("Conv", ["dq", "w", "bias"], "logits", {}),
        ("Cast", ["logits"], "full", {"to": TensorProto.FLOAT}),
        ("Mul", ["full", "large"], "boxes", {}),
    ]
    kinds = {"images": TensorProto.FLOAT, "logits": TensorProto.FLOAT16, "boxes": TensorProto.FLOAT}
    images, *outputs = (helper.make_tensor_value_info(*v, IMAGES.shape) for v in kinds.items())
    nodes = [helper.make_node(kind, inputs, [name], **more) for kind, inputs, name, more in steps]
    tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    graph = helper.make_graph(nodes, "int8", [images], outputs, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


def test_the_widened_graph_has_fp32_scales_and_the_same_results():
    model = typed_graph()
    expected = ReferenceEvaluator(model).run(None, {"images": IMAGES})
    assert widen(model) == {"boxes"}
    onnx.checker.check_model(model, full_check=True)
    assert TensorProto.FLOAT16 not in {tensor.data_type for tensor in model.graph.initializer}
    actual = ReferenceEvaluator(model).run(None, {"images": IMAGES})
    assert [output.dtype for output in actual] == [np.float32] * 2
    np.testing.assert_array_equal(actual, expected)


def test_only_layers_that_were_fp32_are_held_to_it():
    """NVIDIA's parser names the layers. TensorRT-RTX has no flags or precisions to set."""
    if not builder.builder_available():
        pytest.skip("needs a TensorRT builder")
    library, model, flags, layers = builder.load_builder(), typed_graph(), [], []
    exact_nodes, api = widen(model), library.api
    maker = api.Builder(library.logger)
    network = maker.create_network(0)
    parser = api.OnnxParser(network, library.logger)
    assert parser.parse(model.SerializeToString())
    for layer in map(network.get_layer, range(network.num_layers)):
        kept = {key: getattr(layer, key) for key in ("name", "num_outputs", "get_output")}
        layers.append(SimpleNamespace(**kept, precision=None, set_output_type=lambda *_: None))
    names = SimpleNamespace(INT8="int8", FP16="fp16", OBEY_PRECISION_CONSTRAINTS="obey")
    allow_low_precision(
        SimpleNamespace(BuilderFlag=names, float32=api.float32),
        SimpleNamespace(num_layers=len(layers), get_layer=layers.__getitem__),
        SimpleNamespace(set_flag=flags.append),
        exact_nodes,
    )
    assert flags == ["int8", "fp16", "obey"]
    assert [layer.name for layer in layers if layer.precision is not None] == ["boxes"]


def library_of(version):
    logger = type("ILogger", (), {})
    return trt.TensorRT(trt.CLASSIC, SimpleNamespace(__version__=version, ILogger=logger))


def try_building(monkeypatch, version, precision, reasons):
    """`reasons` holds what TensorRT logs in each try that fails."""
    library, tries = library_of(version), []
    spec = replace(head_spec(dense_decode()), precision=precision)

    def build(*_, strongly_typed):
        tries.append(strongly_typed)
        if len(tries) > len(reasons):
            return b"plan"
        library.errors.append(reasons[len(tries) - 1])
        raise builder._build_error(library, Path("m.onnx"), spec)

    monkeypatch.setattr(builder, "_build", build)
    return *builder._build_with_fallback(library, None, Path("m.onnx"), spec, False), tries


def test_tensorrt_10_gets_a_second_try_and_the_note_gives_the_reason(monkeypatch):
    assert try_building(monkeypatch, "10.16.2", "int8", []) == (b"plan", [], [True])
    plan, (note,), tries = try_building(monkeypatch, "10.16.2", "int8", ["No matching rules"])
    assert (plan, tries) == (b"plan", [True, False])
    assert "No matching rules" in note and "weakly typed" in note
    with pytest.raises(EdgedetError, match=r"(?s)No matching rules.*No tactic"):
        try_building(monkeypatch, "10.3.0", "int8", ["No matching rules", "No tactic"])


@pytest.mark.parametrize(("version", "precision"), [("11.4.1", "int8"), ("10.16.2", "fp16")])
def test_memory_is_blamed_only_when_tensorrt_blames_it(monkeypatch, version, precision):
    with pytest.raises(EdgedetError, match="No matching rules") as caught:
        try_building(monkeypatch, version, precision, ["No matching rules"])
    assert "memory" not in str(caught.value).lower()
    with pytest.raises(EdgedetError, match="Memory ran out"):
        try_building(monkeypatch, version, precision, ["Error Code 2: OutOfMemory"])
