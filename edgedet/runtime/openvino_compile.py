"""Compiles an edgedet ONNX file with OpenVINO, and keeps the result for the next start."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from edgedet import __version__
from edgedet.cache import read_cache, write_cache
from edgedet.files import cache_dir
from edgedet.formats.model_file import uses_plugins
from edgedet.openvino_setup import load_openvino
from edgedet.spec import ModelSpec, Preprocess

_ROW_MARGIN = 2  # Spare bytes at each end of a row of `pixels`, where the graph swaps channels.
_WHOLE_LEVEL = 1e-5  # A level this near to a whole number differs by float32's rounding at most.
_CACHE = "openvino"
_CACHE_FORMAT = 7  # Raise it when the same file compiles to another graph.
_CACHE_BYTES = 1 << 30  # An entry holds a model's weights. Beyond this, the oldest go.
_SETTINGS = {
    "PERFORMANCE_HINT": "LATENCY",
    "INFERENCE_PRECISION_HINT": "f32",  # The default is BF16 where the CPU has it.
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # Round nothing that the file does not round.
    "ENABLE_CPU_PINNING": False,  # Two programs would pin their threads to the same cores.
}


@cache
def _core() -> Any:
    return load_openvino().Core()


def takes_bytes(preprocess: Preprocess) -> bool:
    """Whether resized images are whole numbers, so that the network can normalise them itself."""
    return preprocess.resample != "torch"


def padding_color(preprocess: Preprocess) -> np.ndarray | None:
    """Return the BGR bytes that are normalised to the padding's values, if there are any."""
    levels = np.multiply(preprocess.pad, preprocess.std) + preprocess.mean
    color = levels.round().clip(0, 255)
    if np.abs(color - levels).max() > _WHOLE_LEVEL:
        return None
    return color.astype(np.uint8)[:: -1 if preprocess.rgb else 1]


def compile_file(
    path: Path, spec: ModelSpec, *, threads: int, streams: int = 1, timed: bool = False
) -> Any:
    """Return OpenVINO's `CompiledModel` of a file. It computes in FP32, and in INT8 where told to.

    If `takes_bytes`, the input `images` gives way to `pixels`, (B, H, W * 3) uint8 BGR with as
    many spare bytes before each row as after it. Its padding must have the `padding_color`. Where
    there is none, `inside`, (B, H, W * 3) uint8, must be 1 on the image and 0 on its padding.

    Args:
        threads: For all streams together. 0 leaves the number to OpenVINO.
        streams: How many requests may run at once.
        timed: Whether requests record each layer's time.

    Raises:
        RuntimeError: OpenVINO cannot read or compile the graph.
    """
    core, content = _core(), path.read_bytes()
    settings = {**_SETTINGS, "INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": streams}
    if timed:
        return core.compile_model(_read(content, spec), "CPU", {**settings, "PERF_COUNT": True})
    key = (_identity(content, spec), settings)
    if stored := read_cache(_CACHE, key):
        with suppress(RuntimeError):
            return core.import_model(io.BytesIO(stored), "CPU", settings)
    compiled = core.compile_model(_read(content, spec), "CPU", settings)
    with suppress(RuntimeError, OSError):
        write_cache(_CACHE, key, compiled.export_model().getvalue())
        _trim_cache()
    return compiled


def passes_once(path: Path, spec: ModelSpec, check: Callable[[], bool]) -> bool:
    """Return `check()`, or its stored answer for this file, these releases and this CPU."""
    key = (_identity(path.read_bytes(), spec), "check")
    if not (answer := read_cache(_CACHE, key)):
        answer = b"passed" if check() else b"failed"
        write_cache(_CACHE, key, answer)
    return answer == b"passed"


def _identity(content: bytes, spec: ModelSpec) -> tuple[object, ...]:
    """All that a compiled model depends on, but for its threads."""
    return (
        sha256(content).hexdigest(),
        spec.preprocess,
        spec.decode if uses_plugins(spec) else None,  # Our NMS node takes the caller's threshold.
        _CACHE_FORMAT,
        __version__,
        load_openvino().__version__,
        _core().get_property("CPU", "FULL_DEVICE_NAME"),
        _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"),
    )


