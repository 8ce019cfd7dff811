"""Distillation: beside its boxes, a model learns what a vision transformer sees in each patch.

The teacher looks at each training image once, before the run. Nothing of it is in the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgedet.config.model import ModelConfig
from edgedet.config.parts import Norm
from edgedet.config.training import Teacher
from edgedet.data.dataset import Split
from edgedet.data.patches import PatchGrid
from edgedet.models.layers import ConvBlock
from edgedet.models.losses import normaliser
from edgedet.terminal import console, progress_bar
from edgedet.train.initial import teacher_from_timm

_MOST_IMAGES = 1000  # With more, the labels teach enough. It also bounds time and memory:
_LONGEST_SIDE = 640  # at this size, the lesson takes up to 540 MB.
_COMPONENTS = 128  # The principal components that are kept of each patch's features,
_BASIS_IMAGES = 48  # and the images that they are found from.
_HIDDEN = 256  # Channels between the model's maps and its guess at those components.
_LEVELS = 3  # The finest maps that the guess is made from.


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """What the teacher saw."""

    features: Tensor  # (patches, components) float16, each of length 1.
    grids: dict[int, PatchGrid]  # By the image's index in the split.


@torch.no_grad()
def make_lesson(
    teacher: Teacher,
    split: Split,
    config: ModelConfig,
    device: torch.device,
    half: torch.dtype | None,
) -> Lesson:
    """Show the teacher the images at the size at which the model is tested.

    Raises:
        EdgedetError: If the teacher is not one of timm's vision transformers, or cannot be fetched.
    """
    network = teacher_from_timm(teacher.model_name, pretrained=teacher.pretrained)
    network.to(device).eval()
    indices = np.random.default_rng(0).permutation(split.spread_indices(_MOST_IMAGES)).tolist()
    console.print(f"The teacher {teacher.model_name} is looking at {len(indices)} images.")

    def look() -> Iterator[Tensor]:
        with progress_bar() as bar:
            for index in bar.track(indices, description="Looking"):
                with torch.autocast(device.type, half, enabled=bool(half)):
                    seen = _look(network, split[index].read(), config, device)
                yield seen.float()

    views = look()
    first = [next(views) for _ in indices[:_BASIS_IMAGES]]
    mean, basis = _principal_components(torch.cat([view.flatten(0, 1) for view in first]))
    features, grids, count = [], {}, 0
    for index, view in zip(indices, chain(first, views), strict=True):
        grids[index] = PatchGrid(first=count, shape=(view.shape[0], view.shape[1]))
        features.append(F.normalize((view.flatten(0, 1) - mean) @ basis).half().cpu())
        count += len(features[-1])
    return Lesson(features=torch.cat(features), grids=grids)


def _look(network: Any, image: np.ndarray, config: ModelConfig, device: torch.device) -> Tensor:
    """Return (rows, columns, channels): the features of a BGR image's patches."""
    size, patch = config.preprocess().resized(*image.shape[:2]), network.patch_embed.patch_size[0]
    shrink = min(_LONGEST_SIDE / max(size), 1)
    rows, columns = (max(round(side * shrink / patch), 1) for side in size)
    resized = cv2.resize(image, (columns * patch, rows * patch), interpolation=cv2.INTER_AREA)
    mean, std = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
    rgb = (torch.from_numpy(resized).flip(2) / 255 - mean) / std
    tokens = network.forward_features(rgb.permute(2, 0, 1)[None].to(device))
    return tokens[0, network.num_prefix_tokens :].unflatten(0, (rows, columns))


def _principal_components(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of (N, C) samples, and the (C, components) directions that vary most."""
    mean = samples.mean(0)
    centred = samples - mean
    basis = torch.linalg.eigh((centred.T @ centred).double()).eigenvectors[:, -_COMPONENTS:].float()
    # Either sign would do, but a resumed run needs the same one again.
    return mean, basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()


class Imitation(nn.Module):
    """The layers that guess the teacher's features from the model's maps, and their loss.

    Args:
        channels: Of each map that the model's head reads.
    """

    def __init__(
        self, teacher: Teacher, lesson: Lesson, channels: list[int], device: torch.device
    ) -> None:
        super().__init__()
        self._weight = teacher.loss_weight
        # Not a buffer, which processes would send to each other at every step.
        self._features = lesson.features.to(device)
        self.guess = nn.Sequential(
            ConvBlock(sum(channels[:_LEVELS]), _HIDDEN, 1, norm=Norm()),
            nn.Conv2d(_HIDDEN, lesson.features.shape[1], 1),
        )

    def forward(self, maps: list[Tensor], patches: Tensor, canvas: Tensor) -> Tensor:
        """Return the mean cosine distance of the guesses from the teacher's features.

        Args:
            patches: (B, P, 3), from `take_patches`.
            canvas: The batch's images, for their size.
        """
        maps = maps[:_LEVELS]
        middle = maps[len(maps) // 2].shape[2:]
        joined = torch.cat([_resized(x, middle) for x in maps], 1)
        height, width = canvas.shape[2:]
        places = torch.stack([patches[..., 0] / width, patches[..., 1] / height], -1) * 2 - 1
        guessed = F.grid_sample(
            self.guess(joined).float(), places[:, None], padding_mode="border", align_corners=False
        )
        numbers = patches[..., 2].long()
        wanted, real = self._features[numbers].float(), numbers >= 0
        distance = 1 - (F.normalize(guessed[:, :, 0].mT, dim=2) * wanted).sum(2)
        return self._weight * (distance * real).sum() / normaliser(real.sum())


def _resized(x: Tensor, size: torch.Size) -> Tensor:
    is_larger = math.prod(x.shape[2:]) > math.prod(size)
    return F.adaptive_avg_pool2d(x, (size[0], size[1])) if is_larger else F.interpolate(x, size)
