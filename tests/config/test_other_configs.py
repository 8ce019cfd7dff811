"""Configs as users have them: old, inherited from an installed package, or of another detector."""

import re
import sys

import numpy as np
import pytest
import torch

from edgedet.cli.main import main
from edgedet.config import mmengine_files
from edgedet.config.load import load_settings
from edgedet.config.settings import lookup, parse_options, with_options
from edgedet.errors import EdgedetError
from edgedet.media.images import write_image
from edgedet.models.read_model import read_model
from edgedet.train.read_training import read_training

VERSION_2_DATA = {
    "test": {
        "pipeline": [
            {
                "type": "MultiScaleFlipAug",
                "img_scale": (128, 96),
                "transforms": [{"type": "Resize"}],
            }
        ]
    }
}
EARLY_RPN = {"nms_across_levels": False, "nms_pre": 900, "nms_post": 700, "nms_thr": 0.6}


@pytest.fixture
def loaded(tmp_path):
    """Write settings as a config file, and load that."""

    def load(settings):
        file = tmp_path / "mine.py"
        file.write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
        return load_settings(file)

    return load


def preset(name, options=None):
    return with_options(load_settings(f"{name}-nano"), options or {})


def test_an_early_version_2_config_equals_todays(loaded):
    layer = "model.roi_head.bbox_roi_extractor.roi_layer"
    rules = {"nms_pre": 900, "max_per_img": 700, "nms": {"type": "nms", "iou_threshold": 0.6}}
    today = preset(
        "faster-rcnn",
        {
            "model.test_cfg.rpn": rules,
            "model.train_cfg.rpn_proposal": rules,
            "model.test_cfg.rcnn.nms": {"type": "nms", "iou_threshold": 0.4},
            layer: {"type": "RoIAlign", "output_size": 7, "sampling_ratio": 2},
            "model.neck.add_extra_convs": "on_output",
        },
    )
    model = with_options(
        today,
        {
            "model.test_cfg.rpn": {**EARLY_RPN, "max_num": 700},
            "model.train_cfg.rpn_proposal": EARLY_RPN,
            "model.test_cfg.rcnn.nms": {"type": "nms", "iou_thr": 0.4},
            layer: {"type": "RoIAlign", "out_size": 7, "sample_num": 2},
            "model.neck.add_extra_convs": True,
            "model.neck.extra_convs_on_inputs": False,
        },
    )["model"]
    beside = {section: model.pop(section) for section in ("train_cfg", "test_cfg")}
    old = read_model(loaded({"model": model, **beside, "data": VERSION_2_DATA}), training=True)
    new = read_model(today, training=True)
    assert (old.test, old.second, old.neck, old.train) == (
        new.test,
        new.second,
        new.neck,
        new.train,
    )


@pytest.mark.parametrize(
    ("extra", "limit"), [({}, 700), ({"max_num": 300}, 300), ({"max_per_img": 200}, 200)]
)
def test_the_newest_name_for_the_number_of_proposals_counts(loaded, extra, limit):
    settings = loaded(preset("rpn", {"model.test_cfg.rpn": EARLY_RPN | extra}))
    assert read_model(settings).test.max_per_img == limit


@pytest.mark.parametrize("old", ["nms_thr", "max_num"])
def test_an_old_key_that_contradicts_its_new_name_is_refused(loaded, old):
    with pytest.raises(EdgedetError, match=f"older name {old}"):
        loaded(preset("rpn", {f"model.test_cfg.rpn.{old}": 1}))


def test_yolof_without_block_dilations_has_the_original_ones(loaded):
    settings = preset("yolof")
    del settings["model"]["neck"]["block_dilations"]
    assert read_model(loaded(settings)).neck.block_dilations == (2, 4, 6, 8)


def test_a_version_1_config_is_called_that(loaded):
    model = {"type": "RetinaNet", "bbox_head": {"anchor_strides": [8], "num_classes": 81}}
    with pytest.raises(EdgedetError, match=r"MMDetection 1\.x"):
        loaded({"model": model, "data": VERSION_2_DATA})


@pytest.mark.parametrize("suffix", [".py", ".json", ".yaml"])
def test_a_config_saved_on_windows_loads(tmp_path, suffix):
    text = {".py": "a = 1\n", ".json": '{"a": 1}\n', ".yaml": "a: 1\n"}[suffix]
    (tmp_path / f"base{suffix}").write_text(text, "utf-8-sig", newline="\r\n")
    (tmp_path / "mine.py").write_text(f"_base_ = 'base{suffix}'\nb = 'é'\n", "utf-8-sig")
    assert load_settings(tmp_path / "mine.py") == {"a": 1, "b": "é"}


def test_scopes_change_nothing(loaded):
    scoped = {"model._scope_": "mmdet", "model.neck.type": "mmdet.FPN"}
    assert loaded(preset("retinanet", scoped)) == preset("retinanet")


