"""Upload and letterbox, against the CPU's, which is cv2.resize."""

import platform
from dataclasses import replace

import numpy as np
import pytest
from support.gpu import GpuArray
from support.yuv import yuv_noise

from edgedet.cuda.driver import call
from edgedet.cuda.letterbox import Letterbox
from edgedet.cuda.upload import Uploader
from edgedet.runtime.letterbox import letterbox
from edgedet.spec import Preprocess
from edgedet.yuv import BT601, BT709, BT2020

pytestmark = pytest.mark.gpu

PREPROCESS = Preprocess(size=(60, 135), canvas=(64, 160), pad=(-1.0, 0.0, 2.0))
SIZES = [(60, 135), (120, 270), (1080, 1920), (360, 1280), (7, 9), (1, 1), (500, 3), (61, 134)]


def noise(height, width):
    return np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)


def run(gpu, kernel, images, preprocess=PREPROCESS):
    stream, result = gpu.stream(), np.empty((len(images), 3, *preprocess.canvas), np.float32)
    kernel.load(images, int(stream))
    kernel.run(int(stream))
    call("cuMemcpyDtoHAsync", result.ctypes.data, kernel.images, result.nbytes, int(stream))
    call("cuStreamSynchronize", int(stream))
    return result


@pytest.fixture(params=["own memory", "shared memory"])
def either_gpu(request, gpu):
    """A desktop GPU can read pinned memory too, so it can take a Jetson's path."""
    gpu.device = replace(gpu.device, integrated=request.param == "shared memory")
    return gpu


@pytest.mark.parametrize(
    "preprocess",
    [
        PREPROCESS,
        replace(PREPROCESS, keep_ratio=False, rgb=False),
        replace(PREPROCESS, padding="centred", rounding="half_even"),
        replace(PREPROCESS, padding="centred", rounding="down", map_back="one_ratio"),
    ],
)
def test_every_bit_equals_opencv(either_gpu, preprocess):
    kernel = Letterbox(either_gpu, preprocess, 2)
    for sizes in zip(SIZES, SIZES[::-1], strict=True):
        images = [noise(*size) for size in sizes]
        expected = [letterbox(image, preprocess) for image in images]
        np.testing.assert_array_equal(run(either_gpu, kernel, images), expected, err_msg=str(sizes))


def test_the_geometry_of_centred_frames(gpu):
    preprocess = replace(PREPROCESS, padding="centred", map_back="one_ratio")
    kernel, stream, rows = Letterbox(gpu, preprocess, 2), gpu.stream(), np.empty((2, 6), np.float32)
    run(gpu, kernel, [noise(500, 3), noise(7, 90)])
    call("cuMemcpyDtoHAsync", rows.ctypes.data, kernel.geometry, rows.nbytes, int(stream))
    call("cuStreamSynchronize", int(stream))
    np.testing.assert_allclose(rows, [(60, 0.36, 0.12, 0.12, 2, 79), (10.5, 135, 1.5, 1.5, 26, 12)])


def test_float_resampling_equals_pytorch(gpu):
    torch = pytest.importorskip("torch")
    preprocess = replace(PREPROCESS, resample="torch", rgb=False, mean=(0, 0, 0), std=(1, 1, 1))
    kernel = Letterbox(gpu, preprocess, 1)
    for size in SIZES:
        image, (height, width) = noise(*size), preprocess.resized(*size)
        planes = torch.from_numpy(image).permute(2, 0, 1)[None].float()
        expected = torch.nn.functional.interpolate(planes, (height, width), mode="bilinear")
        actual = run(gpu, kernel, [image])[..., :height, :width]
        np.testing.assert_allclose(actual, expected.numpy(), atol=0.05)


@pytest.mark.parametrize("pinned", [False, True])
def test_any_strides(either_gpu, pinned):
    image = noise(400, 300)
    if pinned:
        image, source = either_gpu.pinned(image.size).reshape(image.shape), image
        image[:] = source
    planar = image.reshape(3, 400, 300).transpose(1, 2, 0)
    flat = np.broadcast_to(image[:1], image.shape)
    kernel = Letterbox(either_gpu, PREPROCESS, 1)
    for view in (image, image[9:70, 5:99], image[::-1, ::-2, ::-1], image[5:], planar, flat):
        np.testing.assert_array_equal(
            run(either_gpu, kernel, [view])[0], letterbox(view, PREPROCESS)
        )


