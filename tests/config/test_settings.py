import random

import pytest

from edgedet.config.load import load_settings
from edgedet.config.presets import PRESETS
from edgedet.config.settings import parse_options, with_options
from edgedet.errors import EdgedetError
from edgedet.models.read_model import read_model
from edgedet.train.read_training import read_training


def changed(*words, preset="retinanet-nano"):
    return with_options(load_settings(preset), parse_options(words))


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_can_train(preset):
    settings = load_settings(preset)
    assert read_model(settings, training=True).input.fixed
    assert read_training(settings).loop.length > 0


def test_an_option_may_give_whole_sections():
    words = ["a={'b': [1, 2], 'c': None}", "steps=[{'type':'RandomFlip','prob':0.5}]"]
    steps = [{"type": "RandomFlip", "prob": 0.5}]
    assert parse_options(words) == {"a": {"b": [1, 2], "c": None}, "steps": steps}


@pytest.mark.parametrize("word", ["a=x[1,2]", "a={b:1}", "a=[{'b':1}", "a={[1]:2}", "a"])
def test_an_option_that_cannot_be_read_is_named(word):
    with pytest.raises(EdgedetError, match="Cannot read the option"):
        parse_options([word])


def test_options_parse_as_in_mmdetection():
    settings = changed(
        "model.test_cfg.score_thr=0.2",
        "model.test_cfg.nms.iou_threshold=0.5",
        "input_size=[96,128]",
        "train_dataloader.dataset.pipeline.1.prob=1",
    )
    config = read_model(settings)
    assert (config.test.score_thr, config.test.nms.iou_threshold) == (0.2, 0.5)
    assert config.input.size == (96, 128)
    assert read_training(settings).loading.pipeline[1].prob == 1


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("model.test_cfg.nms.type=soft_nms", "soft_nms"),
        ("model.test_cfg.score_treshold=0.2", "score_treshold"),
        ("modle.test_cfg.score_thr=0.2", "modle"),
        ("model.test_cfg.score_thr=20", "score_thr"),
        ("model.test_cfg.max_per_img=100001", "max_per_img"),
        ("model.neck.type=PAFPN", "PAFPN"),
        ("model.bbox_head.loss_cls.use_sigmoid=False", "use_sigmoid"),
        ("train_dataloader.dataset.pipeline.9.prob=1", "pipeline.9"),
        ("score_thr", "a.b=1"),
    ],
)
def test_a_bad_option_is_refused_by_name(word, cause):
    with pytest.raises(EdgedetError, match=cause):
        read_model(changed(word))


def test_a_base_chain_is_followed(tmp_path):
    settings = load_settings("retinanet-nano")
    (tmp_path / "base.py").write_text("".join(f"{k} = {v!r}\n" for k, v in settings.items()))
    (tmp_path / "mine.py").write_text(
        "_base_ = './base.py'\nmodel = dict(bbox_head=dict(num_classes=7))"
    )
    assert read_model(load_settings(tmp_path / "mine.py")).num_classes == 7
    (tmp_path / "base.py").unlink()
    with pytest.raises(EdgedetError, match="_base_"):
        load_settings(tmp_path / "mine.py")


def test_a_version_2_config_gives_its_preprocessing(tmp_path):
    model = load_settings("retinanet-nano")["model"]
    del model["data_preprocessor"]
    steps = [
        {"type": "Resize", "keep_ratio": True},
        {"type": "RandomFlip"},
        {"type": "Normalize", "mean": [1, 2, 3], "std": [4, 5, 6], "to_rgb": False},
        {"type": "Pad", "size_divisor": 32},
    ]
    wrapper = {"type": "MultiScaleFlipAug", "img_scale": (1333, 800), "transforms": steps}
    data = {"test": {"type": "CocoDataset", "pipeline": [{"type": "LoadImageFromFile"}, wrapper]}}
    (tmp_path / "old.py").write_text(f"model = {model!r}\ndata = {data!r}")
    preprocess = read_model(load_settings(tmp_path / "old.py")).preprocess()
    assert (preprocess.size, preprocess.canvas) == ((800, 1333), (800, 1344))
    assert (preprocess.mean, preprocess.std, preprocess.rgb) == ((1, 2, 3), (4, 5, 6), False)


def dotted_keys(node, prefix=()):
    children = (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    )
    for key, child in children:
        yield ".".join((*prefix, str(key)))
        yield from dotted_keys(child, (*prefix, str(key)))


@pytest.mark.parametrize("preset", ["retinanet-nano", "cascade-rcnn-nano"])
def test_any_value_anywhere_gives_a_config_or_a_short_error(preset):
    rng, settings, refused = random.Random(0), load_settings(preset), 0
    for key in dotted_keys(settings):
        value = rng.choice([None, -1, 0, 2.5, "x", [], [1], {}, {"type": "x"}, True])
        try:
            mutated = with_options(settings, {key: value})
            read_model(mutated, training=True)
            read_training(mutated)
        except EdgedetError as error:
            refused += 1
            assert str(error).count("\n") < 3
    assert refused > 50
