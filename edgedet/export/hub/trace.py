"""Traces a hub detector into an FP32 ONNX graph that ends in scores and finished boxes."""

from __future__ import annotations

import io
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from edgedet.errors import EdgedetError
from edgedet.export.hub.load import HubModel
from edgedet.export.hub.preprocess import boxes_span_canvas, is_masked
from edgedet.export.network import tracing
from edgedet.formats.model_file import input_shapes, output_shapes
from edgedet.formats.names import rest_columns
from edgedet.graph.cures import cure
from edgedet.graph.nodes import IR_VERSION, OPSET
from edgedet.onnx_setup import load_onnxruntime
from edgedet.spec import ModelSpec

_SMOOTH_BICUBIC = "aten::_upsample_bicubic2d_aa"


class _Finished(nn.Module):
    """From edgedet's input to `logits` or `probs`, and `corners` in canvas pixels."""

    def __init__(self, model: HubModel, spec: ModelSpec, columns: Sequence[int]) -> None:
        super().__init__()
        self.network, self.softmax = model.network, model.family.softmax
        self.preprocess, self.columns = spec.preprocess, list(columns)
        self.rest = rest_columns(model.network.config.num_labels, columns, spec.decode.selection)
        self.masked = is_masked(model, spec.preprocess)
        self.span_canvas = boxes_span_canvas(model, spec.preprocess)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        height, width = self.preprocess.canvas
        extent, mask = torch.tensor([width, height] * 2, dtype=torch.float32), None
        if self.masked:
            # The image is at the top left, so the first column and row show how far it reaches.
            limit = self.preprocess.pad[0] + 0.5
            rows = (images[:, 0, :, :1] > limit).float()
            columns = (images[:, 0, :1, :] > limit).float()
            mask = rows * columns
            images = images * mask[:, None]  # The processor pads with zeros.
            if not self.span_canvas:
                sides = [columns.sum(dim=2, keepdim=True), rows.sum(dim=1, keepdim=True)]
                extent = torch.cat(sides * 2, dim=2)
        found = self.network(pixel_values=images, pixel_mask=mask)
        scores = found.logits.softmax(dim=2) if self.softmax else found.logits
        centres, halves = found.pred_boxes[..., :2], found.pred_boxes[..., 2:] * 0.5
        corners = torch.cat([centres - halves, centres + halves], dim=2) * extent
        kept = scores.index_select(2, torch.tensor(self.columns))
        if self.rest:
            others = scores.index_select(2, torch.tensor(self.rest))
            kept = torch.cat([kept, others.amax(dim=2, keepdim=True)], dim=2)
        return kept, corners


def trace_hub_model(model: HubModel, spec: ModelSpec, columns: Sequence[int]) -> onnx.ModelProto:
    """Return the graph of `spec`, with the cures for TensorRT.

    Args:
        columns: The place of each of `spec.classes` among the network's logits.
    """
    inputs, traced = input_shapes(spec), io.BytesIO()
    (example,) = (torch.zeros(shape) for shape in inputs.values())
    example[..., -1] = spec.preprocess.pad[0]  # transformers may drop a mask that hides nothing.
    torch.onnx.register_custom_op_symbolic(_SMOOTH_BICUBIC, _smooth_bicubic, OPSET)
    try:
        with tracing():
            torch.onnx.export(
                _Finished(model, spec, columns).eval(),
                (example,),
                traced,  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=list(output_shapes(spec)),
                opset_version=OPSET,
                dynamo=False,  # The newer exporter takes several times as long.
            )
    except torch.onnx.errors.OnnxExporterError as error:
        cause = str(error).splitlines()[0][:200]
        raise EdgedetError(f"This model has no ONNX form: {cause}") from None
    finally:
        torch.onnx.unregister_custom_op_symbolic(_SMOOTH_BICUBIC, OPSET)
    return cure(_fold_constants(traced.getvalue()))


def _fold_constants(traced: bytes) -> onnx.ModelProto:
    """Compute what does not depend on the image, and fold the batch norms.

    ONNX Runtime's basic level does both in standard operators. onnxsim stops at the anchors.
    """
    onnxruntime = load_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 3
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = os.path.join(folder, "folded.onnx")
        onnxruntime.InferenceSession(
            traced,
            options,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=["MatMulAddFusion"],  # It would flatten every linear layer's input.
        )
        graph = onnx.load(options.optimized_model_filepath)
    graph.ir_version = IR_VERSION
    del graph.opset_import[:], graph.graph.value_info[:]  # It lists every domain that it knows.
    graph.opset_import.add(domain="", version=OPSET)
    return graph


def _smooth_bicubic(graph: Any, source: Any, size: Any, *_: Any) -> Any:
    """Antialiased bicubic resizing, which the exporter lacks. RF-DETR fits its positions by it.

    They are constants, so folding computes the result, and no runtime meets the node.
    """
    no_region, no_scales = (graph.op("Constant", value_t=torch.tensor([])) for _ in range(2))
    leading = graph.op("Shape", source, end_i=2)
    return graph.op(
        "Resize",
        source,
        no_region,
        no_scales,
        graph.op("Concat", leading, size, axis_i=0),
        mode_s="cubic",
        antialias_i=1,
        cubic_coeff_a_f=-0.5,
        exclude_outside_i=1,
    )
