"""From CFG and CKPT to a model with its weights and class names."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from edgedet.config.class_names import names_in_config
from edgedet.config.load import (
    is_config,
    is_preset,
    load_settings,
    preset_advice,
    published_weights_url,
    with_class_count,
)
from edgedet.config.model import ModelConfig
from edgedet.config.presets import PRESETS
from edgedet.config.settings import Options, Settings, differences, parse_options, with_options
from edgedet.detections import Detections
from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.models.detector import Model
from edgedet.models.fuse import fuse_batch_norms
from edgedet.models.read_model import read_model
from edgedet.models.weights_file import Checkpoint, download, read_checkpoint

_EXPORTED_SUFFIXES = (".onnx", ".plan", ".engine", ".torchscript")
_ONLY_TRAINING_OR_TESTING = re.compile(
    r"\.(train_cfg|test_cfg|init_cfg|pretrained|loss_\w+|frozen_stages|norm_eval|requires_grad)\b"
)


@dataclass(frozen=True)
class LoadedModel:
    """A model in eval mode. Call it on a uint8 BGR image to get PyTorch's own detections."""

    model: Model
    classes: tuple[str, ...]
    checkpoint: Checkpoint  # With these classes, and the settings that the model was built from.

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    def __call__(self, image: np.ndarray) -> Detections:
        return self.model.detect(image, self.classes)


def open_checkpoint(cfg: PathLike, path: PathLike | None) -> Checkpoint:
    """Read a checkpoint of any supported origin, under edgedet's parameter names.

    Args:
        cfg: The preset or config that it is for. A preset's converter reads another tool's file.
        path: A file or a URL. None fetches the preset's published weights.
    """
    source = path or published_weights_url(cfg)
    if source is None:
        published = ", ".join(name for name in PRESETS if published_weights_url(name))
        raise EdgedetError(
            f"{cfg} has no published weights. Add a checkpoint, or use one of {published}."
        )
    what = "the checkpoint" if path else PRESETS[str(cfg)].weights_name
    file = download(str(source), what) if _is_url(source) else Path(source)
    checkpoint = read_checkpoint(file)
    readers = {
        name: preset.converter
        for name, preset in PRESETS.items()
        if preset.converter and preset.converter.recognises(checkpoint.weights)
    }
    if not readers:
        return _with_rpn_renamed(_without_normalisation(checkpoint))
    if str(cfg) not in readers:
        name, converter = next(iter(readers.items()))
        raise EdgedetError(f"{file} is {converter.origin}. Give {name} as its config.")
    converted = readers[str(cfg)].convert(checkpoint.weights, file.name)
    return Checkpoint(
        weights=converted.weights,
        classes=checkpoint.classes or converted.classes,
        preset=str(cfg),
        settings=converted.settings,
    )


def _is_url(source: PathLike) -> bool:
    return str(source).startswith(("http://", "https://"))


def _without_normalisation(checkpoint: Checkpoint) -> Checkpoint:
    """Early 3.x files store the mean and std. MMDetection too now takes them from the config."""
    stale = ("data_preprocessor.mean", "data_preprocessor.std")
    weights = {key: value for key, value in checkpoint.weights.items() if key not in stale}
    return replace(checkpoint, weights=weights)


def _with_rpn_renamed(checkpoint: Checkpoint) -> Checkpoint:
    """An RPN alone has an `rpn_head` in MMDetection 2.x, and a `bbox_head` in 3.x."""
    if any(key.startswith(("roi_head.", "bbox_head.")) for key in checkpoint.weights):
        return checkpoint
    weights = {re.sub(r"^rpn_head\.", "bbox_head.", k): v for k, v in checkpoint.weights.items()}
    return replace(checkpoint, weights=weights)


def load_model(
    cfg: PathLike, ckpt: PathLike | None = None, options: Options = (), *, training: bool = False
) -> LoadedModel:
    """Build a model, and load weights that must fit it exactly.

    Args:
        cfg: A preset, a config file, or alone a checkpoint that edgedet wrote.
        ckpt: The weights' file or URL. A preset with published weights needs none.
        options: Changes to the settings, as in --cfg-options.
        training: Also read the assigners and losses, so that `model.loss` follows the config.
    """
    source = f"{ckpt or cfg}"
    if ckpt is None and not is_config(cfg):
        checkpoint, settings = _open_alone(cfg)
        preset, config_name = checkpoint.preset, "the settings that it holds"
    else:
        settings = load_settings(cfg)
        checkpoint = open_checkpoint(cfg, ckpt)
        settings = _settings_for(checkpoint, source, cfg, settings)
        preset, config_name = (str(cfg) if is_preset(cfg) else None), str(cfg)
    options = parse_options(options)
    settings = with_options(settings, options)
    if checkpoint.settings is not None:
        _require_same_model(with_options(checkpoint.settings, options), settings, source)
    model = Model(read_model(settings, training=training)).eval()
    if is_fused(checkpoint.weights):
        fuse_batch_norms(model)
    load_weights(model, checkpoint.weights, source, config_name)
    classes = _class_names(model.config, checkpoint, settings)
    stored = replace(checkpoint, classes=classes, preset=preset, settings=settings, resume=None)
    return LoadedModel(model, classes, stored)


