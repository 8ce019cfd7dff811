"""Writes the spec of a hub detector: its classes, and how its queries become boxes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import transformers

from edgedet import __version__
from edgedet.errors import EdgedetError
from edgedet.export.hub.load import HubModel
from edgedet.export.hub.reference import most_boxes
from edgedet.formats.names import require_distinct, rest_columns
from edgedet.spec import Decode, ModelSpec, Preprocess, Selection

_LOWEST_SCORE = 0.01  # With no NMS, weak boxes cost nothing, and they still add to AP.


def class_names(model: HubModel) -> list[str]:
    """Return the name of each of the network's classes. Some may be `UNUSED`."""
    labels = model.network.config.id2label
    if sorted(labels) != list(range(len(labels))):
        raise EdgedetError(
            f"The id2label in config.json must number its classes from 0 to {len(labels) - 1}."
        )
    names = [labels[column] for column in range(len(labels))]
    require_distinct(names, "The id2label in config.json")
    return names


def describe_hub_model(
    model: HubModel, columns: Sequence[int], preprocess: Preprocess
) -> ModelSpec:
    """Return the spec of the model in FP32 at batch 1, with the classes at `columns`."""
    config, softmax = model.network.config, model.family.softmax
    limit = most_boxes(model, len(columns))
    selection = Selection(
        best_class_only=softmax,
        score_thr=_LOWEST_SCORE,
        nms_pre=limit,
        min_size=None,
        use_nms=False,
        max_per_img=limit,
    )
    has_rest = bool(rest_columns(config.num_labels, columns, selection))
    return ModelSpec(
        classes=tuple(config.id2label[column] for column in columns),
        family=model.family.name,
        preprocess=preprocess,
        decode=Decode(
            num_classes=len(columns) + has_rest,
            rest_column=has_rest,
            boxes="finished",
            scores="probabilities" if softmax else "logits",
            selection=selection,
            clip="never",
            rows=(config.num_queries,),
        ),
        built_with={
            "edgedet": __version__,
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
        },
    )
