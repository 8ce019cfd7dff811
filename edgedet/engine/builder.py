"""Builds a TensorRT plan from an exported ONNX file. Needs no PyTorch."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto

from edgedet import output_kinds
from edgedet.cache import read_cache, write_cache
from edgedet.cuda.driver import Gpu, gpu_available, gpu_problem, require_gpu
from edgedet.engine import trt
from edgedet.engine.build_progress import run_monitored
from edgedet.engine.check_process import run_check
from edgedet.engine.plan_names import SOURCE_KEY, source_id
from edgedet.engine.plugins import describe_nodes, register_plugins
from edgedet.errors import EdgedetError
from edgedet.files import PathLike, atomic_write, require_output
from edgedet.formats.model_file import damaged, model_kind, read_spec, uses_plugins
from edgedet.formats.plan_file import MAX_NAME_BYTES, SPEC_OUTPUT, pack_spec, read_plan_spec
from edgedet.formats.result import ModelResult
from edgedet.graph.nodes import with_nms
from edgedet.graph.weak_typing import allow_low_precision, widen
from edgedet.runtime.parity.images import RealImages, read_real_images
from edgedet.spec import ModelSpec, NmsMode

_UNCHECKED_INT8 = (
    "This plan may gain nothing from INT8: TensorRT-RTX does not promise to run convolutions in "
    "INT8. On the GPU, `edgedet profile` shows each layer's precision."
)


class _BuildError(EdgedetError):
    """TensorRT read the graph, and made no plan of it."""


def builder_available() -> bool:
    """Whether this machine can build: with TensorRT and a GPU, or with TensorRT-RTX."""
    return trt.builder_package() is not None


def load_builder() -> trt.TensorRT:
    """Return the library that builds here, or raise an error that says what is missing."""
    package = trt.builder_package()
    if package is None:
        if trt.installed_packages():
            require_gpu("Building with TensorRT")
        advice = trt.install_advice(trt.CLASSIC if gpu_available() else trt.RTX)
        raise EdgedetError(f"Building a plan needs TensorRT or TensorRT-RTX.\n{advice}")
    return trt.load_tensorrt(package)


def build_plan(
    onnx_path: PathLike,
    output: PathLike,
    *,
    nms: NmsMode | None = None,
    progress: bool = True,
    check_on: PathLike | RealImages | None = None,
    origin: PathLike | None = None,
) -> ModelResult:
    """Build a plan with the precision of the ONNX file, and check it where there is a GPU.

    A plan that fails its check is not written. One whose check cannot run is, with a note.

    Args:
        onnx_path: A file that `edgedet export` wrote.
        output: Where to write the plan. Only an earlier plan is replaced.
        nms: By default "onnx" if the file was exported with it. Otherwise "plugin" on TensorRT,
            and "runtime" on TensorRT-RTX.
        progress: Whether to draw a progress bar on a terminal.
        check_on: An image, a folder of images or a video to check the plan on.
        origin: The checkpoint that the ONNX file was made from, if that file is temporary.

    Returns:
        The plan's path and spec, and notes on what was and was not checked.

    Raises:
        EdgedetError: No builder is installed, the build failed, or the plan failed its check.
    """
    source = Path(onnx_path)
    if (kind := model_kind(source)) != "onnx":
        what = "already a plan" if kind == "plan" else "a TorchScript file"
        raise EdgedetError(f"{source} is {what}. Build from an ONNX file or a checkpoint.")
    exported = read_spec(source)
    target = require_output(output, [source], output_kinds.PLAN)
    library = load_builder()
    real = read_real_images(check_on)  # A wrong path is reported before the build.
    gpu = Gpu() if gpu_available() else None
    built_with = {**exported.built_with, library.package: library.version}
    built_with[SOURCE_KEY] = source_id(origin or source, target)
    if gpu:
        built_with["gpu"] = str(gpu.device)
        built_with["multiprocessors"] = str(gpu.device.multiprocessors)
    spec = replace(exported, nms=choose_nms(library, exported, nms), built_with=built_with)

    with atomic_write(target, output_kinds.PLAN) as temporary:
        with temporary.open("wb") as file:  # Opened first: a build can take many minutes.
            plan, notes = _build_with_fallback(library, gpu, source, spec, progress)
            file.write(plan)
        del plan  # On a Jetson, the check needs that memory.
        read_plan_spec(temporary)  # Raises if TensorRT did not keep the spec.
        if gpu:
            notes += run_check([temporary, spec, source, real], gpu.device.ordinal)
        else:
            notes.append(f"The plan was not checked: running it needs a GPU, and {gpu_problem()}.")
            if spec.precision == "int8":
                notes.append(_UNCHECKED_INT8)
    return ModelResult(target, spec, tuple(notes))


def choose_nms(library: trt.TensorRT, spec: ModelSpec, asked: NmsMode | None) -> NmsMode:
    """Return the NMS mode of the plan. TensorRT-RTX can crash on what is refused here.

    Args:
        spec: That of the ONNX file.
        asked: The user's choice, or None for the default that `build_plan` describes.

    Raises:
        EdgedetError: `library` cannot build this model, or this mode.
    """
    if asked not in (None, *get_args(NmsMode)):
        raise EdgedetError(f"The NMS mode must be plugin, runtime or onnx, not {asked!r}.")
    if asked is None and spec.nms == "onnx":  # Such a file is meant for a runtime without ours.
        asked = "onnx"
    if not library.is_rtx:
        return asked or "plugin"
    if spec.two_stage:
        raise EdgedetError(
            f"{library} cannot build {spec.family}: it has no RoIAlign, NMS or plugins.\n"
            "Build with TensorRT 10 or 11, or export to TorchScript, which also runs on a GPU."
        )
    if asked not in (None, "runtime"):
        lacks = "takes no plugins" if asked == "plugin" else "has no NMS layer"
        raise EdgedetError(
            f"{library} {lacks}, so it cannot build --nms {asked}.\n"
            "Use --nms runtime, which gives the same boxes, or build with TensorRT 10 or 11."
        )
    return "runtime"


def _build_with_fallback(
    library: trt.TensorRT, gpu: Gpu | None, source: Path, spec: ModelSpec, progress: bool
) -> tuple[Any, list[str]]:
    """Return the plan and notes. TensorRT 10 gets a second try at INT8: see `weak_typing`."""
    try:
        return _build(library, gpu, source, spec, progress, strongly_typed=True), []
    except _BuildError as error:
        if spec.precision != "int8" or library.is_rtx or library.release >= (11, 0):
            raise
        first_try = str(error).splitlines()[0]
    try:
        plan = _build(library, gpu, source, spec, progress, strongly_typed=False)
    except EdgedetError as error:
        raise EdgedetError(f"{first_try}\nWith FP32 scales too, {error}") from None
    return plan, [f"{first_try} So it was built weakly typed, with FP32 scales."]


def _build(
    library: trt.TensorRT,
    gpu: Gpu | None,
    source: Path,
    spec: ModelSpec,
    progress: bool,
    *,
    strongly_typed: bool,
) -> Any:
    """Parse and build once, and return the serialised plan as TensorRT's own buffer."""
    api, model = library.api, _graph(source, spec)
    exact_nodes = set() if strongly_typed else widen(model)
    graph = model.SerializeToString()
    del model
    library.errors.clear()
    current = gpu.current if gpu else nullcontext
    with current():
        if not library.is_rtx:
            api.init_libnvinfer_plugins(library.logger, "")  # RoiAlign is one of NVIDIA's.
        if uses_plugins(spec):
            register_plugins(library)
        if gpu:
            gpu.load_kernels()  # Reports a missing NVRTC now, and not after the build.
        builder = api.Builder(library.logger)
        typed_flag = 1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = builder.create_network(typed_flag if strongly_typed else 0)
        parser = api.OnnxParser(network, library.logger)
        if not parser.parse(graph):
            reason = parser.get_error(0).desc() if parser.num_errors else library.reason()
            raise EdgedetError(
                f"{library} cannot read {source}: {' '.join(reason.split())[:400]}\n"
                "Export the model again with this version of edgedet."
            )
        spec_weights = _embed_spec(api, network, spec)
        config = builder.create_builder_config()
        config.clear_flag(api.BuilderFlag.TF32)  # It would round FP32 inputs to 10 bits.
        config.profiling_verbosity = api.ProfilingVerbosity.DETAILED  # For layers' precisions.
        if not strongly_typed:
            allow_low_precision(api, network, config, exact_nodes)
        built_with = spec.built_with
        cache_key = (library.version, built_with.get("gpu"), built_with.get("multiprocessors"))
        if library.is_rtx:
            _configure_rtx(api, config, gpu)
        else:
            timings = _load_timings(config, read_cache("timings", cache_key))

        def build() -> Any:
            with current():
                return builder.build_serialized_network(network, config)

        plan = run_monitored(api, config, build, progress)
        del spec_weights  # The network only points to them.
        if plan is None:
            raise _build_error(library, source, spec)
        if not library.is_rtx:
            write_cache("timings", cache_key, bytes(timings.serialize()))
        return plan


