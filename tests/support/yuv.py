"""YUV frames of noise, which shows any sample that is read from the wrong place."""

import av
import numpy as np

from edgedet.yuv import BT709, FULL_RANGE, LIMITED_RANGE, YuvImage


def yuv_noise(height, width, layout="yuv420p", matrix=BT709, full_range=False, seed=0):
    frame = av.VideoFrame(width, height, layout)
    frame.colorspace, frame.color_range = matrix, FULL_RANGE if full_range else LIMITED_RANGE
    image, rng = YuvImage.of(frame), np.random.default_rng(seed)
    for plane in image.planes:
        plane[:] = rng.integers(0, 256, plane.shape, np.uint8)
    return image
