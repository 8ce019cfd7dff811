"""Which of the assigned anchors or RoIs enter the loss."""

from __future__ import annotations

import torch
from torch import Tensor

from edgedet.config.objective import PseudoSampler, RandomSampler
from edgedet.models.assigners import BACKGROUND


def sample(
    rules: PseudoSampler | RandomSampler, matched: Tensor, seeds: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Return the (B, N) masks of the positives and the negatives to learn from.

    Args:
        matched: (B, N) int64, an assigner's result.
        seeds: One for each image, which decides its random draw.
    """
    positive, negative = matched >= 0, matched == BACKGROUND
    if isinstance(rules, PseudoSampler):
        return positive, negative
    device, count = matched.device, matched.shape[1]
    generators = (torch.Generator(device).manual_seed(seed) for seed in seeds)
    noise = torch.stack([torch.rand(count, generator=g, device=device) for g in generators])

    def draw(mask: Tensor, quota: Tensor | int) -> Tensor:
        priority, index = noise.masked_fill(~mask, -1).topk(min(rules.num, count))
        taken = (priority >= 0) & (torch.arange(priority.shape[1], device=device) < quota)
        return torch.zeros_like(mask).scatter_(1, index, taken)

    positive = draw(positive, int(rules.num * rules.pos_fraction))
    found = positive.sum(1, keepdim=True)
    quota = rules.num - found
    if rules.neg_pos_ub >= 0:
        quota = quota.minimum((rules.neg_pos_ub * found.clamp(min=1)).long())
    return positive, draw(negative, quota)
