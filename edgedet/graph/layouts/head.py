"""Where a detector's graph has the scores and boxes of all its rows, and how they are read.

They are read twice, by ONNX nodes and by NumPy, so that a conversion can be checked.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from onnx import ModelProto
from onnx.shape_inference import infer_shapes

from edgedet.formats.foreign import Layout
from edgedet.graph.edit import GraphEditor, GraphIndex, attributes
from edgedet.graph.layouts.static import Feeds
from edgedet.graph.nodes import opset_of
from edgedet.spec import Selection, Size

# "corners" is x1, y1, x2, y2 and "centres" is cx, cy, w, h, both in pixels. "fractions" is centres
# as shares of the image. "cells" is YOLOX's: the centre within a cell, and the size's logarithm.
BoxFormat = Literal["corners", "centres", "fractions", "cells"]
_OUR_NAMES = ("images", "geometry", "logits", "probs", "corners")
_AXES_AS_INPUT = 18


@dataclass(frozen=True)
class Columns:
    """Some columns of a tensor that is (B, N, columns), or (B, columns, N) if `transposed`."""

    tensor: str
    start: int
    stop: int
    transposed: bool = False

    def read(self, tensors: Feeds) -> np.ndarray:
        """Return them as (B, N, stop - start)."""
        values = tensors[self.tensor]
        return (values.swapaxes(1, 2) if self.transposed else values)[..., self.start : self.stop]

    def write(self, op: GraphEditor) -> str:
        """Add the nodes that do what `read` does."""
        axis, part = 1 if self.transposed else 2, self.tensor
        if self.stop - self.start < op.index.shape(self.tensor)[axis]:
            part = op.slice(part, axis, self.start, self.stop)
        elif self.transposed and (maps := _level_maps(op.index, part)):
            # Runtimes hold a convolution's result with its channels last, so this moves nothing.
            shape = [op.index.shape(part)[0], -1, self.stop]
            levels = [op("Reshape", op("Transpose", x, perm=[0, 2, 3, 1]), shape) for x in maps]
            return op("Concat", *levels, axis=1)
        return op("Transpose", part, perm=[0, 2, 1]) if self.transposed else part


@dataclass(frozen=True, kw_only=True)
class Head:
    """A detector's dense results, from before any TopK or NMS that ends its graph."""

    layout: Layout
    rows: int
    scores: Columns
    are_logits: bool
    objectness: Columns | None = None  # What multiplies the scores.
    boxes: Columns
    box_format: BoxFormat
    strides: tuple[int, ...] = ()  # Of the levels, for "cells".
    selection: Selection
    # The graph's outputs if it chooses boxes itself: one (B, K, 6), or boxes, scores and labels.
    chosen: tuple[str, ...] = ()

    @property
    def classes(self) -> int:
        return self.scores.stop - self.scores.start

    @property
    def tensors(self) -> list[str]:
        """What `read` and `read_chosen` need."""
        parts = (self.scores, self.boxes, self.objectness)
        return [*(part.tensor for part in parts if part), *self.chosen]

    def read(self, tensors: Feeds, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """Return scores or logits (B, N, C), and corners (B, N, 4) in pixels of the input."""
        scores = self.scores.read(tensors)
        if self.objectness:
            scores = scores * self.objectness.read(tensors)
        return scores, self._corners(self.boxes.read(tensors), size)

    def read_chosen(self, tensors: Feeds, size: Size) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the graph's own choice: corners (B, K, 4), scores (B, K) and labels (B, K)."""
        if len(self.chosen) == 1:
            table = tensors[self.chosen[0]]
            boxes, scores, labels = table[..., :4], table[..., 4], table[..., 5]
        else:
            boxes, scores, labels = (tensors[name] for name in self.chosen)
        if self.box_format == "fractions":
            boxes = self._corners(boxes, size)
        return boxes, scores, labels.astype(np.int32)

    def _corners(self, boxes: np.ndarray, size: Size) -> np.ndarray:
        if self.box_format == "corners":
            return boxes
        if self.box_format == "fractions":
            boxes = boxes * np.array(size[::-1] * 2, np.float32)
        centres, sides = boxes[..., :2], boxes[..., 2:]
        if self.box_format == "cells":
            cells, strides = grid_cells(size, self.strides)
            centres, sides = (centres + cells) * strides, np.exp(sides) * strides
        return np.concatenate([centres - sides / 2, centres + sides / 2], axis=-1)


def _level_maps(index: GraphIndex, tensor: str) -> list[str]:
    """Return the (B, C, H, W) maps that are flattened and joined into (B, C, N), or none."""
    join = index.made_by(tensor, "Concat")
    if join is None or attributes(join)["axis"] % 3 != 2:
        return []
    maps = [node.input[0] for name in join.input if (node := index.made_by(name, "Reshape"))]
    shapes = [index.shape(name) for name in maps]
    are_maps = all(len(shape) == 4 and shape[:2] == index.shape(tensor)[:2] for shape in shapes)
    return maps if are_maps and len(maps) == len(join.input) else []


def grid_cells(size: Size, strides: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's float32 column and row (N, 2) and stride (N, 1), level by level."""
    levels = []
    for stride in strides:
        rows, columns = np.mgrid[: -(-size[0] // stride), : -(-size[1] // stride)].reshape(2, -1)
        levels.append(np.stack([columns, rows, np.full_like(rows, stride)], axis=1))
    table = np.concatenate(levels).astype(np.float32)
    return table[:, :2], table[:, 2:]


def end_at_head(
    model: ModelProto, head: Head, size: Size, columns: Sequence[int], rest: Sequence[int]
) -> ModelProto:
    """Return a static graph with our input and outputs, and without what followed its head.

    Args:
        columns: The score columns to keep, in their new order.
        rest: Those whose best follows them, as `Decode.rest_column`. It may be empty.
    """
    op = GraphEditor(model, "decode/")
    op.keep_all()
    scores = head.scores.write(op)
    if rest:
        kept, others = (op("Gather", scores, list(part), axis=2) for part in (columns, rest))
        # ReduceMax has its axes as an input from opset 18, and an old file is not yet raised.
        as_input = opset_of(model) >= _AXES_AS_INPUT
        best = op("ReduceMax", others, [2]) if as_input else op("ReduceMax", others, axes=[2])
        scores = op("Concat", kept, best, axis=2)
    elif list(columns) != list(range(head.classes)):
        scores = op("Gather", scores, list(columns), axis=2)
    if head.objectness:
        scores = op("Mul", scores, head.objectness.write(op))
    corners = _write_corners(op, head, size)
    model = op.finish(outputs=[scores, corners])

    names = {name: f"{name}.theirs" for name in _OUR_NAMES}
    names[model.graph.input[0].name] = "images"
    names |= {scores: "logits" if head.are_logits else "probs", corners: "corners"}
    graph = model.graph
    for node in graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [names.get(name, name) for name in tensors]
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
    del model.metadata_props[:]
    return infer_shapes(model)


def _write_corners(op: GraphEditor, head: Head, size: Size) -> str:
    boxes = head.boxes.write(op)
    if head.box_format == "corners":
        return boxes
    if head.box_format == "fractions":
        boxes = op("Mul", boxes, np.array(size[::-1] * 2, np.float32))
    centres, sides = op.slice(boxes, 2, 0, 2), op.slice(boxes, 2, 2, 4)
    if head.box_format == "cells":
        cells, strides = grid_cells(size, head.strides)
        centres = op("Mul", op("Add", centres, cells), strides)
        halves = op("Mul", op("Exp", sides), strides / 2)
    else:
        halves = op("Mul", sides, 0.5)
    return op("Concat", op("Sub", centres, halves), op("Add", centres, halves), axis=2)
