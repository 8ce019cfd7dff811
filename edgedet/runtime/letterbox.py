"""An image to the network's input, on the CPU. Inference, validation and calibration share it."""

from __future__ import annotations

import numpy as np

from edgedet.resize import resize
from edgedet.spec import Preprocess


def letterbox(
    image: np.ndarray, preprocess: Preprocess, out: np.ndarray | None = None
) -> np.ndarray:
    """Resize, normalise and pad one image.

    Args:
        image: (H, W, 3) uint8 BGR, with any strides.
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
    if image.shape[:2] != (height, width):
        image = resize(image, height, width, preprocess.resample == "opencv")
    for channel, plane in enumerate(out):
        target = plane[top:bottom, left:right]
        target[:] = image[..., 2 - channel if preprocess.rgb else channel]
        target -= np.float32(preprocess.mean[channel])
        target /= np.float32(preprocess.std[channel])
        plane[:top] = plane[bottom:] = preprocess.pad[channel]
        plane[top:bottom, :left] = plane[top:bottom, right:] = preprocess.pad[channel]
    return out
