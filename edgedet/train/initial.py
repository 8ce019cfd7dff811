"""The weights that a run starts from: a pretrained backbone, or a whole detector's."""

from __future__ import annotations

import logging

import timm
from timm.models import is_model_in_modules
from torch import Tensor, nn
from torchvision.models import get_model_weights

from edgedet.data.classes import find_classes
from edgedet.errors import EdgedetError
from edgedet.models.backbones import TimmBackbone, TimmSettings
from edgedet.models.checkpoint import as_names, is_fused, load_weights
from edgedet.models.detector import Model
from edgedet.models.fuse import fuse_batch_norms
from edgedet.models.weights_file import Checkpoint, download, read_checkpoint

_OPEN_MMLAB = "https://download.openmmlab.com/pretrain/third_party"
_THIRD_PARTY = {
    "detectron/resnet50_caffe": "resnet50_caffe-788b5fa3",
    "detectron/resnet101_caffe": "resnet101_caffe-3ad79236",
    "detectron2/resnet50_caffe": "resnet50_msra-5891d200",
    "detectron2/resnet101_caffe": "resnet101_msra-6cc46731",
    "resnext50_32x4d": "resnext50-32x4d-0ab1a123",
    "resnext101_32x4d": "resnext101_32x4d-a5af3160",
    "resnext101_64x4d": "resnext101_64x4d-ee2c6f71",
    "detectron2/resnext101_32x8d": "resnext101_32x8d-1516f1aa",
}
_INSTEAD = (
    "Or give --init CKPT, or set model.backbone.init_cfg.checkpoint to a file or to timm://NAME, "
    "as in timm://resnet50.a1_in1k."
)


def load_initial_weights(
    model: Model, classes: tuple[str, ...], source: Checkpoint | None, name: str
) -> str:
    """Load `source`, or else the config's pretrained backbone. Return a line that says which.

    Args:
        classes: Those that the model will learn.
        source: A detector's checkpoint, which may have other classes.
        name: What to call `source` in messages.
    """
    if source is not None:
        known = _load_detector(model, classes, source, name)
        return f"Starting from {name}, which knows {known} of the {len(classes)} classes."
    backbone = _load_backbone(model)
    return (
        f"Starting from the backbone {backbone}." if backbone else "Starting from random weights."
    )


def _load_backbone(model: Model) -> str | None:
    settings = model.config.backbone
    if isinstance(settings, TimmSettings):
        if settings.pretrained:
            assert isinstance(model.backbone, TimmBackbone)
            source = _from_timm(
                settings.model_name, features_only=True, out_indices=settings.out_indices
            )
            model.backbone.net.load_state_dict(source.state_dict())
            return settings.model_name
    elif settings.init_cfg is not None:
        name, prefix = settings.init_cfg.checkpoint, settings.init_cfg.prefix.rstrip(".")
        found = {k.removeprefix(f"{prefix}."): v for k, v in _fetch(name).items()}
        wanted = model.backbone.state_dict()  # A classifier's own last layers have no place here.
        load_weights(
            model.backbone, {k: v for k, v in found.items() if k in wanted}, name, "model.backbone"
        )
        return name
    return None


def teacher_from_timm(name: str, *, pretrained: bool) -> nn.Module:
    """Return one of timm's transformers, for images of any size."""
    # A name with a source, such as "hf-hub:", would make timm fetch a model's definition.
    if ":" in name or not is_model_in_modules(name, ["vision_transformer"]):
        raise EdgedetError(
            f"timm has no plain vision transformer {name!r}. Check teacher.model_name."
        )
    if not pretrained:
        return timm.create_model(name, dynamic_img_size=True)
    advice = "train without one: --cfg-options teacher=None"
    return _from_timm(name, "teacher", advice, dynamic_img_size=True)


def _from_timm(
    name: str,
    role: str = "backbone",
    advice: str = "start from a checkpoint with --init",
    **options: object,
) -> nn.Module:
    logging.getLogger("timm").setLevel(logging.ERROR)  # It warns that the classifier is left out.
    try:
        return timm.create_model(name, pretrained=True, **options)  # type: ignore[arg-type]
    except Exception as error:  # The hub's client has many errors with no common base.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        raise EdgedetError(
            f"Cannot fetch the pretrained {role} {name}: {cause}\nCheck the network, or {advice}."
        ) from None


def _fetch(name: str) -> dict[str, Tensor]:
    scheme, _, rest = name.rpartition("://")
    if scheme == "timm":
        return _from_timm(rest).state_dict()
    url = name if scheme in ("http", "https") else None
    if scheme == "open-mmlab" and rest in _THIRD_PARTY:
        url = f"{_OPEN_MMLAB}/{_THIRD_PARTY[rest]}.pth"
    elif scheme == "torchvision" and rest.startswith(("resnet", "resnext")):
        url = get_model_weights(rest)["IMAGENET1K_V1"].url
    if scheme and not url:
        raise EdgedetError(f"edgedet does not know the pretrained weights {name}.\n{_INSTEAD}")
    try:
        file = download(url, f"the backbone {name}") if url else name
    except EdgedetError as error:
        raise EdgedetError(f"{error}\n{_INSTEAD}") from None
    return read_checkpoint(file).weights


def _load_detector(model: Model, classes: tuple[str, ...], source: Checkpoint, name: str) -> int:
    """Load a detector's weights, and return how many of the classes it knows.

    In the layers with outputs for each class, a class keeps its weights if the source has its
    name, and starts afresh if not.
    """
    if is_fused(source.weights):
        fuse_batch_norms(model)
    weights, own = dict(source.weights), model.state_dict()
    before = as_names(source.classes)
    shared = [(classes.index(new), old) for new, old in find_classes(classes, before).items()]
    names = {module: path for path, module in model.named_modules()}
    for layer, groups, width in model.class_layers():
        for key in (f"{names[layer]}.weight", f"{names[layer]}.bias"):
            old = weights.get(key)
            if old is None or old.shape[1:] != own[key].shape[1:] or len(old) % (groups * width):
                continue  # `load_weights` names it.
            old = old.unflatten(0, (groups, -1, width))
            new = own[key].clone().unflatten(0, (groups, -1, width))
            background = new.shape[1] - len(classes)
            if old.shape[1] - background == len(before):
                for row, source_row in shared:
                    new[:, row] = old[:, source_row]
                if background:
                    new[:, -1] = old[:, -1]
            elif old.shape == new.shape:  # No names to go by.
                new = old
            weights[key] = new.flatten(0, 2)
    load_weights(model, weights, name, "this config")
    return len(shared)
