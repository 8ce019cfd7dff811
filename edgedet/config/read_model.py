"""From a config's plain data to a `ModelConfig`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from edgedet.config import parts, pipeline
from edgedet.config.heads import RoiHeadSettings
from edgedet.config.model import InputRules, ModelConfig, SecondStage
from edgedet.config.objective import MaxIouAssigner, RandomSampler, TrainRules
from edgedet.config.settings import Settings, innermost_dataset, lookup, typed, without
from edgedet.errors import EdgedetError
from edgedet.models.heads import HEADS

# Steps of a pipeline that only move data about.
PLUMBING = {"LoadImageFromFile", "LoadImageFromNDArray", "LoadAnnotations", "PackDetInputs"}
_Detector = Literal[
    "RetinaNet", "ATSS", "YOLOF", "SingleStageDetector", "RPN", "FasterRCNN", "CascadeRCNN"
]
_TWO_STAGE = ("FasterRCNN", "CascadeRCNN")


@dataclass(frozen=True, kw_only=True)
class _Outline:
    """The sections that `model` may have."""

    type: _Detector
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


def require_known_detector(settings: Settings) -> None:
    """Refuse another detector by its name, and a mask head, before any setting that they bring."""
    if "model" not in settings:
        raise EdgedetError(
            "The config has no `model`. Give a detector's config, or a preset's name."
        )
    typed(_Detector, lookup(settings, "model.type"), "model.type")
    if lookup(settings, "model.roi_head.mask_head"):
        raise EdgedetError(
            "Cannot use this config: model.roi_head.mask_head is set, and edgedet has no masks."
        )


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
        input=_read_input(settings),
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


def read_steps(steps: Any, kind: Any, where: str) -> tuple[Any, ...]:
    """Read a pipeline's steps as `kind`, leaving out its plumbing and steps that are None."""
    listed: tuple[Settings | None, ...] = typed(tuple[dict[str, object] | None, ...], steps, where)
    for step in listed:
        if lookup(step, "color_type", "color") != "color":
            raise EdgedetError(f"Cannot use this config: {where} must load images in colour.")
    return tuple(
        typed(kind, step, f"{where}.{index}")
        for index, step in enumerate(listed)
        if step is not None and str(step.get("type")) not in PLUMBING
    )


def _read_input(settings: Settings) -> InputRules:
    if "input_size" in settings:
        return InputRules(
            size=typed(tuple[int, int], settings["input_size"], "input_size"), fixed=True
        )
    loader = (
        "test_dataloader"
        if innermost_dataset(settings, "test_dataloader").get("pipeline")
        else "val_dataloader"
    )
    section = innermost_dataset(settings, loader).get("pipeline") or settings.get(
        "test_pipeline", ()
    )
    steps = read_steps(section, pipeline.Resize | pipeline.Pad, f"{loader}.dataset.pipeline")
    if [step.type for step in steps] not in (["Resize"], ["Resize", "Pad"]):
        raise EdgedetError(
            f"{loader}.dataset.pipeline must have one Resize, and then at most one Pad."
        )
    resize, (width, height) = steps[0], steps[0].scale
    size = (min(width, height), max(width, height)) if resize.keep_ratio else (height, width)
    rules = InputRules(size=size, keep_ratio=resize.keep_ratio)
    if len(steps) == 1:
        return rules
    pad: pipeline.Pad = steps[1]
    if pad.size_divisor not in (None, lookup(settings, "model.data_preprocessor.pad_size_divisor")):
        raise EdgedetError(
            "The test pipeline's Pad.size_divisor must equal data_preprocessor.pad_size_divisor."
        )
    if pad.size not in (None, size[::-1]):
        raise EdgedetError("The test pipeline's Pad.size must equal the scale of its Resize.")
    return replace(rules, fixed=pad.size is not None, pad_color=pad.color)
