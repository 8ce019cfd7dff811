"""Seeded outputs of detection heads, for testing decode and NMS with no network."""

from dataclasses import replace

import numpy as np

from edgedet.spec import (
    Coder,
    Decode,
    Level,
    ModelSpec,
    Preprocess,
    RoiPooling,
    Selection,
    TwoStage,
)

CANVAS = (160, 224)
GEOMETRY = np.array([[150, 224, 0.5, 0.7], [160, 131, 1.25, 1.25]], np.float32)  # Two images.
ROIS = 120


def dense_decode(classes=5, *, coder=None, centerness=False, clip="before_nms", **selection):
    levels = []
    for stride in (8, 16, 32):
        halves = [(2 * stride * wide, 2 * stride / wide) for wide in (0.75, 1, 1.5)]
        anchors = tuple((-x, -y, x, y) for x, y in halves)
        grid = (CANVAS[0] // stride, CANVAS[1] // stride)
        levels.append(Level(grid=grid, stride=(stride, stride), base_anchors=anchors))
    return Decode(
        num_classes=classes,
        coder=coder or Coder(),
        selection=Selection(**selection),
        levels=tuple(levels),
        centerness=centerness,
        clip=clip,
    )


def box_decode(classes=5, *, class_deltas=True, **selection):
    return Decode(
        num_classes=classes,
        boxes="roi_deltas",
        scores="probabilities",
        coder=Coder(stds=(0.1, 0.1, 0.2, 0.2)),
        selection=Selection(**{"nms_pre": None, "min_size": None, **selection}),
        class_deltas=class_deltas,
    )


def head_spec(decode, **fields):
    """The spec of a model of batch 2 that ends in `decode`."""
    proposals = dense_decode(1, score_thr=0.0, nms_pre=200, nms_group="level", max_per_img=ROIS)
    second = TwoStage(
        proposals=proposals, pooling=RoiPooling(strides=(4, 8, 16), finest_scale=20.0)
    )
    spec = ModelSpec(
        classes=tuple(map(str, range(decode.num_classes - decode.rest_column))),
        family="head",
        batch=len(GEOMETRY),
        preprocess=Preprocess(size=CANVAS, canvas=CANVAS),
        decode=decode,
        two_stage=second if decode.boxes == "roi_deltas" else None,
    )
    return replace(spec, **fields)


def random_rois(rng, count=ROIS):
    corners = rng.uniform(0, 120, (len(GEOMETRY), count, 2))
    sides = np.exp(rng.uniform(1, 5, corners.shape))
    return np.concatenate([corners, corners + sides], axis=2).astype(np.float32)


def head_outputs(decode, candidates=None, *, distinct=4096, seed=0):
    """Return `decode.tensors` for two images, with `candidates` pairs (or all) scoring over 0.1.

    Scores take `distinct` values, so two are either tied or further apart than any rounding.
    """
    rng = np.random.default_rng(seed)
    batch, classes = len(GEOMETRY), decode.num_classes
    rows = sum(level.count for level in decode.levels) or ROIS
    logits = np.full((batch, rows * classes), -9.0)
    for image in logits:
        chosen = rng.permutation(len(image))[:candidates]
        image[chosen] = rng.integers(distinct, size=len(chosen)) * (6 / distinct) - 2
    logits = logits.reshape(batch, rows, classes)
    deltas = rng.normal(0, 0.4, (batch, rows, 4 * classes if decode.class_deltas else 4))
    outputs = [logits, deltas]
    if decode.centerness:
        outputs.append(rng.integers(3, size=(batch, rows)) * 1.37 - 0.61)
    if not decode.levels:
        outputs = [1 / (1 + np.exp(-logits)), deltas, random_rois(rng)]
    return [output.astype(np.float32) for output in outputs]
