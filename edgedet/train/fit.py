"""Fits a preset to a dataset: its input size, crops, anchors, NMS, pace and its run's length."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_iou

from edgedet.config import objective
from edgedet.config.model import ModelConfig
from edgedet.config.parts import Anchors, TestRules
from edgedet.config.settings import Settings, lookup, with_options
from edgedet.data.dataset import Split
from edgedet.models import boxes as box_ops
from edgedet.models.anchors import base_anchors
from edgedet.models.read_model import read_model
from edgedet.spec import MAX_DETECTIONS, Size
from edgedet.train.read_training import read_training

_LONG_SIDES = (448, 640)  # The range of the input's long side.
_SMALL_BOX = 24  # Pixels. The input grows until three quarters of each class's boxes reach it.
_CROP_SIDE = 448
_GOOD_IOU = 0.5
_FEWEST_STEPS = 1000
_MOST_EPOCHS = 300
_MANY_BOXES, _SLOWEST_BACKBONE = 1000, 0.2
_OVERLAPPING_SHARE = 0.05  # Of a class's boxes: the most that NMS across classes may cost.
_BOX_ROOM = 2  # The limit on an image's boxes, as a multiple of the fullest training image's.
_ANCHORS_PER_BOX = 10  # About so many score well on one object, and all are candidates for NMS.
_BACKBONE_RATE = "optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult"
_CROP = "train_dataloader.dataset.pipeline.0.size"


def fit_preset(
    settings: Settings, split: Split, options: dict[str, Any], *, trained: bool
) -> Settings:
    """Return the fitted settings, in which the user's `options` have the last word.

    `trained` says that the run starts from a detector's weights, which need their own anchors.
    """

    def given() -> Settings:
        return with_options(with_options(settings, fitted), options)

    fitted: dict[str, Any] = {"input_size": _input_size(split)}
    config = read_model(given())
    sides = box_ops.sides(_tested_boxes(config, split))
    # A crop is cheaper than the whole input, but must be able to hold nearly any object whole.
    wanted = np.maximum(np.quantile(sides.numpy(), 0.98, axis=0), _CROP_SIDE)
    fitted[_CROP] = [_multiple(side) for side in np.minimum(wanted, config.input.size[::-1])]
    if not trained:
        head = "rpn_head" if lookup(settings, "model.rpn_head") else "bbox_head"
        anchors = _fit_anchors(config.head.anchor_generator, sides)
        fitted |= {f"model.{head}.anchor_generator.{key}": value for key, value in anchors.items()}
    fitted |= _fit_selection(config, split)
    # On few objects, a backbone that learns fast forgets all but those.
    pace = float(np.clip(len(sides) / _MANY_BOXES, _SLOWEST_BACKBONE, 1))
    fitted[_BACKBONE_RATE] = round(lookup(settings, _BACKBONE_RATE) * pace, 3)
    steps = math.ceil(len(split) / read_training(given()).loading.batch_size)
    epochs = min(math.ceil(_FEWEST_STEPS / steps), _MOST_EPOCHS)
    fitted["train_cfg.max_epochs"] = max(epochs, lookup(settings, "train_cfg.max_epochs"))
    if isinstance(length := lookup(given(), "train_cfg.max_epochs"), int):
        fitted["train_cfg.val_interval"] = max(length // 8, 1)
    return given()


def _multiple(side: float) -> int:
    return max(math.ceil(side / 32 - 0.25) * 32, 64)


def _input_size(split: Split) -> list[int]:
    long = split.sizes.max(1)
    boxes, labels = split.boxes[~split.ignore], split.labels[~split.ignore]
    shares = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1)) / long[split.box_images[~split.ignore]]
    smallest = min(np.quantile(shares[labels == label], 0.25) for label in np.unique(labels))
    side = min(np.clip(_SMALL_BOX / smallest, *_LONG_SIDES), np.median(long) * 1.25)
    # It takes the shape of nine images in ten, so a mix of wide and tall ones gives a square.
    shape = np.quantile(split.sizes / long[:, None], 0.9, axis=0)
    return [_multiple(side * share) for share in shape]


def most_boxes(split: Split) -> int:
    """Return the number of objects in the fullest image."""
    return int(np.bincount(split.box_images[~split.ignore]).max(initial=0))


def _fit_selection(config: ModelConfig, split: Split) -> dict[str, Any]:
    """Return the settings that say how many boxes an image may hold, and how NMS groups them."""
    limit = min(math.ceil(most_boxes(split) * _BOX_ROOM / 100) * 100, MAX_DETECTIONS)

    def room(section: str, rules: TestRules, boxes: int, candidates: int) -> dict[str, Any]:
        fitted = {f"model.{section}.max_per_img": max(rules.max_per_img, boxes)}
        if rules.nms_pre > 0:
            fitted[f"model.{section}.nms_pre"] = max(rules.nms_pre, candidates)
        return fitted

    if config.proposals_only:
        return room("test_cfg.rpn", config.test, limit, limit * _ANCHORS_PER_BOX)
    section, rules = "test_cfg", config.test
    if config.second:
        section, rules = "test_cfg.rcnn", config.second.test
    fitted = room(section, rules, limit, limit * _ANCHORS_PER_BOX)
    if config.second and limit > rules.max_per_img:  # Only a proposal can become a box.
        proposals = min(limit * 3 // 2, MAX_DETECTIONS)
        candidates = limit * _ANCHORS_PER_BOX
        fitted |= room("test_cfg.rpn", config.test, proposals, candidates)
        fitted |= room("train_cfg.rpn_proposal", config.test, proposals, candidates)
    overlap = _classes_overlap(split, rules.nms.iou_threshold)
    fitted[f"model.{section}.nms.class_agnostic"] = len(split.classes) > 1 and not overlap
    return fitted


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


def _fit_anchors(anchors: Anchors, sides: torch.Tensor) -> dict[str, list[float]]:
    """Return as many better ratios and scales, if the anchors miss a fifth of the boxes."""
    sides = sides[:: len(sides) // 20_000 + 1]

    def missed(candidate: Anchors) -> float:
        return float((_shape_iou(candidate, sides) < _GOOD_IOU).float().mean())

    if anchors.scales is None or missed(anchors) < 0.2:
        return {}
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
    return {"ratios": list(best.ratios), "scales": list(best.all_scales)}


def describe_anchor_fit(config: ModelConfig, split: Split) -> str:
    """Say how many of the boxes the assigner can give no anchor, and how many only a poor one."""
    anchors, rules = config.head.anchor_generator, config.train.assigner
    truth = _tested_boxes(config, split)
    best, holds_centre = torch.zeros(len(truth)), torch.zeros(len(truth), dtype=torch.bool)
    for level, stride in enumerate(anchors.strides):
        for anchor in torch.tensor(base_anchors(anchors, level)):
            cell = (
                ((box_ops.centres(truth) - box_ops.centres(anchor)) / stride).round().clamp(min=0)
            )
            nearest = anchor + (cell * stride).repeat(1, 2)
            best = best.maximum(box_ops.iou(nearest, truth))
            holds_centre |= box_ops.depth_inside(box_ops.centres(nearest), truth) > 0.01
    if isinstance(rules, objective.MaxIouAssigner):
        lost = best < (rules.min_pos_iou if rules.match_low_quality else rules.pos_iou_thr)
    elif isinstance(rules, objective.UniformAssigner):
        lost = best < rules.pos_ignore_thr
    else:  # The aligned assigner widens a thin box's reach until it holds an anchor.
        lost = ~holds_centre if isinstance(rules, objective.AtssAssigner) else best <= 0
    return (
        f"No anchor can match {int(lost.sum())} of the {len(truth)} training boxes. "
        f"{int((best < _GOOD_IOU).sum())} overlap their best anchor by an IoU under {_GOOD_IOU}."
    )
