"""From a config's plain data to a `ModelConfig`."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from edgedet.config import parts
from edgedet.config.families import Family, require_known_detector
from edgedet.config.heads import DenseSettings, HeadSettings, PointSettings, RoiHeadSettings
from edgedet.config.model import ModelConfig, SecondStage
from edgedet.config.objective import MaxIouSettings, RandomSampler, TrainRules
from edgedet.config.read_pipeline import read_input
from edgedet.config.settings import Settings, lookup, typed, without
from edgedet.errors import EdgedetError
from edgedet.models.assigners import ASSIGNERS
from edgedet.models.backbones import BACKBONES
from edgedet.models.heads import HEADS
from edgedet.models.losses import BOX_LOSSES, CLASS_LOSSES
from edgedet.models.necks import NECKS, CspPafpnSettings

_MAX_STAGES = 100
_TWO_STAGE = ("FasterRCNN", "CascadeRCNN")


@dataclass(frozen=True, kw_only=True)
class _Outline:
    """The sections that `model` may have."""

    type: Family
    data_preprocessor: parts.Preprocessor = parts.Preprocessor()
    backbone: dict[str, object]
    neck: dict[str, object] | None = None
    bbox_head: dict[str, object] | None = None
    rpn_head: dict[str, object] | None = None
    roi_head: dict[str, object] | None = None
    train_cfg: dict[str, object] | None = None
    test_cfg: dict[str, object]
    init_cfg: None = None
    use_syncbn: object = None  # Processes always share their statistics.
    pretrained: object = None


def read_model(settings: Settings, *, training: bool = False) -> ModelConfig:
    """Read the model's settings. Without `training`, those that only training uses are skipped."""
    require_known_detector(settings)
    model = settings["model"]
    if not training:  # The checkpoint replaces whatever the weights would start from.
        model = {key: without(part, "init_cfg") for key, part in without(model, "init_cfg").items()}
    outline: _Outline = typed(_Outline, model, "model")
    backbone = _read_part(BACKBONES, outline.backbone, "model.backbone")
    neck = None if outline.neck is None else _read_part(NECKS, outline.neck, "model.neck")
    two_stage = outline.type in _TWO_STAGE
    if two_stage or outline.type == "RPN":
        head_name, train_path, test_path = "rpn_head", "train_cfg.rpn", "test_cfg.rpn"
        _refuse_others(outline.test_cfg, {"rpn", "rcnn"}, "model.test_cfg")
    else:
        head_name, train_path, test_path = "bbox_head", "train_cfg", "test_cfg"
    _refuse_others(
        {key: model.get(key) for key in ("bbox_head", "rpn_head", "roi_head")},
        {head_name, "roi_head"} if two_stage else {head_name},
        "model",
    )
    where = f"model.{head_name}"
    _require_type(HEADS, lookup(model, f"{head_name}.type"), where)
    head = _read_part(HEADS, _head_section(model[head_name], where, training, sigmoid=True), where)
    if two_stage and not isinstance(head, DenseSettings):
        raise EdgedetError(f"Cannot use this config: {where} needs anchors to make proposals.")
    test: parts.TestRules = typed(parts.TestRules, lookup(model, test_path), f"model.{test_path}")
    train = TrainRules()
    if training:
        train = _read_rules(lookup(model, train_path), f"model.{train_path}")
        _require_anchors(train, head, f"model.{train_path}")
    preprocessor = outline.data_preprocessor
    if isinstance(neck, CspPafpnSettings):  # It needs each map to halve exactly.
        divisor = math.lcm(preprocessor.pad_size_divisor, *head.level_strides)
        preprocessor = replace(preprocessor, pad_size_divisor=divisor)
    return ModelConfig(
        family=outline.type,
        preprocessor=preprocessor,
        input=read_input(settings),
        backbone=backbone,
        neck=neck,
        head=head,
        test=test,
        train=train,
        second=_read_second_stage(model, test, training) if two_stage else None,
    )


def _require_type(known: Collection[str], kind: object, where: str) -> None:
    if not isinstance(kind, str) or kind not in known:
        raise EdgedetError(
            f"Cannot use this config: {where}.type cannot be {kind!r} "
            f"(supported: {', '.join(known)})."
        )


