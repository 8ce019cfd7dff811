"""Quantization-aware fine-tuning: its recipe, and the calibration that it starts from."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from edgedet.config.settings import Settings
from edgedet.data.dataset import Split
from edgedet.export.network import Network, describe_export
from edgedet.export.to_onnx import trace_onnx
from edgedet.models.detector import Model
from edgedet.models.fuse import fuse_batch_norms
from edgedet.quantize.calibrate import calibrate
from edgedet.quantize.equalise import equalised_weights
from edgedet.quantize.placement import parameter_name
from edgedet.quantize.simulate import RANGES
from edgedet.train.processes import Processes
from edgedet.train.read_training import read_training

_CALIBRATION_IMAGES = 64
_LENGTH_DIVISOR = 8  # Fine-tuning is this much shorter than the config's own run,
_RATE_DIVISOR = 100  # and its learning rate this much lower.
_RANGE_RATE_FACTOR = 50  # The quantizers' ranges learn faster than the weights.
_VALIDATIONS = 5


def qat_options(settings: Settings) -> dict[str, Any]:
    """Return the changes that make a config's own recipe a short and gentle one, in FP32."""
    config = read_training(settings)
    length = max(config.loop.length // _LENGTH_DIVISOR, 1)
    return {
        "teacher": None,
        "optim_wrapper.type": "OptimWrapper",
        "optim_wrapper.optimizer.lr": config.optim.optimizer.lr / _RATE_DIVISOR,
        f"optim_wrapper.paramwise_cfg.custom_keys.{RANGES}": {
            "lr_mult": _RANGE_RATE_FACTOR,
            "decay_mult": 0,
        },
        f"train_cfg.max_{'epochs' if config.loop.by_epoch else 'iters'}": length,
        "train_cfg.val_interval": max(length // _VALIDATIONS, 1),
    }


def prepare_qat(
    model: Model, classes: tuple[str, ...], split: Split, processes: Processes
) -> dict[str, float]:
    """Fuse and equalise the model, and return the ranges that calibration gives it."""
    fuse_batch_norms(model)
    changed, ranges = processes.from_first(lambda: _calibrate(model, classes, split))
    model.load_state_dict(
        {parameter_name(k): torch.tensor(v) for k, v in changed.items()}, strict=False
    )
    return ranges


def _calibrate(
    model: Model, classes: tuple[str, ...], split: Split
) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    spec = describe_export(model, classes, model.config.preprocess())
    graph = trace_onnx(Network(model, spec, pack=False), spec)
    images = [split[row].path for row in split.spread_indices(_CALIBRATION_IMAGES)]
    recipe = calibrate(graph, spec, images, "mse")
    return equalised_weights(graph, recipe.gains), recipe.ranges
