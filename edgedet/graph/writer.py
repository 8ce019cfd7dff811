"""Writes ONNX nodes as nested function calls."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper


class GraphWriter:
    """Collects nodes and constants, whose names all start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def __call__(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Add an operator, and return the name of its output.

        An input that is not a name is a constant: int64 if it holds integers, or else float32.
        """
        return self.several(kind, [name], *inputs, **attributes)[0]

    def several(self, kind: str, names: list[str], *inputs: Any, **attributes: Any) -> list[str]:
        """Add an operator with one output for each of `names`. An empty name is made up."""
        label = f"{self.prefix}{kind}_{len(self.nodes)}"
        outputs = [name or f"{label}:{index}" for index, name in enumerate(names)]
        tensors = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(kind, tensors, outputs, label, **attributes))
        return outputs

    def slice(self, tensor: str, axis: int, start: int, end: int) -> str:
        return self("Slice", tensor, [start], [end], [axis])

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind in "iu" else np.float32)
        name = f"{self.prefix}constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name
