"""Decode and NMS in standard ONNX operators, in float32. `spec.Decode` defines the result.

A batch has K candidates an image throughout. One that is ruled out keeps its place, with a score
of `_OUT`, so that only the output of NonMaxSuppression has a shape that depends on the data.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from onnx import TensorProto

from edgedet.boxes import grid_anchors
from edgedet.graph.writer import GraphWriter
from edgedet.spec import Clip, Coder, Decode

_OUT = -1.0
_LARGEST = float(np.finfo(np.float32).max)


def write_postprocess(
    op: GraphWriter, decode: Decode, batch: int, rows: int, outputs: Sequence[str], geometry: str
) -> tuple[str, str, str, str]:
    """Return count, boxes, scores and labels, padded with zeros to `max_per_img`.

    Args:
        rows: The number of anchors, RoIs or queries in an image.
        outputs: The tensors that `decode.tensors` names.
        geometry: A (B, 4 or 6) tensor of `Preprocess.geometry` rows.
    """
    rules, classes = decode.selection, decode.num_classes
    values, boxes, *third = (op("Cast", name, to=TensorProto.FLOAT) for name in outputs)
    level_rows = decode.level_rows or (rows,)
    if rules.best_class_only:
        values, best_class = _best_class(op, values)
        if decode.rest_column:
            values = op("Where", op("Equal", best_class, classes - 1), -_LARGEST, values)
    elif decode.rest_column:
        values = op("Where", op.constant(np.arange(classes) == classes - 1), -_LARGEST, values)
    # From here a level's `size` values compete for its `quota` of places.
    sizes = [count * (1 if rules.best_class_only else classes) for count in level_rows]
    quotas = [min(size, rules.nms_pre or size) for size in sizes]
    index, scores = _choose(op, op("Reshape", values, [batch, -1]), batch, sizes, quotas)
    if rules.best_class_only:
        row, labels = index, op("GatherElements", best_class, index, axis=1)
    else:
        row = op("Div", index, classes)
        labels = op("Sub", index, op("Mul", row, classes))

    if decode.scores == "logits":
        scores = _sigmoid(op, scores)
    valid = op("Greater", scores, float(rules.score_thr))
    if decode.centerness:
        scores = op("Mul", scores, _sigmoid(op, op("GatherElements", third[0], row, axis=1)))
        valid = op("And", valid, op("Greater", scores, _OUT))  # False for NaN.

    if decode.class_deltas:
        boxes = _pick(op, boxes, op("Add", op("Mul", row, classes), labels), batch, rows * classes)
    else:
        boxes = _pick(op, boxes, row, batch, rows)
    if decode.coder is not None:
        if decode.boxes == "roi_deltas":
            anchors = _pick(op, third[0], row, batch, rows)
        else:
            anchors = op("Gather", grid_anchors(decode.levels), row)
        boxes = _apply_deltas(op, decode.coder, anchors, boxes)
    valid = op("And", valid, _all(op, op("Equal", boxes, boxes)))  # Clipping may hide a NaN.
    boxes, reported = _to_source(op, decode.clip, boxes, op("Reshape", geometry, [batch, 1, -1]))
    valid = op("And", valid, _all(op, op("Less", op("Abs", boxes), _LARGEST)))
    if rules.min_size is not None:
        sides = op("Sub", op.slice(boxes, 2, 2, 4), op.slice(boxes, 2, 0, 2))
        valid = op("And", valid, _all(op, op("Greater", sides, float(rules.min_size))))
    scores = op("Where", valid, scores, _OUT)

    if rules.use_nms:
        if decode.boxes == "finished":
            # A box that is inside out overlaps nothing, but NonMaxSuppression would turn it round.
            low, high = op.slice(boxes, 2, 0, 2), op.slice(boxes, 2, 2, 4)
            boxes = op("Concat", low, op("Max", low, high), axis=2)
        scores = _suppress_groups(op, decode, boxes, scores, labels, batch, rows, quotas)
    return _best(op, reported, scores, labels, batch, sum(quotas), rules.max_per_img)


def _best_class(op: GraphWriter, values: str) -> tuple[str, str]:
    """Return the highest of each row of (B, N, C) values, and its class. Both are (B, N)."""
    values = op("Where", op("Equal", values, values), values, -_LARGEST)  # NaN has no rank.
    return op("ReduceMax", values, [2], keepdims=0), op("ArgMax", values, axis=2, keepdims=0)


def _to_source(op: GraphWriter, clip: Clip, boxes: str, geometry: str) -> tuple[str, str]:
    """Return (B, K, 4) canvas boxes in source pixels: as NMS sees them, and as the result does."""
    # Rows of four have no offset. Two more zeros give them one, and lie unread after a row of six.
    geometry = op("Pad", geometry, [0, 0, 0, 0, 0, 2])
    boxes = op("Sub", boxes, op("Gather", geometry, [5, 4, 5, 4], axis=2))
    scales = op("Gather", geometry, [3, 2, 3, 2], axis=2)
    if clip == "never":
        unclipped = op("Div", boxes, scales)
        return unclipped, unclipped
    limits = op("Gather", geometry, [1, 0, 1, 0], axis=2)
    clipped = op("Div", op("Min", op("Max", boxes, 0.0), limits), scales)
    return clipped if clip == "before_nms" else op("Div", boxes, scales), clipped


def _suppress_groups(
    op: GraphWriter,
    decode: Decode,
    boxes: str,
    scores: str,
    labels: str,
    batch: int,
    rows: int,
    quotas: list[int],
) -> str:
    """Return the (B, K) `scores`, with those that NMS removes within a group ruled out."""
    rules, classes = decode.selection, decode.num_classes
    if rules.nms_group == "class" and sum(quotas) == rows * classes:
        # Every pair is a candidate, so each class of each image is a list of its own.
        lists = op("Transpose", op("Reshape", boxes, [batch, rows, classes, 4]), perm=[0, 2, 1, 3])
        ranks = op("Transpose", op("Reshape", scores, [batch, rows, classes]), perm=[0, 2, 1])
        lists, ranks = op("Reshape", lists, [-1, rows, 4]), op("Reshape", ranks, [-1, rows])
        scores = _suppress(op, decode, lists, ranks, op("Unsqueeze", ranks, [1]))
        scores = op("Transpose", op("Reshape", scores, [batch, classes, rows]), perm=[0, 2, 1])
        return op("Reshape", scores, [batch, -1])
    by_group = op("Unsqueeze", scores, [1])
    if rules.nms_group != "all":
        by_class = rules.nms_group == "class"
        groups = np.arange(classes if by_class else len(quotas))
        own = op("Unsqueeze", labels, [1]) if by_class else np.repeat(groups, quotas)
        by_group = op("Where", op("Equal", own, groups[:, None]), by_group, _OUT)
    return _suppress(op, decode, boxes, scores, by_group)


def _choose(
    op: GraphWriter, values: str, batch: int, sizes: list[int], quotas: list[int]
) -> tuple[str, str]:
    """Return the rising indices of each level's best among (B, n) `values`, and their values."""
    if quotas != sizes:
        values = op("Where", op("Equal", values, values), values, -_LARGEST)  # NaN has no rank.
    parts = []
    for (start, end), quota in zip(pairwise([0, *accumulate(sizes)]), quotas, strict=True):
        if quota == end - start:
            parts.append(op("Expand", op("Range", start, end, 1), [batch, quota]))
        else:
            best = op.several("TopK", ["", ""], op.slice(values, 1, start, end), [quota])[1]
            parts.append(
                op("Add", op.several("TopK", ["", ""], best, [quota], largest=0)[0], start)
            )
    index = op("Concat", *parts, axis=1)
    return index, op("GatherElements", values, index, axis=1)


