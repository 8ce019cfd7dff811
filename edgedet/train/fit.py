"""Fits a preset to a dataset: its input size, crops, anchors, NMS, pace and its run's length."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_iou

from edgedet.config.heads import DenseSettings
from edgedet.config.model import ModelConfig
from edgedet.config.parts import Anchors, TestRules
from edgedet.config.pipeline import ScaleCrop
from edgedet.config.presets.fitted import AnchorShapes, BoxLimits, PresetFit
from edgedet.config.settings import Settings, with_options
from edgedet.data.dataset import Split
from edgedet.models import boxes as box_ops
from edgedet.models.anchors import base_anchors
from edgedet.models.assigners import INSIDE_MARGIN, build_assigner
from edgedet.models.read_model import read_model
from edgedet.spec import MAX_DETECTIONS, Size
from edgedet.train.read_training import read_training

_LONG_SIDES = (448, 640)  # The range of the input's long side.
_SMALL_BOX = 24  # Pixels. The input grows until three quarters of each class's boxes reach it.
_SIDE_STEP, _LEAST_SIDE = 32, 64  # Sizes are multiples of the backbones' coarsest stride.
_GOOD_IOU = 0.5
_MISSED_SHARE = 0.2  # Anchors are refitted if this share of the boxes has no good one.
_FEWEST_STEPS = 1000
_MOST_EPOCHS = 300
_VALIDATIONS = 8  # In a run.
_MANY_BOXES = 1000  # With fewer, the backbone learns more slowly,
_SLOWEST_BACKBONE = 0.2  # down to this share of the preset's rate.
_OVERLAPPING_SHARE = 0.05  # Of a class's boxes: the most that NMS across classes may cost.
_BOX_ROOM = 2  # The limit on an image's boxes, as a multiple of the fullest training image's.
_ANCHORS_PER_BOX = 10  # About so many score well on one object, and all are candidates for NMS.


def fit_preset(
    settings: Settings, split: Split, options: dict[str, Any], *, trained: bool
) -> Settings:
    """Return a preset's settings fitted to a dataset.

    Args:
        split: The training images.
        options: The user's dotted keys and values. They have the last word, and the rest of the
            fit follows them: a given input size decides the crops and anchors, for one.
        trained: The run starts from a detector's weights, which need their own anchors.
    """

    def result(fit: PresetFit) -> Settings:
        return with_options(fit.applied_to(settings), options)

    fit = PresetFit(input_size=_input_size(split))
    config = read_model(result(fit))
    sides = box_ops.sides(_tested_boxes(config, split))
    recipe = read_training(settings)  # The preset's own, without the options.
    crop = recipe.loading.pipeline[0]
    assert isinstance(crop, ScaleCrop)
    fit = replace(fit, crop_size=_crop_size(config, sides, max(crop.size)))
    if not trained and isinstance(config.head, DenseSettings):
        fit = replace(fit, anchors=_fit_anchors(config.head.anchor_generator, sides))
    fit = _with_selection(fit, config, split)

    assert recipe.optim.paramwise_cfg is not None
    backbone_rate = recipe.optim.paramwise_cfg.custom_keys["backbone"].lr_mult
    # On few objects, a backbone that learns fast forgets all but those.
    slowdown = float(np.clip(len(sides) / _MANY_BOXES, _SLOWEST_BACKBONE, 1))
    steps_per_epoch = math.ceil(len(split) / read_training(result(fit)).loading.batch_size)
    enough_epochs = min(math.ceil(_FEWEST_STEPS / steps_per_epoch), _MOST_EPOCHS)
    fit = replace(
        fit,
        backbone_lr_mult=round(backbone_rate * slowdown, 3),
        epochs=max(enough_epochs, recipe.loop.length),
    )
    if epochs := read_training(result(fit)).loop.max_epochs:
        fit = replace(fit, val_interval=max(epochs // _VALIDATIONS, 1))
    return result(fit)


def _round_side(side: float) -> int:
    """Round up to a multiple of the step, unless the side is within a quarter step above one."""
    return max(math.ceil(side / _SIDE_STEP - 0.25) * _SIDE_STEP, _LEAST_SIDE)


def _crop_size(config: ModelConfig, sides: torch.Tensor, usual: int) -> Size:
    """A crop is cheaper than the whole input, but must be able to hold nearly any object whole."""
    width, height = np.maximum(np.quantile(sides.numpy(), 0.98, axis=0), usual)
    input_height, input_width = config.input.size
    return _round_side(min(height, input_height)), _round_side(min(width, input_width))


def _input_size(split: Split) -> Size:
    """Return a size at which small objects can be seen, without enlarging the images by much."""
    long_sides, real = split.sizes.max(1), ~split.ignore
    boxes, labels = split.boxes[real], split.labels[real]
    box_sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
    shares = box_sides / long_sides[split.box_images[real]]
    smallest = min(np.quantile(shares[labels == label], 0.25) for label in np.unique(labels))
    side = min(np.clip(_SMALL_BOX / smallest, *_LONG_SIDES), np.median(long_sides) * 1.25)
    # It takes the shape of nine images in ten, so a mix of wide and tall ones gives a square.
    height, width = side * np.quantile(split.sizes / long_sides[:, None], 0.9, axis=0)
    return _round_side(height), _round_side(width)


def most_boxes(split: Split) -> int:
    """Return the number of objects in the fullest image."""
    return int(np.bincount(split.box_images[~split.ignore]).max(initial=0))


def _with_selection(fit: PresetFit, config: ModelConfig, split: Split) -> PresetFit:
    """Add how many boxes an image may hold, and whether NMS acts across classes."""
    limit = min(math.ceil(most_boxes(split) * _BOX_ROOM / 100) * 100, MAX_DETECTIONS)

    def at_least(rules: TestRules, boxes: int) -> BoxLimits:
        candidates = max(rules.nms_pre, limit * _ANCHORS_PER_BOX) if rules.nms_pre > 0 else None
        return BoxLimits(candidates=candidates, boxes=max(rules.max_per_img, boxes))

    rules = config.second.test if config.second else config.test
    fit = replace(fit, detections=at_least(rules, limit))
    if config.proposals_only:
        return fit
    if config.second and limit > rules.max_per_img:  # Only a proposal can become a box.
        fit = replace(fit, proposals=at_least(config.test, min(limit * 3 // 2, MAX_DETECTIONS)))
    overlap = _classes_overlap(split, rules.nms.iou_threshold)
    return replace(fit, nms_across_classes=len(split.classes) > 1 and not overlap)


def _classes_overlap(split: Split, iou_thr: float) -> bool:
    """Whether NMS across classes would remove true boxes, as of a rider and a bicycle."""
    covered = np.zeros(len(split.classes), int)
    for start, stop in itertools.pairwise(split.offsets.tolist()):
        real = ~split.ignore[start:stop]
        labels = split.labels[start:stop][real]
        boxes = torch.from_numpy(split.boxes[start:stop][real])
        for label in np.unique(labels):
            iou = box_iou(boxes[labels == label], boxes[labels != label])
            covered[label] += int((iou > iou_thr).any(1).sum())
    totals = np.bincount(split.labels[~split.ignore], minlength=len(split.classes))
    # A single pair is taken for one object that was labelled twice.
    return bool(((covered > 1) & (covered > totals * _OVERLAPPING_SHARE)).any())


def _tested_boxes(config: ModelConfig, split: Split) -> torch.Tensor:
    """Return the boxes to detect, in the pixels of the network's input."""

    def scales(size: Size) -> tuple[float, ...]:
        y, x = config.preprocess_for(*size).geometry(*size)[2:]
        return x, y, x, y

    sizes, kind = np.unique(split.sizes, axis=0, return_inverse=True)
    table = np.array([scales(size) for size in sizes.tolist()], np.float32)
    return torch.from_numpy(
        split.boxes[~split.ignore] * table[kind.ravel()[split.box_images[~split.ignore]]]
    )


