"""The parity check fails on seeded faults in every precision, and passes sound exports."""

import itertools
import random
from dataclasses import replace
from functools import cache, partial

import onnx
import pytest
import torch
from support.faults import FAULTS
from support.models import FAMILIES, tiny_checkpoint

from edgedet.engine import plan_check
from edgedet.engine.onnx_check import run_onnx
from edgedet.errors import EdgedetError
from edgedet.export import check
from edgedet.export.api import export_model
from edgedet.export.reference import run_reference
from edgedet.formats.model_file import read_spec
from edgedet.graph.nodes import with_nms
from edgedet.media.images import write_image
from edgedet.models.checkpoint import load_model
from edgedet.quantize.options import Int8Options
from edgedet.runtime.onnx_runtime import OnnxBackend
from edgedet.runtime.parity.check import ParityError, check_parity, probe_image

PRECISIONS = ("fp32", "fp16", "int8")
MODES = ("runtime", "plugin", "onnx")


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for seed in range(8):
        write_image(folder / f"{seed}.png", probe_image(96, 128, 20 + seed))
    return folder


def export(source, path, precision, pictures, **options):
    if precision == "int8":  # Random weights have no accuracy for the guard to keep.
        table = path.with_suffix(".json")
        options["int8"] = Int8Options(calib=pictures, table=table, images=4, max_drop=100)
    return export_model(*source, path, precision=precision, **options)


def reference_of(source):
    loaded = load_model(*source)
    model = loaded.model.requires_grad_(False)
    return run_reference(model, loaded.classes, model.config.preprocess())


@pytest.fixture(scope="module")
def exported(tmp_path_factory, pictures):
    """Return PyTorch's reference, a file's spec, its runner and its path. Runs are remembered."""

    @cache
    def source_of(family):
        options = {"model.test_cfg.rpn.max_per_img": 60} if "rcnn" in family else None
        source = tiny_checkpoint(tmp_path_factory.mktemp(family), family, options)
        return source, reference_of(source)

    @cache
    def make(family, precision, nms="runtime"):
        source, reference = source_of(family)
        path = source[1].with_name(f"{precision}-{nms}.onnx")
        if nms == "runtime":
            export(source, path, precision, pictures)
        else:
            onnx.save(with_nms(onnx.load(make(family, precision)[3]), nms), path)
        spec = read_spec(path)
        sound = run_onnx(path, spec, reference.images)

        def run(settings, images):
            return sound if settings == spec else run_onnx(path, settings, images)

        return reference, spec, run, path

    return make


def fault_cases():
    for family, precision, nms in itertools.product(
        ["retinanet", "faster-rcnn"], PRECISIONS, MODES
    ):
        quick = nms == "runtime" or (family, precision) == ("retinanet", "fp16")
        yield pytest.param(family, precision, nms, marks=() if quick else pytest.mark.exhaustive)


@pytest.mark.parametrize(("family", "precision", "nms"), list(fault_cases()))
def test_each_seeded_fault_fails(exported, family, precision, nms):
    reference, spec, run, _ = exported(family, precision, nms)
    assert "agrees with PyTorch" in check_parity(reference, spec, run)
    missed = []
    for name, seed_fault in FAULTS.items():
        try:
            check_parity(reference, spec, seed_fault(run))
        except ParityError:
            continue
        missed.append(name)
    assert not missed


def test_a_wrong_spec_in_the_file_fails(exported):
    reference, spec, run, _ = exported("retinanet", "int8")
    wrong = replace(spec, classes=spec.classes[::-1])
    with pytest.raises(ParityError, match="differs in 'classes'"):
        check_parity(reference, wrong, run)


@pytest.mark.parametrize("nms", ["runtime", "onnx"])
def test_boxes_take_part_though_the_model_sees_nothing(tmp_path, nms):
    source = tiny_checkpoint(tmp_path, options={"model.test_cfg.score_thr": 1.0})
    result = export_model(*source, tmp_path / "m.onnx", nms=nms)
    assert "300 boxes" in result.notes[-1]
    with pytest.raises(ParityError, match="not in its raw outputs"):
        faulty = FAULTS["a shift"](partial(run_onnx, result.path))
        check_parity(reference_of(source), result.spec, faulty)


