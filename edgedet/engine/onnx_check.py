"""Runs an ONNX file of any NMS mode for the parity check, which needs its raw outputs too."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, helper

from edgedet.formats.model_file import read_spec
from edgedet.graph.half import with_float_outputs
from edgedet.graph.nodes import with_nms
from edgedet.runtime.onnx_runtime import OnnxBackend
from edgedet.runtime.parity.check import Run, run_backend
from edgedet.spec import ONNX_KEY, ModelSpec


def run_onnx(path: Path, spec: ModelSpec, images: Sequence[np.ndarray]) -> list[Run]:
    """Run a file on ONNX Runtime.

    With NMS inside, the raw outputs come from a copy that ends before the NMS.

    Args:
        spec: The file's own, perhaps with another score threshold, or with the mode "runtime".
    """
    stored = read_spec(path)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def load(model: ModelProto | None, its_spec: ModelSpec) -> OnnxBackend:
            file = path if model is None else Path(folder, f"{its_spec.nms}.onnx")
            if model is not None:
                file.write_bytes(model.SerializeToString())
            return stack.enter_context(closing(OnnxBackend(file, its_spec)))

        if stored.nms == "runtime":
            return run_backend(load(None, spec), images)
        bare = with_nms(onnx.load(path, format="protobuf"), "runtime")
        bare_spec = replace(spec, nms="runtime")
        network = load(with_float_outputs(bare), bare_spec)
        if spec.nms == "runtime":
            return run_backend(network, images)
        whole = None
        if spec.nms == "onnx" and spec != stored:  # This mode has the threshold in the graph.
            helper.set_model_props(bare, {ONNX_KEY: bare_spec.to_json()})
            whole = with_nms(bare, "onnx")
        return run_backend(load(whole, spec), images, network=network)