def _read_part(table: Mapping[str, Any], section: Settings, where: str) -> Any:
    """Read a section as the `Settings` of the class that its `type` names in `table`."""
    _require_type(table, section.get("type"), where)
    return typed(table[section["type"]].Settings, section, where)


def _read_rules(section: Any, where: str) -> TrainRules:
    """Read a head's `train_cfg`."""
    rules: TrainRules = typed(TrainRules, without(section, "assigner"), where)
    if "assigner" not in section:
        return rules
    where = f"{where}.assigner"
    assigner: Settings = typed(dict[str, object], section["assigner"], where)
    assigner = {"type": rules.assigner.type, **assigner}
    return replace(rules, assigner=_read_part(ASSIGNERS, assigner, where))


def _require_anchors(rules: TrainRules, head: HeadSettings, where: str) -> None:
    if isinstance(head, PointSettings) and ASSIGNERS[rules.assigner.type].needs_anchors:
        others = ", ".join(name for name, kind in ASSIGNERS.items() if not kind.needs_anchors)
        raise EdgedetError(
            f"Cannot use this config: {rules.assigner.type} needs anchors, and {head.type} has "
            f"none.\nSet {where}.assigner to one of {others}."
        )


def _refuse_others(section: dict[str, object], allowed: set[str], where: str) -> None:
    for key, value in section.items():
        if key not in allowed and value is not None:
            raise EdgedetError(
                f"Cannot use this config: {where}.{key} is not a setting of this detector "
                f"(it has {' and '.join(sorted(allowed))})."
            )


def _head_section(head: Any, where: str, training: bool, *, sigmoid: bool) -> Any:
    """Check the one loss setting that changes inference, and drop what is not needed."""
    if lookup(head, "loss_cls.use_sigmoid", sigmoid) != sigmoid:
        raise EdgedetError(
            f"Cannot use this config: {where}.loss_cls.use_sigmoid must be {sigmoid}."
        )
    kind = str(lookup(head, "loss_cls.type"))
    makes_scores = kind.startswith(("Seesaw", "EQL")) or lookup(head, "loss_cls.activated")
    if makes_scores:
        raise EdgedetError(f"Cannot use this config: {where}.loss_cls.type cannot be {kind!r}.")
    head = without(head, "init_cfg")
    if not training and isinstance(head, dict):
        return without(head, *(key for key in head if str(key).startswith("loss_")))
    for key, table in (("loss_cls", CLASS_LOSSES), ("loss_bbox", BOX_LOSSES)):
        if name := lookup(head, f"{key}.type"):
            _require_type(table, name, f"{where}.{key}")
    return head


def _as_list(value: Any, length: object) -> list[Any]:
    """MMDetection lets one section stand for every stage."""
    if isinstance(value, (list, tuple)):
        return list(value)
    return [value] * (length if isinstance(length, int) and length < _MAX_STAGES else 1)


def _read_second_stage(model: Settings, proposals: parts.TestRules, training: bool) -> SecondStage:
    section, where = lookup(model, "roi_head", {}), "model.roi_head"
    stages = section.get("num_stages", 1)
    heads = [
        _head_section(head, f"{where}.bbox_head", training, sigmoid=False)
        for head in _as_list(section.get("bbox_head"), stages)
    ]
    roi_head: RoiHeadSettings = typed(RoiHeadSettings, {**section, "bbox_head": heads}, where)
    second = SecondStage(
        roi_head=roi_head,
        test=typed(parts.TestRules, lookup(model, "test_cfg.rcnn"), "model.test_cfg.rcnn"),
        train=(),
        train_proposals=proposals,
    )
    if not training:
        return second
    where = "model.train_cfg.rcnn"
    sections = _as_list(lookup(model, "train_cfg.rcnn"), stages)
    rules = tuple(_read_rules(section, f"{where}.{i}") for i, section in enumerate(sections))
    if len(rules) != stages or not all(
        isinstance(stage.assigner, MaxIouSettings) and isinstance(stage.sampler, RandomSampler)
        for stage in rules
    ):
        raise EdgedetError(f"{where} needs a MaxIoUAssigner and a RandomSampler for each stage.")
    if section := lookup(model, "train_cfg.rpn_proposal"):
        proposals = typed(parts.TestRules, section, "model.train_cfg.rpn_proposal")
    return replace(second, train=rules, train_proposals=proposals)