@pytest.mark.parametrize("family", ["atss", "cascade-rcnn"])
def test_real_fp16_arithmetic_passes(tmp_path, family):
    """A CPU's ONNX Runtime may compute an FP16 file in FP32. PyTorch's half layers do not."""
    loaded = load_model(*tiny_checkpoint(tmp_path, family))
    model, preprocess = loaded.model.requires_grad_(False), loaded.model.config.preprocess()
    reference = run_reference(model, loaded.classes, preprocess)
    for layer in model.modules():
        if isinstance(layer, (torch.nn.Conv2d, torch.nn.Linear)):
            layer.half().register_forward_pre_hook(lambda _, inputs: inputs[0].half())
            layer.register_forward_hook(lambda _, inputs, output: output.float())
    model.backbone.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    runs = run_reference(model, loaded.classes, preprocess).runs
    assert check_parity(reference, replace(reference.spec, precision="fp16"), lambda *_: runs)
    with pytest.raises(ParityError, match="FP32 allows"):
        check_parity(reference, reference.spec, lambda *_: runs)


def test_real_images_come_from_the_first_source_that_has_some(pictures, scenes, tmp_path):
    (tmp_path / "table.json").write_text("{}")
    others = [None, tmp_path / "gone", tmp_path / "table.json", scenes]
    assert check.find_real_images(None, *others[:3]) is None
    for check_on, source in ((None, scenes), (pictures, pictures)):
        real = check.find_real_images(check_on, *others)
        assert (real.source, len(real.images)) == (str(source), 4)
    with pytest.raises(EdgedetError, match="gone"):
        check.find_real_images(tmp_path / "gone", scenes)


@pytest.mark.parametrize(("precision", "nms"), [("fp32", "onnx"), ("fp16", "runtime")])
def test_the_plans_check_with_onnx_runtime_in_the_plans_place(
    exported, pictures, monkeypatch, precision, nms
):
    """This tests the check's own steps, and proves nothing about TensorRT."""
    _, spec, _, plan = exported("retinanet", precision, nms)
    source = exported("retinanet", precision, "onnx")[3]
    monkeypatch.setattr(plan_check, "PlanBackend", OnnxBackend)
    (note,) = plan_check.check_plan(plan, spec, source, check.find_real_images(pictures))
    assert "on 2 generated images and 4 " in note and "few boxes" not in note
    assert ("no raw outputs" in note) == (nms == "onnx")

    def misreading(path, its):
        return OnnxBackend(path, replace(its, preprocess=replace(its.preprocess, rgb=False)))

    monkeypatch.setattr(plan_check, "PlanBackend", misreading)
    with pytest.raises(EdgedetError, match="The plan disagrees with ONNX Runtime"):
        plan_check.check_plan(plan, spec, source)


def sound_cases():
    forms = [*itertools.product(PRECISIONS, MODES), ("fp32", "script"), ("fp16", "script")]
    cases = list(itertools.product(FAMILIES, forms))
    random.Random(0).shuffle(cases)
    for seed, (family, (precision, form)) in enumerate(cases):
        yield pytest.param(
            family, precision, form, seed, marks=() if seed < 2 else pytest.mark.exhaustive
        )


@pytest.mark.parametrize(("family", "precision", "form", "seed"), list(sound_cases()))
def test_sound_exports_pass(tmp_path, pictures, family, precision, form, seed):
    choose = random.Random(seed)
    backbone = choose.choice(["test_resnet", "mobilenetv4_conv_small_035"])
    if precision == "int8":
        # With no guard, INT8 can drown a random MobileNet in noise, and the check refuses that.
        backbone = "test_resnet"
    size = [choose.randint(48, 200), choose.randint(48, 260)]
    # The norms get their statistics at this size. At another, random layers magnify all noise.
    settings = {"model.backbone.model_name": backbone, "input_size": size}
    source = tiny_checkpoint(tmp_path, family, settings, seed)
    options = {"batch": choose.choice([1, 1, 2, 5])}
    name, options["nms"] = ("m.torchscript", "runtime") if form == "script" else ("m.onnx", form)
    result = export(source, tmp_path / name, precision, pictures, **options)
    assert "agrees with PyTorch" in result.notes[-1] and "few boxes" not in result.notes[-1]
