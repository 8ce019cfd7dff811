"""A detector: a backbone, a neck, a head and, in a two-stage model, a RoI head."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from edgedet.config.model import ModelConfig
from edgedet.detections import Detections
from edgedet.errors import EdgedetError
from edgedet.models.backbones import build_backbone
from edgedet.models.batch import Targets
from edgedet.models.heads import HEADS
from edgedet.models.heads.base import ClassLayer, Head
from edgedet.models.layers import check_channels
from edgedet.models.necks import NECKS
from edgedet.models.postprocess import Boxes, postprocess, propose
from edgedet.models.roi_head import Pool, RoiHead
from edgedet.runtime.letterbox import letterbox
from edgedet.runtime.torch_pooling import pool_rois
from edgedet.spec import Decode, Level, Preprocess, TwoStage


class Model(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = build_backbone(config.backbone)
        self.neck = (
            NECKS[config.neck.type](config.neck, self.backbone.channels) if config.neck else None
        )
        channels = (self.neck or self.backbone).channels
        self.head_name = "rpn_head" if config.second else "bbox_head"  # As in the checkpoints.
        self.channels = channels[0]  # Of each map that the heads read.
        check_channels(f"model.{self.head_name}", config.head.in_channels, channels[0])
        strides = config.head.level_strides
        if strides and len(strides) != len(channels):
            raise EdgedetError(
                f"model.{self.head_name} has {len(strides)} strides for "
                f"{len(channels)} feature maps. Give one for each."
            )
        self.add_module(
            self.head_name, HEADS[config.head.type](config.head, channels[0], config.train)
        )
        self.roi_head = RoiHead(config.second, channels[0]) if config.second else None

    @property
    def head(self) -> Head:
        return getattr(self, self.head_name)

    def stored(self) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Return what a checkpoint holds of this model: its weights, and any INT8 ranges."""
        return self.state_dict(), {}

    def class_layers(self) -> list[ClassLayer]:
        """Return each layer with outputs for each class.

        A box head's scores have one more class at the end, for the background.
        """
        layers = self.head.class_layers()
        for stage in self.roi_head.stages if self.roi_head else ():
            layers.append(ClassLayer(stage.fc_cls))
            if not stage.settings.reg_class_agnostic:
                layers.append(ClassLayer(stage.fc_reg, width=4))
        return layers

    def features(self, images: Tensor) -> list[Tensor]:
        maps = self.backbone(images)
        return self.neck(maps) if self.neck else maps

    def forward(self, images: Tensor) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """Return the head's outputs for normalised images, and the maps that it read."""
        maps = self.features(images)
        return self.head(maps), maps

    def levels(self, images: Tensor, maps: list[Tensor]) -> tuple[Level, ...]:
        return self.head.levels(maps, (int(images.shape[2]), int(images.shape[3])))

    def describe(self, levels: tuple[Level, ...]) -> tuple[Decode, TwoStage | None]:
        """Return the parts of a spec that say how this model's outputs become boxes."""
        dense = self.head.describe(levels, self.config.test)
        if self.roi_head is None:
            return dense, None
        stages, pooling = len(self.roi_head.stages), self.roi_head.pooling
        return self.roi_head.describe(), TwoStage(proposals=dense, pooling=pooling, stages=stages)

    def pooled_maps(self, maps: list[Tensor]) -> list[Tensor]:
        """Return those of the maps that RoIs are read from."""
        return maps[: len(self.roi_head.pooling.strides)] if self.roi_head else []

    def _pool(self, maps: list[Tensor]) -> Pool:
        assert self.roi_head is not None
        return partial(pool_rois, self.roi_head.pooling, maps=self.pooled_maps(maps))

    def loss(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Return the terms to minimise, which have "loss" in their names, and others to log."""
        return self.loss_and_maps(images, targets)[0]

    def loss_and_maps(
        self, images: Tensor, targets: Targets
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Return `loss`, and the maps that the head read."""
        outputs, maps = self(images)
        levels = self.levels(images, maps)
        losses = self.head.loss(outputs, levels, targets)
        if self.roi_head is not None:
            decode = self.head.describe(levels, self.roi_head.config.train_proposals)
            proposals = propose(decode, outputs, targets.sizes.repeat(1, 2))
            losses |= self.roi_head.loss(self._pool(maps), *proposals, targets)
        return losses, maps

    @torch.no_grad()
    def predict(self, images: Tensor, geometry: Tensor) -> list[Boxes]:
        """Return the boxes in normalised images, in source pixels.

        Args:
            images: (B, 3, H, W) float32.
            geometry: Each image's `Preprocess.geometry`, one to a row.
        """
        outputs, maps = self(images)
        decode, two_stage = self.describe(self.levels(images, maps))
        if self.roi_head is not None and two_stage is not None:
            proposals = propose(two_stage.proposals, outputs, geometry)
            outputs = self.roi_head(self._pool(maps), *proposals, geometry)
        return postprocess(decode, outputs, geometry)

    def detect(
        self, image: np.ndarray, classes: Sequence[str], preprocess: Preprocess | None = None
    ) -> Detections:
        """Detect in a uint8 BGR image, by default through the config's own test pipeline."""
        preprocess = preprocess or self.config.preprocess_for(*image.shape[:2])
        device = next(self.parameters()).device
        images = torch.from_numpy(letterbox(image, preprocess))[None]
        images = images.to(device, memory_format=torch.channels_last)
        geometry = torch.tensor([preprocess.geometry(*image.shape[:2])], device=device)
        boxes, scores, labels = (x.cpu().numpy() for x in self.predict(images, geometry)[0])
        return Detections(boxes, scores, labels.astype(np.int32), tuple(classes))
