"""Checked calls to the CUDA driver, and one owner for what they allocate."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import accumulate
from typing import Any

import numpy as np

from edgedet.cuda.nvrtc import compiled_kernels
from edgedet.cuda.versions import bindings_major, driver_version
from edgedet.errors import EdgedetError

ALIGNMENT = 256  # TensorRT needs this of every tensor's address.
LEGACY_STREAM = 1  # CU_STREAM_LEGACY: the default stream.

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_NO_TIMING = 2  # CU_EVENT_DISABLE_TIMING
_EXTERNAL = 1  # CU_EVENT_RECORD_EXTERNAL
_PORTABLE_AND_MAPPED = 3  # CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP
_OUT_OF_MEMORY = "CUDA_ERROR_OUT_OF_MEMORY"
_HINTS = {
    _OUT_OF_MEMORY: "Free some GPU memory, or use a smaller batch or input size.",
    "CUDA_ERROR_INVALID_IMAGE": "NVRTC may be newer than the driver. Run `edgedet doctor`.",
}


class CudaError(EdgedetError):
    """A driver call failed."""


class GpuMemoryError(CudaError):
    """The GPU has too little free memory."""


@cache
def driver() -> Any:
    """Return the driver's bindings. They are optional, and slow to import."""
    return import_module("cuda.bindings.driver")


def call(name: str, *arguments: Any) -> Any:
    """Call the driver's function `name`, and return its result, if it has one.

    Raises:
        CudaError: The call failed. It is a `GpuMemoryError` if memory ran out.
    """
    status, *results = getattr(driver(), name)(*arguments)
    if status:
        hint = _HINTS.get(status.name, "Run `edgedet doctor` to check the set-up.")
        error = GpuMemoryError if status.name == _OUT_OF_MEMORY else CudaError
        raise error(f"CUDA's {name} failed with {status.name}.\n{hint}")
    return results[0] if results else None


def attempt(name: str, *arguments: Any) -> Any:
    """Like `call`, but never raise: for queries that may say no, and for clean-up.

    Returns:
        The function's result, True if it has none, or None if it failed.
    """
    status, *results = getattr(driver(), name)(*arguments)
    if status:
        return None
    return results[0] if results else True


@cache
def gpu_problem() -> str | None:
    """Return why no GPU can be used, or None if one can."""
    supported = driver_version()
    if supported is None:  # Asked first, because the bindings are slow to import.
        return "no NVIDIA driver is installed"
    try:
        if (major := bindings_major()) > supported[0]:
            return f"cuda-bindings is for CUDA {major} and the driver for CUDA {supported[0]}"
        (status,) = driver().cuInit(0)
    except (ImportError, RuntimeError, OSError) as problem:
        first_line = str(problem).partition("\n")[0]
        return f"cuda-bindings does not load ({first_line})"
    return f"the NVIDIA driver reports {status.name}" if status else None


def gpu_available() -> bool:
    return gpu_problem() is None


def require_gpu(what: str) -> None:
    """Raise an `EdgedetError` if no GPU can be used. `what`, such as "The plan", starts it."""
    if problem := gpu_problem():
        raise EdgedetError(
            f"{what} needs an NVIDIA GPU, but {problem}.\n"
            "Run `edgedet doctor`, or use the ONNX file, which runs on a CPU."
        )


@dataclass(frozen=True)
class Device:
    """The facts about a GPU that decide which kernels and plans run on it."""

    ordinal: int  # The N of cuda:N.
    name: str
    arch: int  # 87 for compute capability 8.7.
    integrated: bool  # Whether it shares the CPU's memory, as on a Jetson.
    multiprocessors: int  # On a Jetson, those that the power mode leaves on.

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.arch})"


def current_device() -> Device:
    """Describe the GPU of this thread's context or, with no context, the first GPU."""
    handle = attempt("cuCtxGetDevice")
    if handle is None:
        handle = call("cuDeviceGet", 0)

    def attribute(name: str) -> int:
        key = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return call("cuDeviceGetAttribute", key, handle)

    return Device(
        ordinal=int(handle),
        name=call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode(),
        arch=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        integrated=bool(attribute("INTEGRATED")),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
    )


