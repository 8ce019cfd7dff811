"""`Detector` on plans and TorchScript files, on a real GPU. It is compared with the CPU."""

import gc
import json
import runpy
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.gpu import free_bytes
from support.toy import GREEN, RED, toy_model, toy_scene

from edgedet import Detector
from edgedet.cuda.driver import Gpu, call
from edgedet.engine.builder import build_plan, builder_available, load_builder
from edgedet.runtime.parity.check import compare_detections, probe_image

pytestmark = pytest.mark.gpu

FAMILIES = ("retinanet", "atss", "yolof", "rpn", "faster-rcnn", "cascade-rcnn")
IMAGES = [probe_image(*size, seed) for seed, size in enumerate([(96, 128), (333, 250), (90, 400)])]


def make(folder, kind, family="retinanet", **options):
    """Return a tiny model for the GPU, and the file that runs the same network on the CPU."""
    for module in ("torch", "torchvision", "timm", *["onnxsim"] * (kind != "torchscript")):
        pytest.importorskip(module)
    from support.models import tiny_export

    if kind == "torchscript":
        return [tiny_export(folder, family, ".torchscript", **options)] * 2
    source = tiny_export(folder, family, **options)
    return build(source, kind, two_stage="rcnn" in family), source


def build(source, nms=None, two_stage=False):
    if not builder_available():
        pytest.skip("needs a TensorRT builder")
    if load_builder().is_rtx and (two_stage or nms not in (None, "runtime")):
        pytest.skip("TensorRT-RTX cannot build this")
    return build_plan(source, source.with_suffix(".plan"), nms=nms).path


@pytest.fixture(scope="module", params=["plan", "torchscript"])
def model(request, tmp_path_factory):
    """A model, three images that differ, and the CPU's boxes for them."""
    folder, images = tmp_path_factory.mktemp("model"), IMAGES
    if request.param == "plan":
        source = toy_model(folder / "toy.onnx", classes=("red", "green"), batch=2)
        path = build(source)
        boxes = [(10, 10, 40, 30), (70, 50, 90, 80)]
        images = [toy_scene(96 + 20 * i, 128, np.add(boxes, 5 * i), [RED, GREEN]) for i in range(3)]
    else:
        path, source = make(folder, "torchscript", batch=2)
    with Detector(source, device="cpu") as reference:
        return path, images, reference.batch(images)


def assert_agree(detector, expected, actual):
    selection = detector.spec.decode.selection
    for wanted, found in zip(expected, actual, strict=True):
        assert len(wanted) > 0
        assert compare_detections(wanted, found, precision="fp16", selection=selection) is None


def test_each_gpu_can_be_named(model):
    path, images, expected = model
    # A plan fits only the kind of GPU that built it, which is the first one's.
    for index in range(call("cuDeviceGetCount") if path.suffix == ".torchscript" else 1):
        with Detector(path, device=f"cuda:{index}") as detector:
            assert detector.backend.device.ordinal == index
            assert_agree(detector, expected, detector.batch(images))


@pytest.mark.parametrize("kind", ["runtime", "plugin", "torchscript"])
def test_raw_outputs_are_the_cpus(tmp_path, kind):
    path, source = make(tmp_path, kind)
    with Detector(path, device="cuda") as detector, Detector(source, device="cpu") as reference:
        actual, expected = (d.backend.run_network(IMAGES[:1]) for d in (detector, reference))
        for found, wanted in zip(actual, expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-3)


CASES = [
    ("torchscript", family, precision) for family in FAMILIES for precision in ("fp32", "fp16")
]
CASES += [("runtime", family, "fp16") for family in ("retinanet", "atss", "yolof", "faster-rcnn")]
CASES += [("plugin", "retinanet", "fp32"), ("plugin", "cascade-rcnn", "fp16")]
CASES += [("onnx", "retinanet", "fp16")]


