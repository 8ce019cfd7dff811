"""Replaces each SiLU that is about to be rounded by a short formula, for OpenVINO.

Its own SiLU takes a third of a YOLO's time in INT8. Its loops wait for each operation's result, so
what counts is how many follow one another. Here that is ten, with the rounding.
"""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from edgedet.graph.edit import GraphEditor, GraphIndex
from edgedet.graph.patterns import rounding_step, silu_of

# silu(x) = x / (1 + exp(-x)). The divisor is fitted: start from _SLOPE * min(x - _END, 0), and for
# each of _TERMS square the value and add the term. The last term makes it 1 from _END on.
_SLOPE, _END = 0.0522993970, 12.3806092433
_TERMS = (0.3007832020, 0.7608792403, -0.6351539269, -0.0032931169, 0.9999775071)
SILU_ERROR = 8e-5  # The most by which it is wrong, up to x = 1000. Then FP32 is coarser.
_FINEST_STEP = 10 * SILU_ERROR  # Before a finer rounding than this, a SiLU stays exact.
_LOWEST_SILU = -0.279
_TOP_STEP = 127  # Of int8.


def with_fitted_silus(model: ModelProto) -> ModelProto:
    """Return a copy of an FP32 Q/DQ graph whose activations are uint8."""
    op = GraphEditor(model, "silu/")
    index = op.index
    before_silu = {
        result: node.output[0]
        for node in model.graph.node
        if node.op_type == "Conv"
        and rounding_step(index, node.input[0])
        and (result := silu_of(index, node.output[0]))
        and _step_after(index, result) >= _FINEST_STEP
    }
    for node in model.graph.node:
        rounded = node.input[0] if node.op_type == "QuantizeLinear" else ""
        add = index.made_by(rounded, "Add")
        if node.output[0] in before_silu:
            op("Div", *_fraction(op, before_silu[node.output[0]]), name=node.output[0])
        elif rounded in before_silu:
            _write_rounded(op, before_silu[rounded], node)
        elif add and any(name in before_silu for name in add.input):
            other, silu = add.input if add.input[1] in before_silu else add.input[::-1]
            _write_rounded_sum(op, before_silu[silu], other, node)
        else:
            op.keep(node)
    return op.finish()


def _step_after(index: GraphIndex, tensor: str) -> float:
    """Return the finest step to which a tensor is rounded next, or 0 if it is not.

    Its channels' gains, or a residual sum, may come in between.
    """
    gain = 1.0
    if (product := index.only_reader(tensor, "Mul")) and product.input[1] in index.constants:
        tensor, gain = product.output[0], float(np.abs(index.array(product.input[1])).max())
    if add := index.only_reader(tensor, "Add"):
        tensor = add.output[0]
    quantise = index.only_reader(tensor, "QuantizeLinear")
    return float(index.array(quantise.input[1])) / gain if quantise else 0.0


def _write_rounded(op: GraphEditor, x: str, quantise: NodeProto) -> None:
    """Write a SiLU and its Q as one, which ends in a plain cast: a Q takes four more operations."""
    step, zero = (float(op.index.array(name)) for name in quantise.input[1:])
    steps = op("Div", *_fraction(op, x, unit=step, highest=_silu_reaches(_TOP_STEP * step)))
    if _LOWEST_SILU / step < -zero:
        steps = op("Max", steps, -zero)
    op("Cast", op("Add", steps, zero + 0.5), to=TensorProto.UINT8, name=quantise.output[0])


def _write_rounded_sum(op: GraphEditor, x: str, other: str, quantise: NodeProto) -> None:
    """The same for the Q of `silu(x) + other`."""
    step, zero = (float(op.index.array(name)) for name in quantise.input[1:])
    rest = op("Add", op("Mul", other, 1 / step), zero + 0.5)
    steps = op("Add", op("Div", *_fraction(op, x, unit=step)), rest)
    steps = op("Min", op("Max", steps, 0.0), zero + _TOP_STEP)
    op("Cast", steps, to=TensorProto.UINT8, name=quantise.output[0])


def _fraction(
    op: GraphEditor, x: str, *, unit: float = 1.0, highest: float | None = None
) -> tuple[str, str]:
    """Return the two sides of a fraction that is `silu(min(x, highest)) / unit`.

    Its only multiplication by a constant comes first, where a convolution does it for free: the
    squarings carry that scale on, until the two sides differ by `unit`.
    """
    scale = (_SLOPE * unit) ** (1 / (2 ** len(_TERMS) - 1))
    slope = _SLOPE * scale
    shifted = op("Add", op("Mul", x, slope), -slope * _END)
    if highest is not None:
        shifted = op("Min", shifted, slope * (highest - _END))
    divisor = shifted if highest is not None and highest <= _END else op("Min", shifted, 0.0)
    for term in _TERMS:
        scale *= scale
        divisor = op("Add", op("Mul", divisor, divisor), term * scale)
    return op("Add", shifted, slope * _END), divisor


def _silu_reaches(value: float) -> float:
    """Return the x whose SiLU is `value`, which is positive."""
    x = value
    for _ in range(50):
        x = value * (1 + np.exp(-x))
    return float(x)
