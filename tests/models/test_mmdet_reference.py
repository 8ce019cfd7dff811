"""Against what MMDetection 3.3.0 computes for its stock configs, within the data's tolerances."""

import json
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmdet_reference import weights

from edgedet.cli.main import main
from edgedet.config.load import load_settings
from edgedet.data.augment import Example
from edgedet.data.loader import Batch, Normaliser, collate
from edgedet.media.images import read_image, write_image
from edgedet.models.checkpoint import load_model
from edgedet.models.postprocess import postprocess, propose
from edgedet.models.read_model import read_model
from edgedet.runtime.letterbox import letterbox
from edgedet.runtime.torch_pooling import pool_rois

ROOT = Path(weights.__file__).parent
SMALLEST = "retinanet_r18_fpn_1x_coco"
CASES = [
    SMALLEST,
    "retinanet_r50_fpn_1x_coco",
    "atss_r50_fpn_1x_coco",
    "yolof_r50-c5_8xb8-1x_coco",
    "rpn_r50_fpn_1x_coco",
    "faster-rcnn_r50_fpn_1x_coco",
    "cascade-rcnn_r50_fpn_1x_coco",
    "rtmdet_tiny_8xb32-300e_coco",
]
make_image = cache(weights.make_image)


def remembering(network):
    """Wrap a function of one tensor, so that it runs only once for each distinct input."""
    results = {}

    def run(images):
        key = images.shape, images.numpy().tobytes()
        if key not in results:
            results[key] = network(images)
        return results[key]

    return run


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    folder = ROOT / request.param
    facts = json.loads((folder / "case.json").read_text())
    checkpoint = tmp_path_factory.mktemp("reference") / "weights.pth"
    weights.write_checkpoint(folder, checkpoint)
    config, options = folder / "config.json", facts["overrides"]
    loaded = load_model(config, checkpoint, options | facts["training"]["overrides"], training=True)

    def image(entry):
        return make_image(entry["seed"], entry["height"], entry["width"])

    # The two batches for the losses hold the same images, with different labels.
    shared_forward = remembering(loaded.model.forward)
    arrays = np.load(folder / "expected.npz")
    yield SimpleNamespace(**locals())
    checkpoint.unlink()


@pytest.mark.parametrize("name", CASES)
def test_the_stored_config_is_the_stock_one(stock_configs, name):
    stock = stock_configs / json.loads((ROOT / name / "case.json").read_text())["config"]
    ours, theirs = (load_settings(file) for file in (ROOT / name / "config.json", stock))
    assert read_model(ours, training=True) == read_model(theirs, training=True)


def assert_same_boxes(case, name, found):
    expected = [case.arrays[f"{name}.{part}"] for part in ("boxes", "scores", "labels")]
    boxes, scores, labels = (np.asarray(part) for part in found)
    near = np.abs(expected[0][:, None] - boxes).max(2) <= 0.05
    near &= np.abs(expected[1][:, None] - scores) <= 5e-4
    near &= expected[2][:, None] == labels
    allowed = 0 if len(near) <= 100 else 0.005 * len(near)
    assert len(near) and (~near.any(1)).sum() <= allowed and (~near.any(0)).sum() <= allowed


@torch.no_grad()
def test_tensors_and_detections(case):
    model, image = case.loaded.model, case.image(case.facts["network"]["image"])
    images = torch.from_numpy(letterbox(image, model.config.preprocess(image.shape[:2])))[None]
    geometry = torch.tensor([[*image.shape[:2], 1.0, 1.0]])
    stages = []
    with model.backbone.register_forward_hook(lambda module, inputs, maps: stages.extend(maps)):
        outputs, maps = model(images)
    decode, second = model.describe(model.levels(images, maps))
    tensors = {"input": images}
    tensors |= {f"backbone.{i}": x for i, x in enumerate(stages)}
    for i, x in enumerate(maps):
        names = ["rpn_cls", "rpn_reg"] if second else ["head_cls", "head_reg", "head_centerness"]
        tensors[f"neck.{i}"] = x
        tensors |= {f"{n}.{i}": y for n, y in zip(names, model.head.level(x, i), strict=False)}
    if second:
        count, rois = propose(second.proposals, outputs, geometry)
        assert_same_boxes(
            case, "network.proposals", postprocess(second.proposals, outputs, geometry)[0]
        )
        pooled_maps = model.pooled_maps(maps)
        outputs = model.roi_head(
            lambda at: pool_rois(second.pooling, at, pooled_maps), count, rois, geometry
        )
        rois = torch.from_numpy(case.arrays["network.proposals.boxes"])[None]
        for i, head in enumerate(model.roi_head.stages):
            pooled = tensors[f"roi_feats.{i}"] = pool_rois(second.pooling, rois, pooled_maps)
            tensors[f"roi_cls.{i}"], tensors[f"roi_reg.{i}"] = head(pooled, 1)
            rois, _ = model.roi_head.refine(i, pooled, rois, geometry, 0)
    for name, summary in case.facts["network"]["tensors"].items():
        assert tensors[name].numel() == np.prod(summary["shape"]), name
        sampled = tensors[name].reshape(-1)[case.arrays[f"network.{name}.index"].astype(int)]
        error = np.abs(sampled.numpy() - case.arrays[f"network.{name}.value"]).max()
        assert error <= 5e-4 * summary["std"], name
    assert_same_boxes(case, "network.detections", postprocess(decode, outputs, geometry)[0])
    uncapped = replace(decode, selection=replace(decode.selection, max_per_img=100_000))
    assert_same_boxes(case, "network.uncapped", postprocess(uncapped, outputs, geometry)[0])


