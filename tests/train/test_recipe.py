from dataclasses import replace

import numpy as np
import pytest
import torch
from mmengine.optim.scheduler.param_scheduler import PARAM_SCHEDULERS
from support.models import TINY

from edgedet.config.load import load_settings
from edgedet.config.pipeline import Transform
from edgedet.config.presets import PRESETS
from edgedet.config.settings import lookup, typed, with_options
from edgedet.config.training import Scheduler
from edgedet.data.augment import Augmenter, Example
from edgedet.data.loader import BatchMaker, DataOrder, collate, load_batches
from edgedet.data.read import load_split
from edgedet.errors import EdgedetError
from edgedet.models.anchors import anchor_grid
from edgedet.models.detector import Model
from edgedet.models.read_model import read_model
from edgedet.spec import Preprocess
from edgedet.train.fit import describe_anchor_fit, fit_preset
from edgedet.train.read_training import read_training
from edgedet.train.schedule import Schedule

WARM_UP = {"type": "LinearLR", "start_factor": 0.001, "by_epoch": False, "end": 25}


@pytest.mark.parametrize(
    "sections",
    [
        [WARM_UP, {"type": "MultiStepLR", "end": 12, "milestones": [8, 11]}],
        [{"type": "ConstantLR", "factor": 0.25, "by_epoch": False, "end": 30}],
        [WARM_UP, {"type": "MultiStepLR", "begin": 3, "end": 12, "milestones": [2], "gamma": 0.5}],
        [
            WARM_UP,
            {
                "type": "CosineAnnealingLR",
                "begin": 6,
                "end": 12,
                "T_max": 6,
                "eta_min": 0.001,
                "convert_to_iter_based": True,
            },
        ],
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call")
def test_schedules_equal_mmengine(sections):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.02)
    theirs = [
        PARAM_SCHEDULERS.build(s, default_args={"optimizer": optimizer, "epoch_length": 10})
        for s in sections
    ]
    ours = Schedule(typed(tuple[Scheduler, ...], sections, "schedule"), 10, 120)
    for step in range(120):
        assert ours.rate(0.02, step) == pytest.approx(optimizer.param_groups[0]["lr"])
        for scheduler in theirs:
            if not scheduler.by_epoch or step % 10 == 9:
                scheduler.step()


def white_box(rng):
    height, width = rng.integers(60, 200, 2)
    x, y, w, h = rng.integers(0, width - 40), rng.integers(0, height - 40), *rng.integers(16, 40, 2)
    image = np.zeros((height, width, 3), np.uint8)
    image[y : y + h, x : x + w] = 255
    image.flags.writeable = False
    return Example(image, np.float32([[x, y, x + w, y + h]]), np.int64([0]), np.array([False]))


@pytest.mark.parametrize(
    "step",
    [
        {"type": "ScaleCrop", "size": [96, 128], "mosaic": 0.5},
        {"type": "Resize", "scale": [133, 80], "keep_ratio": True},
        {"type": "RandomResize", "scale": [[133, 64], [133, 100]]},
        {"type": "RandomResize", "scale": [100, 100], "ratio_range": [0.8, 2], "keep_ratio": True},
        {"type": "RandomChoiceResize", "scales": [[90, 70], [200, 200]]},
        {"type": "RandomFlip", "prob": 1},
        {"type": "RandomFlip", "prob": 1, "direction": "vertical"},
        {"type": "RandomCrop", "crop_size": [50, 70], "allow_negative_crop": True},
        {"type": "RandomCrop", "crop_size": [0.5, 0.8], "crop_type": "relative_range"},
        {"type": "RandomShift", "prob": 1},
        {"type": "Pad", "size_divisor": 32},
        {"type": "ColorJitter", "brightness": 0.2, "contrast": 0.2, "saturation": 0.5, "hue": 0.1},
    ],
    ids=lambda step: step["type"],
)
def test_boxes_follow_their_pixels(step):
    preprocess = Preprocess(size=(160, 160), canvas=(160, 160), mean=(0, 0, 0))
    augment, seen = Augmenter([typed(Transform, step, "step")], preprocess, white_box), 0
    for rng in map(np.random.default_rng, range(30)):
        result = augment(white_box(rng), rng)
        if result is None:
            continue
        bright, covered = result.image[..., 1] > 128, np.zeros(result.image.shape[:2], bool)
        for x1, y1, x2, y2 in result.boxes.round().astype(int):
            assert bright[y1 + 1 : max(y2 - 1, 0), x1 + 1 : max(x2 - 1, 0)].all()
            covered[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = True
            seen += 1
        assert (bright & ~covered).sum() <= 40  # A shift drops a sliver of one pixel.
    assert seen > 10


@pytest.fixture
def loading():
    return read_training(load_settings("retinanet-nano")).loading


def test_an_epoch_holds_every_image_and_processes_share_it(scenes, loading):
    order = DataOrder(load_split(scenes, "train"), replace(loading, balance=0), 4, seed=0)
    whole = list(order.shares(range(8), 0, 1))
    assert list(order.shares(range(5, 8), 0, 1)) == whole[5:]
    steps = [share.images for share in whole]
    assert steps[:4] != steps[4:]
    assert sorted(index for step in steps[4:] for index, _ in step) == list(range(16))
    shares = zip(*(order.shares(range(8), rank, 3) for rank in range(3)), strict=True)
    assert [sorted(a.images + b.images + c.images) for a, b, c in shares] == list(
        map(sorted, steps)
    )


def test_images_of_rare_classes_are_drawn_more(scenes, loading):
    split = load_split(scenes, "train")
    split = replace(split, labels=(split.box_images == 5).astype(np.int64))
    order = DataOrder(split, replace(loading, balance=0.5), 4, seed=0)
    counts = np.bincount(
        [index for step in order.shares(range(200), 0, 1) for index, _ in step.images]
    )
    assert counts[5] / np.median(counts) == pytest.approx(15**0.5, rel=0.1)


def test_workers_give_the_same_batches_and_plain_errors(scenes, loading):
    split, config = load_split(scenes, "train"), read_model(load_settings("retinanet-nano"))
    order = DataOrder(split, loading, 2, seed=0)

    def batches(split, workers):
        maker = BatchMaker(split, order, loading, config)
        return list(load_batches(maker, order.shares(range(3), 0, 1), workers=workers, pin=False))

    for alone, shared in zip(batches(split, 0), batches(split, 2), strict=True):
        assert alone.pixels.equal(shared.pixels) and alone.targets.boxes.equal(shared.targets.boxes)
    with pytest.raises(EdgedetError, match=r"^\S+\.jpg is 128x96"):
        batches(replace(split, sizes=split.sizes + 9), 1)


def test_anchors_are_fitted_only_when_they_miss(scenes):
    split, preset = load_split(scenes, "train"), load_settings("faster-rcnn-nano")
    key, options = "model.rpn_head.anchor_generator", {"input_size": [384, 512]}
    assert lookup(fit_preset(preset, split, options, trained=False), key) == lookup(preset, key)
    poles = replace(split, boxes=np.tile(np.float32([40, 4, 46, 84]), (len(split.boxes), 1)))
    assert min(lookup(fit_preset(preset, poles, options, trained=False), key)["ratios"]) > 8
    assert lookup(fit_preset(preset, poles, options, trained=True), key) == lookup(preset, key)


def test_a_preset_is_fitted_to_the_data_unless_an_option_says_otherwise(scenes):
    split, preset = load_split(scenes, "train"), load_settings("retinanet-nano")
    fitted = fit_preset(preset, split, {"train_dataloader.batch_size": 2}, trained=False)
    config = read_training(fitted)
    assert fitted["input_size"] == [128, 160] and config.loop.length == 1000 // 8
    assert config.optim.paramwise_cfg.custom_keys["backbone"].lr_mult == 0.1
    fitted = fit_preset(preset, split, {"input_size": [64, 96]}, trained=False)
    assert read_training(fitted).loading.pipeline[0].size == (96, 64)


def test_boxes_that_no_anchor_can_match_are_counted(scenes):
    split = load_split(scenes, "train")
    split.boxes[:3] = [10, 10, 11, 11]
    config = read_model(load_settings("faster-rcnn-nano"), training=True)
    assert describe_anchor_fit(config, split).startswith(
        f"3 of the {len(split.boxes)} training boxes fit no anchor"
    )


@pytest.mark.parametrize("preset", [name for name in PRESETS if "nano" in name])
def test_a_crowd_is_not_learned_as_background(preset):
    model = Model(read_model(with_options(load_settings(preset), TINY), training=True)).eval()
    crowd = Example(
        np.zeros((128, 256, 3), np.uint8),
        np.float32([[0, 0, 128, 128]]),
        np.int64([0]),
        np.array([True]),
    )
    targets, images = collate([crowd], model.config, (0,))[1], torch.zeros(1, 3, 128, 256)
    outputs, maps = model(images)
    grid = anchor_grid(model.levels(images, maps), images.device)
    used = model.head.loss.match(outputs, grid, targets).used[0]
    inside = (grid.boxes >= 0).all(1) & (grid.boxes <= 128).all(1)
    assert inside.any() and used.any() and not used[inside].any()
