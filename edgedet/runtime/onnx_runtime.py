"""Runs ONNX files on the CPU, with ONNX Runtime."""

from __future__ import annotations

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from edgedet.formats.model_file import input_shapes, output_shapes, uses_plugins
from edgedet.onnx_setup import default_threads, fp16_is_wrong, load_onnxruntime
from edgedet.runtime.backend import LayerTime
from edgedet.runtime.cpu_backend import CpuBackend, failure
from edgedet.spec import ModelSpec

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxruntime import InferenceSession

_PRECISIONS = {"float": "fp32", "float16": "fp16", "int8": "int8", "uint8": "int8"}


def open_session(
    model: ModelProto | Path,
    spec: ModelSpec,
    threads: int | None = None,
    *,
    trace: Path | None = None,
    unrounded: bool = False,
) -> InferenceSession:
    """Load an edgedet graph of any precision and NMS mode. `model` is not changed.

    Args:
        model: A graph, or the path of a file.
        spec: Describes `model`.
        threads: By default, one for each core that this process may use.
        trace: The start of the name of a file in which to record each node's time.
        unrounded: Whether to run an INT8 graph in FP32, with only its weights rounded.
    """
    onnxruntime = load_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors arrive as exceptions, and need not be printed too.
    options.intra_op_num_threads = threads or default_threads()
    # Workers spin between nodes, which is fast. Between frames, that would starve the decoder.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.load_model_format", "ONNX")  # Whatever the suffix.
    # One memory plan for all runs suits only fixed shapes. With others, 1.18 overwrites tensors
    # that are still in use, from the second run on.
    options.enable_mem_pattern = spec.nms == "runtime" and not spec.two_stage
    if trace is not None:
        options.enable_profiling = True
        options.profile_file_prefix = str(trace)
    # The fallback would print to stdout, and try the same provider again.
    return onnxruntime.InferenceSession(
        _runnable(model, spec, unrounded), options, ["CPUExecutionProvider"], enable_fallback=False
    )


def _runnable(model: ModelProto | Path, spec: ModelSpec, unrounded: bool) -> str | bytes:
    """Return the path or bytes of a graph that ONNX Runtime runs correctly on this CPU."""
    has_our_nodes = uses_plugins(spec)
    widen = spec.precision == "fp16" and fp16_is_wrong()
    if isinstance(model, Path) and not (has_our_nodes or widen or spec.precision == "int8"):
        # The usual case starts sooner without the onnx package. A path must be valid Unicode.
        return str(model) if str(model).isprintable() else model.read_bytes()

    import onnx

    graph = onnx.load(model, format="protobuf") if isinstance(model, Path) else model
    if spec.precision == "int8":
        from edgedet.graph.cpu_int8 import for_cpu
        from edgedet.graph.unrounded import without_rounding

        graph = without_rounding(graph) if unrounded else for_cpu(graph)
    elif widen:
        from edgedet.graph.half import to_float32

        graph = to_float32(graph)
    if has_our_nodes:
        from edgedet.graph.nodes import lower

        graph = lower(graph, spec)
    return graph.SerializeToString()


class OnnxBackend(CpuBackend):
    """Runs an ONNX file. `spec` and `threads` are as in `open_session`.

    Args:
        exact_int8: If False, an INT8 model that is slower in integers runs in FP32.
    """

    def __init__(
        self, path: Path, spec: ModelSpec, *, threads: int | None = None, exact_int8: bool = True
    ) -> None:
        super().__init__(spec, f"ONNX Runtime {load_onnxruntime().__version__} on the CPU")
        self._path, self.threads = path, threads or default_threads()
        self._outputs = list(output_shapes(spec))
        self._inputs = list(input_shapes(spec))
        with _explaining_failures(path):
            self._unrounded = spec.precision == "int8" and not exact_int8 and _gains_nothing(path)
        if self._unrounded:
            self.name += ", in FP32"
        self._session = self._open(self.threads)

    @property
    def _feed(self) -> dict[str, np.ndarray]:
        buffers = {"images": self._images, "geometry": self._geometry}
        return {name: buffers[name] for name in self._inputs}

    def open_lanes(self, count: int) -> list[CpuBackend]:
        # The lanes share one session and its weights. Each caller is itself one of its threads.
        session = self._open(self.threads - count + 1)
        lanes: list[CpuBackend] = []
        for _ in range(count):
            lane = copy(self)
            lane._images, lane._geometry = self._images.copy(), self._geometry.copy()
            lane._session = session
            lanes.append(lane)
        return lanes

    def _open(self, threads: int, trace: Path | None = None) -> InferenceSession:
        with _explaining_failures(self._path):
            return open_session(
                self._path, self.spec, threads, trace=trace, unrounded=self._unrounded
            )

    def _forward(self) -> Sequence[np.ndarray]:
        with _explaining_failures(self._path):
            return self._session.run(self._outputs, self._feed)

    def time_layers(self, images: Sequence[np.ndarray], runs: int) -> list[LayerTime]:
        self._load(images)
        with tempfile.TemporaryDirectory() as folder:
            session = self._open(self.threads, Path(folder) / "trace")
            for _ in range(runs + 1):
                session.run(self._outputs, self._feed)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        # Each event has a start, "ts", and a duration, "dur", in microseconds.
        warm_up_end = min(e["ts"] + e["dur"] for e in events if e["name"] == "model_run")
        layers: dict[tuple[str, str], float] = defaultdict(float)
        for event in events:
            if event["name"].endswith("_kernel_time") and event["ts"] >= warm_up_end:
                details = event["args"]
                name = f"{event['name'].removesuffix('_kernel_time')} ({details['op_name']})"
                tensors = details.get("input_type_shape") or details.get("output_type_shape")
                kind = next(iter(tensors[0])) if tensors else ""
                layers[name, _PRECISIONS.get(kind, kind)] += event["dur"] / 1000 / runs
        return [LayerTime(name, precision, ms) for (name, precision), ms in layers.items()]

    def close(self) -> None:
        self._session = None
        super().close()


def _gains_nothing(path: Path) -> bool:
    import onnx

    from edgedet.graph.unrounded import is_slow_in_integers

    return is_slow_in_integers(onnx.load(path, format="protobuf"))


@contextmanager
def _explaining_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as problem:  # Neither library's exceptions have a base class of their own.
        garbled = isinstance(problem, UnicodeDecodeError)  # The message quotes a damaged name.
        if garbled or type(problem).__module__.startswith(("onnxruntime", "google.protobuf")):
            raise failure(path, problem) from None
        raise