@pytest.mark.parametrize("pixel_bytes", [3, 4, 5, 6])
def test_wide_loads_at_every_alignment_stay_inside_the_frame(gpu, pixel_bytes):
    """Each frame ends with its allocation, and on the host shim the next byte faults."""
    gpu.device = replace(gpu.device, integrated=True)
    preprocess = Preprocess(size=(5, 17), canvas=(5, 17), keep_ratio=False)
    kernel, memory = Letterbox(gpu, preprocess, 2), gpu.pinned(4096)
    memory[:] = np.random.default_rng(0).integers(0, 256, len(memory))
    for width in range(1, 18):
        image = memory[-3 * width * pixel_bytes :].reshape(3, width, pixel_bytes)[..., -3:]
        views = [image, image[..., ::-1]]
        expected = [letterbox(view, preprocess) for view in views]
        np.testing.assert_array_equal(run(gpu, kernel, views, preprocess), expected)


def test_a_frame_of_several_chunks(either_gpu):
    preprocess = Preprocess(size=(700, 40), canvas=(700, 40), keep_ratio=False)
    kernel = Letterbox(either_gpu, preprocess, 1)
    for image in (noise(1080, 1920), noise(2160, 1500)):
        actual = run(either_gpu, kernel, [image], preprocess)[0]
        np.testing.assert_array_equal(actual, letterbox(image, preprocess))


def test_a_gpu_array_is_read_where_it_is(gpu):
    image, kernel = noise(200, 300), Letterbox(gpu, PREPROCESS, 2)
    whole, view = GpuArray(gpu, image), GpuArray(gpu, image)
    flipped = image[::-1, 10:200]
    view.__cuda_array_interface__.update(
        shape=flipped.shape, strides=flipped.strides, data=(view.address + 199 * 900 + 30, False)
    )
    expected = [letterbox(image, PREPROCESS), letterbox(flipped, PREPROCESS)]
    np.testing.assert_array_equal(run(gpu, kernel, [whole, view]), expected)


@pytest.mark.parametrize("layout", ["yuv420p", "nv12"])
@pytest.mark.parametrize(
    ("matrix", "full_range"), [(BT601, False), (BT709, False), (BT601, True), (BT2020, False)]
)
def test_yuv_frames_give_what_their_bgr_does(either_gpu, layout, matrix, full_range):
    """FFmpeg's bytes are the kernel's on x86. Elsewhere it rounds to nearest, and not down."""
    preprocess = replace(PREPROCESS, mean=(0, 0, 0), std=(1, 1, 1))
    levels = 0 if platform.machine() == "x86_64" else 3
    kernel = Letterbox(either_gpu, preprocess, 2)
    for size in [(60, 134), (180, 320), (432, 770), (80, 100), (16, 16)]:
        image = yuv_noise(*size, layout, matrix, full_range)
        from_yuv, from_bgr = run(either_gpu, kernel, [image, image.to_bgr()])
        np.testing.assert_allclose(from_yuv, from_bgr, atol=levels, rtol=0, err_msg=str(size))


def test_pillow_resampling_is_within_a_level_of_pillows(gpu):
    preprocess = replace(PREPROCESS, resample="pillow", mean=(0, 0, 0), std=(1, 1, 1))
    kernel = Letterbox(gpu, preprocess, 1)
    for size in [(60, 135), (120, 270), (333, 500), (7, 9), (1, 1), (500, 3), (61, 134)]:
        actual, expected = run(gpu, kernel, [noise(*size)])[0], letterbox(noise(*size), preprocess)
        np.testing.assert_allclose(actual, expected, atol=1, rtol=0, err_msg=str(size))
        assert np.abs(actual - expected).mean() < 0.02


def test_a_prefetched_batch_is_uploaded_once_and_disturbs_no_other(either_gpu, monkeypatch):
    kernel, stream = Letterbox(either_gpu, PREPROCESS, 2), either_gpu.stream()
    batches = [[yuv_noise(90, 160, seed=seed), noise(70 + seed, 99)] for seed in range(4)]
    expected = [run(either_gpu, kernel, batch) for batch in batches]
    uploads, staged = [], Uploader.staged
    monkeypatch.setattr(Uploader, "staged", lambda *given: uploads.append(1) or staged(*given))
    result = np.empty_like(expected[0])
    for now, ahead in [(0, 1), (1, 2), (2, 3), (0, 1), (1, 2)]:  # Batch 3 is never asked for.
        kernel.load(batches[now], int(stream))
        kernel.prefetch(batches[ahead])
        kernel.run(int(stream))
        call("cuMemcpyDtoHAsync", result.ctypes.data, kernel.images, result.nbytes, int(stream))
        call("cuStreamSynchronize", int(stream))
        np.testing.assert_array_equal(result, expected[now])
    kernel.forget_prefetched()
    assert len(uploads) == 2 * (5 + 2)
