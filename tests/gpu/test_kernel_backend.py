"""The whole frame-to-boxes path, around a network that passes its input on as logits and deltas."""

import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from support.gpu import GpuArray, assert_same_boxes, free_bytes, on_shim
from support.yuv import yuv_noise

from edgedet.cuda import driver
from edgedet.cuda.driver import Gpu, Tensor, call, using_gpu
from edgedet.cuda.upload import Uploader
from edgedet.cuda.versions import bindings_major
from edgedet.engine import check_process
from edgedet.errors import EdgedetError
from edgedet.runtime import gpu_backend
from edgedet.runtime.gpu_backend import GpuBackend
from edgedet.runtime.letterbox import letterbox
from edgedet.runtime.overlap import Lanes
from edgedet.runtime.postprocess import Postprocessor
from edgedet.spec import Coder, Decode, Level, ModelSpec, Preprocess, Selection
from edgedet.tiling.grid import windows
from edgedet.tiling.merge import merge
from edgedet.tiling.overlap import TiledOverlap, crops

pytestmark = pytest.mark.gpu

ANCHORS = ((0.0, 0.0, 4.0, 4.0), (0.0, 0.0, 3.0, 7.0), (0.0, 0.0, 9.0, 3.0))
SPEC = ModelSpec(
    classes=("a", "b", "c", "d"),
    family="identity",
    batch=2,
    preprocess=Preprocess(size=(16, 24), canvas=(16, 24), mean=(128,) * 3, std=(64,) * 3),
    decode=Decode(
        num_classes=4,
        coder=Coder(stds=(0.2,) * 4),
        selection=Selection(score_thr=0.75, max_per_img=20),
        levels=(Level(grid=(8, 12), stride=(2, 2), base_anchors=ANCHORS),),
    ),
)


class Identity(GpuBackend):
    def __init__(self, stream=None, capturable=True, loads=True, spec=SPEC):
        super().__init__(spec, "Identity", stream)
        self.capturable = capturable
        with self._opening() as state:
            self.images = state.letterbox.images
            if not loads:
                raise EdgedetError("damaged")

    def _network(self, stream):
        if not self.capturable and int(call("cuStreamIsCapturing", stream)):
            raise EdgedetError("not in a capture")
        return [Tensor(self.images, False)] * 2

    def _unload(self):
        pass


def noise(seed):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 256, (*rng.integers(10, 90, 2), 3), np.uint8)


def check(backend, images, given=None):
    for image, found in zip(images, backend.detect(given or images), strict=True):
        output = letterbox(image, SPEC.preprocess).reshape(-1, 4)
        geometry = SPEC.preprocess.geometry(*image.shape[:2])
        expected = Postprocessor(SPEC.decode)([output, output], geometry)
        assert_same_boxes((found.boxes, found.scores, found.labels), expected)
        assert len(found) or not image.any()


@pytest.mark.parametrize("capturable", [True, False])
def test_full_short_and_blank_batches(capturable):
    with closing(Identity(capturable=capturable)) as backend:
        assert backend.uses_graph == capturable
        check(backend, [noise(0), noise(1)])
        check(backend, [noise(2)])
        check(backend, [noise(0) * 0, noise(3)])
        stages = backend.time_stages([noise(4)])
        assert list(stages) == ["upload", "letterbox", "network", "decode", "nms", "download"]
        assert min(stages.values()) >= 0 and stages["nms"] > 0
        check(backend, [noise(5)])


@pytest.mark.parametrize("use_nms", [True, False])
@pytest.mark.parametrize("scores", ["logits", "probabilities"])
def test_finished_boxes_with_centred_padding(scores, use_nms):
    """The "network" gives its input as scores and corners, so the pixels are scaled to suit."""
    selection = Selection(score_thr=0.75, min_size=None, use_nms=use_nms, max_per_img=20)
    decode = Decode(
        num_classes=4, boxes="finished", scores=scores, rows=(288,), selection=selection
    )
    std = 255 if scores == "probabilities" else 32
    preprocess = replace(SPEC.preprocess, padding="centred", mean=(0,) * 3, std=(std,) * 3)
    images = [noise(0), noise(1)]
    with closing(Identity(spec=replace(SPEC, decode=decode, preprocess=preprocess))) as backend:
        detections, outputs = backend.detect_with_outputs(images)
    for slot, (image, found) in enumerate(zip(images, detections, strict=True)):
        geometry = preprocess.geometry(*image.shape[:2])
        expected = Postprocessor(decode)([output[slot] for output in outputs], geometry)
        assert len(found) and any(geometry[4:])
        assert_same_boxes((found.boxes, found.scores, found.labels), expected)


