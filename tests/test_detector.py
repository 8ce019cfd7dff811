import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from support.toy import BLUE, GREEN, RED, toy_model, toy_scene

from edgedet import Detector, EdgedetError

BOXES = [(10, 10, 30, 40), (60, 50, 100, 90)]
SCENE = toy_scene(96, 128, BOXES)
modes = pytest.mark.parametrize("nms", ["runtime", "plugin", "onnx"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return toy_model(tmp_path_factory.mktemp("toy") / "toy.onnx")


@pytest.fixture
def detector(model):
    with Detector(model, threads=1) as opened:
        yield opened


def assert_boxes(found, boxes, atol=0.1):
    assert found.boxes.shape == (len(boxes), 4)
    for box in boxes:
        assert np.abs(found.boxes - box).max(axis=1).min() <= atol


@modes
def test_boxes_scores_and_names(tmp_path, nms):
    path = toy_model(tmp_path / "m.onnx", classes=("red", "grün", "青"), nms=nms)
    boxes = [*BOXES, (104, 4, 120, 20)]
    with Detector(path) as detector:
        found = detector(toy_scene(96, 128, boxes, [RED, GREEN, BLUE]))
    assert_boxes(found, boxes)
    assert [found.names[row] for row in found.boxes[:, 0].argsort()] == ["red", "grün", "青"]
    assert (np.diff(found.scores) <= 0).all()
    assert [a.dtype for a in (found.boxes, found.scores, found.labels)] == ["f4", "f4", "i4"]


@modes
@pytest.mark.parametrize("keep_ratio", [True, False])
def test_a_wide_image_gives_boxes_in_its_own_pixels(tmp_path, nms, keep_ratio):
    path = toy_model(tmp_path / "m.onnx", size=(180, 320), nms=nms, keep_ratio=keep_ratio)
    boxes = [(40, 40, 120, 100), (1180, 280, 1280, 360)]
    assert_boxes(Detector(path)(toy_scene(360, 1280, boxes)), boxes, atol=0.5)


@modes
def test_300_separate_objects_all_come_back(tmp_path, nms):
    path = toy_model(tmp_path / "m.onnx", size=(600, 800), nms=nms, max_per_img=1000)
    boxes = [(x, y, x + 12, y + 14) for x in range(9, 800, 40) for y in range(7, 600, 40)]
    assert len(boxes) == 300
    assert_boxes(Detector(path, threads=1)(toy_scene(600, 800, boxes)), boxes)


@modes
def test_each_image_of_a_batch_gives_what_it_gives_alone(tmp_path, nms):
    images = [SCENE, toy_scene(200, 100, [(20, 100, 70, 150)]), toy_scene(9, 9), SCENE[::-1], SCENE]
    alone = Detector(toy_model(tmp_path / "1.onnx", nms=nms))
    together = Detector(toy_model(tmp_path / "3.onnx", batch=3, nms=nms))
    results = [*together.batch(iter(images)), together(images[1])]
    assert list(map(len, results)) == [2, 1, 0, 2, 2, 1]
    for image, found in zip([*images, images[1]], results, strict=True):
        np.testing.assert_allclose(found.boxes, alone(image).boxes, atol=1e-3)
    assert together.batch([]) == []


@modes
def test_a_blank_frame_after_a_busy_one_has_no_boxes_and_changes_no_result(tmp_path, nms):
    detector = Detector(toy_model(tmp_path / "m.onnx", nms=nms))
    busy = detector(SCENE)
    for blank in (toy_scene(96, 128), toy_scene(5, 128)):  # The second leaves most of the canvas.
        found = detector(blank)
        assert (found.boxes.shape, found.scores.shape, found.names) == ((0, 4), (0,), [])
    assert_boxes(busy, BOXES)


@modes
def test_the_threshold_keeps_a_score_that_equals_it(tmp_path, nms):
    path = toy_model(tmp_path / "m.onnx", nms=nms)
    best, second = Detector(path)(SCENE).scores.tolist()
    counts = [len(Detector(path, score_thr=t)(SCENE)) for t in (0, second, second + 1e-6, best, 1)]
    assert counts == [2, 2, 1, 1, 0]


LAYOUTS = {
    "Fortran order": np.asfortranarray,
    "a crop": lambda a: np.pad(a, ((3, 3), (5, 5), (0, 0)))[3:-3, 5:-5],
    "reversed axes": lambda a: a[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    "reversed rows": lambda a: a[::-1].copy()[::-1],
    "three channels of four": lambda a: np.pad(a, ((0, 0), (0, 0), (0, 1)))[..., :3],
    "every second pixel": lambda a: a.repeat(2, 0).repeat(2, 1)[::2, ::2],
    "planar": lambda a: a.transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "read-only": lambda a: np.frombuffer(a.tobytes(), np.uint8).reshape(a.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("zoom", [1, 3])
def test_any_strides(detector, layout, zoom):
    image = toy_scene(96, 128, BOXES, [RED, GREEN]).repeat(zoom, 0).repeat(zoom, 1)
    view = LAYOUTS[layout](image)
    assert_boxes(detector(view), np.multiply(BOXES, zoom))
    np.testing.assert_array_equal(view, image)


@pytest.mark.parametrize("shape", [(1, 1), (1, 70000), (70000, 1), (2160, 3840)])
def test_any_size(detector, shape):
    assert len(detector(np.broadcast_to(np.uint8(9), (*shape, 3)))) == 0


class OnGpu:
    @property
    def __cuda_array_interface__(self):
        return {"shape": (4, 4, 3), "typestr": "|u1", "data": (0, False), "version": 3}


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (SCENE / 255, "float64"),
        (SCENE.astype(np.uint16), "uint16"),
        (SCENE.astype(np.int8), "int8"),
        (SCENE[..., 0], r"\(96, 128\)"),
        (SCENE[None], r"\(1, 96, 128, 3\)"),
        (SCENE.transpose(2, 0, 1), r"\(3, 96, 128\)"),
        (np.zeros((9, 9, 4), np.uint8), r"\(9, 9, 4\)"),
        (SCENE[:0], r"\(0, 128, 3\)"),
        (None, "imread"),
        ("street.jpg", "Detector.stream"),
        ([SCENE], "Detector.batch"),
        (Image.new("RGB", (9, 9)), "not a Image"),
        (OnGpu(), "runs on the CPU"),
    ],
)
def test_a_wrong_image_is_an_error_and_the_detector_goes_on(detector, image, message):
    with pytest.raises(EdgedetError, match=message):
        detector(image)
    assert_boxes(detector(SCENE), BOXES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_thr": 30}, "0 to 1"),
        ({"score_thr": float("nan")}, "0 to 1"),
        ({"score_thr": "high"}, "0 to 1"),
        ({"device": "gpu"}, "'cuda'"),
        ({"device": "cuda"}, "edgedet build"),
        ({"threads": 0}, "threads"),
        ({"stream": "default"}, "not a CUDA stream"),
    ],
)
def test_a_wrong_option_is_an_error(model, options, message):
    with pytest.raises(EdgedetError, match=message):
        Detector(model, **options)


@pytest.mark.parametrize("name", ["模型 [1].ONNX", "m.ort", "m.json", os.fsdecode(b"caf\xe9")])
@pytest.mark.parametrize("nms", ["runtime", "plugin"])
def test_any_file_name(tmp_path, name, nms):
    assert_boxes(Detector(toy_model(tmp_path / name, nms=nms))(SCENE), BOXES)


def test_threads_share_detectors_and_get_their_own_boxes(model, detector):
    other = Detector(model, threads=1)

    def work(number):
        box = (8 + number, 20, 30 + number, 44)
        for _ in range(25):
            assert_boxes((detector, other)[number % 2](toy_scene(96, 128, [box])), [box])

    with ThreadPoolExecutor(6) as pool:
        assert len(list(pool.map(work, range(6)))) == 6


def test_closing_waits_for_a_call_and_later_calls_are_errors(detector):
    running = threading.Event()

    def work():
        with pytest.raises(EdgedetError, match="closed"):
            while True:
                assert_boxes(detector(SCENE), BOXES)
                running.set()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        running.wait(30)
        detector.close()
        future.result()
    detector.close()


def test_stream_and_pinned_frame(detector, tmp_path):
    Image.fromarray(SCENE).save(tmp_path / "a.png")
    ((frame, found),) = detector.stream(tmp_path)
    assert_boxes(found, BOXES)
    pinned = detector.pinned_frame(96, 128)
    pinned[:] = frame.image
    assert_boxes(detector(pinned), BOXES)


def run_python(code, *arguments, **variables):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def test_a_first_result_imports_nothing_that_it_does_not_need(model):
    code = """
import json, sys, edgedet
from edgedet.runtime.model_info import describe_model
describe_model(sys.argv[1])
early = list(sys.modules)
import numpy
edgedet.Detector(sys.argv[1])(numpy.zeros((9, 9, 3), "uint8"))
print(json.dumps([early, list(sys.modules)]))
"""
    early, late = run_python(code, model)
    assert not {"numpy", "rich", "cv2", "onnxruntime"} & set(early)
    assert not {"torch", "onnx", "av", "cuda", "PIL", "rich"} & set(late)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_many_frames_and_detectors(tmp_path):
    """EDGEDET_SOAK_FRAMES makes the run longer."""
    code = """
import json, os, sys, numpy, edgedet
from edgedet.analysis.profiling.sensors import resident_bytes

def usage():
    return [resident_bytes(), *(len(os.listdir(f"/proc/self/{n}")) for n in ("fd", "task"))]

def frames(count):
    for index in range(count):
        image = numpy.zeros((40 + index % 37, 48 + index % 11, 3), "uint8")
        image[8:24, 8:30] = 255
        assert len(detector(image)) == 1

def detectors(count):
    for _ in range(count):
        with edgedet.Detector(sys.argv[2], threads=2) as opened:
            opened(numpy.zeros((9, 9, 3), "uint8"))
        kept.append(opened)  # Closing must free the model, with no help from the collector.

detector, kept = edgedet.Detector(sys.argv[1], threads=1), []
frames(500), detectors(20)
before = usage()
sizes = [before[0]]
for _ in range(5):
    frames(int(os.environ.get("EDGEDET_SOAK_FRAMES", 10_000)) // 5)
    sizes.append(resident_bytes())
middle = usage()
detectors(200)
print(json.dumps([before, middle, usage(), sizes]))
"""
    models = toy_model(tmp_path / "small.onnx", size=(32, 32)), toy_model(tmp_path / "m.onnx")
    # Otherwise glibc keeps a few freed megabytes, more or fewer by chance.
    before, middle, after, sizes = run_python(code, *models, MALLOC_MMAP_THRESHOLD_="65536")
    # A leak shows in every fifth of the run. A long run also takes a single step of 0.65 MB.
    *others, largest = sorted(np.diff(sizes))
    assert sum(others) < 100_000 and largest < 750_000
    assert after[0] - middle[0] < 3_000_000  # An input buffer for each would be 29 MB.
    assert before[1:] == middle[1:] == after[1:]
