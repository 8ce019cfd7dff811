"""Calibration, tables and the guard, on a tiny model. test_budget.py holds the accuracy."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support.text_mutations import mutations
from support.training import SIZE, quick_train

from edgedet import Detector
from edgedet.cli.main import main
from edgedet.data.scenes import Scene
from edgedet.errors import EdgedetError
from edgedet.export.api import export_model
from edgedet.media.images import write_image
from edgedet.media.writer import VideoWriter
from edgedet.models.weights_file import read_checkpoint
from edgedet.quantize import api, calibrate
from edgedet.quantize.options import Int8Options
from edgedet.quantize.samples import choose_samples
from edgedet.quantize.table import read_table
from edgedet.train.api import train


def int8(trained, output="m.onnx", *, export=None, **options):
    options = Int8Options(**{"max_drop": 2.0, **options})
    return export_model(*trained, output, precision="int8", int8=options, **(export or {}))


def tables():
    return sorted(Path("calibration").glob("*"))


def written():
    return [file for file in Path().rglob("*") if file.suffix in (".onnx", ".json", ".plan")]


@pytest.fixture(scope="module")
def table(trained, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    int8(trained, folder / "m.onnx", calib=data, table=folder / "table.json")
    return folder / "table.json"


def test_the_guard_measures_ap_on_the_other_half_of_the_images(table):
    accuracy = read_table(table).accuracy
    assert (accuracy.measure, accuracy.images) == ("AP", 32) and accuracy.score_shift < 0.02


def test_a_table_alone_builds_the_same_file_and_any_batch(trained, table):
    assert (
        main(["export", *map(str, trained), "-o", "m.onnx", "--int8", "--table", str(table)]) == 0
    )
    assert Path("m.onnx").read_bytes() == table.with_name("m.onnx").read_bytes()
    int8(trained, "four.onnx", calib=table, export={"batch": 4})
    images = [Scene(seed, SIZE).frame()[0] for seed in range(5)]
    for alone, batched in zip(
        Detector("m.onnx").batch(images), Detector("four.onnx").batch(images), strict=True
    ):
        np.testing.assert_allclose(batched.scores, alone.scores, atol=1e-5)


@pytest.mark.builder
def test_the_file_builds_into_a_plan(table, capsys):
    assert main(["build", str(table.with_name("m.onnx"))]) == 0
    assert "INT8" in capsys.readouterr().err and Path("engines/m.plan").stat().st_size


def other_weights(trained):
    content = torch.load(trained[1])
    content["state_dict"]["bbox_head.retina_cls.bias"] += 1e-3
    torch.save(content, "other.pth")
    return trained[0], "other.pth"


def test_a_stale_table_is_refused(trained, table):
    with pytest.raises(EdgedetError, match="other weights"):
        int8(other_weights(trained), table=table)
    with pytest.raises(EdgedetError, match=r"another input size \(96x128\)"):
        int8(trained, table=table, export={"size": (128, 128)})
    with pytest.raises(EdgedetError, match=r"preprocessing|settings"):
        int8(trained, table=table, export={"options": ["model.data_preprocessor.bgr_to_rgb=False"]})
    with pytest.raises(EdgedetError, match="does not exist"):
        int8(trained, table="missing.json")
    assert not written()


def test_a_table_is_reused_only_for_the_same_weights_size_and_images(trained, data):
    images = shutil.copytree(data / "val", "images")
    int8(trained, calib=images, max_drop=100)
    assert "Using" in int8(trained, calib=images, max_drop=100).notes[0]
    int8(other_weights(trained), calib=images, max_drop=100)
    int8(trained, calib=images, max_drop=100, export={"size": (64, 96)})
    write_image(next(Path(images).iterdir()), Scene(999, SIZE).frame()[0])
    int8(trained, calib=images, max_drop=100)
    assert len(tables()) == 4


def test_a_changed_table_is_the_same_table_or_an_error(table):
    original, file = read_table(table), Path("table.json")
    file.write_text(
        json.dumps(json.loads(table.read_text()), indent=1), "utf-8-sig", newline="\r\n"
    )
    assert read_table(file) == original
    for content in mutations(table.read_bytes(), 150):
        file.write_bytes(content)
        try:
            assert read_table(file) == original
        except EdgedetError as error:
            assert str(error).count("\n") < 3


def test_a_video_is_sampled_from_end_to_end_and_judged_by_agreement(trained, tmp_path):
    with VideoWriter("clip.mp4") as video:
        for frame in range(130):
            video.write(Scene(frame, SIZE).frame()[0] * (frame >= 10))
    samples = choose_samples("clip.mp4", 10, None, tmp_path)
    numbers = [int(file.stem) for file in samples.calibration]
    assert len(numbers) == 10 and 4 < numbers[0] < 10 and numbers[-1] > 55
    assert not set(samples.calibration) & set(samples.guard)
    assert "Agreement with FP32" in int8(trained, calib="clip.mp4", images=10).notes[1]


def test_a_dataset_gives_only_training_images(data, tmp_path):
    samples = choose_samples(data, 200, ("circle", "square", "triangle"), tmp_path)
    assert {file.parent.name for file in (*samples.calibration, *samples.guard)} == {"train"}
    assert choose_samples(data, 200, ("cat", "dog"), tmp_path).labels is None


def test_images_with_no_detections_calibrate_and_say_so(trained, data):
    result = int8(trained, calib=data / "val", export={"options": ["model.test_cfg.score_thr=1.0"]})
    assert "NOT checked" in result.notes[1]


@pytest.mark.parametrize(("count", "cause"), [(0, "no image"), (5, "blank")])
def test_an_empty_or_black_folder_is_an_error(trained, count, cause):
    Path("images").mkdir()
    for number in range(count):
        write_image(f"images/{number}.png", np.zeros((*SIZE, 3), np.uint8))
    with pytest.raises(EdgedetError, match=cause):
        int8(trained, calib="images")
    assert not written()


def test_a_failure_halfway_leaves_nothing(trained, data, monkeypatch):
    def failing(files):
        yield Scene(0, SIZE).frame()[0]
        raise OSError("The disk is gone")

    monkeypatch.setattr(calibrate, "read_all", failing)
    with pytest.raises(OSError, match="gone"):
        int8(trained, calib=data)
    assert not written()


def spoil(monkeypatch, spoilt):
    """Make calibration give the layers that `spoilt` picks a range that rounds all to zero."""

    def calibrate_badly(*arguments, **options):
        recipe = calibrate.calibrate(*arguments, **options)
        recipe.ranges.update({name: 6e4 for name in recipe.ranges if spoilt(name)})
        return recipe

    monkeypatch.setattr(api, "calibrate", calibrate_badly)


def test_the_guard_keeps_just_the_harmful_layers_in_fp16(trained, data, monkeypatch):
    spoil(monkeypatch, lambda name: name == "backbone.net.conv1.0")
    result = int8(trained, calib=data)
    assert read_table(tables()[0]).recipe.fp16_layers == ("backbone.net.conv1.0",)
    assert "kept in FP16: backbone.net.conv1.0." in result.notes[2]


def test_a_collapse_fails_the_export(trained, data, monkeypatch):
    spoil(monkeypatch, bool)
    with pytest.raises(EdgedetError, match=r"(?s)cannot meet --max-drop 2.*--qat"):
        int8(trained, calib=data, images=4)
    assert not written()


def test_qat_learns_scales_that_the_export_uses(trained, data):
    result = train(
        trained[0], data, "qat", init=trained[1], qat=True, options={"train_cfg.max_epochs": 1}
    )
    assert read_checkpoint(result.best).settings["input_size"] == list(SIZE)
    first = read_checkpoint(result.best).ranges
    result = train(trained[0], data, "qat", resume=True, options={"train_cfg.max_epochs": 2})
    ranges = read_checkpoint(result.last).ranges
    assert (
        first.keys() == ranges.keys() and sum(first[k] != ranges[k] for k in first) > len(first) / 2
    )
    notes = export_model(trained[0], result.best, "m.onnx", precision="int8").notes
    assert notes[1].startswith("100.0%")
    scales = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load("m.onnx").graph.initializer}
    assert scales["images.scale.fp16"] == np.float16(
        read_checkpoint(result.best).ranges["backbone.net.conv1.0"] / 127
    )
    with pytest.raises(EdgedetError, match="--init"):
        quick_train(data, "other", qat=True)
