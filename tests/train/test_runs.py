import json
import shutil
import subprocess
import sys
import time

import pytest
import torch
from support.models import FAMILIES
from support.training import SIZE, command, log_rows, quick_train

from edgedet.analysis.evaluate import evaluate
from edgedet.cli.main import main
from edgedet.errors import EdgedetError
from edgedet.export.api import export_model
from edgedet.models.checkpoint import load_model
from edgedet.models.detector import Model
from edgedet.models.weights_file import read_checkpoint
from edgedet.train.api import train
from edgedet.train.work_dir import WorkDir


@pytest.fixture(scope="module")
def finished(scenes, tmp_path_factory):
    return quick_train(
        scenes, tmp_path_factory.mktemp("finished"), options={"train_cfg.max_epochs": 6}
    )


def edited(scenes, folder, change):
    """Copy the dataset, and apply `change` to each split's JSON."""
    shutil.copytree(scenes, folder)
    for file in (folder / "annotations").iterdir():
        content = json.loads(file.read_text())
        change(content)
        file.write_text(json.dumps(content))
    return folder


def test_a_detector_learns_and_scores_the_same_when_exported(learned, tmp_path):
    data, result = learned
    assert result.metrics["AP50"] > 0.3
    assert {"curves.png", "predictions.jpg"} <= {file.name for file in result.best.parent.iterdir()}
    assert evaluate("retinanet-nano", result.best, data=data).summary == pytest.approx(
        result.metrics
    )
    export_model("retinanet-nano", result.best, tmp_path / "m.onnx", batch=5)
    outputs = [
        f"--{kind}={tmp_path / name}"
        for kind, name in (("json", "m.json"), ("plot", "pr.png"), ("results", "r.json"))
    ]
    assert main(["eval", str(tmp_path / "m.onnx"), "--data", str(data), *outputs]) == 0
    assert json.loads((tmp_path / "m.json").read_text())["AP"] == pytest.approx(
        result.metrics["AP"], abs=2e-3
    )
    assert (tmp_path / "pr.png").stat().st_size and json.loads((tmp_path / "r.json").read_text())
    labels = data / "annotations" / "val.json"
    assert (
        main(["eval", str(tmp_path / "m.onnx"), "--data", str(data), "--results", str(labels)]) == 1
    )
    assert "categories" in labels.read_text()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_through_batches_with_no_objects(scenes, tmp_path, family):
    def spoil(content):
        first = content["annotations"][0]
        outside, flat = (
            {**first, "id": 900, "bbox": [500, 500, 9, 9]},
            {**first, "id": 901, "bbox": [5, 5, 0, 9]},
        )
        content["annotations"] = [first, outside, flat]

    data = edited(scenes, tmp_path / "data", spoil)
    result = quick_train(data, tmp_path / "run", f"{family}-nano", {"train_cfg.max_epochs": 1})
    assert [row["step"] for row in log_rows(tmp_path / "run")] == [2, 4, 4]
    assert load_model(f"{family}-nano", result.best).config.input.size == SIZE


def test_a_killed_run_resumes_to_the_same_weights_and_log(scenes, finished, tmp_path):
    words = command(scenes, tmp_path, options={"train_cfg.max_epochs": 6})
    threads = (
        f"import torch; torch.set_num_threads({torch.get_num_threads()}); import edgedet.__main__"
    )
    with subprocess.Popen([sys.executable, "-c", threads, *words[2:]]) as process:
        log = tmp_path / "log.json"
        while process.poll() is None and not (log.exists() and '"step": 10' in log.read_text()):
            time.sleep(0.005)
        process.kill()
    assert 0 < read_checkpoint(tmp_path / "last.pth").resume["step"] < 24
    with log.open("a") as cut:
        cut.write('{"mode": "tra')
    assert main([*words[2:], "--resume"]) == 0
    assert log_rows(tmp_path) == log_rows(finished.last.parent)
    torch.testing.assert_close(
        read_checkpoint(tmp_path / "last.pth").weights,
        read_checkpoint(finished.last).weights,
        atol=0,
        rtol=0,
    )


def test_a_used_folder_is_never_overwritten(scenes, finished, tmp_path):
    folder = shutil.copytree(finished.last.parent, tmp_path / "run")
    other = edited(scenes, tmp_path / "data", lambda content: content["annotations"].pop())
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    for cause, arguments in {
        "already holds a run": {},
        "other images": {"resume": True, "data": other},
        "other settings": {"resume": True, "options": {"optim_wrapper.optimizer.lr": 1}},
        "is of retinanet-nano": {"resume": True, "cfg": "atss-nano"},
        "the seed 0": {"resume": True, "seed": 1},
    }.items():
        with pytest.raises(EdgedetError, match=cause):
            quick_train(**{"data": scenes, "folder": folder, **arguments})
    with WorkDir(folder).locked(resume=True), pytest.raises(EdgedetError, match="Another run"):
        quick_train(scenes, folder, resume=True)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before
    (folder / "last.pth").unlink()
    with pytest.raises(EdgedetError, match=r"no last\.pth"):
        quick_train(scenes, folder, resume=True)


