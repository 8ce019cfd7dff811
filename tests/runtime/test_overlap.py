"""Batches that run side by side give the same boxes, in order."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from edgedet import Detector, EdgedetError, open_source, write_image
from edgedet.data.scenes import Scene
from edgedet.demo import EXPORTED
from edgedet.detector import only_files
from edgedet.openvino_setup import is_x86, openvino_installed
from edgedet.pipeline.protocols import Sink
from edgedet.pipeline.runner import Pipeline
from edgedet.pipeline.stages import Detect
from edgedet.runtime.cpu_backend import CpuBackend
from edgedet.runtime.onnx_runtime import OnnxBackend
from edgedet.runtime.overlap import Lanes, Overlap

SCENE = Scene(0).frame()[0]
IMAGES = [np.roll(SCENE[:, : SCENE.shape[1] - 3 * step], 7 * step, 1) for step in range(14)]


@pytest.fixture(scope="module", params=["onnxruntime", "openvino"])
def opened(request):
    """A detector with two lanes, and each image's boxes when it runs alone."""
    if request.param == "openvino" and not (is_x86() and openvino_installed()):
        pytest.skip("needs OpenVINO")
    with Detector(EXPORTED, backend=request.param, threads=2, score_thr=0.3) as detector:
        detector.batch(IMAGES)
        assert detector._lanes.opening.result()
        yield detector, [detector(image) for image in IMAGES]


def assert_same(results, expected):
    assert sum(map(len, expected)) > len(expected)
    for found, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(found.boxes, wanted.boxes, atol=1e-2)


def test_a_slow_first_image_keeps_its_place(opened, monkeypatch):
    detector, expected = opened
    assert_same(detector.batch(IMAGES), expected)
    second_done, detect = threading.Event(), CpuBackend.detect

    def first_waits(self, images):
        assert images[0] is not IMAGES[0] or second_done.wait(60)
        found = detect(self, images)
        second_done.set()
        return found

    monkeypatch.setattr(CpuBackend, "detect", first_waits)
    assert_same(detector.batch(IMAGES[:3]), expected[:3])


def test_an_iterator_may_fill_one_array_again(opened):
    detector, _ = opened
    frames, buffer = [np.roll(SCENE, 9 * step, 1) for step in range(10)], SCENE.copy()

    def refilled():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    assert_same(detector.batch(refilled()), detector.batch(frames))


def test_streams_and_pipelines_pair_each_frame_with_its_boxes(opened, tmp_path):
    detector, expected = opened
    for index, image in enumerate(IMAGES):
        write_image(tmp_path / f"{index:02}.bmp", image)
    frames, results = zip(*detector.stream(tmp_path), strict=True)
    assert [frame.index for frame in frames] == list(range(len(IMAGES)))
    assert_same(results, expected)

    class Collect(Sink, list):
        def write(self, result):
            self.append(result.detections)

    with open_source(tmp_path) as source:
        assert only_files(source)
        Pipeline(source, Detect(detector, overlap=True), [sink := Collect()]).run(max_frames=11)
    assert_same(sink, expected[:11])


def test_a_bad_image_leaves_nothing_behind_for_the_next_call(opened):
    detector, expected = opened
    with pytest.raises(EdgedetError, match="is None"):
        detector.batch([*IMAGES[:10], None])
    assert_same(detector.batch(IMAGES[10:]), expected[10:])


def test_images_do_not_wait_for_the_lanes_to_open(monkeypatch):
    answered, open_lanes = threading.Event(), OnnxBackend.open_lanes
    monkeypatch.setattr(
        OnnxBackend, "open_lanes", lambda *given: answered.wait(60) and open_lanes(*given)
    )
    with Detector(EXPORTED, backend="onnxruntime", threads=2, score_thr=0.3) as detector:
        results = detector.batch(IMAGES)
        answered.set()
        assert_same(results, [detector(image) for image in IMAGES])
        assert detector._lanes.opening.result()


def test_closing_ends_the_lanes():
    before = set(threading.enumerate())
    with Detector(EXPORTED, threads=2) as detector:
        detector.batch(IMAGES[:10])
        started, overlap = set(threading.enumerate()) - before, detector.overlap()
    assert started and not any(thread.is_alive() for thread in started)
    with pytest.raises(EdgedetError, match="closed"):
        overlap.submit(IMAGES[:1])


def test_a_back_end_that_uploads_ahead_hears_of_each_batch_one_turn_early():
    calls = []
    backend = SimpleNamespace(
        on_gpu=True,
        prefetch=lambda images: calls.append(f"upload {images}"),
        detect=lambda images: calls.append(f"detect {images}") or list(images),
    )
    overlap = Overlap(backend, Lanes(backend), nullcontext, str.upper)
    answers = [overlap.submit("a"), overlap.submit("b"), overlap.drain(), overlap.drain()]
    assert answers == [[], ["A"], ["B"], []]
    assert calls == ["upload b", "detect a", "detect b"]