@contextmanager
def using_gpu(index: int | None) -> Iterator[None]:
    """Make a context of GPU `index` current, so that a `Gpu` made in this block is that one.

    It is the caller's context if that is on this GPU, or else the primary one. None does nothing.
    """
    if index is None:
        yield
        return
    require_gpu(f"The device cuda:{index}")
    count = call("cuDeviceGetCount")
    if index >= count:
        known = "only cuda:0" if count == 1 else f"cuda:0 to cuda:{count - 1}"
        raise EdgedetError(
            f"There is no GPU cuda:{index}: this process sees {known}.\n"
            "Choose another, or check CUDA_VISIBLE_DEVICES."
        )
    context = call("cuCtxGetCurrent")
    if not int(context) or current_device().ordinal != index:
        context = _primary_context(index)
    with _pushed(context):
        yield


@contextmanager
def _pushed(context: Any) -> Iterator[None]:
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        attempt("cuCtxPopCurrent")


def pack(sizes: Iterable[int]) -> tuple[list[int], int]:
    """Return the aligned offsets of parts of these sizes in one buffer, and its size."""
    aligned_sizes = (math.ceil(size / ALIGNMENT) * ALIGNMENT for size in sizes)
    *offsets, total = accumulate(aligned_sizes, initial=0)
    return offsets, total


class Tensor(ctypes.Structure):
    """Contiguous float32 or, if `half`, float16 values on the GPU. It mirrors common.cuh."""

    _fields_ = (("address", ctypes.c_void_p), ("half", ctypes.c_int))


def device_address(address: int) -> int | None:
    """Return where the current context's kernels see this memory, or None if they cannot."""
    key = driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
    pointer = attempt("cuPointerGetAttribute", key, address)
    if pointer is None or int(pointer) == 0:
        return None
    return int(pointer)


def record(event: Resource, stream: int) -> None:
    """Record an event that the host can read, even if `stream` is being captured."""
    capturing = int(call("cuStreamIsCapturing", stream))
    call("cuEventRecordWithFlags", event.handle, stream, _EXTERNAL if capturing else 0)


@cache
def _primary_context(ordinal: int) -> Any:
    """Kept until the process ends, as CUDA's runtime does: TensorRT's libraries hold on to it."""
    return call("cuDevicePrimaryCtxRetain", ordinal)


def _release(context: Any, function: str, handle: Any) -> None:
    if attempt("cuCtxPushCurrent", context):
        attempt(function, handle)
        attempt("cuCtxPopCurrent")


class Resource:
    """A driver handle, released by `free` or when the last reference to it goes.

    Args:
        release: The name of the driver's function that frees `handle`, such as "cuMemFree".
    """

    def __init__(self, context: Any, handle: Any, release: str) -> None:
        self.handle = handle
        self.free = weakref.finalize(self, _release, context, release, handle)
        self.free.atexit = False  # By then the caller's context may be gone.

    def __int__(self) -> int:
        return int(self.handle)


class _PinnedMemory(Resource):
    __array_interface__: dict[str, Any]