def test_a_base_in_mmdets_package_loads_without_importing_it(stock_configs, tmp_path):
    name = "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"
    (tmp_path / "mine.py").write_text(f"_base_ = 'mmdet::{name}'\n_base_.model.neck.num_outs = 4")
    expected = with_options(load_settings(stock_configs / name), {"model.neck.num_outs": 4})
    assert load_settings(tmp_path / "mine.py") == expected
    assert "mmdet" not in sys.modules
    (tmp_path / "mine.py").write_text("_base_ = ['mmdet::faster_rcnn/none.py']")
    with pytest.raises(EdgedetError, match=r"none\.py.*does not exist"):
        load_settings(tmp_path / "mine.py")


def test_a_base_in_a_missing_package_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(mmengine_files, "find_spec", lambda name: None)
    (tmp_path / "mine.py").write_text("_base_ = 'mmdet::atss/atss_r50_fpn_1x_coco.py'")
    with pytest.raises(EdgedetError, match="pip install --no-deps mmdet"):
        load_settings(tmp_path / "mine.py")


def test_a_config_in_the_pure_python_style_is_called_that(tmp_path):
    text = "from mmengine.config import read_base\nwith read_base():\n    from .base import *\n"
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(EdgedetError, match="pure Python style"):
        load_settings(tmp_path / "mine.py")


@pytest.mark.parametrize("read", [read_model, read_training])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("yolox/yolox_s_8xb8-300e_coco.py", "model.type cannot be 'YOLOX'"),
        ("rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py", "type cannot be 'RTMDetInsSepBNHead'"),
        ("mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py", "model.type cannot be 'MaskRCNN'"),
        ("swin/retinanet_swin-t-p4-w7_fpn_1x_coco.py", "type cannot be 'SwinTransformer'"),
    ],
)
def test_the_first_error_names_the_unsupported_model(stock_configs, loaded, read, name, cause):
    settings = load_settings(stock_configs / name)
    # MMDetection sorts the keys of the copy that it writes into a run's folder.
    settings["model"] = dict(sorted(settings["model"].items()))
    with pytest.raises(EdgedetError, match=cause):
        read(loaded(settings))


def test_a_version_2_config_of_another_detector_is_not_blamed_for_its_pipeline(loaded):
    with pytest.raises(EdgedetError, match="'CornerNet'"):
        loaded({"model": {"type": "CornerNet"}, "data": {"test": {"pipeline": [{"type": "x"}]}}})


class DetectionModel:
    pass


@pytest.mark.parametrize("module", ["ultralytics.nn.tasks", "models.yolo", None])
def test_a_yolo_checkpoint_is_called_that(tmp_path, monkeypatch, capsys, module):
    content = {"model.0.conv.weight": torch.zeros(1)}
    if module:
        monkeypatch.setattr(DetectionModel, "__module__", module)
        for name in (module, module.partition(".")[0]):
            monkeypatch.setitem(sys.modules, name, sys.modules[__name__])
        content = {"model": DetectionModel()}
    monkeypatch.chdir(tmp_path)
    torch.save(content, "best.pt")
    write_image("a.png", np.zeros((8, 8, 3), np.uint8))
    for command in (
        "info best.pt",
        "infer best.pt a.png",
        "export best.pt -o m.onnx",
        "export retinanet-nano best.pt -o m.onnx",
        "build best.pt",
    ):
        assert main(command.split()) == 1
        assert "best.pt is a YOLO checkpoint" in capsys.readouterr().err, command


def test_a_yolo_config_is_called_that(tmp_path):
    (tmp_path / "n.yaml").write_text("nc: 80\nbackbone: [[-1, 1, Conv]]\nhead: [[-1, 1, Detect]]")
    with pytest.raises(EdgedetError, match="YOLO config"):
        load_settings(tmp_path / "n.yaml")


def advised_options(settings):
    with pytest.raises(EdgedetError) as caught:
        read_training(settings)
    return parse_options(re.findall(r"\S+=\S+", str(caught.value)))


@pytest.mark.parametrize("wrapper", [None, "RepeatDataset", "MultiImageMixDataset"])
def test_the_advised_option_leaves_out_all_that_is_unsupported(wrapper):
    settings = preset("retinanet", {"custom_hooks": [{"type": "MyHook"}, {"type": "EMAHook"}]})
    expected = read_training(with_options(settings, {"custom_hooks": [{"type": "EMAHook"}]}))
    loader = settings["train_dataloader"]
    steps = loader["dataset"]["pipeline"]
    steps[1:1] = [{"type": "Albu", "transforms": []}, {"type": "Mosaic"}]
    if wrapper:
        loader["dataset"] = {"type": wrapper, "dataset": loader["dataset"]}
    if wrapper == "MultiImageMixDataset":
        loader["dataset"]["pipeline"], steps[2:] = steps[2:], []
    options = advised_options(settings)
    assert len(options) == 3 and read_training(with_options(settings, options)) == expected


def test_leaving_out_the_only_resize_is_refused_with_its_replacement():
    settings = preset("retinanet", {"train_dataloader.dataset.pipeline.0": {"type": "AutoAugment"}})
    for _ in range(2):
        settings = with_options(settings, advised_options(settings))
    resize = read_training(settings).loading.pipeline[0]
    assert (resize.type, list(resize.scale[::-1])) == ("Resize", lookup(settings, "input_size"))
