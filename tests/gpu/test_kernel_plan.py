"""How `PlanBackend` binds and reads tensors. The engine is a stand-in: TensorRT is not tested."""

import logging
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.heads import dense_decode, head_spec

from edgedet.cuda.driver import call
from edgedet.engine import plan_backend, trt
from edgedet.formats.model_file import input_shapes, output_shapes
from edgedet.runtime.gpu_backend import head_shapes

pytestmark = pytest.mark.gpu

SPEC = replace(head_spec(dense_decode()), nms="plugin", built_with={trt.CLASSIC: "10.3.0"})


class Engine:
    """It is its own context, and fills each output with that output's place in the list."""

    def __init__(self, outputs):
        self.shapes, self.addresses = input_shapes(SPEC) | outputs, {}
        self.values = {n: np.full(s, i, np.float32) for i, (n, s) in enumerate(outputs.items())}
        self.num_io_tensors = len(self.shapes)
        self.get_tensor_name = list(self.shapes).__getitem__
        self.get_tensor_shape = self.shapes.get

    def get_tensor_dtype(self, name):
        return np.dtype(np.float32)

    def create_execution_context(self):
        return self

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        for name, value in self.values.items():
            call("cuMemcpyHtoDAsync", self.addresses[name], value.ctypes.data, value.nbytes, stream)
        return True


def open_plan(monkeypatch, tmp_path, outputs):
    def load(_):
        library.logger.log(1, "A deadlock is likely")
        return Engine(outputs)

    api = SimpleNamespace(
        __version__="10.3.0",
        ILogger=type("ILogger", (), {"ERROR": 0, "WARNING": 1}),
        float16=np.dtype(np.float16),
        init_libnvinfer_plugins=lambda *_: None,
        Runtime=lambda _: SimpleNamespace(deserialize_cuda_engine=load),
    )
    library = trt.TensorRT(trt.CLASSIC, api)
    monkeypatch.setattr(plan_backend, "_library_for", lambda *_: library)
    monkeypatch.setattr(plan_backend, "register_plugins", lambda _: None)
    (tmp_path / "m.plan").touch()
    return closing(plan_backend.PlanBackend(tmp_path / "m.plan", SPEC))


def test_a_plugin_plan_gives_its_heads_outputs(monkeypatch, tmp_path):
    with open_plan(monkeypatch, tmp_path, output_shapes(SPEC) | head_shapes(SPEC)) as backend:
        logits, deltas = backend.run_network([np.zeros((9, 9, 3), np.uint8)])
    assert [logits.shape, deltas.shape] == list(head_shapes(SPEC).values())
    assert (logits == 4).all() and (deltas == 5).all()


def test_a_plan_with_only_boxes_loads_and_its_warnings_are_shown(monkeypatch, tmp_path, caplog):
    with open_plan(monkeypatch, tmp_path, output_shapes(SPEC)) as backend:
        count, boxes, scores, _ = backend.run_network([np.zeros((9, 9, 3), np.uint8)])
    assert (count == 0).all() and (boxes == 1).all() and (scores == 2).all()
    warning = ("edgedet.tensorrt", logging.WARNING, "TensorRT 10.3.0 warns: A deadlock is likely")
    assert warning in caplog.record_tuples
