"""Finds a detector's head, and tells its layout by the evidence in its graph.

The families' shapes overlap, but their last operators do not: YOLOv5 squares its sizes, YOLOX
takes their exponential or leaves them raw, and later YOLOs join four box rows to a Sigmoid.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np
from onnx import ModelProto, NodeProto

from edgedet.errors import EdgedetError
from edgedet.formats.foreign import (
    FAMILIES,
    Description,
    Layout,
    export_command,
    refuse_task,
    selection_of,
)
from edgedet.graph.edit import GraphIndex, attributes
from edgedet.graph.layouts.head import BoxFormat, Columns, Head, grid_cells
from edgedet.graph.layouts.static import Feeds, tensor_reader
from edgedet.graph.regions import nodes_after_weights, nodes_between
from edgedet.spec import Selection

_YOLOX_STRIDES = ((8, 16, 32), (8, 16, 32, 64))
_RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_MOVING = {*_RESHAPING, "Concat", "Transpose", "Identity", "Cast"}
_TRIPLE = ("boxes", "scores", "labels")


def find_head(
    model: ModelProto, path: Path, stated: Description, layout: Layout | None, probe: Feeds
) -> Head:
    """Return the head of a graph from `make_static`.

    Args:
        path: The file, for messages.
        layout: The user's word, which settles what the graph and its metadata leave open.
        probe: An input to run the graph on, where only the values tell how boxes are written.

    Raises:
        EdgedetError: If it is no detector that is known, could be two, or is not `layout`.
    """
    return _Finder(model, path, stated, layout, probe).find()


class _Finder:
    def __init__(
        self,
        model: ModelProto,
        path: Path,
        stated: Description,
        layout: Layout | None,
        probe: Feeds,
    ) -> None:
        self._model, self._path, self._stated, self._probe = model, path, stated, probe
        self._given = layout
        self._index = GraphIndex(model)
        self._tail = nodes_after_weights(model)
        self._nms = _last(model.graph.node, "NonMaxSuppression")
        self._top_k = _last(self._tail, "TopK")
        _, _, height, width = self._index.shape(model.graph.input[0].name)
        self._size = (height, width)
        outputs = tensor_reader(model, [value.name for value in model.graph.output])(probe)
        # Old YOLOv5 exports also give each level's raw map, which has five axes.
        self._outputs = {name: value for name, value in outputs.items() if value.ndim != 5}

    def find(self) -> Head:
        self._refuse_other_kinds()
        if self._nms or self._top_k:
            return self._before_selection()
        if len(self._outputs) == 2:
            return self._queries()
        if len(self._outputs) != 1:
            self._refuse_unknown()
        ((name, output),) = self._outputs.items()
        if output.ndim != 3:
            self._refuse_unknown()
        # Thousands of anchors outnumber the columns, and tell which axis is which.
        return self._joined_head() or self._packed_head(name, output.shape[1] < output.shape[2])

    def _refuse_other_kinds(self) -> None:
        ranks = sorted(value.ndim for value in self._outputs.values())
        if ranks == [2] and not self._nms:
            refuse_task(self._path, "classify")
        if ranks.count(4) == 1:  # Masks, or their prototypes.
            refuse_task(self._path, "segment")
        if self._outputs.keys() == {"dets", "labels"} and self._outputs["labels"].ndim == 2:
            raise EdgedetError(
                f"{self._path} is from MMDeploy, which does not record its preprocessing.\n"
                "Export the checkpoint itself: edgedet export CONFIG CHECKPOINT -o model.onnx"
            )

    def _settle(self, *possible: Layout) -> Layout:
        """Return the layout, given those that the graph allows."""
        if self._given and self._given not in possible:
            raise EdgedetError(
                f"{self._path} does not have the layout {self._given}. Its graph is that of "
                f"{_either(possible)}:\n{self._commands(possible)}"
            )
        for layout in (self._given, self._stated.layout):
            if layout and layout in possible:
                return layout
        if len(possible) > 1:
            raise EdgedetError(
                f"{self._path} could be {_either(possible)}, which give other boxes. "
                f"Say which, with --layout:\n{self._commands(possible)}"
            )
        return possible[0]

    def _commands(self, layouts: Sequence[Layout]) -> str:
        names = () if self._stated.names else ("--names", "coco")
        return "\n".join(export_command(self._path, "--layout", one, *names) for one in layouts)

    def _refuse_unknown(self) -> NoReturn:
        outputs = ", ".join(f"{name} {list(value.shape)}" for name, value in self._outputs.items())
        advice = "Export it again without NMS. " if self._nms else ""
        raise EdgedetError(
            f"{self._path} has no edgedet spec, and is no detector that edgedet knows. "
            f"It gives {outputs or 'raw maps'}.\n"
            f"{advice}The known layouts are those of {', '.join(FAMILIES.values())}."
        )

    def _values(self, columns: Columns) -> np.ndarray:
        """Return (N, columns), for the first image of the probe."""
        known = self._outputs
        if columns.tensor not in known:
            known = dict(tensor_reader(self._model, [columns.tensor])(self._probe))
        return columns.read(known)[0]

    def _whole(self, tensor: str, transposed: bool = False) -> Columns:
        return Columns(tensor, 0, self._index.shape(tensor)[1 if transposed else 2], transposed)

    def _joined_head(self) -> Head | None:
        """Find where four box columns are joined to the classes' Sigmoid, as from YOLOv8 on."""
        index = self._index
        for node in reversed(self._tail):
            if node.op_type != "Concat" or len(node.input) < 2:
                continue
            shape, axis = index.shape(node.input[0]), attributes(node)["axis"] % 3
            sigmoid = index.made_by(node.input[1], "Sigmoid")
            if not (sigmoid and len(shape) == 3 and axis > 0 and shape[axis] == 4):
                continue
            if len(node.input) > 2 and axis == 1:  # An angle, or the keypoints.
                refuse_task(self._path, "obb" if index.shape(node.input[2])[1] == 1 else "pose")
            if len(node.input) > 2:
                continue
            boxes = self._whole(node.input[0], axis == 1)
            values = self._values(boxes)
            if axis == 1 and _are_fractions(values, slack=0.5):  # Not in pixels, as for TFLite.
                self._refuse_unknown()
            if axis == 2 and not _are_fractions(values):  # The Sigmoid may hold an objectness.
                continue
            layout = self._settle("rt-detr" if axis == 2 else "yolov8")
            return Head(
                layout=layout,
                rows=len(values),
                scores=self._whole(sigmoid.input[0], axis == 1),
                are_logits=True,
                boxes=boxes,
                box_format="fractions" if layout == "rt-detr" else _pixel_format(values),
                selection=selection_of(layout),
            )
        return None

    def _packed_head(self, tensor: str, transposed: bool) -> Head:
        """Read one tensor that holds boxes, perhaps an objectness, and probabilities."""
        whole = self._whole(tensor, transposed)
        values = self._values(whole)
        rows, width = values.shape
        if width < 5:
            self._refuse_unknown()
        if not _are_fractions(values[:, 4:]):
            raise EdgedetError(
                f"{self._path} gives values after each box that are not scores, as a pose, OBB or "
                "segmentation model does.\nExport the detection model of the same family."
            )
        decoding = [node for node in self._tail if node.op_type not in (*_MOVING, "Sigmoid")]
        kinds = {node.op_type for node in decoding}
        squares = any(node.op_type == "Mul" and len(set(node.input)) == 1 for node in decoding)
        grids = [one for one in _YOLOX_STRIDES if len(grid_cells(self._size, one)[0]) == rows]
        in_pixels = values[:, 0].max() > self._size[1] / 2  # The last cells' centres are.
        if not (in_pixels or (grids and not _are_fractions(values[:, :4]))):
            self._refuse_unknown()
        possible: tuple[Layout, ...] = ("yolov5", "yolox", "yolov8")
        if not in_pixels or "Exp" in kinds:
            possible = ("yolox",)
        elif "Pow" in kinds or squares:
            possible = ("yolov5",)
        elif width == 5:
            possible = ("yolov8",)
        layout = self._settle(*possible)
        first_class = 4 if layout == "yolov8" else 5
        if width == first_class:
            self._refuse_unknown()
        return Head(
            layout=layout,
            rows=rows,
            scores=replace(whole, start=first_class),
            are_logits=False,
            objectness=None if layout == "yolov8" else replace(whole, start=4, stop=5),
            boxes=replace(whole, stop=4),
            box_format=_pixel_format(values) if in_pixels else "cells",
            strides=() if in_pixels else grids[0],
            selection=selection_of(layout),
        )

    def _queries(self) -> Head:
        """Read a transformer's two raw outputs: boxes as fractions, and logits."""
        tensors = self._outputs
        if len({value.shape[:2] if value.ndim == 3 else () for value in tensors.values()}) > 1:
            self._refuse_unknown()
        boxes = [
            name
            for name, value in tensors.items()
            if value.shape[2:] == (4,) and _are_fractions(value, slack=0.5)
        ]
        if len(boxes) != 1:
            self._refuse_unknown()
        (logits,) = tensors.keys() - boxes
        if _are_fractions(tensors[logits]):
            self._refuse_unknown()
        is_rf_detr = (boxes[0], logits) == ("dets", "labels")
        layout = self._settle("rf-detr") if is_rf_detr else self._settle("rt-detr", "rf-detr")
        return Head(
            layout=layout,
            rows=tensors[logits].shape[1],
            scores=self._whole(logits),
            are_logits=True,
            boxes=self._whole(boxes[0]),
            box_format="fractions",
            selection=selection_of(layout),
        )

    def _before_selection(self) -> Head:
        """Find the head of a graph that chooses its own boxes, and the rules that it chooses by."""
        chosen = self._triple() or tuple(self._outputs)
        first = self._outputs[chosen[0]]
        is_table = len(chosen) == 1 and first.shape[2:] == (6,)
        joined = self._joined_head()
        if not (is_table or (self._triple() and first.shape[2:] == (4,))):
            self._refuse_unknown()
        head = joined or (self._objectness_head() if self._nms else self._ranked_queries())
        selection = selection_of(head.layout, end_to_end=not self._nms, limit=first.shape[1])
        if self._nms:
            selection = self._nms_rules(self._nms, head, selection)
        elif _last(self._tail, "ArgMax"):
            selection = replace(selection, best_class_only=True)
        return replace(head, selection=selection, chosen=chosen)

    def _triple(self) -> tuple[str, ...]:
        """Return the outputs that are boxes, scores and labels, whatever their names. Or none."""
        if self._outputs.keys() == set(_TRIPLE):
            return _TRIPLE
        names = {(x.ndim, str(x.dtype.kind)): name for name, x in self._outputs.items()}
        kinds = [(3, "f"), (2, "f"), (2, "i")]
        is_triple = len(self._outputs) == 3 and names.keys() == set(kinds)
        return tuple(names[kind] for kind in kinds) if is_triple else ()

    def _objectness_head(self) -> Head:
        """Find the (B, N, 5 + C) tensor in which YOLOv5 and YOLOX join their levels."""
        for node in reversed(self._tail):
            shape = self._index.shape(node.output[0])
            if node.op_type == "Concat" and len(shape) == 3 and shape[1] > shape[2] > 5:
                return self._packed_head(node.output[0], False)
        self._refuse_unknown()

    def _ranked_queries(self) -> Head:
        """Find the logits that a transformer's last TopK ranks, and the boxes that it gathers."""
        assert self._top_k
        index, tensor = self._index, self._top_k.input[0]
        while node := index.made_by(tensor, *_RESHAPING):
            tensor = node.input[0]
        sigmoid = index.made_by(tensor, "Sigmoid")
        if sigmoid is None or len(index.shape(tensor)) != 3:
            self._refuse_unknown()
        batch, rows, _ = index.shape(tensor)
        gathered = [
            node.input[0]
            for node in self._tail
            if node.op_type.startswith("Gather") and index.shape(node.input[0]) == [batch, rows, 4]
        ]
        if not gathered:
            self._refuse_unknown()
        boxes = self._whole(gathered[-1])
        are_fractions = _are_fractions(self._values(boxes), slack=0.5)
        if are_fractions and len(self._outputs) > 1:  # Corners or centres: nothing says which.
            self._refuse_unknown()
        return Head(
            layout=self._settle("rt-detr"),
            rows=rows,
            scores=self._whole(sigmoid.input[0]),
            are_logits=True,
            boxes=boxes,
            box_format="fractions" if are_fractions else "corners",
            selection=selection_of("rt-detr"),
        )

    def _nms_rules(self, nms: NodeProto, head: Head, selection: Selection) -> Selection:
        index = self._index

        def number(inputs: Sequence[str]) -> list[float]:
            arrays = [index.array(name) for name in inputs if name in index.constants]
            return [round(float(array.item()), 6) for array in arrays if array.size == 1]

        # The threshold is NMS's own, or a comparison before it. Classes are kept apart by NMS
        # itself, or by moving each box as far as its class's number says.
        before = nodes_between(self._model, [head.scores.tensor], nms.input[:1])
        limits = [x for node in before if node.op_type == "Greater" for x in number(node.input[1:])]
        by_class = _last(before, "ArgMax") or index.shape(nms.input[1])[1:2] == [head.classes]
        return replace(
            selection,
            best_class_only=_last(self._model.graph.node, "ArgMax") is not None,
            score_thr=max([*limits, *number(nms.input[4:])], default=selection.score_thr),
            iou_thr=max(number(nms.input[3:4]), default=0.0),
            nms_group="class" if by_class else "all",
        )


def _last(nodes: Sequence[NodeProto], kind: str) -> NodeProto | None:
    return next((node for node in reversed(nodes) if node.op_type == kind), None)


def _either(layouts: Sequence[Layout]) -> str:
    return " or ".join("YOLOv8" if layout == "yolov8" else FAMILIES[layout] for layout in layouts)


def _are_fractions(values: np.ndarray, slack: float = 1e-4) -> bool:
    return bool(values.min() >= -slack and values.max() <= 1 + slack)


def _pixel_format(boxes: np.ndarray) -> BoxFormat:
    """Tell corners from centres: across a grid, x2 moves with x1, and a width does not."""
    finest = boxes[: len(boxes) // 2]
    x, third = finest[:, 0] - finest[:, 0].mean(), finest[:, 2]
    return "corners" if x @ third > 0.5 * (x @ x) else "centres"
