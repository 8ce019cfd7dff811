import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from support.models import CLASSES, FAMILIES, tiny_checkpoint

from edgedet import Detector
from edgedet.cli.main import main
from edgedet.errors import EdgedetError
from edgedet.export import api
from edgedet.export.api import export_model, fuse_checkpoint
from edgedet.formats.model_file import read_spec
from edgedet.models.checkpoint import load_model
from edgedet.runtime.parity.check import compare_detections, probe_image
from edgedet.runtime.torchscript import load_module

SHARED_HEAD = {"model.bbox_head.type": "RetinaHead", "model.bbox_head.norm_cfg": None}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


def assert_same(loaded, result, image):
    spec = result.spec
    expected = loaded.model.detect(image, loaded.classes, spec.preprocess)
    found = Detector(result.path, device="cpu")(image)
    assert len(expected)
    assert (
        compare_detections(
            expected, found, precision=spec.precision, selection=spec.decode.selection
        )
        is None
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_fp16_graphs_are_well_typed(tmp_path, family):
    source = tiny_checkpoint(tmp_path, family)
    result = export_model(*source, tmp_path / "m.onnx", precision="fp16", batch=2)
    graph = onnx.load(result.path)
    onnx.checker.check_model(graph, full_check=True)
    types = {tensor.name: tensor.data_type for tensor in graph.graph.initializer}
    layers = [node for node in graph.graph.node if node.op_type in ("Conv", "Gemm")]
    assert {types[node.input[1]] for node in layers} == {onnx.TensorProto.FLOAT16}
    assert not any(node.op_type == "BatchNormalization" for node in graph.graph.node)
    wanted = onnx.TensorProto.FLOAT if result.spec.two_stage else onnx.TensorProto.FLOAT16
    assert {value.type.tensor_type.elem_type for value in graph.graph.output} == {wanted}
    assert_same(load_model(*source), result, probe_image(150, 260, 3))


@pytest.mark.parametrize("family", FAMILIES)
def test_torchscript_names_no_device(tmp_path, family):
    """A device that a trace has fixed would fail on a GPU."""
    result = export_model(
        *tiny_checkpoint(tmp_path, family), tmp_path / "m.torchscript", precision="fp16"
    )
    module = load_module(result.path, "cpu")
    assert {weight.dtype for weight in module.parameters()} == {torch.float16}
    for name in module._c._method_names():
        assert 'value="cpu"' not in str(getattr(module, name).inlined_graph)


@pytest.mark.parametrize("size", [(540, 960), (800, 800)])
def test_sizes_that_the_largest_stride_does_not_divide(tiny, tmp_path, size):
    result = export_model(*tiny, tmp_path / "m.onnx", size=size)
    assert_same(load_model(*tiny), result, probe_image(360, 1280, 1))


def test_five_anchor_ratios_and_the_names_travel(tmp_path):
    source = tiny_checkpoint(
        tmp_path, options={"model.bbox_head.anchor_generator.ratios": [0.2, 0.5, 1, 2, 5]}
    )
    result = export_model(*source, tmp_path / "m.onnx")
    spec = read_spec(result.path)
    assert (spec.classes, len(spec.decode.levels[0].base_anchors)) == (CLASSES, 5)
    assert_same(load_model(*source), result, probe_image(200, 200, 2))


@pytest.mark.parametrize("size", [(96, 128), (32, 224), (288, 64)])
def test_packing_the_levels_changes_no_output(tmp_path, size):
    source = tiny_checkpoint(tmp_path, options=SHARED_HEAD)
    outputs, convolutions = [], []
    for rewrite in (False, True):
        result = export_model(
            *source, tmp_path / "m.torchscript", precision="fp16", size=size, rewrite=rewrite
        )
        with Detector(result.path, device="cpu") as detector:
            outputs.append(detector.backend.run_network([probe_image(*size)]))
        convolutions.append(
            str(load_module(result.path, "cpu").inlined_graph).count("aten::_convolution")
        )
    assert convolutions[0] - convolutions[1] == 12
    for plain, packed in zip(*outputs, strict=True):
        np.testing.assert_allclose(packed, plain, atol=1e-4)
    export_model(*source, tmp_path / "m.onnx", precision="fp16", size=size)


@pytest.mark.parametrize("family", ["retinanet", "yolof", "faster-rcnn"])
def test_cutting_classes_keeps_the_boxes_of_the_others(tmp_path, family):
    part = ".rcnn" if "rcnn" in family else ""
    source = tiny_checkpoint(tmp_path, family, {f"model.test_cfg{part}.max_per_img": 5000})
    image = probe_image(96, 128)
    whole = load_model(*source)(image)
    found = Detector(
        export_model(*source, tmp_path / "m.onnx", classes=["triangle", "circle"]).path
    )(image)
    kept = np.array(whole.names) != "square"
    assert kept.any() and found.classes == ("triangle", "circle")
    assert sorted(found.names) == sorted(np.array(whole.names)[kept])
    np.testing.assert_allclose(found.scores, whole.scores[kept], atol=1e-4)


def test_a_fused_checkpoint_reloads_in_a_new_process(tiny, tmp_path):
    assert fuse_checkpoint(*tiny, tmp_path / "fused.pth") > 20
    assert not any(
        "running_mean" in key for key in torch.load(tmp_path / "fused.pth")["state_dict"]
    )
    words = ["export", tiny[0], tmp_path / "fused.pth", "-o", tmp_path / "m.onnx"]
    subprocess.run([sys.executable, "-m", "edgedet", *words], check=True)
    result = api.ExportResult(tmp_path / "m.onnx", read_spec(tmp_path / "m.onnx"), ())
    assert_same(load_model(*tiny), result, probe_image(100, 100, 5))


def test_fusing_keeps_frozen_layers_frozen_and_others_trainable(tmp_path):
    options = {
        "model.backbone.model_name": "mobilenetv4_conv_small_035",
        "model.backbone.frozen_stages": 3,
    }
    model = load_model(*tiny_checkpoint(tmp_path, options=options)).model
    api.fuse_batch_norms(model)
    layers = [layer for layer in model.train().modules() if isinstance(layer, torch.nn.Conv2d)]
    assert {(x.weight.requires_grad, x.bias.requires_grad) for x in layers} == {
        (True, True),
        (False, False),
    }


def test_fp16_overflow_fails_the_export(tiny, tmp_path):
    content = torch.load(tiny[1])
    content["state_dict"]["neck.lateral_convs.0.bn.weight"] *= 1e5
    content["state_dict"]["neck.fpn_convs.0.conv.weight"] /= 1e5
    torch.save(content, tmp_path / "wild.pth")
    with pytest.raises(EdgedetError, match=r"neck\..*FP16"):
        export_model(tiny[0], tmp_path / "wild.pth", tmp_path / "m.onnx", precision="fp16")
    assert [file.name for file in tmp_path.iterdir()] == ["wild.pth"]


@pytest.mark.parametrize("threshold", [0.05, 1.0])
def test_a_wrong_rewrite_is_caught_even_with_no_boxes(tiny, tmp_path, monkeypatch, threshold):
    fuse = api.fuse_batch_norms
    earlier = export_model(*tiny, tmp_path / "m.onnx").path.read_bytes()
    monkeypatch.setattr(
        api, "fuse_batch_norms", lambda m: (fuse(m), m.neck.fpn_convs[0].conv.bias.zero_())
    )
    with pytest.raises(EdgedetError, match="disagrees with PyTorch"):
        export_model(*tiny, tmp_path / "m.onnx", options={"model.test_cfg.score_thr": threshold})
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [earlier]


def test_options_may_stand_anywhere(tiny, tmp_path):
    words = [
        "export",
        "--fp16",
        "--cfg-options",
        "model.test_cfg.score_thr=0.2",
        "model.test_cfg.nms.iou_threshold=0.45",
    ]
    assert (
        main([*words, tiny[0], str(tiny[1]), "-o", str(tmp_path / "m.onnx"), "--size", "64x90"])
        == 0
    )
    spec = read_spec(tmp_path / "m.onnx")
    assert (spec.decode.selection.score_thr, spec.decode.selection.iou_thr) == (0.2, 0.45)
    assert (spec.precision, spec.preprocess.size, spec.preprocess.canvas) == (
        "fp16",
        (64, 90),
        (64, 96),
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("export {cfg} {ckpt} -o {out}.bin", ".onnx or .torchscript"),
        ("export {cfg} {ckpt} -o {ckpt}", "also an input"),
        ("fuse {cfg} {ckpt} -o {ckpt}", "also an input"),
        ("export {cfg} -o {out}.onnx", "no published weights"),
        ("export {cfg} {out}.pth -o {out}.onnx", "does not exist"),
        ("export atss-nano {ckpt} -o {out}.onnx", "trained as retinanet-nano"),
        ("export retinanet-nana {ckpt} -o {out}.onnx", "The presets are"),
        ("export {ckpt} {cfg} -o {out}.onnx", "not a config"),
        ("export {cfg} {ckpt} -o {out}.onnx --size 0x64", "1 to 8192"),
        ("export {cfg} {ckpt} -o {out}.onnx --size 8000x8000 --batch 16", "at most"),
        ("export {cfg} {ckpt} -o {out}.onnx --batch 0", "batch size"),
        ("export {cfg} {ckpt} -o {out}.onnx --classes cirle", "circle"),
        ("export {cfg} {ckpt} -o {out}.onnx --int8", "--calib"),
        ("export {cfg} {ckpt} -o {out}.onnx --calib {ckpt}", "need --int8"),
        ("export {cfg} {ckpt} -o {out}.torchscript --int8 --calib {ckpt}", "no INT8"),
    ],
)
def test_mistakes_get_a_short_error_and_write_nothing(tiny, tmp_path, capsys, words, cause):
    assert (
        main([word.format(cfg=tiny[0], ckpt=tiny[1], out=tmp_path / "m") for word in words.split()])
        == 1
    )
    message = capsys.readouterr().err
    assert cause in message and message.count("\n") <= 3
    assert not any(tmp_path.iterdir())


@pytest.mark.builder
def test_build_from_a_checkpoint(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["build", "--fp16", tiny[0], str(tiny[1])]) == 0
    spec = read_spec("engines/retinanet-nano-fp16.plan")
    assert (spec.precision, spec.classes) == ("fp16", CLASSES)
    export_model(*tiny, "m.onnx")
    assert main(["build", "--fp16", "m.onnx"]) == 1
    assert "m.onnx is FP32" in capsys.readouterr().err
    assert main(["build", "m.onnx"]) == 0
    assert read_spec("engines/m.plan").precision == "fp32"