@pytest.mark.parametrize(("kind", "family", "precision"), CASES)
def test_gives_the_cpus_boxes(tmp_path, kind, family, precision):
    path, source = make(tmp_path, kind, family, precision=precision, batch=2)
    with Detector(source, device="cpu") as reference, Detector(path, device="cuda") as detector:
        assert detector.backend.uses_graph == (kind != "onnx")
        assert_agree(detector, reference.batch(IMAGES), detector.batch(IMAGES))


@pytest.mark.parametrize("nms", ["runtime", "plugin", "onnx"])
def test_a_plan_loads_in_a_new_process_and_leaves_no_boxes_behind(tmp_path, nms):
    path = build(toy_model(tmp_path / "toy.onnx", precision="fp16"), nms)
    script = """if True:
        import sys, numpy as np, edgedet
        image = np.zeros((192, 256, 3), np.uint8)
        image[20:60, 40:100] = 255
        detector = edgedet.Detector(sys.argv[1])
        print([detector(frame).boxes.round().tolist() for frame in (image, image * 0)])
    """
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[[40, 20, 100, 60]], []]


def test_threads_share_a_detector_and_open_their_own(model):
    path, images, expected = model

    def work(index):
        with Detector(path) as own:
            found = [each(images[index]) for _ in range(20) for each in (shared, own)]
        assert_agree(shared, [expected[index]] * len(found), found)

    with Detector(path) as shared, ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_stages_and_layers_are_timed(model):
    path, images, expected = model
    with Detector(path) as detector:
        stages = detector.backend.time_stages(images[:1])
        layers = detector.backend.time_layers(images[:1], 3)
        assert_agree(detector, expected, detector.batch(images))
    assert list(stages)[:3] == ["upload", "letterbox", "network"] and stages["network"] > 0
    assert sum(ms for _, _, ms in layers) > 0 and any(precision for _, precision, _ in layers)


def test_pytorch_tensors_and_streams(model):
    torch = pytest.importorskip("torch")
    path, images, expected = model
    for given in (None, torch.cuda.Stream(), torch.cuda.default_stream()):
        with Detector(path, stream=given) as detector, torch.cuda.stream(torch.cuda.Stream()):
            planes = torch.from_numpy(images[0]).cuda().permute(2, 0, 1).contiguous()
            late = torch.zeros_like(planes)
            torch.cuda._sleep(100_000_000)
            late += planes
            assert_agree(detector, expected[:1], [detector(late.permute(1, 2, 0))])


def test_cupy_arrays_and_streams(model):
    cupy = pytest.importorskip("cupy")
    path, images, expected = model
    with cupy.cuda.Stream(non_blocking=True) as stream, Detector(path, stream=stream) as detector:
        flipped = cupy.asarray(images[1][::-1, :, ::-1].copy())
        found = detector.batch([images[0], flipped[::-1, :, ::-1]])
        assert_agree(detector, expected[:2], found)


def test_the_pycuda_example(model):
    pytest.importorskip("pycuda")
    path, images, expected = model
    detect = runpy.run_path(Path(__file__).parents[2] / "examples" / "pycuda_stream.py")["detect"]
    with Detector(path) as detector:
        assert_agree(detector, [expected[0].above(0.3)], [detect(str(path), images[0])])


def test_memory_stays_flat_over_frames(model):
    path, images, _ = model
    readings = []
    with Detector(path) as detector:
        tracemalloc.start()
        for frames in (100, 10_000):
            for frame in range(frames):
                detector(images[frame % 3])
            readings.append((free_bytes(Gpu()), tracemalloc.get_traced_memory()[0]))
        tracemalloc.stop()
    assert readings[0][0] - readings[1][0] < 4 << 20 and readings[1][1] - readings[0][1] < 50_000


def test_memory_stays_flat_over_detectors(model):
    path, images, _ = model
    readings = []
    for detectors in (3, 30):
        for _ in range(detectors):
            with Detector(path) as detector:
                detector(images[0])
        gc.collect()
        readings.append(free_bytes(Gpu()))
    assert readings[0] - readings[1] < 16 << 20