def test_a_frame_is_one_upload_and_one_graph_launch(monkeypatch):
    names, bindings = [], driver.driver()

    class Spy:
        def __getattr__(self, name):
            names.append(name)
            return getattr(bindings, name)

    with closing(Identity()) as backend:
        backend.detect([noise(0)])
        monkeypatch.setattr(driver, "driver", Spy)
        backend.detect([noise(0)])
        work = [n for n in names if any(w in n for w in ("Launch", "Memcpy", "Alloc", "Synch"))]
    upload = [] if backend.device.integrated else ["cuMemcpyHtoDAsync"]
    assert work == [*upload, "cuGraphLaunch", "cuStreamSynchronize"]


def test_results_do_not_change_with_the_next_frame():
    with closing(Identity()) as backend:
        (first,) = backend.detect([noise(0)])
        before = first.boxes.copy()
        backend.detect([noise(1)])
    np.testing.assert_array_equal(first.boxes, before)


def test_a_pinned_frame_outlives_the_back_end():
    image = noise(0)
    with closing(Identity()) as backend:
        frame = backend.pinned_frame(*image.shape[:2])
        frame[:] = image
        check(backend, [frame])
    np.testing.assert_array_equal(frame, image)


@pytest.mark.parametrize("named", [True, False])
def test_waits_for_the_stream_that_fills_a_gpu_array(gpu, named):
    image, producer = noise(0), gpu.stream()
    array, source = GpuArray(gpu, image * 0), gpu.pinned(image.size)
    source[:] = image.ravel()
    with closing(Identity()) as backend:
        stream = int(producer) if named else driver.LEGACY_STREAM
        call("cuMemcpyHtoDAsync", array.address, source.ctypes.data, image.size, stream)
        array.__cuda_array_interface__["stream"] = stream if named else None
        check(backend, [image], [array])


@pytest.mark.parametrize("default", [True, False])
def test_runs_on_the_callers_stream(gpu, monkeypatch, default):
    stream, launches = gpu.stream(), []

    def spy(name, *arguments):
        launches.extend(arguments[1:] if name == "cuGraphLaunch" else ())
        return call(name, *arguments)

    monkeypatch.setattr(gpu_backend, "call", spy)
    with closing(Identity(stream=0 if default else int(stream))) as backend:
        check(backend, [noise(0)])
    assert launches == [driver.LEGACY_STREAM if default else int(stream)]
    call("cuStreamSynchronize", int(stream))  # It is still the caller's.


@pytest.fixture
def callers_context():
    """A current context that is not the primary one, as pycuda.autoinit makes."""
    settings = [] if bindings_major() == 12 else [None]
    context = call("cuCtxCreate", *settings, 0, Gpu().device.ordinal)
    yield context
    gc.collect()
    call("cuCtxPopCurrent")
    call("cuCtxDestroy", context)


def test_runs_in_the_callers_context_and_leaves_it_current(callers_context):
    with closing(Identity()) as backend, ThreadPoolExecutor(1) as pool:
        check(backend, [noise(0)], [GpuArray(Gpu(), noise(0))])
        pool.submit(check, backend, [noise(1)]).result()
    assert not Gpu().is_primary() and int(call("cuCtxGetCurrent")) == int(callers_context)


def test_an_array_of_another_context_is_refused(callers_context):
    if not on_shim():
        pytest.skip("a real driver may let contexts share memory")
    array = GpuArray(Gpu(), noise(0))
    with ThreadPoolExecutor(1) as pool, closing(pool.submit(Identity).result()) as backend:
        with pytest.raises(EdgedetError, match="another GPU or CUDA context"):
            backend.detect([noise(1), array])
        check(backend, [noise(2)])
    array.memory.free()


