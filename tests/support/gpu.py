"""Moves arrays to and from a GPU with the driver alone, and compares boxes."""

import numpy as np

from edgedet.cuda.driver import Gpu, Tensor, call


class GpuArray:
    """A copy of an array on the GPU."""

    def __init__(self, gpu, array):
        self.gpu, self.shape, self.dtype = gpu, array.shape, array.dtype
        self.memory = gpu.constant(array.tobytes())
        self.address = int(self.memory)
        self.tensor = Tensor(self.address, array.dtype == np.float16)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (self.address, False),
        }

    def get(self, stream):
        array = np.empty(self.shape, self.dtype)
        call("cuMemcpyDtoHAsync", array.ctypes.data, self.address, array.nbytes, int(stream))
        call("cuStreamSynchronize", int(stream))
        return array


def result_arrays(gpu, batch, rows):
    """Return count, boxes, scores and labels, full of junk that a kernel must overwrite."""
    layout = [("i4", batch), ("f4", (batch, rows, 4)), ("f4", (batch, rows)), ("i4", (batch, rows))]
    return [GpuArray(gpu, np.full(shape, 77, kind)) for kind, shape in layout]


def on_shim():
    return Gpu().device.name == "Host shim"


def free_bytes(gpu):
    from cuda.bindings import driver

    with gpu.current():
        return driver.cuMemGetInfo()[1]


def assert_same_boxes(actual, expected):
    """Each is boxes, scores and labels. They must be in the same order."""
    np.testing.assert_array_equal(actual[2], expected[2])
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-6)
    np.testing.assert_allclose(actual[0], expected[0], atol=2e-3, rtol=1e-5)
