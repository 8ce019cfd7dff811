"""Runs plans, with TensorRT or TensorRT-RTX."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgedet.cache import read_cache, write_cache
from edgedet.cuda.driver import Device, GpuMemoryError, Resource, Tensor, call, require_gpu
from edgedet.engine import trt
from edgedet.engine.inspector import EngineLayer, read_layers
from edgedet.engine.plugins import plugins_owned_by, register_plugins
from edgedet.errors import EdgedetError
from edgedet.formats.model_file import check_shapes, input_shapes, output_shapes, uses_plugins
from edgedet.formats.plan_file import SPEC_OUTPUT
from edgedet.runtime.backend import LayerTime
from edgedet.runtime.gpu_backend import Enqueue, GpuBackend, head_shapes
from edgedet.spec import ModelSpec

_REBUILD = "Rebuild it on this machine, with `edgedet build`."


class PlanBackend(GpuBackend):
    """Runs a plan with the library that built it.

    Args:
        spec: The plan's own, perhaps with a higher score threshold.
        stream: The handle of the CUDA stream to run on. By default, one of its own.

    Raises:
        EdgedetError: There is no GPU, or the plan is for another GPU or TensorRT release.
    """

    def __init__(self, path: Path, spec: ModelSpec, *, stream: int | None = None) -> None:
        require_gpu(f"The plan {path}")  # With no driver, TensorRT crashes as it loads one.
        self._path, self._library = path, _library_for(path, spec)
        super().__init__(spec, str(self._library), stream)
        self._runtime: Any = None
        self._engine: Any = None
        self._context: Any = None
        # TensorRT-RTX's compiled kernels and runtime config. The context only points to them.
        self._rtx_cache: Any = None
        self._rtx_config: Any = None
        self._buffers: list[Resource] = []
        check_fit(path, spec, self._library, self.device)
        with plugins_owned_by(self._gpu, spec), self._opening() as state:
            with self._library.showing_warnings():
                self._load()
            given = {"images": state.letterbox.images, "geometry": state.letterbox.geometry}
            if spec.nms != "runtime":
                given.update(zip(output_shapes(spec), state.results, strict=True))
            self._tensors = self._bind(given)
        if self._rtx_cache is not None:  # After the warm-up, which may have compiled more.
            with self._gpu.current():
                compiled = bytes(self._rtx_cache.serialize() or b"")
            if compiled != read_cache("rtx", self._cache_key):
                write_cache("rtx", self._cache_key, compiled)

    def _load(self) -> None:
        library, api = self._library, self._library.api
        library.errors.clear()
        if not library.is_rtx:
            api.init_libnvinfer_plugins(library.logger, "")
        if uses_plugins(self.spec):
            register_plugins(library)
        self._runtime = api.Runtime(library.logger)
        self._engine = self._runtime.deserialize_cuda_engine(self._path.read_bytes())
        if self._engine is None:
            reason = library.reason()
            if trt.is_out_of_memory(reason):
                raise self._setup_error(reason)
            raise _mismatch_error(self._path, self.spec, library, self.device, reason)
        if library.is_rtx:
            self._configure_rtx()
        self._context = self._new_context()
        if self._context is None:
            raise self._setup_error(library.reason())

    def _new_context(self) -> Any:
        if self._rtx_config is None:
            return self._engine.create_execution_context()
        return self._engine.create_execution_context(self._rtx_config)

    def _setup_error(self, reason: str) -> EdgedetError:
        error = GpuMemoryError if trt.is_out_of_memory(reason) else EdgedetError
        return error(
            f"{self._library} could not set up {self._path}: {reason}.\n"
            "Free some GPU memory, or build with a smaller size or batch."
        )

    def _configure_rtx(self) -> None:
        """TensorRT-RTX compiles its kernels as it makes a context. They are kept on disk."""
        spec = self.spec
        network = (spec.family, spec.precision, spec.batch, spec.preprocess.canvas)
        self._cache_key = (self._library.version, str(self.device), network)
        settings = self._engine.create_runtime_config()
        compiled = settings.create_runtime_cache()
        if stored := read_cache("rtx", self._cache_key):
            compiled.deserialize(stored)  # It refuses those of an older driver, and stays empty.
            self._library.errors.clear()
        settings.set_runtime_cache(compiled)
        self._rtx_cache, self._rtx_config = compiled, settings

    def _bind(self, given: dict[str, int]) -> list[Tensor]:
        """Give each of the engine's tensors an address, and return the head's if it gives them.

        Args:
            given: The addresses that are settled, by tensor name. Other tensors are allocated.
        """
        engine, api = self._engine, self._library.api
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        shapes = {name: tuple(engine.get_tensor_shape(name)) for name in names}
        wanted = input_shapes(self.spec) | output_shapes(self.spec)
        head = head_shapes(self.spec)
        gives_head = head.keys() <= shapes.keys()  # Beside the boxes, if NMS is in a plugin.
        if gives_head:
            wanted |= head
        if self.spec.nms == "onnx":  # After its NMS layer, TensorRT may not know the padded sizes.
            shapes |= {n: wanted[n] for n in names if -1 in shapes[n] and n in wanted}
        check_shapes(self._path, {n: s for n, s in shapes.items() if n != SPEC_OUTPUT}, wanted)
        tensors = {}
        for name, shape in shapes.items():
            kind, address = engine.get_tensor_dtype(name), given.get(name)
            if address is None:
                self._buffers.append(self._gpu.allocate(math.prod(shape) * kind.itemsize))
                address = int(self._buffers[-1])
            self._check(self._context.set_tensor_address(name, address))
            tensors[name] = Tensor(address, kind == api.float16)
        return [tensors[name] for name in head] if gives_head else []

    def _check(self, succeeded: bool) -> None:
        if not succeeded:
            raise EdgedetError(
                f"{self._library} could not run {self._path}: {self._library.reason()}.\n"
                "Run `edgedet doctor` to check the set-up."
            )

    def _network(self, stream: int) -> Sequence[Tensor]:
        self._check(self._context.execute_async_v3(stream))
        return self._tensors

    def _capture(self, enqueue: Enqueue) -> Enqueue | None:
        probe = self._gpu.stream()
        if self.spec.nms == "onnx":  # TensorRT's own NMS layer waits for the host.
            return None
        if self._library.is_rtx and not self._context.is_stream_capturable(int(probe)):
            return None
        return super()._capture(enqueue)

    def layers(self) -> list[EngineLayer]:
        """Return the engine's layers, as TensorRT's inspector describes them."""
        with self._gpu.current():
            inspector = self._engine.create_engine_inspector()
            inspector.execution_context = self._context
            as_json = self._library.api.LayerInformationFormat.JSON
            return read_layers(inspector.get_engine_information(as_json))

    def time_layers(self, images: Sequence[Any], runs: int) -> list[LayerTime]:
        totals_ms: dict[str, float] = {}

        class Profiler(self._library.api.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, name: str, ms: float) -> None:
                totals_ms[name] = totals_ms.get(name, 0.0) + ms

        precisions = {layer.name: layer.precision for layer in self.layers()}
        with self._loaded(images) as state:
            # A context of its own: a profiler makes every run wait, and cannot be taken off.
            with plugins_owned_by(self._gpu, self.spec):
                context = self._new_context()
            self._check(context is not None)
            for name in map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)):
                context.set_tensor_address(name, self._context.get_tensor_address(name))
            context.profiler = profiler = Profiler()
            state.letterbox.run(state.stream)
            for run in range(runs + 1):
                self._check(context.execute_async_v3(state.stream))
                call("cuStreamSynchronize", state.stream)
                if run == 0:  # The warm-up.
                    totals_ms.clear()
            del context, profiler
        return [
            LayerTime(name, precisions.get(name, ""), ms / runs) for name, ms in totals_ms.items()
        ]

    def _unload(self) -> None:
        self._context = None
        self._rtx_config = self._rtx_cache = None
        self._engine = None
        self._runtime = None


def _library_for(path: Path, spec: ModelSpec) -> trt.TensorRT:
    package, installed = _built_by(spec), trt.installed_packages()
    if package not in installed:
        here = f"only {trt.TITLES[installed[0]]}" if installed else "no TensorRT"
        advice = _REBUILD if installed else trt.install_advice(package)
        raise EdgedetError(f"{_origin(path, spec)}, and this machine has {here}.\n{advice}")
    return trt.load_tensorrt(package)


def check_fit(path: Path, spec: ModelSpec, library: trt.TensorRT, device: Device) -> None:
    """Refuse a plan of another TensorRT release, or another or larger GPU, before it is loaded.

    Args:
        spec: The plan's own, whose `built_with` says what it was built by and for.
        library, device: What this machine would run it with.
    """
    same_arch = spec.built_with.get("gpu", str(device)).endswith(f"(sm_{device.arch})")
    if not same_arch or spec.built_with.get(library.package) != library.version:
        raise _mismatch_error(path, spec, library, device)
    # TensorRT sizes some kernels so that all their blocks run at once, and they wait for each
    # other. TensorRT-RTX compiles its kernels on the GPU that runs them.
    needed = int(spec.built_with.get("multiprocessors", 0))
    if library.package == trt.CLASSIC and needed > device.multiprocessors:
        mode = "A Jetson's power mode also sets the number. " if device.integrated else ""
        raise EdgedetError(
            f"{_origin(path, spec)} with {needed} multiprocessors. This GPU has "
            f"{device.multiprocessors}, so the plan could hang.\n{mode}{_REBUILD}"
        )


def _built_by(spec: ModelSpec) -> str:
    return trt.RTX if trt.RTX in spec.built_with else trt.CLASSIC


def _origin(path: Path, spec: ModelSpec) -> str:
    package, gpu = _built_by(spec), spec.built_with.get("gpu")
    version = spec.built_with.get(package, "")
    return f"{path} was built by {trt.TITLES[package]} {version}" + (f" for {gpu}" if gpu else "")


def _mismatch_error(
    path: Path, spec: ModelSpec, library: trt.TensorRT, device: Device, reason: str = ""
) -> EdgedetError:
    refusal = f"It does not load: {reason}.\n" if reason else ""
    return EdgedetError(
        f"{_origin(path, spec)}, and this is {library} on {device}.\n{refusal}{_REBUILD}"
    )
