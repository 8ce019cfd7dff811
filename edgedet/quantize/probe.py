"""Runs a graph for some of its inner tensors, on exactly the input that the runtime would make."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from onnx import ModelProto

from edgedet.graph.edit import GraphEditor
from edgedet.runtime.letterbox import letterbox
from edgedet.runtime.onnx_runtime import open_session
from edgedet.spec import ModelSpec

Tensors = dict[str, np.ndarray]


def network_input(image: np.ndarray, spec: ModelSpec) -> Tensors:
    """Return the inputs of a graph of batch 1, for an (H, W, 3) uint8 image."""
    feed = {"images": letterbox(image, spec.preprocess)[None]}
    if spec.two_stage:
        feed["geometry"] = np.array([spec.preprocess.geometry(*image.shape[:2])], np.float32)
    return feed


class Probe:
    """Call it with a graph's inputs. It returns those and the `tensors`, all by name."""

    def __init__(self, model: ModelProto, spec: ModelSpec, tensors: Collection[str]) -> None:
        self._names = [name for name in dict.fromkeys(tensors) if name != "images"]
        op = GraphEditor(model)
        op.keep_all()
        self._session = open_session(op.finish(outputs=self._names), spec)

    def __call__(self, feed: Tensors) -> Tensors:
        return feed | dict(zip(self._names, self._session.run(self._names, feed), strict=True))
