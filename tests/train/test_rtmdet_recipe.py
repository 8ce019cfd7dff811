"""RTMDet's own recipe: its mixing transforms, pipeline switch, averaging and validations."""

import cv2
import numpy as np
import pytest
import torch
from support.training import log_rows

from edgedet.config.load import load_settings
from edgedet.config.pipeline import Transform
from edgedet.config.settings import typed, with_options
from edgedet.data.augment import Augmenter, Example
from edgedet.data.loader import BatchMaker, DataOrder
from edgedet.data.read import load_dataset
from edgedet.data.scenes import write_dataset
from edgedet.errors import EdgedetError
from edgedet.models.read_model import read_model
from edgedet.train.api import train
from edgedet.train.read_training import read_training
from edgedet.train.schedule import Schedule

# Options that make the stock config's model quick to run.
NARROW = {
    "model.backbone.widen_factor": 0.125,
    "model.backbone.init_cfg": None,
    "model.neck.in_channels": None,
    "model.neck.out_channels": 32,
    "model.bbox_head.in_channels": None,
    "model.bbox_head.feat_channels": 32,
}


def small_recipe(side):
    """Options that scale the stock config's three pipelines from 640 pixels down to `side`."""
    first, later = "train_dataloader.dataset.pipeline", "custom_hooks.1.switch_pipeline"
    test = "test_dataloader.dataset.pipeline"
    keys = [f"{first}.{key}" for key in ("2.img_scale", "4.crop_size", "7.size", "8.img_scale")]
    keys += [f"{later}.{key}" for key in ("2.scale", "3.crop_size", "6.size")]
    keys += [f"{test}.1.scale", f"{test}.2.size"]
    return {**{key: [side, side] for key in keys}, f"{first}.3.scale": [2 * side, 2 * side]}


@pytest.fixture(scope="module")
def config(stock_configs):
    return stock_configs / "rtmdet/rtmdet_tiny_8xb32-300e_coco.py"


@pytest.fixture(scope="module")
def settings(config):
    return load_settings(config)


def augmenter(draw, *steps):
    return Augmenter([typed(Transform, step, "step") for step in steps], None, draw)


def one_box(rng, label=0):
    """A black image of any shape, with a box that is bright in the channel `label`."""
    height, width = rng.integers(40, 90, 2)
    x, y = rng.integers(0, 20, 2)
    image = np.zeros((height, width, 3), np.uint8)
    image[y : y + 20, x : x + 15, label] = 255
    return Example(
        image, np.float32([[x, y, x + 15, y + 20]]), np.int64([label]), np.zeros(1, bool)
    )


@pytest.mark.parametrize(
    ("step", "most"),
    [
        ({"type": "CachedMosaic", "img_scale": [96, 64]}, 4),
        ({"type": "CachedMixUp", "img_scale": [96, 64]}, 2),
    ],
)
def test_boxes_follow_the_pixels_of_mixed_images(step, most):
    augment, counts = augmenter(lambda rng: one_box(rng, 1), {**step, "pad_val": 0}), []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        result = augment(one_box(rng), rng)
        painted = np.zeros(result.image.shape, np.uint8)
        for box, label in zip(result.boxes.round().astype(int), result.labels, strict=True):
            painted[box[1] : box[3], box[0] : box[2], label] = 1
        wrong = (painted != (result.image > 60)).astype(np.uint8)
        # Resizing blurs the edges, so only a patch of wrong pixels counts.
        assert not cv2.erode(wrong, np.ones((3, 3)), borderValue=0).any()
        counts.append(len(result.boxes))
    assert max(counts) == most


def test_mix_up_averages_with_an_image_that_took_the_same_steps():
    def plain(level, boxes):
        rows = np.float32([[1, 1, 5, 5]] * boxes).reshape(-1, 4)
        image = np.full((8, 8, 3), level, np.uint8)
        return Example(image, rows, np.zeros(boxes, np.int64), np.zeros(boxes, bool))

    others = iter([plain(0, boxes=0), plain(200, boxes=1)])  # One with no box is passed over.
    pad = {"type": "Pad", "size": [16, 16], "pad_val": 30}
    mix = {"type": "CachedMixUp", "img_scale": [16, 16], "ratio_range": [1, 1], "flip_ratio": 1}
    augment = augmenter(lambda rng: next(others), pad, mix)
    result = augment(plain(100, boxes=1), np.random.default_rng(0))
    assert (result.image[0, 0, 0], result.image[15, 15, 0]) == (150, 30)
    assert result.boxes.tolist() == [[1, 1, 5, 5]] * 2