def _sigmoid(op: GraphWriter, logits: str) -> str:
    """ONNX Runtime's Sigmoid is an approximation, too coarse to rank scores near 0."""
    return op("Reciprocal", op("Add", op("Exp", op("Neg", logits)), 1.0))


def _pick(op: GraphWriter, boxes: str, index: str, batch: int, length: int) -> str:
    """Return (B, K, 4): the rows that a (B, K) index names in each image's `length` boxes."""
    flat = op("Add", index, np.arange(batch)[:, None] * length)
    return op("Gather", op("Reshape", boxes, [-1, 4]), flat)


def _all(op: GraphWriter, tests: str) -> str:
    """Reduce (B, K, n) booleans to (B, K)."""
    lowest = op("ReduceMin", op("Cast", tests, to=TensorProto.FLOAT), [2], keepdims=0)
    return op("Greater", lowest, 0.0)


def _apply_deltas(op: GraphWriter, coder: Coder, anchors: str, deltas: str) -> str:
    deltas = op("Add", op("Mul", deltas, np.array(coder.stds, float)), np.array(coder.means, float))
    low, high = op.slice(anchors, 2, 0, 2), op.slice(anchors, 2, 2, 4)
    size = op("Sub", high, low)
    shift = op("Mul", op.slice(deltas, 2, 0, 2), size)
    if coder.max_shift is not None:
        shift = op("Clip", shift, -float(coder.max_shift), float(coder.max_shift))
    limit = float(coder.max_log_scale)
    growth = op(
        "Clip", op.slice(deltas, 2, 2, 4), -limit if coder.limit_shrink else -_LARGEST, limit
    )
    half = op("Mul", op("Mul", size, op("Exp", growth)), 0.5)
    centre = op("Add", op("Mul", op("Add", low, high), 0.5), shift)
    return op("Concat", op("Sub", centre, half), op("Add", centre, half), axis=2)


def _suppress(op: GraphWriter, decode: Decode, boxes: str, scores: str, by_group: str) -> str:
    """Return the (L, K) `scores` with those that NMS removes ruled out.

    `by_group` is (L, groups, K): the score of each box in its own group, and `_OUT` in the others.
    """
    rules = decode.selection
    limits = [rules.max_per_img], [float(rules.iou_thr)], [0.0]
    kept = op("Gather", op("NonMaxSuppression", boxes, by_group, *limits), [0, 2], axis=1)
    return op("ScatterND", op("Min", scores, _OUT), kept, op("GatherND", scores, kept))


def _best(
    op: GraphWriter, boxes: str, scores: str, labels: str, batch: int, length: int, limit: int
) -> tuple[str, str, str, str]:
    scores, order = op.several("TopK", ["", ""], scores, [min(length, limit)])
    real = op("Greater", scores, _OUT)
    boxes = op("Where", op("Unsqueeze", real, [2]), _pick(op, boxes, order, batch, length), 0.0)
    labels = op("Where", real, op("GatherElements", labels, order, axis=1), 0)
    columns = [boxes, op("Max", scores, 0.0), op("Cast", labels, to=TensorProto.INT32)]
    if limit > length:
        columns = [op("Pad", column, [0, limit - length], "", [1]) for column in columns]
    count = op("ReduceSum", op("Cast", real, to=TensorProto.INT32), [1], keepdims=0)
    return count, columns[0], columns[1], columns[2]
