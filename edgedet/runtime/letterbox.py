"""An image to the network's input, on the CPU. Inference, validation and calibration share it."""

from __future__ import annotations

import numpy as np

from edgedet.resize import resize, resize_by_pillow
from edgedet.spec import Preprocess
from edgedet.yuv import Pixels, as_bgr


def resized_bgr(image: Pixels, preprocess: Preprocess) -> np.ndarray:
    """Return the image at `preprocess.resized`, as (h, w, 3) BGR with any strides.

    It is uint8, or float32 where "torch" resampling changed its size.
    """
    height, width = preprocess.resized(*image.shape[:2])
    if image.shape[:2] == (height, width):
        return as_bgr(image)
    if preprocess.resample == "pillow":
        return resize_by_pillow(image, height, width)
    return resize(image, height, width, preprocess.resample == "opencv")


def letterbox(image: Pixels, preprocess: Preprocess, out: np.ndarray | None = None) -> np.ndarray:
    """Resize, normalise and pad one image.

    Args:
        image: (H, W, 3) uint8 BGR, with any strides, or a `YuvImage`.
        out: A C-contiguous array to hold the result. All of it is written.

    Returns:
        (3, *canvas) float32, in the network's channel order.
    """
    shape = (3, *preprocess.canvas)
    if out is None:
        out = np.empty(shape, np.float32)
    elif out.shape != shape or out.dtype != np.float32 or not out.flags.c_contiguous:
        raise ValueError(f"out must be contiguous float32 {shape}, not {out.dtype} {out.shape}")

    height, width = preprocess.resized(*image.shape[:2])
    top, left = preprocess.offset(*image.shape[:2])
    bottom, right = top + height, left + width
    resized = resized_bgr(image, preprocess)
    for channel, plane in enumerate(out):
        target = plane[top:bottom, left:right]
        target[:] = resized[..., 2 - channel if preprocess.rgb else channel]
        target -= np.float32(preprocess.mean[channel])
        target /= np.float32(preprocess.std[channel])
        plane[:top] = plane[bottom:] = preprocess.pad[channel]
        plane[top:bottom, :left] = plane[top:bottom, right:] = preprocess.pad[channel]
    return out
