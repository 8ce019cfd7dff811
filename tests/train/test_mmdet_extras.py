"""Early stopping and PhotoMetricDistortion, which many users add to a stock config."""

import colorsys
from types import SimpleNamespace

import numpy as np
import pytest
from support.training import log_rows, quick_train

from edgedet.config.load import load_settings
from edgedet.config.mmengine_files import import_mmengine
from edgedet.config.pipeline import PhotoMetricDistortion
from edgedet.config.settings import with_options
from edgedet.config.training import EarlyStopping
from edgedet.data.augment import Augmenter, Example
from edgedet.errors import EdgedetError
from edgedet.train.early_stop import reason_to_stop
from edgedet.train.read_training import read_training


def test_a_run_stops_where_mmengines_hook_would():
    import_mmengine()
    from mmengine.hooks import EarlyStoppingHook

    rng, ends = np.random.default_rng(0), set()
    for _ in range(200):
        settings = {
            "monitor": "coco/bbox_mAP_50",
            "rule": [None, "greater", "less"][rng.integers(3)],
            "min_delta": [0, 0.05, 0.1][rng.integers(3)],
            "patience": int(rng.integers(6)),
            "stopping_threshold": [None, None, 0.15, 0.85][rng.integers(4)],
        }
        hook, ours, summaries = EarlyStoppingHook(**settings), EarlyStopping(**settings), []
        runner = SimpleNamespace(
            train_loop=SimpleNamespace(stop_training=False), logger=SimpleNamespace(info=str)
        )
        while not runner.train_loop.stop_training:
            summaries.append({"AP50": round(rng.random(), 1)})
            hook.after_val_epoch(runner, {"coco/bbox_mAP_50": summaries[-1]["AP50"]})
            assert bool(reason_to_stop(ours, summaries)) == runner.train_loop.stop_training
        ends.add(len(summaries))
    assert len(ends) > 8


@pytest.mark.parametrize("monitor", ["loss", "coco/segm_mAP", "coco/AR@1000"])
def test_a_score_that_is_never_measured_is_refused(monitor):
    hooks = {"custom_hooks": [{"type": "EarlyStoppingHook", "monitor": monitor}]}
    with pytest.raises(EdgedetError, match=monitor.removeprefix("coco/")):
        read_training(with_options(load_settings("retinanet-nano"), hooks))


def test_training_stops_early_and_counts_across_a_resume(scenes, tmp_path):
    hook = {"type": "EarlyStoppingHook", "monitor": "coco/bbox_mAP", "patience": 2, "min_delta": 1}
    options = {
        "custom_hooks": [hook],
        "train_cfg.val_interval": 1,
        "train_cfg.val_begin": 1,
        "train_dataloader.dataset.pipeline.1": {"type": "PhotoMetricDistortion"},
    }
    for epochs, validations in ((2, 2), (9, 3), (9, 3)):
        options["train_cfg.max_epochs"] = epochs
        result = quick_train(scenes, tmp_path, options=options, resume=True)
        assert sum("bbox_mAP" in row for row in log_rows(tmp_path)) == validations
    assert result.best.exists() and "AP" in result.metrics


def distorted(**limits):
    """Return what one colour becomes, 400 times, when only `limits` allow a change."""
    still = {"brightness_delta": 0, "hue_delta": 0}
    still |= {"contrast_range": (1, 1), "saturation_range": (1, 1)}
    step = PhotoMetricDistortion(type="PhotoMetricDistortion", **still | limits)
    image = np.full((2, 2, 3), (80, 120, 160), np.uint8)
    image.flags.writeable = False
    example = Example(image, np.float32([[0, 0, 1, 1]]), np.int64([0]), np.zeros(1, bool))
    augment, rng = Augmenter([step], None, None), np.random.default_rng(0)
    return np.array([augment(example, rng).image[0, 0] for _ in range(400)], float)


@pytest.mark.parametrize(
    ("limits", "measure", "ends"),
    [
        ({"brightness_delta": 32}, lambda hue, saturation, value: value, (128, 192)),
        ({"contrast_range": (0.5, 2)}, lambda hue, saturation, value: value, (80, 255)),
        ({"saturation_range": (0.5, 1.5)}, lambda hue, saturation, value: saturation, (0.25, 0.75)),
        ({"hue_delta": 18}, lambda hue, saturation, value: hue * 360, (12, 48)),
    ],
)
def test_each_distortion_spans_its_range_on_half_of_the_images(limits, measure, ends):
    colours = np.sort(distorted(**limits))  # This undoes the shuffle of the channels.
    values = [measure(*colorsys.rgb_to_hsv(*colour[::-1])) for colour in colours]
    assert (min(values), max(values)) == pytest.approx(ends, abs=0.04 * (ends[1] - ends[0]))
    assert 0.42 < (colours == (80, 120, 160)).all(1).mean() < 0.58


def test_the_channels_are_shuffled_in_every_order():
    assert len(np.unique(distorted(), axis=0)) == 6
