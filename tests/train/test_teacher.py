"""`retinanet-small`'s recipe: a teacher's patches, Muon, and whole inputs at the end."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.training import SIZE, log_rows, quick_train
from torch import nn

from edgedet.config.load import load_settings
from edgedet.config.pipeline import RandomFlip, ScaleCrop
from edgedet.config.training import Teacher
from edgedet.data.augment import Augmenter, Example
from edgedet.data.patches import PatchGrid, take_patches, with_patches
from edgedet.data.read import load_split
from edgedet.errors import EdgedetError
from edgedet.export.api import export_model
from edgedet.models.read_model import read_model
from edgedet.models.weights_file import read_checkpoint
from edgedet.spec import Preprocess
from edgedet.train import teacher
from edgedet.train.learner import Learner
from edgedet.train.teacher import Imitation, Lesson, make_lesson

# timm's smallest transformer, which needs no download.
TINY_TEACHER = {"model_name": "test_vit", "pretrained": False}
OPTIONS = {"teacher": TINY_TEACHER, "train_dataloader.dataset.pipeline.0.size": [64, 64]}


def numbered_image(first):
    """Each patch has its own number as its colour."""
    numbers = np.arange(first, first + 12, dtype=np.uint8).reshape(3, 4)
    image = numbers.repeat(40, 0).repeat(30, 1)[..., None].repeat(3, 2)
    plain = Example(image, np.float32([[10, 10, 90, 90]]), np.array([2]), np.array([False]))
    return with_patches(plain, PatchGrid(first=first, shape=(3, 4)))


@pytest.mark.parametrize("seed", range(20))
def test_patches_follow_their_pixels_and_never_become_boxes(seed):
    steps = [
        ScaleCrop(type="ScaleCrop", size=(128, 96), mosaic=0.5),
        RandomFlip(type="RandomFlip", prob=0.5),
    ]
    preprocess = Preprocess(size=(120, 120), canvas=(120, 120), mean=(255, 255, 255))
    augment = Augmenter(steps, preprocess, lambda rng: numbered_image(100))
    example, patches = take_patches(augment(numbered_image(0), np.random.default_rng(seed)), seed)
    assert set(example.labels) <= {2}
    x, y, numbers = patches[patches[:, 2] >= 0].astype(int).T
    # A sliver at an edge is blended with its neighbour.
    assert len(numbers) >= 4 and (example.image[y, x, 0] == numbers).mean() > 0.75


def test_the_run_ends_on_whole_inputs_of_a_bounded_size():
    crop = ScaleCrop(type="ScaleCrop", size=(64, 32), whole=0.1)
    assert crop.size_at(0.11, (96, 160)) == (64, 32)
    assert crop.size_at(0.1, (96, 160)) == (160, 96)
    assert crop.size_at(0.1, (480, 4000)) == (640, 480)
    assert replace(crop, whole=0.0).size_at(1e-9, (96, 160)) == (64, 32)


def test_the_guess_is_read_where_the_patch_is():
    features = torch.eye(8).half()
    lesson = Lesson(features=features, grids={})
    imitation = Imitation(Teacher(**TINY_TEACHER), lesson, [8], torch.device("cpu"))
    imitation.guess = nn.Identity()
    maps, canvas = [features.float().reshape(1, 8, 2, 4)], torch.zeros(1, 3, 32, 64)
    rows = [[8 + 16 * (n % 4), 8 + 16 * (n // 4), n] for n in range(8)] + [[-1, -1, -1]]
    patches = torch.tensor([rows], dtype=torch.float32)
    assert imitation(maps, patches, canvas) == pytest.approx(0, abs=1e-6)
    patches[0, :4, 2] += 4
    assert imitation(maps, patches, canvas) == pytest.approx(0.5)


def test_a_lesson_is_bounded_and_numbers_every_patch_once(scenes, monkeypatch):
    monkeypatch.setattr(teacher, "_MOST_IMAGES", 5)
    monkeypatch.setattr(teacher, "_LONGEST_SIDE", 80)
    config = read_model(load_settings("retinanet-small"))
    split = load_split(scenes, "train")
    lesson = make_lesson(Teacher(**TINY_TEACHER), split, config, torch.device("cpu"), None)
    grids = sorted(lesson.grids.values(), key=lambda grid: grid.first)
    assert [(grid.first, grid.shape) for grid in grids] == [(20 * n, (4, 5)) for n in range(5)]
    torch.testing.assert_close(lesson.features.norm(dim=1), torch.ones(100).half())


@pytest.mark.parametrize("name", ["resnet18", "hf-hub:someone/test_vit", "no_such_model"])
def test_a_teacher_that_cannot_teach_is_named(scenes, tmp_path, name):
    with pytest.raises(EdgedetError, match=r"Check teacher\.model_name"):
        quick_train(scenes, tmp_path, "retinanet-small", {"teacher.model_name": name})


def test_a_run_learns_from_the_teacher_resumes_exactly_and_stores_none_of_it(
    scenes, tmp_path, monkeypatch
):
    options = {**OPTIONS, "train_cfg.max_epochs": 5, "param_scheduler": []}  # No warm-up.
    sizes, step = [], Learner.step

    def watched(self, batch, number):
        sizes.append(tuple(batch.pixels.shape[1:3]))
        if len(sizes) == 30:  # In the second run.
            raise KeyboardInterrupt
        return step(self, batch, number)

    monkeypatch.setattr(Learner, "step", watched)
    whole = quick_train(scenes, tmp_path / "whole", "retinanet-small", options)
    assert sizes == [(64, 64)] * 18 + [SIZE] * 2
    losses = [row["loss_teacher"] for row in log_rows(tmp_path / "whole") if "loss" in row]
    assert losses[-1] < 0.9 * losses[0]

    with pytest.raises(KeyboardInterrupt):
        quick_train(scenes, tmp_path / "cut", "retinanet-small", options)
    resumed = quick_train(scenes, tmp_path / "cut", "retinanet-small", options, resume=True)
    weights = read_checkpoint(whole.last).weights
    torch.testing.assert_close(read_checkpoint(resumed.last).weights, weights, atol=0, rtol=0)
    assert {name.partition(".")[0] for name in weights} == {"backbone", "neck", "bbox_head"}
    export_model(whole.best, None, tmp_path / "model.onnx")
