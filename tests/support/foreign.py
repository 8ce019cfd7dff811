"""Tiny ONNX detectors in other tools' layouts, built with no PyTorch, and their makers' reading."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgedet.graph.writer import GraphWriter

SIZE = (64, 96)
NAMES = ("cat", "dog", "no")
QUERIES, KEPT = 24, 20
ULTRALYTICS = {
    "author": "Ultralytics",
    "version": "8.4.0",
    "license": "AGPL-3.0",
    "task": "detect",
    "stride": "32",
    "imgsz": str(list(SIZE)),
    "names": str(dict(enumerate(NAMES))),
}


class Builder(GraphWriter):
    def __init__(self):
        super().__init__("net/")
        self.rng = np.random.default_rng(0)
        self.inputs = ["input"]

    def conv(self, x, channels, width, stride, gain=1.0, **settings):
        shape = (width, channels, stride, stride)
        weight = self.rng.normal(size=shape) * gain / (stride * channels**0.5)
        weight -= weight.mean(axis=(1, 2, 3), keepdims=True)
        return self("Conv", x, weight, np.full(width, -1.0), strides=[stride] * 2, **settings)

    def rows(self, width, gain=3.0):
        """Return (B, width, N) over three levels."""
        maps = [self.conv("input", 3, width, stride, gain) for stride in (8, 16, 32)]
        return self("Concat", *(self("Reshape", x, [0, width, -1]) for x in maps), axis=2)

    def swap(self, x):
        return self("Transpose", x, perm=[0, 2, 1])

    def corners(self, boxes, axis):
        centre, half = (
            self.slice(boxes, axis, 0, 2),
            self("Mul", self.slice(boxes, axis, 2, 4), 0.5),
        )
        return self("Concat", self("Sub", centre, half), self("Add", centre, half), axis=axis)

    def top_k(self, scores, boxes):
        """Return the best pairs' boxes, scores and int64 labels."""
        best, place = self.several("TopK", ["", ""], self("Flatten", scores), [KEPT], axis=1)
        row = self("Tile", self("Reshape", self("Div", place, 3), [0, -1, 1]), [1, 1, 4])
        return self("GatherElements", boxes, row, axis=1), best, self("Mod", place, 3)


def cells(size=SIZE):
    """Return (N, 2) columns and rows, and (N, 1) strides."""
    height, width = size
    found = [(x, y, s) for s in (8, 16, 32) for y in range(height // s) for x in range(width // s)]
    return np.split(np.array(found, np.float32), [2], axis=1)


def yolov8_parts(op):
    grid, strides = cells()
    raw = op("Sigmoid", op.rows(4))
    centres = op("Mul", op("Add", op.slice(raw, 1, 0, 2), grid.T), strides.T)
    sides = op("Mul", op.slice(raw, 1, 2, 4), 8 * strides.T)
    return op("Concat", centres, sides, axis=1), op("Sigmoid", op.rows(3))


def yolov8(op, extra=0):
    more = [op.rows(extra)] if extra else []
    return {"output0": op("Concat", *yolov8_parts(op), *more, axis=1)}


def end_to_end(op):
    boxes, scores = yolov8_parts(op)
    table = op.swap(op("Concat", op.corners(boxes, 1), scores, axis=1))
    boxes, best, labels = op.top_k(op.slice(table, 2, 4, 7), op.slice(table, 2, 0, 4))
    columns = [op("Reshape", x, [0, -1, 1]) for x in (best, op("Cast", labels, to=1))]
    return {"output0": op("Concat", boxes, *columns, axis=2)}


def yolov5(op, squared=True, classes=3):
    grid, strides = cells()
    raw = op("Sigmoid", op.swap(op.rows(5 + classes)))
    centres = op("Mul", op("Add", op.slice(raw, 2, 0, 2), grid), strides)
    sides = op("Pow", op.slice(raw, 2, 2, 4), 2.0) if squared else op.slice(raw, 2, 2, 4)
    sides = op("Mul", sides, 8 * strides)
    return {"output0": op("Concat", centres, sides, op.slice(raw, 2, 4, 5 + classes), axis=2)}


def yolox(op, decoded=False):
    starts = [(0, 0), (1, 0), (0, 1), (1, 1)]
    parts = [op("Slice", "input", start, [9999] * 2, [2, 3], [2, 2]) for start in starts]
    stem = op("Conv", op("Concat", *parts, axis=1), op.rng.normal(size=(4, 12, 3, 3)), pads=[1] * 4)
    maps = [op.conv(stem, 4, 8, stride // 2, gain=1 / 1500) for stride in (8, 16, 32)]
    raw = op.swap(op("Concat", *(op("Reshape", x, [0, 8, -1]) for x in maps), axis=2))
    centres, sides = op.slice(raw, 2, 0, 2), op.slice(raw, 2, 2, 4)
    if decoded:
        grid, strides = cells()
        centres = op("Mul", op("Add", centres, grid), strides)
        sides = op("Mul", op("Exp", sides), strides)
    scores = op("Sigmoid", op.slice(raw, 2, 4, 8))
    if not decoded:  # The makers' graph only joins its layers' results.
        split = op.several("Split", ["", ""], raw, axis=2)
        return {"output": op("Concat", split[0], op("Sigmoid", split[1]), axis=2)}
    return {"output": op("Concat", centres, sides, scores, axis=2)}


def queries(op, names=("dets", "labels"), classes=3):
    def head(width):
        return op.swap(op("Reshape", op.conv("input", 3, width, 16, 2.0), [0, width, -1]))

    return dict(zip(names, (op("Sigmoid", head(4)), head(classes)), strict=True))


def rt_detr(op):
    op.inputs.append("orig_target_sizes")
    boxes, logits = queries(op).values()
    scale = op("Reshape", op("Tile", op("Cast", op.inputs[1], to=1), [1, 2]), [0, 1, 4])
    boxes, best, labels = op.top_k(op("Sigmoid", logits), op("Mul", op.corners(boxes, 2), scale))
    return {"labels": labels, "boxes": boxes, "scores": best}


def write(path, make, metadata=None, *, shape=(1, 3, *SIZE), opset=11, **options):
    """Write the model that `make` builds, and return its path."""
    op = Builder()
    outputs = make(op, **options)
    for name, tensor in outputs.items():
        op("Identity", tensor, name=name)
    kinds = [(TensorProto.FLOAT, shape), (TensorProto.INT64, (shape[0], 2))]
    inputs = [helper.make_tensor_value_info(n, *k) for n, k in zip(op.inputs, kinds, strict=False)]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(op.nodes, "theirs", inputs, results, op.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=7)
    helper.set_model_props(model, metadata or {})
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path
