"""A model at one input size, as both exporters trace it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from edgedet import __version__
from edgedet.export.packed_head import PackedHead, can_pack
from edgedet.models.detector import Model
from edgedet.models.heads.retina import RetinaHead
from edgedet.spec import ModelSpec, Preprocess


@torch.no_grad()
def describe_export(model: Model, classes: tuple[str, ...], preprocess: Preprocess) -> ModelSpec:
    """Return the spec of the model in FP32 at batch 1."""
    # A batch of no images gives the maps' sizes for free.
    images = torch.empty(0, 3, *preprocess.canvas)
    decode, two_stage = model.describe(model.levels(images, model.features(images)))
    return ModelSpec(
        classes=classes,
        family=model.config.family,
        preprocess=preprocess,
        decode=decode,
        two_stage=two_stage,
        built_with={"edgedet": __version__, "torch": str(torch.__version__)},
    )


class Network(nn.Module):
    """Gives the head's outputs, and then the maps that a second stage reads."""

    def __init__(self, model: Model, spec: ModelSpec, *, pack: bool) -> None:
        super().__init__()
        self.model, levels = model, spec.decode.levels
        packs = pack and can_pack(model.head, levels)
        self.packed = PackedHead(cast(RetinaHead, model.head), levels) if packs else None
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = self.model.features(images)
        return *(self.packed or self.model.head)(maps), *self.model.pooled_maps(maps)


@contextmanager
def tracing() -> Iterator[None]:
    """Silence the tracers: sizes are meant to be constants, and users cannot act on the rest."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
