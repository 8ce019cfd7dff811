"""Exports of transformers' detectors give the boxes of transformers' own three calls."""

import json
import shutil
import socket
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

hf = pytest.importorskip("transformers")

from support.hub import save_tiny_detector  # noqa: E402

import edgedet  # noqa: E402
from edgedet.errors import EdgedetError  # noqa: E402
from edgedet.export.hub import trace  # noqa: E402
from edgedet.export.hub.api import export_hub  # noqa: E402
from edgedet.export.hub.load import FAMILIES  # noqa: E402
from edgedet.runtime.parity.check import probe_image  # noqa: E402

slow = pytest.mark.exhaustive
DETR = "facebook/detr-resnet-50"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda kind: save_tiny_detector(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def folder(tiny, tmp_path):
    """A DETR that a test may change."""
    return shutil.copytree(tiny("detr"), tmp_path / "detr")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def their_detector(source):
    """Return a function from a BGR image to (names, scores, boxes), best first."""
    network = hf.AutoModelForObjectDetection.from_pretrained(source)
    processor = hf.AutoImageProcessor.from_pretrained(source)

    @torch.no_grad()
    def detect(image, span=None, **options):
        inputs = processor(images=Image.fromarray(image[..., ::-1]), return_tensors="pt", **options)
        (found,) = processor.post_process_object_detection(
            network(**inputs), threshold=0.01, target_sizes=[span or image.shape[:2]]
        )
        names = np.array([network.config.id2label[label] for label in found["labels"].tolist()])
        order = [row for row in found["scores"].argsort(descending=True) if names[row] != "N/A"]
        return names[order], found["scores"].numpy()[order], found["boxes"].numpy()[order]

    return detect


def assert_finds(path, image, expected, pixels=0.05, score=1e-3):
    with edgedet.Detector(path, score_thr=0.0, device="cpu") as detector:
        found = detector(image)
    names = np.array(found.classes)[found.labels]
    assert len(expected[0]) >= 3
    for name, its_score, box in zip(*expected, strict=True):
        alike = (names == name) & (np.abs(found.scores - its_score) <= score)
        assert np.abs(found.boxes[alike] - box).max(axis=1).min(initial=np.inf) <= pixels


@pytest.mark.parametrize(
    "kind",
    ["detr", "rt_detr", "rf_detr"]
    + [pytest.param(kind, marks=slow) for kind in ("rt_detr_v2", "d_fine", "lw_detr")],
)
def test_each_family_gives_its_own_boxes_with_no_grid_sample(kind, tiny, tmp_path):
    result = export_hub(tiny(kind), tmp_path / "m.onnx")
    assert result.spec.classes == ("cat", "dog", "bird")
    assert "GridSample" not in {node.op_type for node in onnx.load(result.path).graph.node}
    image = probe_image(96, 128, seed=5)
    assert_finds(result.path, image, their_detector(tiny(kind))(image))


def test_padding_is_masked_as_in_transformers(tiny, tmp_path):
    result = export_hub(tiny("detr"), tmp_path / "m.onnx")
    image = probe_image(96, 60, seed=5)
    image[:, -8:] = image[:8] = 0  # Black is no padding.
    padded = {"do_resize": False, "pad_size": {"height": 96, "width": 128}}
    assert_finds(result.path, image, their_detector(tiny("detr"))(image, **padded))


def test_a_processor_that_pads_to_a_fixed_size_gives_boxes_as_it_labels_them(folder, tmp_path):
    processor = hf.DetrImageProcessor(
        size={"max_height": 96, "max_width": 96}, pad_size={"height": 96, "width": 96}
    )
    image, box = probe_image(48, 96), {"bbox": [0, 0, 96, 48], "category_id": 1, "area": 1}
    inputs = processor(images=image, annotations={"image_id": 0, "annotations": [box]})
    assert inputs["labels"][0]["boxes"][0, 3] == 0.5  # It trains on shares of the padded size.
    processor.save_pretrained(folder)
    result = export_hub(folder, tmp_path / "m.onnx")
    assert_finds(result.path, image, their_detector(folder)(image, span=(96, 96)))


def test_a_folder_takes_every_option_and_needs_no_network(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It went online."))
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    options = {"precision": "fp16", "batch": 2, "nms": "onnx", "classes": ["bird", "cat"]}
    spec = edgedet.export_model(folder, tmp_path / "m.onnx", frame_size=(90, 160), **options).spec
    assert (spec.classes, spec.licence, spec.batch) == (("bird", "cat"), "mit", 2)
    assert spec.preprocess.canvas == (72, 128)


def test_chosen_classes_of_a_softmax_are_the_queries_that_they_win(tiny, tmp_path):
    image = probe_image(96, 128, seed=5)
    names, scores, _ = their_detector(tiny("detr"))(image)
    kept = sorted({"cat", "dog", "bird"} - {names[0]})
    result = export_hub(tiny("detr"), tmp_path / "m.onnx", classes=kept)
    found = edgedet.Detector(result.path, score_thr=0.0, device="cpu")(image)
    np.testing.assert_allclose(found.scores, scores[names != names[0]], atol=1e-3)


def test_the_check_refuses_a_graph_that_ignores_the_padding(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "is_masked", lambda *_: False)
    with pytest.raises(EdgedetError, match="disagrees with transformers"):
        export_hub(tiny("detr"), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "yolos"}, "type 'yolos'"),
        ("config.json", {"auto_map": {"AutoModel": "mine.Model"}}, "runs none"),
        ("config.json", {"architectures": ["DetrForSegmentation"]}, "only detectors"),
        ("config.json", {"decoder_layers": 3}, "do not fit"),
        ("config.json", {"num_queries": 21}, "do not fit"),
        ("config.json", {"backbone_config": None, "backbone": "a/b"}, "fetched from elsewhere"),
        ("config.json", {"id2label": dict(enumerate("abcda"))}, "'a' twice"),
        ("preprocessor_config.json", {"resample": 3}, "BICUBIC"),
        ("preprocessor_config.json", None, "no preprocessor_config.json"),
        ("model.safetensors", None, "pickle"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(folder, tmp_path, file, changes, message):
    if changes:
        edit_json(folder / file, **changes)
    else:
        (folder / file).rename(folder / "pytorch_model.bin")
    with pytest.raises(EdgedetError, match=message):
        export_hub(folder, tmp_path / "m.onnx")


def test_bad_options_name_good_ones(tiny, tmp_path):
    with pytest.raises(EdgedetError, match="--size 128x160"):
        export_hub(tiny("rt_detr"), tmp_path / "m.onnx", size=(100, 160))
    with pytest.raises(EdgedetError, match="nearest are: bird"):
        export_hub(tiny("detr"), tmp_path / "m.onnx", classes=["birds"])


@slow
def test_a_timm_backbone_as_transformers_4_saved_it_is_not_looked_up(tmp_path, monkeypatch):
    backbone = hf.TimmBackboneConfig(backbone="resnet10t", out_indices=[1, 2, 3, 4])
    folder = save_tiny_detector("detr", tmp_path / "old", backbone_config=backbone)
    arguments = {"in_chans": 3, "out_indices": [1, 2, 3, 4]}
    old = {"backbone": "resnet10t", "backbone_kwargs": arguments, "use_timm_backbone": True}
    edit_json(folder / "config.json", backbone_config=None, **old)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It went online."))
    assert export_hub(folder, tmp_path / "m.onnx").spec.family == "DETR"


@slow
@pytest.mark.parametrize("kind", ["lw_detr", "rf_detr"])
def test_fp16_passes_with_as_many_ranked_queries_as_real_models_have(kind, tmp_path):
    folder = save_tiny_detector(kind, tmp_path / kind, num_queries=300)
    result = export_hub(folder, tmp_path / "m.onnx", precision="fp16", size=(384, 384))
    assert "agrees with transformers" in result.notes[0]


@slow
@pytest.mark.parametrize("kind", ["detr", "rt_detr"])
def test_int8_calibrates_at_a_larger_batch(kind, tiny, scenes, tmp_path):
    options = {"precision": "int8", "calib": scenes / "train", "batch": 2, "max_drop": 100}
    result = edgedet.export_model(tiny(kind), tmp_path / "m.onnx", **options)
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(result.path).graph.node}


@slow
@pytest.mark.builder
@pytest.mark.parametrize("kind", FAMILIES)
def test_an_fp16_plan_of_each_family_builds(kind, tiny, tmp_path):
    result = edgedet.build_plan(tiny(kind), tmp_path / "m.plan", precision="fp16")
    assert result.spec.precision == "fp16" and result.path.stat().st_size


@slow
def test_the_published_detr_gives_its_own_boxes_on_photographs(test_data, tmp_path):
    result = edgedet.export_model(DETR, tmp_path / "m.onnx", size=(432, 768))
    assert result.spec.licence == "apache-2.0"
    detect = their_detector(DETR)
    for path in sorted((test_data / "data" / "coco" / "val").iterdir())[:3]:
        image = np.asarray(Image.open(path).convert("RGB").resize((768, 432)))[..., ::-1].copy()
        assert_finds(result.path, image, detect(image, do_resize=False), pixels=0.5)
