"""Detects in a PyCUDA program: in its context, on its stream, and from its GPU memory.

python examples/pycuda_stream.py model.plan street.jpg
"""

from __future__ import annotations

import sys

import numpy as np
import pycuda.driver as cuda
from pycuda import gpuarray

from edgedet import Detections, Detector, read_image


def detect(model: str, image: np.ndarray) -> Detections:
    cuda.init()
    # Any context serves a plan. TorchScript needs this one, which PyTorch uses too.
    context = cuda.Device(0).retain_primary_context()
    context.push()
    try:
        stream = cuda.Stream()
        # The detector uses the context that is current now. Close it before that context ends.
        with Detector(model, stream=stream, score_thr=0.3) as detector:
            pinned = cuda.pagelocked_empty(image.shape, np.uint8)
            pinned[:] = image
            frame = gpuarray.empty(image.shape, np.uint8)
            frame.set_async(pinned, stream)  # Your own kernels would follow on this stream.
            return detector(frame)  # It comes after them, and reads the frame where it is.
    finally:
        context.pop()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("Give a plan or TorchScript file, and an image.")
    found = detect(sys.argv[1], read_image(sys.argv[2]))
    for name, score, box in zip(found.names, found.scores, found.boxes, strict=True):
        print(name, f"{score:.2f}", box.round().astype(int).tolist())
