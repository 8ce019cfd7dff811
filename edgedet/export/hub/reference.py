"""Runs a hub detector in transformers, for what its export is checked against."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch

from edgedet.detections import Detections
from edgedet.export.hub.load import HubModel
from edgedet.export.hub.preprocess import boxes_span_canvas, is_masked
from edgedet.formats.names import rest_columns
from edgedet.runtime.letterbox import letterbox
from edgedet.runtime.parity.check import Run
from edgedet.spec import ModelSpec


@torch.no_grad()
def run_transformers(
    model: HubModel, spec: ModelSpec, columns: Sequence[int], image: np.ndarray
) -> Run:
    """Run the network on one (H, W, 3) BGR image, and let its processor pick the boxes.

    Args:
        columns: The place of each of `spec.classes` among the network's logits.
    """
    preprocess = spec.preprocess
    height, width = preprocess.resized(*image.shape[:2])
    mask = torch.zeros(1, *preprocess.canvas, dtype=torch.long)
    mask[:, :height, :width] = 1
    pixels = torch.from_numpy(letterbox(image, preprocess))[None] * mask
    found = model.network(
        pixel_values=pixels, pixel_mask=mask if is_masked(model, preprocess) else None
    )
    # The processor sees the kept classes first. A softmax also needs the rest, and "no object".
    rest = rest_columns(model.network.config.num_labels, columns, spec.decode.selection)
    logits = scores = found.logits[..., list(columns)]
    if model.family.softmax:
        logits = found.logits[..., [*columns, *rest, -1]]
        scores, others, _ = logits.softmax(dim=2).split([len(columns), len(rest), 1], dim=2)
        if rest:
            scores = torch.cat([scores, others.amax(dim=2, keepdim=True)], dim=2)

    span = preprocess.canvas if boxes_span_canvas(model, preprocess) else (height, width)
    centres, sides = found.pred_boxes[0].split(2, dim=1)
    corners = torch.cat([centres - sides / 2, centres + sides / 2], dim=1)
    (picked,) = model.processor.post_process_object_detection(
        SimpleNamespace(logits=logits, pred_boxes=found.pred_boxes),
        threshold=spec.decode.selection.score_thr,
        target_sizes=[(span[0] * image.shape[0] / height, span[1] * image.shape[1] / width)],
    )
    order = picked["scores"].argsort(descending=True, stable=True)
    order = order[picked["labels"][order] < len(columns)]
    kept = {part: values[order].numpy() for part, values in picked.items()}
    detections = Detections(kept["boxes"], kept["scores"], kept["labels"], spec.classes)
    return Run([scores[0].numpy(), (corners * torch.tensor(span[::-1] * 2)).numpy()], detections)


def most_boxes(model: HubModel, classes: int) -> int:
    """Return how many boxes the processor keeps of an image, which it says nowhere."""
    queries = model.network.config.num_queries
    logits = torch.zeros(1, queries, classes + 1 if model.family.softmax else classes)
    (picked,) = model.processor.post_process_object_detection(
        SimpleNamespace(logits=logits, pred_boxes=torch.zeros(1, queries, 4)),
        threshold=0.0,
        target_sizes=[(1, 1)],
    )
    return len(picked["scores"])
