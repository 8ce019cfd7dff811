"""Folds batch normalisation into the convolutions before it."""

from __future__ import annotations

from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from edgedet.models.detector import Model
from edgedet.models.layers import Reparameterisable


@torch.no_grad()
def fuse_batch_norms(model: Model) -> int:
    """Fuse in place, and return how many norms were folded. The model is left in eval mode.

    Each `Reparameterisable` block is first replaced by its deployed form.
    """
    before = _count_norms(model.eval())
    for name, block in reversed(list(model.named_modules())):  # The inner ones first.
        if isinstance(block, Reparameterisable):
            model.set_submodule(name, block.deployed())
    pairs = _find_pairs(model.eval())
    for name, conv in pairs.items():
        norm: Any = model.get_submodule(name)
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight,
            conv.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        conv.bias.requires_grad_(conv.weight.requires_grad)
        # timm's norm layer holds the activation too.
        model.set_submodule(name, norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity())
    return before - _count_norms(model)


def _count_norms(model: Model) -> int:
    return sum(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())


def _find_pairs(model: Model) -> dict[str, nn.Conv2d]:
    """Map each batch norm's name to the convolution that feeds it, by watching one forward pass.

    The order in which layers are declared says nothing reliable about the order they run in.
    """
    names = {module: name for name, module in model.named_modules()}
    pairs: dict[str, nn.Conv2d] = {}
    latest: list[Any] = [None, None]  # The last convolution to run, and its output.

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            latest[:] = module, output
        elif inputs[0] is latest[1]:
            pairs[names[module]] = latest[0]

    hooks = [
        m.register_forward_hook(watch) for m in names if isinstance(m, (nn.Conv2d, nn.BatchNorm2d))
    ]
    weight = next(model.parameters())
    _, maps = model(weight.new_zeros(1, 3, 128, 128))
    if model.roi_head is not None:
        side = model.roi_head.pooling.output_size
        for head in model.roi_head.stages:
            head(weight.new_zeros(1, maps[0].shape[1], side, side), 1)
    for hook in hooks:
        hook.remove()
    return pairs