def _shape_iou(anchors: Anchors, sides: torch.Tensor) -> torch.Tensor:
    """Return each box's best IoU with an anchor on the same centre."""
    every = [a for level in range(len(anchors.strides)) for a in base_anchors(anchors, level)]
    shapes = box_ops.sides(torch.tensor(every))
    shared = torch.minimum(sides[:, None], shapes).prod(2)
    return (shared / (sides.prod(1)[:, None] + shapes.prod(1) - shared)).amax(1)


def _fit_anchors(anchors: Anchors, sides: torch.Tensor) -> AnchorShapes | None:
    """Return better ratios and scales, as many as before, if the anchors miss many boxes."""
    sides = sides[:: len(sides) // 20_000 + 1]

    def missed(candidate: Anchors) -> float:
        return float((_shape_iou(candidate, sides) < _GOOD_IOU).float().mean())

    if anchors.scales is None or missed(anchors) < _MISSED_SHARE:
        return None
    places = (torch.arange(len(anchors.ratios)) + 0.5) / len(anchors.ratios)
    ratios = tuple(
        round(r, 2) for r in (sides[:, 1] / sides[:, 0]).quantile(places).clamp(0.05, 20).tolist()
    )
    candidates = [
        replace(
            anchors, ratios=ratios, scales=tuple(round(s * 2 ** (k / 4), 2) for s in anchors.scales)
        )
        for k in range(-6, 5)
    ]
    best = min([anchors, *candidates], key=missed)
    return AnchorShapes(ratios=best.ratios, scales=best.all_scales)


def describe_anchor_fit(config: ModelConfig, split: Split) -> str:
    """Say how well the anchors cover the training boxes, in a line for the user."""
    if not isinstance(config.head, DenseSettings):
        return "The head has no anchors to fit."
    anchors = config.head.anchor_generator
    truth = _tested_boxes(config, split)
    best, holds_centre = torch.zeros(len(truth)), torch.zeros(len(truth), dtype=torch.bool)
    for level, stride in enumerate(anchors.strides):
        for anchor in torch.tensor(base_anchors(anchors, level)):
            offset = box_ops.centres(truth) - box_ops.centres(anchor)
            cell = (offset / stride).round().clamp(min=0)
            nearest = anchor + (cell * stride).repeat(1, 2)
            best = best.maximum(box_ops.iou(nearest, truth))
            holds_centre |= box_ops.depth_inside(box_ops.centres(nearest), truth) > INSIDE_MARGIN
    lost = build_assigner(config.train.assigner).unmatchable(best, holds_centre)
    unmatched, poor = int(lost.sum()), int((best < _GOOD_IOU).sum())
    if unmatched:
        return (
            f"{unmatched} of the {len(truth)} training boxes fit no anchor, so the model cannot "
            "learn them. If they are small, a larger input size helps."
        )
    if poor:
        return (
            f"The anchors cover all {len(truth)} training boxes, "
            f"{poor} of them loosely (IoU under {_GOOD_IOU})."
        )
    return f"The anchors cover all {len(truth)} training boxes."
