"""edgedet on an emulated Jetson. qemu is some 100 times slower, so each test does little."""

import json
import os
from functools import cache
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from support.models import tiny_export

from edgedet.cli.main import main
from edgedet.data.scenes import Scene, write_dataset
from edgedet.demo import CHECKPOINT

STAND_IN = Path(__file__).with_name("stand_in.py")
VIDEO = "data/videos/one-by-one-person-detection.mp4"
THRESHOLD = 0.1  # Low, so that the demo's model has boxes to give in real frames too.
# How far ARM may be from x86, in the frame's pixels and in score. FP32 sums in another order, and
# FP16 files run in FP32 on both. In INT8, a value on the edge may round to the next step.
LIMITS = {"fp32": (0.01, 1e-4), "fp16": (0.25, 2e-3), "int8": (2.0, 0.05)}


def succeeded(process):
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def export(file, *options):
    assert main(["export", "retinanet-nano", str(CHECKPOINT), "-o", str(file), *options]) == 0
    return file


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Exports the demo's detector on this machine, in the form that is named."""
    folder = tmp_path_factory.mktemp("models")
    scenes = write_dataset(folder / "scenes", train=16, val=6)
    int8 = ["--int8", "--calib", str(scenes), "--table", str(folder / "table.json")]
    # One value that rounds the other way changes all later layers a little, and NMS then keeps a
    # weak box's neighbour in its place. With nothing suppressed, every box must have its partner.
    unsuppressed = ["model.test_cfg.nms.iou_threshold=1.0", "model.test_cfg.max_per_img=1000"]
    small = ["--size", "64x128", "--force-size"]
    options = {
        "fp32": [],
        "fp16": ["--fp16"],
        "int8": [*int8, "--cfg-options", *unsuppressed],
        "small-fp32": small,
        "small-fp16": ["--fp16", *small],
    }
    return cache(lambda name: export(folder / f"{name}.onnx", *options[name]))


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """Three PNG files, so that both machines see the same pixels. Two are real if they can be."""
    images = [Scene(seed, count=8).frame()[0][..., ::-1] for seed in range(3)]
    if data := os.environ.get("EDGEDET_TEST_DATA"):
        with av.open(str(Path(data, VIDEO))) as video:
            chosen = islice(video.decode(video=0), 100, 300, 100)
            images[1:] = [frame.to_ndarray(format="rgb24") for frame in chosen]
    folder = tmp_path_factory.mktemp("frames")
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number}.png")
    return folder


def read_boxes(path):
    return [json.loads(line)["detections"] for line in path.read_text().splitlines()]


def differences(ours, theirs, least_score):
    """Yield how far each of our boxes is from their nearest of its class: (pixels, score)."""
    for box in ours:
        if box["score"] >= least_score:
            yield min(
                (
                    (
                        np.abs(np.subtract(box["box"], other["box"])).max(),
                        abs(box["score"] - other["score"]),
                    )
                    for other in theirs
                    if other["label"] == box["label"]
                ),
                default=(np.inf, np.inf),
            )


# AGX Orin at 30 W, 15 W and full power, Orin NX at 10 W, and Orin Nano at 7 W.
@pytest.mark.parametrize(("online", "cores"), [(8, 12), (4, 12), (12, 12), (4, 8), (4, 6)])
def test_doctor_works_in_every_power_mode(boot, online, cores):
    done = boot(online, cores).edgedet("doctor", "--json")
    assert done.returncode == 1, done.stderr  # A Jetson whose GPU cannot be used has a problem.
    findings = {finding["name"]: finding for finding in json.loads(done.stdout)}
    assert "Python 3.10" in findings["edgedet"]["detail"]
    assert "aarch64" in findings["edgedet"]["detail"]
    assert "AGX Orin" in findings["Jetson"]["detail"]
    assert [name for name, found in findings.items() if found["status"] == "problem"] == ["GPU"]


def test_a_release_that_would_abort_is_refused_with_the_fix(boot, frames):
    board = boot(pinned=False)
    assert board.run("-c", "import onnxruntime").returncode < 0  # The emulation has the fault.
    fix = "pip install 'onnxruntime==1.18.1'"
    doctor = board.edgedet("doctor")
    assert doctor.returncode == 1 and fix in doctor.stdout
    infer = board.edgedet("infer", CHECKPOINT.with_suffix(".onnx"), frames, "--json", "-")
    assert infer.returncode == 1 and fix in infer.stderr


def test_the_demo_finds_the_shapes(boot, tmp_path):
    two_frames = "import edgedet.demo as demo; demo._FPS, demo._SECONDS = 2, 1"
    done = succeeded(boot().edgedet("demo", "-o", tmp_path, first=two_frames))
    assert "Latency p99" in done.stdout and "affinity" not in done.stderr
    assert all(5 <= len(boxes) <= 7 for boxes in read_boxes(tmp_path / "boxes.jsonl"))  # Of 6.
    with av.open(str(tmp_path / "annotated.mp4")) as video:
        assert len(list(video.decode(video=0))) == 2


@pytest.mark.parametrize(
    ("precision", "two_stage"), [("fp32", False), ("fp16", False), ("int8", False), ("fp32", True)]
)
def test_infer_gives_this_machines_boxes(boot, models, frames, tmp_path, precision, two_stage):
    model = tiny_export(tmp_path, "faster-rcnn") if two_stage else models(precision)
    command = ["infer", model, frames, "--score-thr", THRESHOLD, "--device", "cpu"]
    assert main([*map(str, command), "--json", str(tmp_path / "here.jsonl")]) == 0
    succeeded(boot().edgedet(*command, "--json", tmp_path / "arm.jsonl"))
    here, arm = read_boxes(tmp_path / "here.jsonl"), read_boxes(tmp_path / "arm.jsonl")
    most_pixels, most_score = LIMITS[precision]
    found = [
        difference
        for ours, theirs in zip(here + arm, arm + here, strict=True)
        for difference in differences(ours, theirs, THRESHOLD + most_score)
    ]
    pixels, score = np.max(found, axis=0)
    print(f"{precision}: {list(map(len, here))} boxes, within {pixels:.3f} px and {score:.6f}")
    assert len(found) >= 2 * 8
    assert pixels <= most_pixels and score <= most_score


@pytest.mark.parametrize(
    ("source", "plan"),
    [("small-fp32", "small-fp32"), ("small-fp16", "small-fp32"), ("int8", "int8")],
)
def test_the_builds_check_passes_a_sound_plan(boot, models, source, plan):
    assert "agrees" in succeeded(boot().run(STAND_IN, models(source), models(plan))).stdout


def test_the_builds_check_fails_a_faulty_plan(boot, models):
    done = boot().run(STAND_IN, models("small-fp16"), models("small-fp32"), "swapped")
    assert done.returncode == 1 and "No plan was written" in done.stderr


def test_the_builds_check_allows_for_real_fp16(boot, models):
    """From 1.19 on, ONNX Runtime computes the reference in FP16 on ARM."""
    done = boot(12, 12, pinned=False).run(STAND_IN, models("small-fp16"), models("small-fp32"))
    assert "agrees" in succeeded(done).stdout


def test_a_check_that_cannot_run_costs_no_plan(boot, models):
    done = boot(pinned=False).run(STAND_IN, models("small-fp32"), models("small-fp32"))
    assert "not checked" in succeeded(done).stdout