def test_pipeline(case):
    found = case.loaded(read_image(ROOT / "pipeline.png"))
    assert_same_boxes(case, "pipeline.detections", (found.boxes, found.scores, found.labels))


@torch.no_grad()
@pytest.mark.parametrize("name", ["one_empty", "both_labelled"])
def test_losses(case, name, monkeypatch):
    batch, model = case.facts["training"]["batches"][name], case.loaded.model
    monkeypatch.setattr(model, "forward", case.shared_forward)
    examples = [
        Example(
            case.image(e),
            np.float32(e["boxes"]).reshape(-1, 4),
            np.int64(e["labels"]),
            np.zeros(len(e["labels"]), bool),
        )
        for e in batch["images"]
    ]
    inputs = Normaliser(model.config, torch.device("cpu"))(
        Batch(*collate(examples, model.config, (0, 1)), ())
    )
    stages, ties = model.roi_head.stages if model.roi_head else [], []

    def count_ties(stage, inputs, outputs):
        """Rounding decides if a RoI is background where its logit equals the best object's."""
        gaps = outputs[0][..., -1] - outputs[0][..., :-1].amax(-1)
        ties.append(int((gaps.abs() < 1e-4).sum()))

    with ExitStack() as hooks:
        for stage in stages:
            hooks.enter_context(stage.register_forward_hook(count_ties))
        losses = {key: float(value) for key, value in model.loss(*inputs).items()}
    expected = {key: np.sum(value) for key, value in batch["losses"].items()}
    assert sum(ties) <= 1
    for key, tied in zip([key for key in expected if key.endswith("acc")], ties, strict=True):
        # It is a percentage of some 4,000 RoIs.
        assert losses.pop(key) == pytest.approx(expected.pop(key), abs=1e-4 + tied * 100 / 4000)
    assert losses == pytest.approx(expected, rel=1e-4, abs=1e-8)


def assert_export_finds_the_same_boxes(case, model, batch=1):
    image, lines = model.with_name("image.png"), model.with_name("boxes.jsonl")
    write_image(image, case.image(case.facts["network"]["image"]))
    export = ["export", case.config, case.checkpoint, "-o", model, "--size=320x448"]
    export += [f"--cfg-options={key}={value}" for key, value in case.options.items()]
    assert main([*map(str, export), f"--batch={batch}"]) == 0
    assert main(["infer", str(model), str(image), f"--json={lines}", "--score-thr=0"]) == 0
    model.unlink()
    found = json.loads(lines.read_text())["detections"]
    columns = [[box[key] for box in found] for key in ("box", "score", "label")]
    assert_same_boxes(case, "network.detections", columns)


@pytest.mark.usefixtures("brief_export_check")
def test_through_export_and_infer(case, tmp_path):
    assert_export_finds_the_same_boxes(case, tmp_path / "model.onnx")
    if case.folder.name == SMALLEST:
        assert_export_finds_the_same_boxes(case, tmp_path / "model.torchscript", batch=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("suffix", [".onnx", ".torchscript"])
def test_every_format_and_batch_with_the_whole_check(case, tmp_path, suffix, batch):
    assert_export_finds_the_same_boxes(case, tmp_path / f"model{suffix}", batch)