def test_a_named_gpu_is_used_from_any_thread_and_the_callers_context_stays(callers_context):
    last = call("cuDeviceGetCount") - 1
    with using_gpu(Gpu().device.ordinal):
        assert not Gpu().is_primary()
    with using_gpu(last):
        backend = Identity()
    with closing(backend), ThreadPoolExecutor(1) as pool:
        assert backend.device.ordinal == last and backend.device.multiprocessors > 0
        check(backend, [noise(0)])
        pool.submit(check, backend, [noise(1)]).result()
    assert int(call("cuCtxGetCurrent")) == int(callers_context)
    with pytest.raises(EdgedetError, match=f"no GPU cuda:{last + 1}: .* cuda:{last}"):
        using_gpu(last + 1).__enter__()


def test_a_check_runs_on_the_gpu_that_built_the_plan(monkeypatch, tmp_path):
    source = "from edgedet.cuda.driver import Gpu\ncheck = lambda: [Gpu().device.ordinal]"
    (tmp_path / "which_gpu.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(check_process, "CHECK", "which_gpu:check")
    last = call("cuDeviceGetCount") - 1
    assert check_process.run_check([], last) == [last]


def test_raw_outputs_are_the_networks():
    images = [noise(0), noise(1)]
    with closing(Identity()) as backend:
        logits, deltas = backend.run_network(images)
        check(backend, [noise(2)])
    expected = [letterbox(image, SPEC.preprocess).reshape(-1, 4) for image in images]
    np.testing.assert_array_equal(logits, expected)
    np.testing.assert_array_equal(deltas, expected)


def test_back_ends_open_and_run_in_several_threads():
    def work(seed):
        with closing(Identity()) as backend:
            for step in range(3):
                check(backend, [noise(10 * seed + step)])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_memory_stays_flat_over_frames_and_back_ends():
    def cycle():
        with pytest.raises(EdgedetError):
            Identity(loads=False)
        with closing(Identity()) as backend:
            backend.detect([noise(0)])
            backend.time_stages([noise(1)])
        backend.close()
        return backend

    meter, slack = Gpu(), 0 if on_shim() else 4 << 20  # A real driver has pools of its own.
    cycle(), gc.collect()
    before = free_bytes(meter)
    closed = [cycle() for _ in range(5)]
    assert before - free_bytes(meter) <= slack and closed

    images = [noise(seed) for seed in range(4)]
    with closing(Identity()) as backend:
        tracemalloc.start()
        readings = []
        for _ in range(2):
            for image in images * 5:
                backend.detect([image])
            # Python's attribute cache keeps a varying number of the names that NumPy looks up.
            sys._clear_type_cache()
            gc.collect()
            readings.append((free_bytes(meter), tracemalloc.get_traced_memory()[0]))
        tracemalloc.stop()
    assert readings[0][0] - readings[1][0] <= slack and readings[1][1] - readings[0][1] < 2000


def test_the_next_batch_may_be_uploaded_during_this_one():
    batches = [[yuv_noise(40, 60, seed=seed), noise(seed)] for seed in range(4)]
    with closing(Identity()) as backend:
        for batch, following in pairwise(batches):  # The last is still waiting when it closes.
            backend.prefetch(following)
            check(backend, batch)


@pytest.mark.parametrize("kind", ["bgr", "strided", "pinned", "gpu", "yuv420p", "nv12"])
def test_tiles_are_cut_from_one_upload(gpu, monkeypatch, kind):
    uploads, staged = [], Uploader.staged
    monkeypatch.setattr(Uploader, "staged", lambda *args: uploads.append(1) or staged(*args))
    image = given = np.random.default_rng(0).integers(0, 256, (100, 70, 3), np.uint8)
    with closing(Identity()) as backend:
        if kind == "strided":
            image = given = image[::-1, :, ::-1]
        elif kind == "pinned":
            given = backend.pinned_frame(100, 70)
            given[:] = image
        elif kind == "gpu":
            given = GpuArray(gpu, image)
        elif kind != "bgr":
            image = given = yuv_noise(100, 70, kind)
        parts = windows(100, 70, (36, 44))
        found = backend.detect_windows(given, parts.tolist())
        assert len(uploads) == (kind not in ("pinned", "gpu"))
        for tile, one in zip(crops(image, parts), found, strict=True):
            [alone] = backend.detect([tile])
            assert len(one) and one.to_json() == alone.to_json()

        tiled = TiledOverlap(backend, Lanes(backend), nullcontext, lambda found: found, (36, 44))
        [merged] = tiled.submit([given]) + tiled.drain()
        assert merged.to_json() == merge(found, parts, SPEC.decode.selection).to_json()
