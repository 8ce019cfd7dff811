"""Faster gradients for a MobileNet's layers on a CPU. They are the same sums in other terms.

oneDNN has no vector kernel for the weights' gradient of a depthwise filter that is over 3 wide, nor
for the input's gradient of a strided one in BF16. And the gradient of channel attention's mean has
its channels first, which makes the next sum a transposition. Together they take half of a step.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_input, conv2d_weight
from torch.overrides import TorchFunctionMode

_WIDEST = 3  # Filter columns in one call for the weights' gradient.
Pair = tuple[int, int]


class FastGradients(TorchFunctionMode):
    """Layers that run inside this context get the faster gradients."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and len(args) == 7:  # As nn.Conv2d calls it.
            x, weight, bias, stride, padding, dilation, groups = args
            plain = bias is None and dilation == (1, 1) and not isinstance(padding, str)
            if plain and groups == x.shape[1] == len(weight) > 1:
                return _Depthwise.apply(x, weight, stride, padding)
        elif func is Tensor.mean and args[1:] == ((2, 3),) and kwargs == {"keepdim": True}:
            x = args[0]  # A sum's gradient is only a view.
            return x.sum((2, 3), keepdim=True) / (x.shape[2] * x.shape[3])
        return func(*args, **(kwargs or {}))


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride, ctx.padding = stride, padding
        return F.conv2d(x, weight, None, stride, padding, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (grad,), (x, weight) = grads, ctx.saved_tensors
        steps = ctx.stride, ctx.padding
        of_input = of_weight = None
        if ctx.needs_input_grad[0]:
            kind = grad.dtype if ctx.stride == (1, 1) else torch.float32
            of_input = conv2d_input(
                x.shape, weight.to(kind), grad.to(kind), *steps, groups=len(weight)
            )
        if ctx.needs_input_grad[1]:
            of_weight = _weight_gradient(x.to(grad.dtype), weight, grad, *steps)
        return of_input, of_weight, None, None


def _weight_gradient(
    x: Tensor, weight: Tensor, grad: Tensor, stride: Pair, padding: Pair
) -> Tensor:
    """A wide filter's is put together from strips, each of which sees its own columns of `x`."""
    channels, _, height, width = weight.shape
    if width <= _WIDEST:
        return conv2d_weight(x, weight.shape, grad, stride, padding, groups=channels)
    span = (grad.shape[3] - 1) * stride[1]  # From the first output's place in `x` to the last's.
    strips = []
    for first in range(0, width, _WIDEST):
        columns = min(_WIDEST, width - first)
        left = padding[1] - first  # A negative margin crops.
        seen = F.pad(x, (left, span + columns - left - x.shape[3]))
        shape = (channels, 1, height, columns)
        strips.append(conv2d_weight(seen, shape, grad, stride, (padding[0], 0), groups=channels))
    return torch.cat(strips, 3)
