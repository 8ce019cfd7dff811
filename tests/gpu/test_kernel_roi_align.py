"""RoIAlign over a pyramid, against torchvision's."""

import numpy as np
import pytest
from support.gpu import GpuArray
from support.heads import CANVAS, random_rois

from edgedet.cuda.roi_align import FeatureMap, roi_align
from edgedet.spec import RoiPooling

pytestmark = pytest.mark.gpu

ODD_ROIS = [
    (0, 0, 0, 0),
    (-50, -60, 10, 5),
    (200, 140, 900, 700),
    (-9e3, 3, 9e3, 40),
    (9, 9, 9.2, 90),
]


def pool(gpu, pooling, rois, maps, channels_last=False):
    stored = [GpuArray(gpu, m.transpose(0, 2, 3, 1) if channels_last else m) for m in maps]
    levels = [
        FeatureMap(s.address, m.shape, channels_last) for s, m in zip(stored, maps, strict=True)
    ]
    shape = (rois.size // 4, maps[0].shape[1], pooling.output_size, pooling.output_size)
    pooled, boxes = GpuArray(gpu, np.full(shape, 77, maps[0].dtype)), GpuArray(gpu, rois)
    stream = gpu.stream()
    roi_align(gpu, pooling, boxes.address, rois.shape[1], levels, pooled.tensor, int(stream))
    return pooled.get(stream)


def pyramid(rng, dtype=np.float32, channels=11):
    shapes = [(2, channels, CANVAS[0] // stride, CANVAS[1] // stride) for stride in (4, 8, 16)]
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("dtype", "channels_last", "ratio", "size", "channels"),
    [
        ("f4", False, 0, 7, 11),
        ("f2", True, 0, 7, 48),
        ("f4", True, 2, 3, 1),
        ("f4", True, 0, 2, 19),
        ("f2", False, 1, 5, 8),
    ],
)
def test_matches_torchvision(gpu, dtype, channels_last, ratio, size, channels):
    torch = pytest.importorskip("torch")
    from edgedet.runtime.torch_pooling import pool_rois

    rng = np.random.default_rng(0)
    pooling = RoiPooling(
        strides=(4, 8, 16), output_size=size, sampling_ratio=ratio, finest_scale=20
    )
    maps, rois = pyramid(rng, dtype, channels), random_rois(rng, 30)
    rois[0, : len(ODD_ROIS)] = ODD_ROIS
    expected = pool_rois(pooling, torch.from_numpy(rois), list(map(torch.from_numpy, maps)))
    actual = pool(gpu, pooling, rois, maps, channels_last)
    np.testing.assert_allclose(actual, expected.numpy(), atol=3e-3 if dtype == "f2" else 1e-4)


def test_junk_boxes_stay_inside_the_maps(gpu):
    """TensorRT times a plugin on whatever its buffers hold."""
    rng = np.random.default_rng(0)
    rois = rng.choice(np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e9, 0, 50]), (2, 100, 4))
    pooled = pool(
        gpu, RoiPooling(strides=(4, 8, 16), output_size=2), rois, pyramid(rng, channels=1)
    )
    assert (np.abs(pooled) < 10).all()
