"""Traces a model into a simplified FP32 ONNX graph."""

from __future__ import annotations

import io
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from edgedet.errors import EdgedetError
from edgedet.export.network import Network, tracing
from edgedet.formats.model_file import input_shapes, output_shapes
from edgedet.graph.nodes import DOMAIN, IR_VERSION, OPSET, PROPOSALS, ROI_ALIGN, with_spec
from edgedet.graph.regions import mark_fp32
from edgedet.models.fp32 import FP32_SCOPE
from edgedet.spec import ModelSpec


class _EdgedetNode(torch.autograd.Function):
    """One of edgedet's own nodes. Tracing needs only its outputs' shapes, so they hold zeros."""

    @staticmethod
    def forward(
        _: Any, kind: str, outputs: list[tuple[tuple[int, ...], torch.dtype]], *inputs: Tensor
    ) -> Any:
        return tuple(torch.zeros(shape, dtype=dtype) for shape, dtype in outputs)

    @staticmethod
    def symbolic(
        graph: Any, kind: str, outputs: list[tuple[tuple[int, ...], torch.dtype]], *inputs: Any
    ) -> Any:
        made = graph.op(f"{DOMAIN}::{kind}", *inputs, outputs=len(outputs))
        for value, (shape, dtype) in zip(
            made if len(outputs) > 1 else [made], outputs, strict=True
        ):
            value.setType(inputs[0].type().with_dtype(dtype).with_sizes(shape))
        return made


class _WholeModel(nn.Module):
    """The network, and then any second stage, joined to it by edgedet's own nodes."""

    def __init__(self, network: Network, spec: ModelSpec) -> None:
        super().__init__()
        self.network, self.spec = network, spec

    def forward(self, images: Tensor, geometry: Tensor | None = None) -> tuple[Tensor, ...]:
        outputs, model, second = self.network(images), self.network.model, self.spec.two_stage
        if second is None or model.roi_head is None:
            return outputs
        logits, deltas, *maps = outputs
        batch, rows, side = self.spec.batch, self.spec.rows, second.pooling.output_size
        proposed = [((batch,), torch.int32), ((batch, rows, 4), torch.float32)]
        pooled = [((batch * rows, model.channels, side, side), torch.float32)]
        count, rois = _EdgedetNode.apply(PROPOSALS, proposed, logits, deltas, geometry)
        return model.roi_head(
            lambda at: _EdgedetNode.apply(ROI_ALIGN, pooled, at, *maps)[0], count, rois, geometry
        )


def trace_onnx(network: Network, spec: ModelSpec) -> onnx.ModelProto:
    """Return the FP32 graph of a spec whose NMS mode is "runtime".

    What the model computes under `keep_fp32` is marked to stay in FP32.
    """
    inputs, traced = input_shapes(spec), io.BytesIO()
    with tracing():
        try:
            torch.onnx.export(
                _WholeModel(network, spec).eval(),
                tuple(torch.ones(shape) for shape in inputs.values()),
                traced,  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=list(output_shapes(spec)),
                opset_version=OPSET,
                custom_opsets={DOMAIN: 1} if spec.two_stage else None,
                autograd_inlining=False,
                dynamo=False,  # The newer exporter takes several times as long.
            )
        except torch.onnx.errors.OnnxExporterError as error:
            cause = str(error).splitlines()[0][:200]
            raise EdgedetError(
                f"This model has no ONNX form: {cause}\nExport it to TorchScript."
            ) from None
    import onnxsim  # Only here: TorchScript export works without it.

    model, _ = onnxsim.simplify(onnx.load_from_string(traced.getvalue()))
    model.ir_version = IR_VERSION
    for initializer in model.graph.initializer:
        initializer.doc_string = ""
    mark_fp32(node for node in model.graph.node if f"/{FP32_SCOPE}" in node.name)
    return with_spec(model, spec)
