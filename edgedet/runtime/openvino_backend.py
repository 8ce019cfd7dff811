"""Runs ONNX files on an x86 CPU, with OpenVINO."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np

from edgedet.errors import EdgedetError
from edgedet.formats.model_file import output_shapes
from edgedet.onnx_setup import default_threads
from edgedet.openvino_setup import load_openvino
from edgedet.runtime.backend import LayerTime
from edgedet.runtime.cpu_backend import CpuBackend, failure
from edgedet.runtime.letterbox import resized_bgr
from edgedet.runtime.openvino_compile import (
    compile_file,
    int8_saturates,
    padding_color,
    passes_once,
    takes_bytes,
)
from edgedet.spec import ModelSpec

# The end of a kernel's name, such as "brgconv_avx512_i8", is the type that it computes in.
_PRECISIONS = {"f32": "fp32", "i8": "int8", "u8": "int8"}
# Rounding shifts sorted scores by a few hundredths of their standard deviation, and a wrong layer
# by most of it. Scores that hardly vary may shift by the second number.
_MOST_SHIFT, _ANY_SHIFT = 0.2, 0.02


class CannotRunError(EdgedetError):
    """OpenVINO cannot run this file correctly here. ONNX Runtime may."""


class OpenVinoBackend(CpuBackend):
    """Runs an ONNX file on `threads` threads, by default one for each core.

    Raises:
        CannotRunError: If OpenVINO does not load, refuses the graph, or would compute it wrongly.
    """

    def __init__(self, path: Path, spec: ModelSpec, *, threads: int | None = None) -> None:
        self._path, self.threads = path, threads or default_threads()
        self._outputs = output_shapes(spec)
        self._own_thread = False
        try:
            version = load_openvino().__version__.partition("-")[0]
            super().__init__(spec, f"OpenVINO {version} on the CPU")
            if spec.precision == "int8" and int8_saturates():
                raise RuntimeError("its INT8 sums overflow on a CPU without VNNI")
            self._attach(compile_file(path, spec, threads=self.threads))
            if spec.precision == "int8" and not passes_once(path, spec, self._gives_same_scores):
                raise RuntimeError("its INT8 scores differ from ONNX Runtime's")
        except Exception as problem:  # Its front ends' errors have no base class of their own.
            raise CannotRunError(
                f"OpenVINO cannot run {path}: {str(problem).strip()}\n"
                "Choose the back end 'onnxruntime' or 'auto'."
            ) from None

    def _gives_same_scores(self) -> bool:
        """OpenVINO restates an INT8 graph heavily, and has been seen to get some wrong.

        Scores are compared by rank, as rounding may reorder RoIs, queries and boxes.
        """
        from edgedet.runtime.onnx_runtime import OnnxBackend
        from edgedet.runtime.parity.check import probe_image

        images = [probe_image(*self.spec.preprocess.size)]
        place = 0 if self.spec.nms == "runtime" else list(self._outputs).index("scores")
        with closing(OnnxBackend(self._path, self.spec, threads=self.threads or None)) as reference:
            expected, found = (
                np.sort(backend.run_network(images)[place][0].astype(np.float32), axis=None)
                for backend in (reference, self)
            )
        return bool(np.abs(found - expected).mean() <= _MOST_SHIFT * expected.std() + _ANY_SHIFT)

    def _attach(self, compiled: Any) -> None:
        """Take a new request of `compiled`, whose own tensors become this back end's buffers."""
        for name, shape in self._outputs.items():
            found = compiled.output(name).partial_shape
            if not found.compatible(load_openvino().PartialShape(list(shape))):
                raise RuntimeError(f"its output {name!r} does not match its spec")
        self._request = compiled.create_infer_request()
        inputs = {port.any_name: self._request.get_tensor(port).data for port in compiled.inputs}
        for buffer in inputs.values():
            buffer.fill(1)  # Slots that no image fills must hold a valid geometry too.
        self._geometry = inputs.get("geometry", np.ones_like(self._geometry))
        self._inside: np.ndarray | None = None
        if takes_bytes(self.spec.preprocess):
            shape = (self.spec.batch, *self.spec.preprocess.canvas, 3)
            row = shape[2] * 3
            margin = (inputs["pixels"].shape[2] - row) // 2
            self._images = inputs["pixels"][..., margin : margin + row].reshape(shape)
            self._inside = inputs["inside"].reshape(shape) if "inside" in inputs else None
        else:
            self._images = inputs["images"]
        # For each slot, the size of its last image, and the part that such an image fills.
        self._areas: dict[int, tuple[tuple[int, int], np.ndarray]] = {}

    def _load(self, images: Sequence[Any]) -> None:
        if not takes_bytes(self.spec.preprocess):
            super()._load(images)
            return
        for slot, image in enumerate(images):
            size = image.shape[:2]
            if slot not in self._areas or self._areas[slot][0] != size:
                self._areas[slot] = size, self._pad(slot, *size)
            self._areas[slot][1][:] = resized_bgr(image, self.spec.preprocess)

    def _pad(self, slot: int, height: int, width: int) -> np.ndarray:
        """Prepare a slot for images of one size, and return the part of it that they fill."""
        preprocess = self.spec.preprocess
        top, left = preprocess.offset(height, width)
        rows, columns = preprocess.resized(height, width)
        area = np.s_[slot, top : top + rows, left : left + columns]
        self._geometry[slot] = preprocess.geometry(height, width)
        if self._inside is not None:
            self._inside[slot] = 0
            self._inside[area] = 1
        elif (color := padding_color(preprocess)) is not None:
            self._images[slot] = np.tile(color, (preprocess.canvas[1], 1))
        return self._images[area]

    def _forward(self) -> Sequence[np.ndarray]:
        try:
            if self._own_thread:  # Only on their own threads do requests get a stream each.
                self._request.start_async()
                self._request.wait()
            else:
                self._request.infer(share_outputs=True)
        except RuntimeError as problem:
            raise failure(self._path, problem) from None
        return [self._request.get_tensor(name).data for name in self._outputs]

    def open_lanes(self, count: int) -> list[CpuBackend]:
        try:
            compiled = compile_file(self._path, self.spec, threads=self.threads, streams=count)
        except RuntimeError as problem:
            raise failure(self._path, problem) from None
        return [self._lane(compiled) for _ in range(count)]

    def _lane(self, compiled: Any) -> OpenVinoBackend:
        lane = copy(self)
        lane._attach(compiled)
        lane._own_thread = True
        return lane

    def time_layers(self, images: Sequence[np.ndarray], runs: int) -> list[LayerTime]:
        timed = self._lane(compile_file(self._path, self.spec, threads=self.threads, timed=True))
        for _ in range(runs + 1):
            timed.run_network(images)
        layers: dict[tuple[str, str], float] = defaultdict(float)
        for layer in timed._request.profiling_info:  # OpenVINO keeps each layer's mean.
            if layer.status == layer.Status.EXECUTED:
                precision = _PRECISIONS.get(layer.exec_type.rpartition("_")[2].lower(), "")
                name = f"{layer.node_name} ({layer.node_type})"
                layers[name, precision] += layer.real_time.total_seconds() * 1000
        return [LayerTime(name, precision, ms) for (name, precision), ms in layers.items()]

    def close(self) -> None:
        super().close()
        self._areas = {}
        self._request, self._inside, self._geometry = None, None, np.empty(0, np.float32)
