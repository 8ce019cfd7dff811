import cv2
import numpy as np
import pytest

from edgedet.resize import resize_by_taps
from edgedet.runtime.letterbox import letterbox
from edgedet.spec import Preprocess


def random_case(seed, resample):
    rng = np.random.default_rng(seed)
    size = tuple(rng.choice([1, 2, 31, 64, 90], 2).tolist())
    preprocess = Preprocess(
        size=size,
        canvas=(size[0] + seed % 3, size[1] + seed % 2 * 7),
        keep_ratio=seed % 5 > 0,
        rgb=seed % 4 > 0,
        resample=resample,
        rounding=["half_up", "half_even", "down"][seed % 3],
        padding=["right_below", "centred"][seed // 6 % 2],
        pad=(0.0, -1.0, 2.0),
    )
    shape = rng.choice([1, 2, 31, 64, 128, 333], 2)
    return rng.integers(256, size=(*shape, 3), dtype=np.uint8), preprocess


def normalise_and_pad(resized, preprocess):
    pixels = (resized[..., ::-1] if preprocess.rgb else resized).astype(np.float32)
    canvas = np.full((*preprocess.canvas, 3), preprocess.pad, np.float32)
    mean, std = np.float32(preprocess.mean), np.float32(preprocess.std)
    spare = np.subtract(preprocess.canvas, pixels.shape[:2])
    top, left = spare // 2 if preprocess.padding == "centred" else (0, 0)
    canvas[top : top + len(pixels), left : left + pixels.shape[1]] = (pixels - mean) / std
    return canvas.transpose(2, 0, 1)


@pytest.mark.parametrize("seed", range(60))
def test_equals_resizing_then_normalising_then_padding(seed):
    image, preprocess = random_case(seed, "opencv")
    resized = cv2.resize(image, preprocess.resized(*image.shape[:2])[::-1])
    out = np.full((3, *preprocess.canvas), np.nan, np.float32)
    assert letterbox(image, preprocess, out) is out
    np.testing.assert_array_equal(out, normalise_and_pad(resized, preprocess))


@pytest.mark.parametrize("seed", range(30))
def test_torch_resampling_equals_interpolate(seed):
    torch = pytest.importorskip("torch")
    image, preprocess = random_case(seed, "torch")
    pixels = torch.from_numpy(image).permute(2, 0, 1)[None].float()
    size = preprocess.resized(*image.shape[:2])
    resized = torch.nn.functional.interpolate(pixels, size, mode="bilinear")[0].permute(1, 2, 0)
    expected = normalise_and_pad(resized.numpy(), preprocess)
    np.testing.assert_allclose(letterbox(image, preprocess), expected, atol=5e-4)


@pytest.mark.parametrize("seed", range(40))
def test_resizing_without_opencv_gives_its_bytes(seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(0, 256, (*rng.integers(1, 300, 2), 3), np.uint8)[::-1, :, ::-1]
    height, width = (
        rng.integers(1, 300, 2).tolist() if seed % 4 else (max(n // 2, 1) for n in image.shape[:2])
    )
    expected = cv2.resize(image.copy(), (width, height))
    np.testing.assert_array_equal(resize_by_taps(image, height, width, True), expected, strict=True)
    expected = cv2.resize(image.astype(np.float32), (width, height))
    np.testing.assert_allclose(resize_by_taps(image, height, width, False), expected, atol=0.02)


@pytest.mark.parametrize("source", [(9, 15), (15, 25), (3, 35), (1, 1), (1, 15), (21, 1)])
def test_a_resize_that_only_picks_pixels_gives_opencvs_bytes(source):
    image = np.random.default_rng(0).integers(0, 256, (*source, 3), np.uint8)
    expected = cv2.resize(image, (5, 3))
    np.testing.assert_array_equal(resize_by_taps(image, 3, 5, True), expected, strict=True)
    np.testing.assert_array_equal(resize_by_taps(image, 3, 5, False), expected)