class Gpu:
    """The context that was current when this was made, or else the first GPU's primary one.

    All methods but `current` and `close` must be called inside `with gpu.current()`.
    """

    def __init__(self) -> None:
        self.device = current_device()
        self.context = call("cuCtxGetCurrent")
        if not int(self.context):
            self.context = _primary_context(self.device.ordinal)
        self._resources: weakref.WeakSet[Resource] = weakref.WeakSet()
        self._module: Resource | None = None
        self._marker: Resource | None = None
        self._kernels: dict[str, Any] = {}

    def current(self) -> AbstractContextManager[None]:
        """Make the context current on this thread, and put the caller's back afterwards."""
        return _pushed(self.context)

    def is_primary(self) -> bool:
        return int(self.context) == int(_primary_context(self.device.ordinal))

    def allocate(self, size: int) -> Resource:
        """Return device memory. `int()` of it is the address."""
        return self._own(call("cuMemAlloc", max(size, 1)), "cuMemFree")

    def constant(self, data: bytes) -> Resource:
        """Return device memory that holds `data`, ready for any stream."""
        memory, stream = self.allocate(len(data)), self.stream()
        source = np.frombuffer(data, np.uint8)
        call("cuMemcpyHtoDAsync", int(memory), source.ctypes.data, len(data), int(stream))
        call("cuStreamSynchronize", int(stream))
        return memory

    def pinned(self, size: int) -> np.ndarray:
        """Return page-locked bytes. They live as long as any view of them, even past `close`."""
        address = call("cuMemHostAlloc", size, _PORTABLE_AND_MAPPED)
        memory = _PinnedMemory(self.context, address, "cuMemFreeHost")
        memory.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (int(address), False),
        }
        return np.asarray(memory)

    def mapped(self, pinned: np.ndarray) -> int:
        """Return the address at which kernels read an array from `pinned`."""
        return int(call("cuMemHostGetDevicePointer", pinned.ctypes.data, 0))

    def stream(self, *, owned: bool = True) -> Resource:
        """Return a new stream. One that is not `owned` outlives `close`."""
        handle = call("cuStreamCreate", _NON_BLOCKING)
        if owned:
            return self._own(handle, "cuStreamDestroy")
        return Resource(self.context, handle, "cuStreamDestroy")

    def event(self, *, timing: bool = False) -> Resource:
        return self._own(call("cuEventCreate", 0 if timing else _NO_TIMING), "cuEventDestroy")

    def wait(self, stream: int, other: int) -> None:
        """Make what comes next on `stream` wait for what is now on `other`."""
        if stream != other:
            self._marker = self._marker or self.event()
            call("cuEventRecord", self._marker.handle, other)
            call("cuStreamWaitEvent", stream, self._marker.handle, 0)

    def capture(self, enqueue: Callable[[int], object]) -> Resource | None:
        """Record what `enqueue(stream)` launches as a graph, or return None if CUDA cannot."""
        private = self.stream()  # The default stream cannot capture, and a caller's may be in use.
        stream = int(private)
        # Relaxed, so that memory may be allocated or freed meanwhile, by this thread or another.
        mode = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call("cuStreamBeginCapture", stream, mode)
        complete = False
        try:
            enqueue(stream)
            complete = True
        except EdgedetError:
            pass  # The same work has run outside a capture, so the capture is what failed.
        finally:
            handle = attempt("cuStreamEndCapture", stream)
        if handle is None:
            return None
        graph = self._own(handle, "cuGraphDestroy")
        runnable = attempt("cuGraphInstantiate", graph.handle, 0) if complete else None
        return None if runnable is None else self._own(runnable, "cuGraphExecDestroy")

    def load_kernels(self) -> Resource:
        """Return the module of all kernels, compiling and loading it on first use."""
        if self._module is None:
            image = np.frombuffer(compiled_kernels(self.device.arch), np.uint8)
            self._module = self._own(call("cuModuleLoadData", image.ctypes.data), "cuModuleUnload")
        return self._module

    def launch(
        self,
        name: str,
        grid: tuple[int, int, int],
        threads: int,
        job: ctypes.Structure,
        stream: int,
    ) -> None:
        """Enqueue the kernel `name` on `stream`.

        Args:
            grid: The number of blocks along x, y and z.
            threads: The number in each block. Blocks are one-dimensional.
            job: The kernel's one argument, which is passed by value.
        """
        if name not in self._kernels:
            module = self.load_kernels().handle
            self._kernels[name] = call("cuModuleGetFunction", module, name.encode())
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(job))
        block = (threads, 1, 1)
        shared_bytes = extra_options = 0
        call(
            "cuLaunchKernel",
            self._kernels[name],
            *grid,
            *block,
            shared_bytes,
            stream,
            ctypes.addressof(arguments),
            extra_options,
        )

    def close(self) -> None:
        """Free all that was made here, except pinned memory and streams that are not owned."""
        for resource in list(self._resources):
            resource.free()
        self._module = self._marker = None
        self._kernels.clear()

    def _own(self, handle: Any, release: str) -> Resource:
        resource = Resource(self.context, handle, release)
        self._resources.add(resource)
        return resource