@cache
def int8_saturates() -> bool:
    """Whether pairs of INT8 products are summed in 16 bits, as on x86 without VNNI.

    Weights that use all 8 bits, as ours do, then give wrong sums.
    """
    openvino, channels = load_openvino(), 64
    op = openvino.opset13
    values = op.parameter([1, channels, 4, 4], np.float32)
    low, high = np.float32(0), np.float32(255)
    weights = op.convert(op.constant(np.full((16, channels, 1, 1), 127, np.int8)), "f32")
    sums = op.convolution(
        op.fake_quantize(values, low, high, low, high, 256),
        op.multiply(weights, np.full((16, 1, 1, 1), 0.5, np.float32)),
        strides=[1, 1],
        pads_begin=[0, 0],
        pads_end=[0, 0],
        dilations=[1, 1],
    )
    settings = {**_SETTINGS, "INFERENCE_NUM_THREADS": 1}
    probe = _core().compile_model(openvino.Model([sums], [values]), "CPU", settings)
    found = probe(np.full((1, channels, 4, 4), 255, np.float32))[0]
    return bool((found != 255 * 127 * 0.5 * channels).any())


def _read(content: bytes, spec: ModelSpec) -> Any:
    """Return OpenVINO's `Model` of an ONNX file's bytes, in standard operators and with no FP16."""
    if spec.precision != "fp32" or uses_plugins(spec):
        import onnx

        from edgedet.graph.half import to_float32
        from edgedet.graph.nodes import lower
        from edgedet.graph.openvino_int8 import for_openvino, reverse_input_channels

        graph = onnx.load_from_string(content)
        if spec.precision == "int8":
            graph, given = for_openvino(graph), spec.preprocess
            if takes_bytes(given) and given.rgb and reverse_input_channels(graph):
                mean, std, pad = given.mean[::-1], given.std[::-1], given.pad[::-1]
                bgr = replace(given, rgb=False, mean=mean, std=std, pad=pad)
                spec = replace(spec, preprocess=bgr)
        elif spec.precision == "fp16":
            graph = to_float32(graph)
        if uses_plugins(spec):
            graph = lower(graph, spec)
        content = graph.SerializeToString()
    model = _core().read_model(content)
    return _with_byte_input(model, spec) if takes_bytes(spec.preprocess) else model


def _with_byte_input(model: Any, spec: ModelSpec) -> Any:
    """Put normalising and padding in front of the network, where they cost almost nothing.

    All steps work on whole rows of bytes, so they fuse into one vector loop, and the convolutions
    want their channels last anyway. With an axis of 3 channels it takes five times as long.
    """
    openvino, preprocess = load_openvino(), spec.preprocess
    op = openvino.opset13
    height, width = preprocess.canvas
    images = model.input("images").get_node()
    if list(images.shape) != [spec.batch, 3, height, width]:
        raise RuntimeError("its input does not match its spec")
    row, margin = width * 3, _ROW_MARGIN if preprocess.rgb else 0
    pixels = op.parameter([spec.batch, height, row + 2 * margin], np.uint8, name="pixels")
    inputs = [pixels]

    def shifted(by: int) -> Any:
        start = margin + by
        return op.convert(op.slice(pixels, [start], [start + row], [1], [2]), "f32")

    def each_pixel(values: Sequence[float]) -> np.ndarray:
        return np.tile(np.array(values, np.float32), (1, 1, width))

    values = shifted(0) if margin else op.convert(pixels, "f32")
    if preprocess.rgb:  # Red comes from two bytes further on, and blue from two bytes back.
        values = op.multiply(values, each_pixel((0, 1, 0)))
        values = op.add(values, op.multiply(shifted(2), each_pixel((1, 0, 0))))
        values = op.add(values, op.multiply(shifted(-2), each_pixel((0, 0, 1))))
    values = op.divide(op.subtract(values, each_pixel(preprocess.mean)), each_pixel(preprocess.std))
    if padding_color(preprocess) is None:
        inputs.append(op.parameter([spec.batch, height, row], np.uint8, name="inside"))
        mask = op.convert(inputs[-1], "f32")
        values = op.multiply(values, mask)
        if any(preprocess.pad):
            outside = op.subtract(np.float32(1), mask)
            values = op.add(values, op.multiply(outside, each_pixel(preprocess.pad)))
    values = op.reshape(values, [spec.batch, height, width, 3], special_zero=False)
    padded = op.transpose(values, [0, 3, 1, 2])
    for reader in images.output(0).get_target_inputs():
        reader.replace_source_output(padded.output(0))
    for parameter in inputs:
        parameter.output(0).set_names({parameter.friendly_name})
    others = [parameter for parameter in model.get_parameters() if parameter.name != images.name]
    return openvino.Model(model.get_results(), [*inputs, *others])


def _trim_cache() -> None:
    entries = [(entry.stat(), entry) for entry in cache_dir(_CACHE).glob("*.v1")]
    total = 0
    for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
        total += status.st_size
        if total > _CACHE_BYTES:
            entry.unlink(missing_ok=True)
