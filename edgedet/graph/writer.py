"""Writes ONNX nodes as nested function calls. Every node that edgedet adds is made here."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper


class GraphWriter:
    """Collects nodes and constants. The names that it makes up all start with `prefix`.

    Example:
        op = GraphWriter("decode/")
        centre = op("Mul", op("Add", low, high), 0.5)
    """

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def __call__(
        self, kind: str, *inputs: Any, name: str = "", label: str = "", **attributes: Any
    ) -> str:
        """Add an operator with one output, and return that output's name.

        Args:
            kind: The operator, such as "Conv".
            inputs: Tensors' names, or values. A value becomes a constant: int64 if it holds
                integers, or else float32. `constant` makes those of other types.
            name: The output's name. By default, one is made up.
            label: The node's name, which profilers show. By default, one is made up.
            attributes: The operator's attributes, and its `domain` if it is not a standard one.
        """
        return self.several(kind, [name], *inputs, label=label, **attributes)[0]

    def several(
        self, kind: str, names: list[str], *inputs: Any, label: str = "", **attributes: Any
    ) -> list[str]:
        """Add an operator with one output for each of `names`. An empty name is made up."""
        made_up = f"{self.prefix}{kind}_{len(self.nodes)}"
        outputs = [name or f"{made_up}:{index}" for index, name in enumerate(names)]
        tensors = [value if isinstance(value, str) else self._literal(value) for value in inputs]
        self.nodes.append(helper.make_node(kind, tensors, outputs, label or made_up, **attributes))
        return outputs

    def slice(self, tensor: str, axis: int, start: int, end: int) -> str:
        """Return the part of a tensor from `start` up to `end`, along one axis."""
        return self("Slice", tensor, [start], [end], [axis])

    def constant(self, values: np.ndarray | np.generic, name: str = "") -> str:
        """Add a constant that has exactly the type of `values`, and return its name."""
        name = name or f"{self.prefix}constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def _literal(self, value: Any) -> str:
        array = np.asarray(value)
        return self.constant(array.astype(np.int64 if array.dtype.kind in "iu" else np.float32))
