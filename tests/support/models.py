"""Tiny seeded detectors of every family, whose random weights give many varied boxes."""

import math
from pathlib import Path

import torch

from edgedet.config.load import load_settings, with_class_count
from edgedet.config.settings import with_options
from edgedet.export.api import export_model
from edgedet.models.detector import Model
from edgedet.models.read_model import read_model
from edgedet.models.weights_file import Checkpoint, write_checkpoint
from edgedet.runtime.letterbox import letterbox
from edgedet.runtime.parity.check import probe_image

FAMILIES = ("retinanet", "atss", "yolof", "rpn", "faster-rcnn", "cascade-rcnn")
CLASSES = ("circle", "square", "triangle")
# timm's smallest ResNet, which needs no download.
TINY = {"model.backbone.model_name": "test_resnet", "model.backbone.pretrained": False}


def tiny_checkpoint(folder, family="retinanet", options=None, seed=0):
    """Return the preset's name and the checkpoint's path."""
    preset = f"{family}-nano"
    changes = {**TINY, "input_size": [96, 128], **(options or {})}
    settings = with_options(with_class_count(load_settings(preset), len(CLASSES)), changes)
    torch.manual_seed(seed)
    model = Model(read_model(settings))
    randomise(model)
    path = Path(folder) / f"{preset}.pth"
    checkpoint = Checkpoint(
        weights=model.state_dict(), classes=CLASSES, preset=preset, settings=settings
    )
    write_checkpoint(path, checkpoint)
    return preset, path


def tiny_export(folder, family="retinanet", suffix=".onnx", **options):
    preset, checkpoint = tiny_checkpoint(folder, family)
    words = (family, options.get("precision"), options.get("nms"), options.get("batch"))
    name = "-".join(str(word) for word in words if word) + suffix
    return export_model(preset, checkpoint, Path(folder) / name, **options).path


@torch.no_grad()
def randomise(model):
    """Give the layers weights that keep the signal's size, and the norms real statistics."""
    classifiers = [layer for layer, _, width in model.class_layers() if width == 1]
    for layer in model.modules():
        layer.training = True
        if isinstance(layer, (torch.nn.Conv2d, torch.nn.Linear)):
            layer.weight.normal_(0, 1 / math.sqrt(layer.weight[0].numel()))
        elif isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            layer.weight.uniform_(0.5, 1.5)
            layer.bias.normal_(0, 0.2)
    for layer in classifiers:
        layer.weight *= 2
    preprocess = model.config.preprocess()
    images = [letterbox(probe_image(*preprocess.size, seed), preprocess) for seed in range(8)]
    model(torch.stack([torch.from_numpy(image) for image in images]))
    model.eval()