def _open_alone(path: PathLike) -> tuple[Checkpoint, Settings]:
    """Read a checkpoint that was given with no CFG, and the settings that it holds."""
    if not _is_url(path):
        file = Path(path)
        if not file.exists() and not file.suffix:
            raise EdgedetError(f"{path} is neither a file nor a preset.\n{preset_advice(path)}")
        if file.suffix.lower() in _EXPORTED_SUFFIXES:
            raise EdgedetError(
                f"{path} is an exported model. Give the checkpoint that it was made from."
            )
    checkpoint = open_checkpoint(path, path)
    if checkpoint.settings is None:
        raise EdgedetError(
            f"{path} was not trained by edgedet, so it does not hold its config.\n"
            f"Give the preset or config first: CFG {path}"
        )
    return checkpoint, checkpoint.settings


def _settings_for(
    checkpoint: Checkpoint, source: str, cfg: PathLike, settings: Settings
) -> Settings:
    """Return CFG's `settings` with what training changed: a preset's fit, and the class count."""
    if checkpoint.preset is not None and is_preset(cfg) and checkpoint.preset != str(cfg):
        raise EdgedetError(
            f"{source} was trained as {checkpoint.preset}, not {cfg}. Give that preset."
        )
    if checkpoint.settings is not None and checkpoint.preset == str(cfg):
        return checkpoint.settings
    names = as_names(checkpoint.classes)
    if names and (is_preset(cfg) or checkpoint.settings):
        return with_class_count(settings, len(names))
    return settings


def _require_same_model(trained: Settings, given: Settings, source: str) -> None:
    """Weights can fit in shape and still give wrong boxes: with other anchors, for one."""
    for key, then, now in differences(trained.get("model"), given.get("model"), "model"):
        if not _ONLY_TRAINING_OR_TESTING.search(key):
            raise EdgedetError(
                f"{source} was trained with {key}={then!r:.80}, and this config has {now!r:.80}.\n"
                "Give the config and the --cfg-options that it was trained with."
            )


def is_fused(weights: dict[str, Tensor]) -> bool:
    return not any(key.endswith("running_mean") for key in weights)


def load_weights(model: nn.Module, weights: dict[str, Tensor], source: str, cfg: str) -> None:
    """Load finite weights that fit the model exactly. `source` and `cfg` name the two in errors."""

    def essential(state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {k: v for k, v in state.items() if not k.endswith("num_batches_tracked")}

    wanted, given = essential(model.state_dict()), essential(weights)
    problems = [
        f"{key} is {tuple(given[key].shape)}, where the config needs {tuple(value.shape)}"
        for key, value in wanted.items()
        if key in given and given[key].shape != value.shape
    ]
    problems += [f"{key} is missing" for key in wanted if key not in given]
    problems += [f"{key} has no place in the model" for key in given if key not in wanted]
    if problems:
        more = f", and {len(problems) - 1} more do not fit" if len(problems) > 1 else ""
        raise EdgedetError(
            f"{source} does not fit {cfg}: {problems[0]}{more}.\n"
            "Give the config and the --cfg-options that it was trained with."
        )
    for key, value in given.items():
        if not torch.isfinite(value).all():
            raise EdgedetError(
                f"{source} has NaN or infinite weights in {key}. Use an earlier checkpoint."
            )
    model.load_state_dict(given, strict=False)


def as_names(value: object) -> tuple[str, ...]:
    """Return the class names in a file's entry, or none if it is not a list of them."""
    if isinstance(value, str):  # ("person") with no comma: one class, not six.
        return (value,)
    return tuple(map(str, value)) if isinstance(value, (list, tuple)) else ()


def _class_names(
    config: ModelConfig, checkpoint: Checkpoint, settings: Settings
) -> tuple[str, ...]:
    if config.proposals_only:
        return ("object",)
    if len(names := as_names(checkpoint.classes)) == config.num_classes:
        return names
    for names in map(as_names, names_in_config(settings)):
        if len(names) == config.num_classes:
            return names
    raise EdgedetError(
        f"The model has {config.num_classes} classes, but neither the checkpoint nor the config "
        "has that many names.\nName them with --cfg-options metainfo.classes=[first,second]"
    )
