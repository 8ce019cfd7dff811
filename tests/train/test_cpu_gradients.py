"""The faster gradients on a CPU equal those of PyTorch."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from edgedet.train.cpu_gradients import FastGradients


def gradients(conv, x, context, half=False):
    x = x.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=half), context():
        y = conv(x)
    slope = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    return y, *torch.autograd.grad((y * slope).sum(), [x, conv.weight])


@pytest.mark.parametrize("seed", range(30))
def test_any_shape_has_the_same_gradients(seed):
    rng = np.random.default_rng(seed)
    kernel, stride, padding = (
        tuple(rng.integers(*r, 2).tolist()) for r in ((1, 8), (1, 4), (0, 4))
    )
    torch.manual_seed(seed)
    conv = nn.Conv2d(6, 6, kernel, stride, padding, groups=6, bias=False)
    x = torch.randn(2, 6, *rng.integers(7, 16, 2)).to(memory_format=torch.channels_last)
    fast = gradients(conv, x, FastGradients)
    assert "Depthwise" in fast[0].grad_fn.name()
    torch.testing.assert_close(fast, gradients(conv, x, nullcontext), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stride", [1, 2])
def test_bf16_only_rounds_them(stride):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(16, 16, 5, stride, 2, groups=16, bias=False), torch.randn(2, 16, 9, 12)
    pairs = zip(
        gradients(conv, x, FastGradients, True), gradients(conv, x, nullcontext), strict=True
    )
    for rounded, exact in pairs:
        assert 0 < (rounded - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize(
    "change", [{"bias": True}, {"dilation": 2}, {"groups": 3}, {"padding": "same"}]
)
def test_other_convolutions_are_left_to_pytorch(change):
    conv = nn.Conv2d(6, 6, 5, **{"groups": 6, "bias": False, **change})
    result, *_ = gradients(conv, torch.randn(1, 6, 12, 12), FastGradients)
    assert "Depthwise" not in result.grad_fn.name()


def test_channel_attentions_mean_is_the_same_and_its_gradient_takes_no_memory():
    x = torch.randn(2, 8, 5, 7, requires_grad=True)
    with FastGradients():
        mean = x.mean((2, 3), keepdim=True)
    torch.testing.assert_close(mean, x.mean((2, 3), keepdim=True))
    (gradient,) = torch.autograd.grad(mean.sum(), x)
    assert gradient.stride()[2:] == (0, 0) and (gradient == 1 / 35).all()
