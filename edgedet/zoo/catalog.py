"""The pretrained models that can be named in place of a file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from edgedet.errors import EdgedetError
from edgedet.formats.names import did_you_mean
from edgedet.spec import Size

# The files of Megvii's earlier release, 0.0.1, have the same shapes but need normalised RGB.
_YOLOX = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"
_MODULES_OF_EXTRA = {"train": ("torch", "timm"), "hub": ("torch", "timm", "transformers")}


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A model trained on COCO's 80 classes. The figures are published ones, not edgedet's."""

    name: str
    maker: str
    ap: float  # COCO AP, of 100.
    size: Size  # The network's input.
    parameters: float  # In millions.
    source: str  # The URL of an ONNX file, a preset's name, or an id on Hugging Face's hub.
    layout: str | None = None  # Only an ONNX file has one.
    extra: Literal["train", "hub"] | None = None  # What converting it needs. Running needs none.
    licence: str = "Apache-2.0"

    @property
    def convertible(self) -> bool:
        """Whether its extra is installed."""
        return self.extra is None or all(map(find_spec, _MODULES_OF_EXTRA[self.extra]))


def _yolox(variant: str, *, ap: float, side: int, parameters: float) -> Entry:
    return Entry(
        name=f"yolox-{variant}",
        maker="Megvii",
        ap=ap,
        size=(side, side),
        parameters=parameters,
        source=f"{_YOLOX}/yolox_{variant}.onnx",
        layout="yolox",
    )


def _rtmdet(variant: str, *, ap: float, parameters: float) -> Entry:
    return Entry(
        name=f"rtmdet-{variant}",
        maker="OpenMMLab",
        ap=ap,
        size=(640, 640),
        parameters=parameters,
        source=f"rtmdet-{variant}-coco",
        extra="train",
    )


def _hub(name: str, source: str, *, maker: str, ap: float, size: Size, parameters: float) -> Entry:
    return Entry(
        name=name, maker=maker, ap=ap, size=size, parameters=parameters, source=source, extra="hub"
    )


MODELS = {
    entry.name: entry
    for entry in (
        _yolox("nano", ap=25.8, side=416, parameters=0.91),
        _yolox("tiny", ap=32.8, side=416, parameters=5.06),
        _yolox("s", ap=40.5, side=640, parameters=9.0),
        _yolox("m", ap=46.9, side=640, parameters=25.3),
        _rtmdet("tiny", ap=41.1, parameters=4.8),
        _rtmdet("s", ap=44.6, parameters=8.89),
        _hub(
            "d-fine-nano",
            "ustc-community/dfine-nano-coco",
            maker="USTC",
            ap=42.8,
            size=(640, 640),
            parameters=4,
        ),
        _hub(
            "rf-detr-nano",
            "Roboflow/rf-detr-nano",
            maker="Roboflow",
            ap=48.4,
            size=(384, 384),
            parameters=30.5,
        ),
        _hub(
            "rf-detr-small",
            "Roboflow/rf-detr-small",
            maker="Roboflow",
            ap=53.0,
            size=(512, 512),
            parameters=32.1,
        ),
        _hub(
            "detr-resnet-50",
            "facebook/detr-resnet-50",
            maker="Meta",
            ap=42.0,
            size=(800, 1333),
            parameters=41,
        ),
    )
}


def find(model: object) -> Entry | None:
    """Return the entry that `model` names, or None if it stands for a file or for anything else.

    A `Path` is always a file, and an `Entry` is itself. Of text, a local file of that name wins,
    even a broken link, and so does a folder that holds a model. A folder of results does not.
    """
    if isinstance(model, Entry):
        return model
    if not isinstance(model, str) or model.lower() not in MODELS:
        return None
    local = os.path.join(model, "config.json") if os.path.isdir(model) else model
    return None if os.path.lexists(local) else MODELS[model.lower()]


def require(name: str) -> Entry:
    """Return the entry of that name, whatever files there are."""
    if name.lower() not in MODELS:
        raise EdgedetError(f"There is no pretrained model {name!r}.\n{name_advice(name)}")
    return MODELS[name.lower()]


def refuse_mistyped(model: object, others: Iterable[str] = ()) -> None:
    """Raise an error if `model` is no file, and is a bare word that may be meant as a name.

    Args:
        others: More names that the command takes, to suggest.
    """
    if isinstance(model, str) and re.fullmatch(r"[\w-]+", model) and not os.path.lexists(model):
        raise EdgedetError(f"The model {model} does not exist.\n{name_advice(model, others)}")


def name_advice(text: str, others: Iterable[str] = ()) -> str:
    """Return what to tell a user whose model, `text`, is neither a file nor a name."""
    guess = did_you_mean(text, [*MODELS, *others])
    return f"{guess}`edgedet models` lists the names that can stand for a file."
