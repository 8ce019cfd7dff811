"""One- and two-stage detectors on ONNX Runtime and TorchScript, against PyTorch."""

import json
import zipfile
from functools import cache

import numpy as np
import onnx
import pytest
from support.mutations import json_mutations

from edgedet import Detector, EdgedetError
from edgedet.formats.model_file import read_spec
from edgedet.graph.nodes import with_nms
from edgedet.openvino_setup import is_x86, openvino_installed
from edgedet.runtime.parity.check import compare_detections, probe_image
from edgedet.spec import ONNX_KEY, TORCHSCRIPT_FILE

torch = pytest.importorskip("torch")

from support.models import tiny_checkpoint  # noqa: E402

from edgedet.export.api import export_model  # noqa: E402
from edgedet.models.checkpoint import load_model  # noqa: E402

IMAGES = [probe_image(120, 160, 1), probe_image(300, 210, 2), probe_image(50, 170, 3)]
SLIVER = probe_image(4, 128)  # Too thin to hold a proposal of `min_bbox_size`.
TWO_STAGE = {"model.test_cfg.rpn.min_bbox_size": 6, "model.test_cfg.rpn.max_per_img": 40}
FORMS = ["runtime", "plugin", "onnx", "torchscript"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Return a family's PyTorch model, and its file of batch 2 in each of FORMS."""

    @cache
    def export(family):
        folder = tmp_path_factory.mktemp(family)
        source = tiny_checkpoint(folder, family, TWO_STAGE if "rcnn" in family else None)
        files = {form: folder / f"{form}.onnx" for form in FORMS}
        files["torchscript"] = export_model(*source, folder / "m.torchscript", batch=2).path
        graph = onnx.load(export_model(*source, files["runtime"], batch=2, nms="onnx").path)
        for mode in FORMS[:3]:
            onnx.save(with_nms(graph, mode), files[mode])
        return load_model(*source), files

    return export


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", ["atss", "faster-rcnn", "cascade-rcnn"])
def test_a_full_and_a_short_batch_give_pytorchs_boxes(exported, family, form):
    reference, files = exported(family)
    with Detector(files[form], device="cpu", threads=1) as detector:
        selection = detector.spec.decode.selection
        for image, found in zip(IMAGES, detector.batch(IMAGES), strict=True):
            expected = reference(image)
            assert len(expected) > 3
            assert not compare_detections(expected, found, precision="fp32", selection=selection)


@pytest.mark.skipif(not (is_x86() and openvino_installed()), reason="needs OpenVINO")
@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("faster-rcnn", "plugin"),
        *(
            pytest.param(family, form, marks=pytest.mark.exhaustive)
            for family in ("atss", "cascade-rcnn")
            for form in FORMS[:3]
        ),
    ],
)
def test_openvino_gives_pytorchs_boxes(exported, family, form):
    reference, files = exported(family)
    with Detector(files[form], threads=1, backend="openvino") as detector:
        selection = detector.spec.decode.selection
        for image, found in zip(IMAGES, detector.batch(IMAGES), strict=True):
            expected = reference(image)
            assert not compare_detections(expected, found, precision="fp32", selection=selection)
        if "rcnn" in family:  # It has no proposals.
            assert list(map(len, detector.batch([SLIVER, SLIVER, SLIVER]))) == [0, 0, 0]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", ["faster-rcnn", "cascade-rcnn"])
def test_an_image_with_no_proposals_alone_and_beside_another(exported, family, form):
    with Detector(exported(family)[1][form], device="cpu", threads=1) as detector:
        alone = detector(IMAGES[0])
        empty, busy = detector.batch([SLIVER, IMAGES[0]])
        assert [len(empty), *map(len, detector.batch([SLIVER, SLIVER]))] == [0, 0, 0]
        np.testing.assert_allclose(busy.boxes, alone.boxes, atol=1e-2)


def test_torchscript_times_its_layers_and_leaves_the_programs_threads_alone(exported):
    threads = torch.get_num_threads()
    with Detector(
        exported("atss")[1]["torchscript"], device="cpu", threads=threads + 1
    ) as detector:
        layers = detector.backend.time_layers(IMAGES[:1], 2)
    assert sum("conv" in name for name, _, _ in layers) > 10
    assert torch.get_num_threads() == threads


def test_a_cut_torchscript_file(exported, tmp_path):
    whole = exported("atss")[1]["torchscript"].read_bytes()
    (tmp_path / "cut").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(EdgedetError, match="cut short"):
        Detector(tmp_path / "cut")


def write_with_spec(source, target, text):
    if source.suffix == ".onnx":
        graph = onnx.load(source)
        onnx.helper.set_model_props(graph, {ONNX_KEY: text})
        onnx.save(graph, target)
        return
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, text if name.endswith(TORCHSCRIPT_FILE) else old.read(name))


@pytest.mark.parametrize("form", ["runtime", "torchscript"])
def test_a_mutated_two_stage_spec_gives_a_result_or_a_clear_error(exported, form, tmp_path):
    source, errors = exported("cascade-rcnn")[1][form], []
    for spec, _ in json_mutations(json.loads(read_spec(source).to_json()), 30):
        write_with_spec(source, tmp_path / "m", json.dumps(spec))
        try:
            with Detector(tmp_path / "m", device="cpu", threads=1) as detector:
                assert np.isfinite(detector(IMAGES[0]).boxes).all()
        except EdgedetError as error:
            errors.append(len(str(error).splitlines()))
    assert 0 < len(errors) < 30 and max(errors) <= 3


@pytest.mark.parametrize("suffix", [".onnx", ".torchscript"])
def test_five_ratios_at_a_size_that_the_strides_do_not_divide(tmp_path, suffix):
    ratios = {"model.bbox_head.anchor_generator.ratios": [0.25, 0.5, 1, 2, 4]}
    source, image = tiny_checkpoint(tmp_path, options=ratios), probe_image(360, 1280)
    reference = load_model(*source)
    path = export_model(*source, tmp_path / f"m{suffix}", size=(135, 240)).path
    with Detector(path, device="cpu", threads=1) as detector:
        found, spec = detector(image), detector.spec
    expected = reference.model.detect(image, reference.classes, spec.preprocess)
    assert len(spec.decode.levels[0].base_anchors) == 5
    assert found.names and set(found.names) <= {"circle", "square", "triangle"}
    assert not compare_detections(
        expected, found, precision="fp32", selection=spec.decode.selection
    )
