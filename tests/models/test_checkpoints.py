import os
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import ConfigDict
from mmengine.logging import MessageHub
from support.file_server import serve_files
from support.models import CLASSES, tiny_checkpoint
from torchvision.models import detection

from edgedet import Detections, Detector
from edgedet.config.class_names import coco_categories
from edgedet.errors import EdgedetError
from edgedet.export.api import export_model
from edgedet.models.checkpoint import load_model
from edgedet.models.weights_file import download, read_checkpoint, write_checkpoint
from edgedet.runtime.parity.check import compare_detections, probe_image


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """A config file and weights, as if from MMDetection."""
    folder = tmp_path_factory.mktemp("foreign")
    stored = read_checkpoint(tiny_checkpoint(folder)[1])
    config = folder / "config.py"
    config.write_text("".join(f"{key} = {value!r}\n" for key, value in stored.settings.items()))
    return config, stored.weights


def saved(folder, content, **options):
    torch.save(content, folder / "saved.pth", **options)
    return folder / "saved.pth"


def test_a_version_3_checkpoint_with_training_state(foreign, tmp_path):
    config, weights = foreign
    hub = MessageHub("checkpoint")
    hub.update_scalar("train/loss", 1.5)
    hub.update_info("best", np.float64(0.3))
    meta = {"dataset_meta": ConfigDict(classes=CLASSES), "cfg": "raise SystemExit('never run')"}
    content = {"meta": meta, "state_dict": weights, "message_hub": hub.state_dict()}
    assert load_model(config, saved(tmp_path, content)).classes == CLASSES


def test_a_version_2_checkpoint_from_several_gpus(foreign, tmp_path):
    config, weights = foreign
    content = {
        "meta": {"CLASSES": CLASSES},
        "state_dict": {f"module.{k}": v for k, v in weights.items()},
    }
    assert (
        load_model(config, saved(tmp_path, content, _use_new_zipfile_serialization=False)).classes
        == CLASSES
    )


def test_names_fall_back_to_the_config(foreign, tmp_path):
    config, weights = foreign
    assert load_model(config, saved(tmp_path, weights), ["metainfo.classes=[a,b,c]"]).classes == (
        "a",
        "b",
        "c",
    )
    with pytest.raises(EdgedetError, match="3 classes"):  # A bare string is one name.
        load_model(config, saved(tmp_path, {"meta": {"CLASSES": "cat"}, "state_dict": weights}))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bbox_head.retina_reg.bias": None}, "retina_reg.bias is missing"),
        ({"bbox_head.retina_reg.bias": torch.zeros(9)}, r"\(9,\)"),
        ({"extra.weight": torch.zeros(1)}, "has no place"),
        ({"bbox_head.retina_reg.bias": torch.full((4,), torch.nan)}, "NaN"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(foreign, tmp_path, change, cause):
    config, weights = foreign
    weights = {key: value for key, value in (weights | change).items() if value is not None}
    with pytest.raises(EdgedetError, match=cause):
        load_model(config, saved(tmp_path, weights))


def test_a_version_2_rpn(tmp_path):
    preset, file = tiny_checkpoint(tmp_path, "rpn")
    content = torch.load(file)
    weights = content["state_dict"]
    content["state_dict"] = {k.replace("bbox_head", "rpn_head"): v for k, v in weights.items()}
    head = load_model(preset, saved(tmp_path, content)).model.head
    assert head.rpn_cls.weight.equal(weights["bbox_head.rpn_cls.weight"])


def test_options_of_training_cannot_be_forgotten(foreign, tmp_path):
    config, weights = foreign
    scales = ["model.bbox_head.anchor_generator.scales=[2]"]
    source = saved(tmp_path, {"meta": {"CLASSES": CLASSES}, "state_dict": weights})
    write_checkpoint(tmp_path / "own.pth", load_model(config, source, scales).checkpoint)
    load_model(config, tmp_path / "own.pth", [*scales, "model.test_cfg.score_thr=0.5"])
    with pytest.raises(
        EdgedetError, match=r"trained with model.bbox_head.anchor_generator.scales.0=2"
    ):
        load_model(config, tmp_path / "own.pth")


def test_downloads_are_kept_apart_and_checked_by_their_own_hash(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    names = ["a/last.pth", "b/last.pth", "run-20240101.pth", "r50_mAP-0.384_20200504-a5d8aa15.pth"]
    with serve_files() as server:
        server.files = {name: name.encode() for name in names}
        for name in names[:3]:
            assert download(f"{server.url}/{name}", "it").read_text() == name
        with pytest.raises(EdgedetError, match="SHA-256 does not start with a5d8aa15"):
            download(f"{server.url}/{names[3]}", "it")


def test_coco_names_are_distinct():
    assert len(set(coco_categories())) == 91


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(EdgedetError, match="never runs"):
        read_checkpoint(saved(tmp_path, {"state_dict": {"a": torch.zeros(1)}, "meta": Payload()}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("size", "cause"), [(0, "empty"), (10, "cut short"), (100_000, "cut short")]
)
def test_a_cut_checkpoint(foreign, tmp_path, size, cause):
    os.truncate(saved(tmp_path, foreign[1]), size)
    with pytest.raises(EdgedetError, match=cause):
        read_checkpoint(tmp_path / "saved.pth")


@pytest.mark.parametrize(
    "build", [detection.retinanet_resnet50_fpn, detection.retinanet_resnet50_fpn_v2]
)
@torch.no_grad()
@pytest.mark.usefixtures("brief_export_check")
def test_torchvision_retinanet_through_export(tmp_path, build):
    torch.manual_seed(0)
    theirs = build(weights=None, weights_backbone=None, num_classes=5, min_size=200, max_size=333)
    for layer in theirs.head.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight.normal_(0, 0.02)
    for name, layer in theirs.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            layer.weight.fill_(0.2 if name.endswith("bn3") else 1)
    theirs.head.classification_head.cls_logits.bias.fill_(-3)
    image = probe_image(240, 315)
    tensor = torch.from_numpy(image[..., ::-1].copy()).permute(2, 0, 1) / 255
    theirs.eval().backbone.train()(theirs.transform([tensor])[0].tensors)  # Sets the statistics.
    result = {key: value.numpy() for key, value in theirs.eval()([tensor])[0].items()}
    exported = export_model(
        "retinanet-r50-coco",
        saved(tmp_path, theirs.state_dict()),
        tmp_path / "m.onnx",
        size=(200, 288),
    )
    expected = Detections(
        result["boxes"], result["scores"], result["labels"], exported.spec.classes
    )
    assert len(expected) > 50
    found = Detector(exported.path)(image)
    assert (
        compare_detections(
            expected, found, precision="fp32", selection=exported.spec.decode.selection
        )
        is None
    )


def test_published_weights_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("EDGEDET_MIRROR", str(tmp_path / "empty"))
    with pytest.raises(EdgedetError, match="Cannot download the COCO weights") as error:
        load_model("retinanet-r50-coco")
    assert str(Path(tmp_path, "hub", "checkpoints")) in str(error.value)


@pytest.mark.parametrize("login", ["user:s3cret", "user:s3cret#/x", "s3cret"])
def test_a_login_in_a_checkpoints_address_goes_nowhere(monkeypatch, login):
    monkeypatch.setattr("edgedet.zoo.download._request", lambda *_: pytest.fail("It was sent."))
    with pytest.raises(EdgedetError, match="with a login") as error:
        download(f"https://{login}@example.org/best.pth", "the checkpoint")
    assert "s3cret" not in str(error.value)
