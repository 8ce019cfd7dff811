"""Marks part of a PyTorch model, so that its FP16 and INT8 ONNX exports compute it in FP32."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# The ONNX exporter names each node after the scopes that it was traced in.
FP32_SCOPE = "edgedet_fp32"


@contextmanager
def keep_fp32() -> Iterator[None]:
    """Keep the operations in this block, and the layers that it calls, in FP32 in an ONNX export.

    It does nothing when the model runs in PyTorch, or as TorchScript. For those, cast the block's
    inputs with `.float()`. It also works as a decorator.

    Example:
        with keep_fp32():
            boxes = points + distances.float().exp() * stride
    """
    trace = torch._C._get_tracing_state()
    if trace is None or not torch.onnx.is_in_onnx_export():
        yield
        return
    trace.push_scope(f"{__name__}::{FP32_SCOPE}")
    try:
        yield
    finally:
        trace.pop_scope()