def test_a_nan_loss_names_its_batch_and_keeps_the_last_good_weights(scenes, tmp_path, monkeypatch):
    loss, calls = Model.loss, []

    def failing(*arguments):
        calls.append(None)
        return {k: v * (torch.nan if len(calls) == 7 else 1) for k, v in loss(*arguments).items()}

    monkeypatch.setattr(Model, "loss", failing)
    with pytest.raises(EdgedetError, match=r"loss is not finite at iteration 7.*train.\d+\.jpg"):
        quick_train(scenes, tmp_path)
    assert read_checkpoint(tmp_path / "last.pth").resume["step"] == 4
    load_model("retinanet-nano", tmp_path / "last.pth")


@pytest.mark.parametrize("family", ["retinanet", "faster-rcnn"])
def test_two_processes_equal_one_on_the_same_batch(scenes, tmp_path, family):
    def thin_out(content):  # Some steps then give one of the processes no objects.
        content["annotations"] = [a for a in content["annotations"] if a["image_id"] % 2]

    data = edited(scenes, tmp_path / "data", thin_out)
    # Adam would blow up the rounding noise in gradients that are zero but for it.
    options = {
        "optim_wrapper.optimizer.type": "SGD",
        "optim_wrapper.type": "OptimWrapper",  # FP32, also on a CPU that has BF16.
        "train_dataloader.batch_size": 3,
        "train_cfg.max_epochs": 1,
        "train_dataloader.dataset.pipeline.0.mosaic": 0,
    }
    if family == "retinanet":
        options |= {"teacher.model_name": "test_vit", "teacher.pretrained": False}
    else:
        # A new RPN's scores nearly tie, so rounding reorders its proposals. With every anchor
        # proposed and every proposal learned from, their order has no effect.
        options |= {
            "input_size": [64, 64],  # Few anchors and a small head keep that quick.
            "model.rpn_head.anchor_generator.ratios": [1.0],
            "model.roi_head.bbox_roi_extractor.roi_layer.output_size": 2,
            "model.roi_head.bbox_head.roi_feat_size": 2,
            "model.train_cfg.rpn_proposal.nms_pre": 2000,
            "model.train_cfg.rpn_proposal.max_per_img": 2000,
            "model.train_cfg.rpn_proposal.nms.iou_threshold": 1.0,
            "model.train_cfg.rcnn.sampler.num": 4000,
        }
    quick_train(data, tmp_path / "one", f"{family}-nano", options)
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    subprocess.run(
        [*launcher, *command(data, tmp_path / "two", f"{family}-nano", options)],
        check=True,
        timeout=300,
    )
    one, two = log_rows(tmp_path / "one"), log_rows(tmp_path / "two")
    assert len(one) == 3
    assert two == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in one]


@pytest.mark.parametrize("family", ["retinanet", "faster-rcnn"])
def test_fine_tuning_keeps_the_classes_that_it_knows(scenes, tmp_path, family):
    def rename(content):
        names = ["triangle", "star", "circle", "moon"]
        content["categories"] = [{"id": i + 1, "name": name} for i, name in enumerate(names)]

    cfg, options = f"{family}-nano", {"train_cfg.max_epochs": 1}
    first = quick_train(scenes, tmp_path / "first", cfg, options)
    data = edited(scenes, tmp_path / "data", rename)
    second = quick_train(
        data, tmp_path / "second", cfg, options | {"optim_wrapper.optimizer.lr": 0}, init=first.best
    )
    old, new = (
        load_model(cfg, run.best).model.class_layers()[0][0].weight for run in (first, second)
    )
    assert len(new) == len(old) + 1
    torch.testing.assert_close(new[[2, 0]], old[[0, 2]])
    if family == "faster-rcnn":
        torch.testing.assert_close(new[-1], old[-1])


def test_a_stock_config_trains_by_its_own_recipe(scenes, stock_configs, tmp_path):
    config = stock_configs / "retinanet" / "retinanet_r18_fpn_1x_coco.py"
    small = [
        f"{use}_dataloader.dataset.pipeline.{step}.scale=(128,96)"
        for use, step in (("train", 2), ("test", 1))
    ]
    words = [
        "train",
        str(config),
        "--data",
        str(scenes),
        "--work-dir",
        str(tmp_path),
        "--epochs",
        "1",
        "--batch-size",
        "8",
    ]
    assert main([*words, "--cfg-options", "model.backbone.init_cfg=None", *small]) == 0
    assert log_rows(tmp_path)[1]["lr"] == pytest.approx(0.01 * (0.001 + 0.999 / 499))
    assert load_model(config, tmp_path / "best.pth").classes == ("circle", "square", "triangle")
    (tmp_path / "edited.py").write_text(
        f"_base_ = {str(config)!r}\noptim_wrapper = dict(optimizer=dict(lr=1))"
    )
    with pytest.raises(EdgedetError, match="began with other settings"):
        train(tmp_path / "edited.py", scenes, tmp_path, resume=True)
