"""What the GPU back ends share: all that is around the network, as one CUDA graph."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from edgedet.cuda.decode import Decoder, Results
from edgedet.cuda.driver import (
    LEGACY_STREAM,
    Gpu,
    Resource,
    Tensor,
    attempt,
    call,
    pack,
    record,
)
from edgedet.cuda.letterbox import Letterbox
from edgedet.detections import Detections
from edgedet.formats.model_file import output_shapes
from edgedet.spec import ModelSpec

RESULT_TYPES = ("int32", "float32", "float32", "int32")  # In the order of `result_shapes`.

Enqueue = Callable[[int], object]  # Puts work on the stream that it is given.

# Loading and freeing a network can wait for the whole GPU, which CUDA forbids while any thread
# captures a graph. So these take turns. Replaying a graph does not need the lock.
setup_lock = threading.RLock()


def result_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a batch's count, boxes, scores and labels, wherever NMS runs."""
    return output_shapes(replace(spec, nms="plugin"))


def head_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Return the shapes of `decode.tensors`, wherever NMS runs."""
    return output_shapes(replace(spec, nms="runtime"))


class GpuBackend(ABC):
    """Runs in the CUDA context that was current when it was made, from any thread.

    A subclass sets itself up inside `with self._opening()`.

    Args:
        library: What runs the network, for `name`.
        stream: The handle of the caller's CUDA stream, or None for one of its own.
    """

    on_gpu = True

    def __init__(self, spec: ModelSpec, library: str, stream: int | None) -> None:
        self.spec = spec
        self._gpu = Gpu()
        self.device = self._gpu.device
        self.name = f"{library} on {self.device.name}"
        self.uses_graph = False  # Whether a frame is one graph launch.
        self._callers_stream = stream
        self._state: _GpuState | None = None
        self._next_images: Sequence[Any] = ()

    @abstractmethod
    def _network(self, stream: int) -> Sequence[Tensor]:
        """Enqueue the network. Return `decode.tensors`, or nothing if it keeps them inside."""

    @abstractmethod
    def _unload(self) -> None:
        """Drop the network. It may not have been loaded."""

    def _capture(self, enqueue: Enqueue) -> Enqueue | None:
        """Return what replays `enqueue` as a graph, or None if it cannot be captured."""
        graph = self._gpu.capture(enqueue)
        if graph is None:
            return None
        return lambda stream: call("cuGraphLaunch", graph.handle, stream)

    @contextmanager
    def _opening(self) -> Iterator[_GpuState]:
        """Allocate, let the caller load the network, then warm up and capture."""
        try:
            with setup_lock, self._gpu.current():
                self._state = state = _GpuState(self._gpu, self.spec, self._callers_stream)
                yield state
                with self._loaded([]):
                    self._enqueue(state.stream)
                state.replay = self._capture(self._enqueue)
                self.uses_graph = state.replay is not None
                if not self.uses_graph:
                    self.name += ", with no CUDA graph"
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _loaded(self, images: Sequence[Any], start: Resource | None = None) -> Iterator[_GpuState]:
        """Load a batch, and wait at the end for all that was enqueued."""
        state = self._state
        assert state is not None
        with self._gpu.current():
            try:
                if start is not None:
                    record(start, state.stream)
                state.letterbox.load(images, state.stream)
                yield state
            finally:  # After an error too: the GPU may still be reading the caller's frames.
                call("cuStreamSynchronize", state.stream)

    def _enqueue(
        self, stream: int, done: Callable[[str], None] = lambda stage: None
    ) -> Sequence[Tensor]:
        """Enqueue a whole frame, calling `done` after each stage. Return what `_network` did."""
        state = self._state
        assert state is not None
        state.letterbox.run(stream)
        done("letterbox")
        tensors = self._network(stream)
        done("network")
        if state.decoder:
            state.decoder.select(tensors, stream)
            done("decode")
            state.decoder.suppress(state.letterbox.geometry, state.results, stream)
            done("nms")
        host = state.downloaded
        call("cuMemcpyDtoHAsync", host.ctypes.data, state.results.counts, len(host), stream)
        done("download")
        return tensors

    def prefetch(self, images: Sequence[Any]) -> None:
        """Have the next `detect` upload `images` during its network, for the `detect` after it.

        They must not change until then.
        """
        self._next_images = images

    def detect(self, images: Sequence[Any]) -> list[Detections]:
        next_images, self._next_images = self._next_images, ()
        with self._loaded(images) as state:
            (state.replay or self._enqueue)(state.stream)
            if next_images:
                state.letterbox.prefetch(next_images)
        counts, boxes, scores, labels = state.arrays
        return [
            Detections(
                boxes[i, :n].copy(), scores[i, :n].copy(), labels[i, :n].copy(), self.spec.classes
            )
            for i, n in enumerate(counts[: len(images)].tolist())
        ]

    def detect_windows(self, image: Any, windows: Sequence[Sequence[int]]) -> list[Detections]:
        """Detect in any number of (x1, y1, x2, y2) parts of an image, which is uploaded once.

        Each result is in its window's own pixels. In a `YuvImage`, the corners must be even.
        """
        with self._loaded([]) as state:
            crops = state.letterbox.crops(image, windows, state.stream)
        found = []
        for start in range(0, len(crops), self.spec.batch):
            found += self.detect(crops[start : start + self.spec.batch])
        return found

    def run_network(self, images: Sequence[Any]) -> Sequence[np.ndarray]:
        """A plan that keeps `decode.tensors` inside gives its count, boxes, scores and labels."""
        outputs = []
        with self._loaded(images) as state:
            tensors = self._enqueue(state.stream)
            for tensor, shape in zip(tensors, head_shapes(self.spec).values(), strict=False):
                host = np.empty(shape, np.float16 if tensor.half else np.float32)
                outputs.append(host)
                source = tensor.address
                call("cuMemcpyDtoHAsync", host.ctypes.data, source, host.nbytes, state.stream)
        return outputs or [array.copy() for array in state.arrays]

    def detect_with_outputs(
        self, images: Sequence[Any]
    ) -> tuple[list[Detections], Sequence[np.ndarray]]:
        """Runs twice, so that the boxes are those of the CUDA graph, as in `detect`."""
        return self.detect(images), self.run_network(images)

    def time_stages(self, images: Sequence[Any]) -> dict[str, float]:
        """The times are those of CUDA events inside a second graph, so they hold no Python."""
        state = self._state
        assert state is not None
        if state.timed is None:
            inner = ("decode", "nms") if state.decoder else ()
            with setup_lock, self._loaded([]):
                for stage in ("start", "upload", "letterbox", "network", *inner, "download"):
                    state.events[stage] = self._gpu.event(timing=True)

                def timed(stream: int) -> None:
                    record(state.events["upload"], stream)
                    self._enqueue(stream, lambda stage: record(state.events[stage], stream))

                replay = self._capture(timed) if self.uses_graph else None
                state.timed = replay or timed
        with self._loaded(images, state.events["start"]):
            state.timed(state.stream)
        with self._gpu.current():
            return {
                stage: call("cuEventElapsedTime", before.handle, after.handle)
                for (_, before), (stage, after) in pairwise(state.events.items())
            }

    def pinned_frame(self, height: int, width: int) -> np.ndarray:
        with self._gpu.current():
            frame = self._gpu.pinned(height * width * 3).reshape(height, width, 3)
        frame[:] = 0
        return frame

    def close(self) -> None:
        # The caller's context may be gone by now, and its memory with it.
        pushed = attempt("cuCtxPushCurrent", self._gpu.context) is not None
        try:
            with setup_lock:
                if self._state is not None:
                    self._state.replay = self._state.timed = None  # Graphs go before their network.
                    if pushed:
                        self._state.letterbox.forget_prefetched()
                self._unload()
                self._state = None
                self._gpu.close()
        finally:
            if pushed:
                attempt("cuCtxPopCurrent")


class _GpuState:
    """The stream, kernels' launchers and buffers that an open back end holds."""

    def __init__(self, gpu: Gpu, spec: ModelSpec, stream: int | None) -> None:
        gpu.load_kernels()
        self._own_stream = gpu.stream()
        if stream is None:
            self.stream = int(self._own_stream)
        else:
            self.stream = stream or LEGACY_STREAM  # The handle 0 means the default stream.
        self.letterbox = Letterbox(gpu, spec.preprocess, spec.batch)
        self.decoder = Decoder.for_detections(gpu, spec) if spec.nms == "runtime" else None
        # All results lie in one buffer, so that one copy downloads them.
        layout = list(zip(map(np.dtype, RESULT_TYPES), result_shapes(spec).values(), strict=True))
        offsets, size = pack(kind.itemsize * math.prod(shape) for kind, shape in layout)
        self._results, self.downloaded = gpu.allocate(size), gpu.pinned(size)
        self.results = Results(*(int(self._results) + offset for offset in offsets))
        self.arrays: list[np.ndarray] = [
            np.ndarray(shape, kind, self.downloaded, offset)
            for (kind, shape), offset in zip(layout, offsets, strict=True)
        ]
        self.replay: Enqueue | None = None  # Launches a frame's CUDA graph.
        self.timed: Enqueue | None = None  # The same work, with an event after each stage.
        self.events: dict[str, Resource] = {}  # Each is recorded when its stage ends.