def test_each_hsv_channel_shifts_within_its_limit_in_half_of_the_images():
    start = np.uint8([[[1, 160, 200]]])
    image = cv2.cvtColor(start, cv2.COLOR_HSV2BGR)
    example = Example(image, np.zeros((0, 4), np.float32), np.int64([]), np.zeros(0, bool))
    augment, rng = augmenter(None, {"type": "YOLOXHSVRandomAug"}), np.random.default_rng(0)
    results = np.concatenate([augment(example, rng).image for _ in range(400)])
    shifts = (cv2.cvtColor(results, cv2.COLOR_BGR2HSV)[:, 0] - start[0].astype(int) + 90) % 180 - 90
    assert shifts.max(0) == pytest.approx([4, 29, 29], abs=1)
    assert shifts.min(0) == pytest.approx([-4, -29, -29], abs=1)
    assert (shifts[:, 2] == 0).mean() == pytest.approx(0.5, abs=0.08)


def test_the_stock_schedule(settings):
    recipe = read_training(settings)
    schedule = Schedule(recipe.schedulers, steps_per_epoch=100, steps=30_000)
    rates = [schedule.rate(0.004, step) for step in (0, 999, 14_999, 22_500, 29_999)]
    assert rates == pytest.approx([4e-8, 0.004, 0.004, 0.0021, 0.0002], rel=1e-3)
    validated = [done for done in range(1, 301) if recipe.loop.validates_after(done)]
    assert validated == [*range(10, 280, 10), *range(280, 301)]
    momenta = [recipe.ema.momentum_at(step) for step in (0, 1999, 10**6)]
    assert momenta == pytest.approx([1, 0.0002 + 0.9998 / np.e, 0.0002])
    before, after = ({step.type for step in recipe.loading.pipeline_in(e)} for e in (279, 280))
    assert before - after == {"CachedMosaic", "CachedMixUp"}


def test_an_unsupported_step_of_the_later_pipeline_is_named(settings):
    key = "custom_hooks.1.switch_pipeline.4"
    with pytest.raises(EdgedetError, match=f"{key}=None"):
        read_training(with_options(settings, {key: {"type": "Albu"}}))


def test_a_steps_data_depends_on_no_earlier_step_and_switches_by_epoch(settings, scenes):
    options = {**small_recipe(64), "custom_hooks.1.switch_epoch": 1}
    settings, split = with_options(settings, options), load_dataset(scenes).train
    loading = read_training(settings).loading
    order = DataOrder(split, loading, 2, seed=0)

    def batches(steps):
        maker = BatchMaker(split, order, loading, read_model(settings))
        return [maker[share] for share in order.shares(steps, 0, 1)]

    whole, epoch = batches(range(10)), order.steps_per_epoch
    for late, same in zip(batches(range(5, 10)), whole[5:], strict=True):
        assert torch.equal(late.pixels, same.pixels)
        assert torch.equal(late.targets.boxes, same.targets.boxes)
    assert min(len(batch.files) for batch in whole[:epoch]) > 3
    assert max(len(batch.files) for batch in whole[epoch:]) <= 3


@pytest.mark.exhaustive
def test_it_learns_generated_scenes(config, tmp_path):
    data = write_dataset(tmp_path / "data", train=96, val=24, size=(96, 128))
    options = {
        **NARROW,
        **small_recipe(128),
        "train_dataloader.batch_size": 8,
        "train_cfg.max_epochs": 30,
        "param_scheduler.0.end": 20,
        "param_scheduler.1.begin": 15,
        "param_scheduler.1.end": 30,
        "param_scheduler.1.T_max": 15,
        "custom_hooks.0.gamma": 100,
        "custom_hooks.1.switch_epoch": 20,
    }
    result = train(config, data, tmp_path / "run", options=options, device="cpu")
    assert result.metrics["AP50"] > 0.2, log_rows(tmp_path / "run")[-1]
