"""Runs a graph for some of its inner tensors, on exactly the input that the runtime would make."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from onnx import ModelProto, ValueInfoProto

from edgedet.graph.edit import rebuilt
from edgedet.runtime.letterbox import letterbox
from edgedet.runtime.onnx_runtime import open_session
from edgedet.spec import ModelSpec

Tensors = dict[str, np.ndarray]


def network_input(image: np.ndarray, spec: ModelSpec) -> Tensors:
    feed = {"images": letterbox(image, spec.preprocess)[None]}
    if spec.two_stage:
        feed["geometry"] = np.array([spec.preprocess.geometry(*image.shape[:2])], np.float32)
    return feed


class Probe:
    def __init__(self, model: ModelProto, spec: ModelSpec, tensors: Collection[str]) -> None:
        self._names = [name for name in dict.fromkeys(tensors) if name != "images"]
        graph = rebuilt(
            model, list(model.graph.node), outputs=[ValueInfoProto(name=n) for n in self._names]
        )
        self._session = open_session(graph, spec)

    def __call__(self, feed: Tensors) -> Tensors:
        return feed | dict(zip(self._names, self._session.run(self._names, feed), strict=True))
