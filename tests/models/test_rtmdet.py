"""RTMDet's checkpoints, presets and exports. `test_mmdet_reference.py` checks its numbers."""

import hashlib
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import yaml
from mmdet_reference import weights
from torch.nn import functional as F

from edgedet.config.load import load_settings, published_weights_url
from edgedet.config.parts import Activation, Norm
from edgedet.config.presets import PRESETS
from edgedet.config.settings import with_options
from edgedet.detector import Detector
from edgedet.errors import EdgedetError
from edgedet.export.api import export_model, fuse_checkpoint
from edgedet.media.images import read_image
from edgedet.models.checkpoint import load_model
from edgedet.models.csp_blocks import ConvStyle, PoolingPyramid
from edgedet.models.detector import Model
from edgedet.models.read_model import read_model
from edgedet.quantize.options import Int8Options
from edgedet.train.api import train

TINY = "rtmdet-tiny-coco"
ROOT = Path(weights.__file__).parent
CASE = ROOT / "rtmdet_tiny_8xb32-300e_coco"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The reference case's weights as a run with EMAHook wrote them in 2022."""
    file = tmp_path_factory.mktemp("rtmdet") / "published.pth"
    weights.write_checkpoint(CASE, file)
    case = torch.load(file)
    state, classes = case["state_dict"], case["meta"]["dataset_meta"]["classes"]
    normalisation = {f"data_preprocessor.{name}": torch.ones(3, 1, 1) for name in ("mean", "std")}
    raw = {f"module.{key}": torch.zeros_like(value) for key, value in state.items()}
    content = {
        "meta": {"dataset_meta": {"CLASSES": classes}},
        "state_dict": normalisation | state,  # The averaged weights.
        "ema_state_dict": {"steps": torch.tensor(9), **raw},
    }
    torch.save(content, file)
    return file


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Makes a file the tiny preset's published weights, on loopback, under a name like theirs."""
    folder = tmp_path / "served"
    folder.mkdir()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    handler = partial(SimpleHTTPRequestHandler, directory=folder)

    def offer(file):
        content = file.read_bytes()
        name = f"rtmdet_tiny_20220902_112414-{hashlib.sha256(content).hexdigest()[:8]}.pth"
        (folder / name).write_bytes(content)
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        monkeypatch.setitem(PRESETS, TINY, replace(PRESETS[TINY], weights_url=url))

    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield offer
        server.shutdown()


@pytest.mark.parametrize("size", ["tiny", "s"])
def test_a_preset_is_the_stock_model_with_its_published_weights(stock_configs, size):
    name, preset = f"rtmdet_{size}_8xb32-300e_coco", f"rtmdet-{size}-coco"
    listed = yaml.safe_load((stock_configs / "rtmdet/metafile.yml").read_text())["Models"]
    assert published_weights_url(preset) == {x["Name"]: x["Weights"] for x in listed}[name]
    ours, stock = (
        read_model(load_settings(cfg)) for cfg in (preset, stock_configs / f"rtmdet/{name}.py")
    )
    assert (ours.preprocess(), ours.test) == (stock.preprocess(), stock.test)
    with torch.device("meta"):
        assert str(Model(ours)) == str(Model(stock))


def test_the_preset_downloads_and_finds_mmdetections_boxes(serve, published):
    serve(published)
    found = load_model(TINY)(read_image(ROOT / "pipeline.png"))
    expected = np.load(CASE / "expected.npz")["pipeline.detections.boxes"][:100]
    assert expected[:, 3].max() > 427  # Below the image, in its padding.
    assert np.abs(expected[:, None] - found.boxes).max(2).min(1).max() < 0.05


def test_fine_tuning_starts_from_coco_and_keeps_a_known_class(serve, published, scenes, tmp_path):
    content = torch.load(published)
    names = list(content["meta"]["dataset_meta"]["CLASSES"])
    names[7] = "square"
    content["meta"]["dataset_meta"]["CLASSES"] = names
    torch.save(content, tmp_path / "renamed.pth")
    serve(tmp_path / "renamed.pth")
    options = {
        "input_size": [64, 64],
        "train_cfg.max_epochs": 1,
        "optim_wrapper.optimizer.lr": 1e-9,
    }
    result = train(TINY, scenes, tmp_path / "run", options=options, device="cpu")
    tuned = load_model(result.best)
    assert tuned.classes == ("circle", "square", "triangle")
    assert (tuned.config.test.score_thr, tuned.config.test.nms_pre) == (0.05, 1000)
    for level, layer in enumerate(tuned.model.head.rtm_cls):
        before = content["state_dict"][f"bbox_head.rtm_cls.{level}.weight"]
        torch.testing.assert_close(layer.weight[1], before[7])


@pytest.mark.usefixtures("brief_export_check")
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("model.onnx", "fp16"),
        pytest.param("model.torchscript", "fp16", marks=pytest.mark.exhaustive),
        pytest.param("model.onnx", "int8", marks=pytest.mark.exhaustive),
    ],
)
def test_any_size_and_precision_ends_in_fp32_boxes(
    serve, published, scenes, tmp_path, name, precision
):
    serve(published)
    int8 = Int8Options(calib=scenes / "train") if precision == "int8" else None
    output = tmp_path / name
    request = {
        "precision": precision,
        "size": (72, 100),
        "options": {"model.test_cfg.score_thr": 1e-5},
        "int8": int8,
    }
    spec = export_model(TINY, None, output, **request).spec
    assert (spec.preprocess.canvas, spec.decode.boxes) == ((96, 128), "finished")
    assert (spec.licence, spec.origin) == ("Apache-2.0", published_weights_url(TINY))
    if name.endswith(".onnx"):
        corners = onnx.load(output).graph.output[1]
        assert corners.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    with Detector(output, score_thr=0) as detector:
        assert len(detector(weights.make_image(1, 72, 100)))


def test_a_fused_checkpoint_keeps_each_levels_own_weights(published, tmp_path):
    fuse_checkpoint(TINY, published, tmp_path / "fused.pth")
    fused, plain = load_model(tmp_path / "fused.pth"), load_model(TINY, published)
    images = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(fused.model(images)[0], plain.model(images)[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kernels", [(5, 9, 13), (7, 3), (1, 5, 5)])
def test_pooling_in_steps_equals_pooling_at_each_size(kernels):
    pyramid = PoolingPyramid(4, kernels, ConvStyle(norm=Norm(), activation=Activation()))
    pyramid.conv1 = pyramid.conv2 = torch.nn.Identity()
    x = torch.randn(1, 2, 11, 17, generator=torch.Generator().manual_seed(0))
    each = [F.max_pool2d(x, kernel, 1, kernel // 2) for kernel in kernels]
    assert torch.equal(pyramid(x), torch.cat([x, *each], 1))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bbox_head.with_objectness", True),
        ("bbox_head.use_depthwise", True),
        ("backbone.act_cfg", {"type": "Mish"}),
        ("backbone.out_indices", [3, 4, 5]),
        ("backbone.spp_kernel_sizes", [4]),
        ("backbone.widen_factor", 0.001),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(key, value):
    with pytest.raises(EdgedetError, match=key.partition(".")[2]):
        read_model(with_options(load_settings(TINY), {f"model.{key}": value}))
