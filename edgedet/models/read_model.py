"""From a config's plain data to a `ModelConfig`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from edgedet.config import parts
from edgedet.config.families import Family, require_known_detector
from edgedet.config.heads import RoiHeadSettings
from edgedet.config.model import ModelConfig, SecondStage
from edgedet.config.objective import MaxIouAssigner, RandomSampler, TrainRules
from edgedet.config.read_pipeline import read_input
from edgedet.config.settings import Settings, lookup, typed, without
from edgedet.errors import EdgedetError
from edgedet.models.heads import HEADS

_TWO_STAGE = ("FasterRCNN", "CascadeRCNN")


@dataclass(frozen=True, kw_only=True)
class _Outline:
    """The sections that `model` may have."""

    type: Family
    data_preprocessor: parts.Preprocessor = parts.Preprocessor()
    backbone: parts.ResNet | parts.TimmBackbone
    neck: parts.Fpn | parts.DilatedEncoder | None = None
    bbox_head: dict[str, object] | None = None
    rpn_head: dict[str, object] | None = None
    roi_head: dict[str, object] | None = None
    train_cfg: dict[str, object] | None = None
    test_cfg: dict[str, object]
    init_cfg: None = None
    pretrained: object = None


def read_model(settings: Settings, *, training: bool = False) -> ModelConfig:
    """Read the model's settings. Without `training`, those that only training uses are skipped."""
    require_known_detector(settings)
    model = settings["model"]
    if not training:  # The checkpoint replaces whatever the weights would start from.
        model = {key: without(part, "init_cfg") for key, part in without(model, "init_cfg").items()}
    outline: _Outline = typed(_Outline, model, "model")
    two_stage = outline.type in _TWO_STAGE
    name, part = ("rpn_head", ".rpn") if two_stage or outline.type == "RPN" else ("bbox_head", "")
    if part:
        _refuse_others(outline.test_cfg, {"rpn", "rcnn"}, "model.test_cfg")
    _refuse_others(
        {key: model.get(key) for key in ("bbox_head", "rpn_head", "roi_head")},
        {name, "roi_head"} if two_stage else {name},
        "model",
    )
    kind = lookup(model, f"{name}.type")
    if not isinstance(kind, str) or kind not in HEADS:
        raise EdgedetError(
            f"Cannot use this config: model.{name}.type cannot be {kind!r} "
            f"(supported: {', '.join(HEADS)})."
        )
    head = _head_section(model[name], f"model.{name}", training, sigmoid=True)
    rules = lookup(model, f"train_cfg{part}") if training else {}
    test: parts.TestRules = typed(
        parts.TestRules, lookup(model, f"test_cfg{part}"), f"model.test_cfg{part}"
    )
    return ModelConfig(
        family=outline.type,
        preprocessor=outline.data_preprocessor,
        input=read_input(settings),
        backbone=outline.backbone,
        neck=outline.neck,
        head=typed(HEADS[kind].Settings, head, f"model.{name}"),
        test=test,
        train=typed(TrainRules, rules, f"model.train_cfg{part}"),
        second=_read_second_stage(model, test, training) if two_stage else None,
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
    if kind.startswith(("Seesaw", "EQL")) or lookup(
        head, "loss_cls.activated"
    ):  # They make scores.
        raise EdgedetError(f"Cannot use this config: {where}.loss_cls.type cannot be {kind!r}.")
    losses = () if training else ("loss_cls", "loss_bbox", "loss_centerness")
    return without(head, "init_cfg", *losses)


def _as_list(value: Any, length: object) -> list[Any]:
    """MMDetection lets one section stand for every stage."""
    if isinstance(value, (list, tuple)):
        return list(value)
    return [value] * (length if isinstance(length, int) and length < 100 else 1)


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
    rules: tuple[TrainRules, ...] = typed(tuple[TrainRules, ...], sections, where)
    if len(rules) != stages or not all(
        isinstance(stage.assigner, MaxIouAssigner) and isinstance(stage.sampler, RandomSampler)
        for stage in rules
    ):
        raise EdgedetError(f"{where} needs a MaxIoUAssigner and a RandomSampler for each stage.")
    if section := lookup(model, "train_cfg.rpn_proposal"):
        proposals = typed(parts.TestRules, section, "model.train_cfg.rpn_proposal")
    return replace(second, train=rules, train_proposals=proposals)