def _configure_rtx(api: Any, config: Any, gpu: Gpu | None) -> None:
    # Otherwise the engine may allocate as it runs, and cannot be captured in a CUDA graph.
    config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if gpu:  # The default is any GPU from Ampere on.
        config.num_compute_capabilities = 1
        config.set_compute_capability(api.ComputeCapability.CURRENT, 0)


def _build_error(library: trt.TensorRT, source: Path, spec: ModelSpec) -> _BuildError:
    """Give TensorRT's own reason, and the next step that fits it."""
    if any(map(trt.is_out_of_memory, library.errors.copy())):
        advice = "Memory ran out. Close other programs, or export with a smaller size or batch."
    elif spec.nms == "onnx":
        advice = "Try --nms plugin: some releases cannot build the shapes that --nms onnx needs."
    elif spec.precision == "int8":
        advice = "Export with --fp16, or try another release of TensorRT."
    else:
        advice = "The Python logger edgedet.tensorrt has all its messages, at the level DEBUG."
    return _BuildError(f"{library} could not build {source}: {library.reason()}.\n{advice}")


def _graph(source: Path, spec: ModelSpec) -> ModelProto:
    """Return the ONNX graph in the plan's NMS mode, with the attributes that the plugins read."""
    try:
        model = with_nms(onnx.load(source, format="protobuf"), spec.nms)
    except DecodeError as problem:
        raise damaged(source, problem) from None
    describe_nodes(model, spec)
    # The check compares the head's outputs too. They are in memory anyway, as the plugin's inputs.
    # An "onnx" plan gets no more outputs: a server such as Triton must be told of each one.
    if spec.nms == "plugin":
        declared = {value.name: value for value in model.graph.value_info}
        model.graph.output.extend(declared[n] for n in spec.decode.tensors if n in declared)
    return model


def _embed_spec(api: Any, network: Any, spec: ModelSpec) -> np.ndarray | None:
    """Store the spec in the network's name or, if it is too long, in a constant output.

    Returns:
        The constant's values, if there is one. The caller must keep them until the build ends.
    """
    text = pack_spec(spec)
    if len(text) <= MAX_NAME_BYTES:
        network.name = text.decode()
        return None
    padding = bytes(-len(text) % 4)  # The constant is int32.
    words = np.frombuffer(text + padding, np.int32).copy()
    tensor = network.add_constant(words.shape, api.Weights(words)).get_output(0)
    tensor.name = SPEC_OUTPUT
    network.mark_output(tensor)
    return words


def _load_timings(config: Any, stored: bytes) -> Any:
    """Attach the timings of earlier builds, or new ones if TensorRT refuses them."""
    ignore_mismatch = False  # Another GPU's timings would choose the wrong kernels.
    timings = config.create_timing_cache(stored)
    if timings is None or not config.set_timing_cache(timings, ignore_mismatch):
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, ignore_mismatch)
    return timings
