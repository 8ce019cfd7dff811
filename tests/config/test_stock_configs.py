"""Every stock config of these families either loads, or is refused by the name of a setting."""

import torch

from edgedet.config.load import load_settings
from edgedet.errors import EdgedetError
from edgedet.models.detector import Model
from edgedet.models.read_model import read_model
from edgedet.train.read_training import read_training

FOLDERS = ("retinanet", "atss", "yolof", "rpn", "faster_rcnn", "cascade_rcnn", "rtmdet")
# A part of a config's name -> what its refusal must name.
REFUSED = {
    "mask": "mask_head",
    "c4": "shared_head",
    "fcos": "FCOSHead",
    "soft-nms": "soft_nms",
    "tta": "`model`",
    "rtmdet-ins": "RTMDetInsSepBNHead",
    "swin": "SwinTransformer",
    "convnext": "ConvNeXt",
}
NOT_TRAINED = {"bounded-iou": "BoundedIoULoss", "ohem": "OHEMSampler"}


def test_stock_configs(stock_configs):
    refused, not_trained, count = {}, {}, 0
    for file in sorted(
        file for folder in FOLDERS for file in (stock_configs / folder).glob("*.py")
    ):
        settings, count = load_settings(file), count + 1
        try:
            config = read_model(settings)
        except EdgedetError as error:
            refused[file.stem] = str(error)
            continue
        with torch.device("meta"):
            Model(config)
        try:
            read_model(settings, training=True)
            read_training(settings)
        except EdgedetError as error:
            not_trained[file.stem] = str(error)
    assert (count, len(refused), len(not_trained)) == (128, 31, 2)
    for messages, causes in ((refused, REFUSED), (not_trained, NOT_TRAINED)):
        for name, message in messages.items():
            assert any(part in name and cause in message for part, cause in causes.items()), name
