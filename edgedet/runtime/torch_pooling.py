"""RoIAlign over a feature pyramid, for training and for the TorchScript back end."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import roi_align

from edgedet.spec import RoiPooling


def pool_rois(pooling: RoiPooling, rois: Tensor, maps: Sequence[Tensor]) -> Tensor:
    """Pool each RoI from the map that suits its size. Gradients flow to the maps.

    Args:
        rois: (B, R, 4) in network input pixels. R may be 0. One that is not finite counts as empty.
        maps: (B, C, H, W), finest first. Those past `pooling.strides` are not read.

    Returns:
        (B * R, C, S, S) in the maps' type. The sampling itself is float32.
    """
    batch, count = rois.shape[:2]
    boxes = rois.detach().reshape(-1, 4).float().nan_to_num(0.0, 0.0, 0.0)
    image = torch.arange(batch, device=rois.device).repeat_interleave(count)
    indexed = torch.cat([image[:, None].float(), boxes], dim=1)
    side = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1).clamp(min=0).sqrt()
    levels = torch.log2(side / pooling.finest_scale + 1e-6).floor()
    levels = levels.clamp(0, len(pooling.strides) - 1)

    size = pooling.output_size
    pooled = maps[0].new_empty(batch * count, maps[0].shape[1], size, size)
    # A level with no RoIs is pooled too: distributed training needs a gradient for every map.
    for level, stride in enumerate(pooling.strides):
        chosen = torch.nonzero(levels == level)[:, 0]
        part = roi_align(
            maps[level].float(),
            indexed[chosen],
            output_size=size,
            spatial_scale=1 / stride,
            sampling_ratio=pooling.sampling_ratio,
            aligned=True,
        )
        pooled.index_copy_(0, chosen, part.to(pooled.dtype))
    return pooled
