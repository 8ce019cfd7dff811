"""What training fits to the data, and that it reaches the exported model."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.models import CLASSES, tiny_checkpoint
from support.training import SIZE, quick_train

from edgedet.analysis.evaluate import evaluate
from edgedet.cli.main import main
from edgedet.config.load import load_settings
from edgedet.config.presets.torchvision import TORCHVISION_PRESETS
from edgedet.data import loader
from edgedet.data.holdout import HOLDOUT
from edgedet.data.read import load_split
from edgedet.errors import EdgedetError
from edgedet.export.api import export_model, fuse_checkpoint
from edgedet.formats.model_file import read_spec
from edgedet.models.backbones import build_backbone
from edgedet.models.checkpoint import load_model
from edgedet.models.detector import Model
from edgedet.models.read_model import read_model
from edgedet.models.weights_file import read_checkpoint
from edgedet.train.api import train
from edgedet.train.fit import fit_preset
from edgedet.train.initial import load_initial_weights

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    """One more epoch for a stored checkpoint, which already finds some of the shapes."""

    folder, start = tmp_path_factory.mktemp("run"), STORED / "version1.pth"
    options = {"train_cfg.max_epochs": 1, "input_size": list(SIZE)}
    return train("retinanet-nano", scenes, folder, init=start, options=options, device="cpu")


def with_boxes(split, boxes, labels):
    """Return the split with these boxes in its first image, and none in the others."""
    offsets = np.full(len(split) + 1, len(boxes))
    offsets[0] = 0
    boxes, ignore = np.float32(boxes), np.zeros(len(boxes), bool)
    return replace(split, offsets=offsets, boxes=boxes, labels=np.int64(labels), ignore=ignore)


def grid(count):
    corners = np.stack(np.divmod(np.arange(count), 15), 1) * 6
    return np.hstack([corners, corners + 5])


def fitted(split, preset="retinanet-nano", options=None):
    settings = fit_preset(load_settings(preset), split, options or {}, trained=True)
    return read_model(settings, training=True)


@pytest.mark.parametrize(("pairs", "across"), [(0, True), (1, True), (5, False)])
def test_nms_crosses_classes_unless_their_labels_overlap(scenes, pairs, across):
    boxes, labels = np.vstack([grid(40), grid(pairs)]), [0, 1] * 20 + [2] * pairs
    split = with_boxes(load_split(scenes, "train"), boxes, labels)
    assert fitted(split).test.nms.class_agnostic == across
    rcnn = fitted(split, "faster-rcnn-nano")
    assert rcnn.second.test.nms.class_agnostic == across and not rcnn.test.nms.class_agnostic
    option = {"model.test_cfg.nms.class_agnostic": not across}
    assert fitted(split, options=option).test.nms.class_agnostic != across


def test_the_limit_on_boxes_is_fitted_to_the_fullest_image(scenes):
    split = load_split(scenes, "train")
    assert (fitted(split).test.max_per_img, fitted(split).test.nms_pre) == (100, 1000)
    split = with_boxes(split, grid(180), [0] * 180)
    assert (fitted(split).test.max_per_img, fitted(split).test.nms_pre) == (400, 4000)
    rcnn = fitted(split, "faster-rcnn-nano")
    assert (rcnn.second.test.max_per_img, rcnn.test.max_per_img) == (400, 600)
    assert fitted(split, "rpn-nano").test.max_per_img == 400
    assert fitted(split, options={"model.test_cfg.max_per_img": 50}).test.max_per_img == 50


def test_an_exported_model_carries_what_training_learned(run, scenes, tmp_path, capsys):
    best = evaluate("retinanet-nano", run.best, data=scenes).best_threshold
    fuse_checkpoint("retinanet-nano", run.best, tmp_path / "fused.pth")
    export_model("retinanet-nano", tmp_path / "fused.pth", tmp_path / "m.onnx", frame_size=(9, 16))
    spec = read_spec(tmp_path / "m.onnx")
    assert spec.threshold == spec.best_threshold == pytest.approx(best, abs=1e-3)
    assert read_checkpoint(run.last).best_threshold == spec.best_threshold
    assert (spec.trained_size, spec.holdout) == (SIZE, HOLDOUT)
    assert list(spec.trained_image_size) in load_split(scenes, "train").sizes.tolist()
    assert evaluate(run.best, data=scenes, tile=True).best_threshold == best  # One tile each.
    assert spec.decode.selection.nms_group == "all"
    assert main(["info", str(tmp_path / "m.onnx")]) == 0
    shown = capsys.readouterr().out
    assert all(x in shown for x in (f"{spec.threshold:g}, ", "across classes", "trained at 96x128"))


def test_files_of_format_1_keep_their_threshold_nms_and_held_out_images():
    spec = read_spec(STORED / "version1.onnx")
    assert (spec.threshold, spec.decode.selection.nms_group, spec.holdout) == (0.3, "class", 1)
    loaded = load_model("retinanet-nano", STORED / "version1.pth")
    assert (loaded.checkpoint.best_threshold, loaded.checkpoint.holdout) == (None, 1)
    assert not loaded.config.test.nms.class_agnostic


def test_a_model_is_scored_on_the_images_that_its_own_run_held_out(scenes, run, tmp_path):
    shutil.copytree(scenes / "train", tmp_path / "data" / "train")
    shutil.copy(scenes / "annotations" / "train.json", tmp_path / "data")
    held_out = []
    for model, rule in (
        ([STORED / "version1.onnx"], 1),
        (["retinanet-nano", STORED / "version1.pth"], 1),
        (["retinanet-nano", run.best], HOLDOUT),
    ):
        held_out.append(evaluate(*model, data=tmp_path / "data").split.paths.tolist())
        assert held_out[-1] == load_split(tmp_path / "data", "val", holdout=rule).paths.tolist()
    assert held_out[0] != held_out[-1]


@pytest.mark.parametrize("change", [{"bbox": [1, 1, 20, 20]}, {"iscrowd": 1}])
def test_resuming_with_other_validation_labels_is_refused(scenes, run, tmp_path, change):
    data = shutil.copytree(scenes, tmp_path / "data")
    content = json.loads((data / "annotations" / "val.json").read_text())
    content["annotations"][0] |= change
    (data / "annotations" / "val.json").write_text(json.dumps(content))
    with pytest.raises(EdgedetError, match="validated on other images or labels"):
        quick_train(data, run.last.parent, resume=True)


def test_fine_tuning_matches_class_names_as_evaluation_does(tmp_path):
    source = load_model(*tiny_checkpoint(tmp_path))
    model = Model(source.config)
    names = tuple(name.upper() for name in reversed(CLASSES))
    assert "knows 3 of the 3" in load_initial_weights(model, names, source.checkpoint, "it")
    new, old = (each.class_layers()[0][0].weight for each in (model, source.model))
    assert torch.equal(new, old.flip(0))


@pytest.mark.parametrize("preset", TORCHVISION_PRESETS)
def test_torchvisions_batch_norms_are_frozen(preset):
    with torch.device("meta"):
        backbone = build_backbone(read_model(load_settings(preset), training=True).backbone).train()
    norms = [layer for layer in backbone.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    assert norms and not any(norm.training or norm.weight.requires_grad for norm in norms)
    assert any(weight.requires_grad for weight in backbone.parameters())


@pytest.mark.parametrize(
    ("megabytes", "processes", "workers"), [(64, 1, 5), (64, 2, 2), (8, 1, 0), (1024, 1, 8)]
)
def test_workers_fit_in_shared_memory(monkeypatch, tmp_path, megabytes, processes, workers):
    monkeypatch.setattr(loader, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=megabytes * 2**20))
    assert loader.fit_workers(8, 8 * 448 * 448 * 3, processes) == workers


@pytest.mark.skipif(torch.cuda.device_count() > 7, reason="needs a machine with no eighth GPU")
def test_a_gpu_is_chosen_by_its_number(scenes, tmp_path, capsys):
    words = ["--data", str(scenes), "--work-dir", str(tmp_path), "--device", "cuda:7"]
    assert main(["train", "retinanet-nano", *words]) == 1
    assert "needs GPU 7" in capsys.readouterr().err
