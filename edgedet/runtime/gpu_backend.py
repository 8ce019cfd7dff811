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

Enqueue = Callable[[int], object]  # Puts work on the stream that it is given.

# Loading and freeing a network can wait for the whole GPU, which CUDA forbids while any thread
# captures a graph. So these take turns. Replaying a graph does not need the lock.
setup_lock = threading.RLock()


def head_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Return the shapes of `decode.tensors`, wherever NMS runs."""
    return output_shapes(replace(spec, nms="runtime"))


class GpuBackend(ABC):
    """Runs in the CUDA context that was current when it was made, from any thread.

    A subclass sets itself up inside `with self._opening()`.
    """

    on_gpu = True

    def __init__(self, spec: ModelSpec, library: str, stream: int | None) -> None:
        self.spec = spec
        self._gpu = Gpu()
        self.device = self._gpu.device
        self.name = f"{library} on {self.device.name}"
        self.uses_graph = False  # Whether a frame is one graph launch.
        self._callers_stream = stream
        self._live: _Live | None = None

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
    def _opening(self) -> Iterator[_Live]:
        """Allocate, let the caller load the network, then warm up and capture."""
        try:
            with setup_lock, self._gpu.current():
                self._live = live = _Live(self._gpu, self.spec, self._callers_stream)
                yield live
                with self._loaded([]):
                    self._enqueue(live.stream)
                live.replay = self._capture(self._enqueue)
                self.uses_graph = live.replay is not None
                if not self.uses_graph:
                    self.name += ", with no CUDA graph"
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _loaded(self, images: Sequence[Any], start: Resource | None = None) -> Iterator[_Live]:
        """Load a batch, and wait at the end for all that was enqueued."""
        live = self._live
        assert live is not None
        with self._gpu.current():
            try:
                if start is not None:
                    record(start, live.stream)
                live.letterbox.load(images, live.stream)
                yield live
            finally:  # After an error too: the GPU may still be reading the caller's frames.
                call("cuStreamSynchronize", live.stream)

    def _enqueue(
        self, stream: int, done: Callable[[str], None] = lambda stage: None
    ) -> Sequence[Tensor]:
        live = self._live
        assert live is not None
        live.letterbox.run(stream)
        done("letterbox")
        tensors = self._network(stream)
        done("network")
        if live.decoder:
            live.decoder.select(tensors, stream)
            done("decode")
            live.decoder.suppress(live.letterbox.geometry, live.results, stream)
            done("nms")
        host = live.downloaded
        call("cuMemcpyDtoHAsync", host.ctypes.data, live.results.counts, len(host), stream)
        done("download")
        return tensors

    def detect(self, images: Sequence[Any]) -> list[Detections]:
        with self._loaded(images) as live:
            (live.replay or self._enqueue)(live.stream)
        counts, boxes, scores, labels = live.arrays
        return [
            Detections(
                boxes[i, :n].copy(), scores[i, :n].copy(), labels[i, :n].copy(), self.spec.classes
            )
            for i, n in enumerate(counts[: len(images)].tolist())
        ]

    def run_network(self, images: Sequence[Any]) -> Sequence[np.ndarray]:
        """A plan that keeps `decode.tensors` inside gives its count, boxes, scores and labels."""
        outputs = []
        with self._loaded(images) as live:
            tensors = self._enqueue(live.stream)
            for tensor, shape in zip(tensors, head_shapes(self.spec).values(), strict=False):
                host = np.empty(shape, np.float16 if tensor.half else np.float32)
                outputs.append(host)
                source = tensor.address
                call("cuMemcpyDtoHAsync", host.ctypes.data, source, host.nbytes, live.stream)
        return outputs or [array.copy() for array in live.arrays]

    def time_stages(self, images: Sequence[Any]) -> dict[str, float]:
        """The times are those of CUDA events inside a second graph, so they hold no Python."""
        live = self._live
        assert live is not None
        if live.timed is None:
            inner = ("decode", "nms") if live.decoder else ()
            with setup_lock, self._loaded([]):
                for stage in ("start", "upload", "letterbox", "network", *inner, "download"):
                    live.events[stage] = self._gpu.event(timing=True)

                def timed(stream: int) -> None:
                    record(live.events["upload"], stream)
                    self._enqueue(stream, lambda stage: record(live.events[stage], stream))

                live.timed = (self.uses_graph and self._capture(timed)) or timed
        with self._loaded(images, live.events["start"]):
            live.timed(live.stream)
        with self._gpu.current():
            return {
                stage: call("cuEventElapsedTime", before.handle, after.handle)
                for (_, before), (stage, after) in pairwise(live.events.items())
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
                if self._live is not None:
                    self._live.replay = self._live.timed = None  # Graphs go before their network.
                self._unload()
                self._live = None
                self._gpu.close()
        finally:
            if pushed:
                attempt("cuCtxPopCurrent")


class _Live:
    """What an open back end holds."""

    def __init__(self, gpu: Gpu, spec: ModelSpec, stream: int | None) -> None:
        gpu.load_kernels()
        self._own_stream = gpu.stream()
        self.stream = int(self._own_stream) if stream is None else stream or LEGACY_STREAM
        self.letterbox = Letterbox(gpu, spec.preprocess, spec.batch)
        self.decoder = Decoder.for_detections(gpu, spec) if spec.nms == "runtime" else None
        # All results lie in one buffer, so that one copy downloads them.
        rows = (spec.batch, spec.decode.selection.max_per_img)
        layout = [("i4", rows[:1]), ("f4", (*rows, 4)), ("f4", rows), ("i4", rows)]
        offsets, size = pack(4 * math.prod(shape) for _, shape in layout)
        self._results, self.downloaded = gpu.allocate(size), gpu.pinned(size)
        self.results = Results(*(int(self._results) + offset for offset in offsets))
        self.arrays: list[np.ndarray] = [
            np.ndarray(shape, kind, self.downloaded, offset)
            for (kind, shape), offset in zip(layout, offsets, strict=True)
        ]
        self.replay: Enqueue | None = None
        self.timed: Enqueue | None = None
        self.events: dict[str, Resource] = {}  # Each is recorded when its stage ends.
