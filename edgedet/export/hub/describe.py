"""Writes the spec of a hub detector: its classes, and how its queries become boxes."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches

import torch
import transformers

from edgedet import __version__
from edgedet.errors import EdgedetError
from edgedet.export.hub.load import HubModel
from edgedet.export.hub.reference import most_boxes
from edgedet.spec import Decode, ModelSpec, Preprocess, Selection

_UNUSED = "N/A"  # The name of the gaps between COCO's category ids.
_LOWEST_SCORE = 0.01  # With no NMS, weak boxes cost nothing, and they still add to AP.


def choose_columns(model: HubModel, wanted: Sequence[str] | None) -> list[int]:
    """Return the places of the wanted classes among the logits. By default, of all real ones."""
    names = model.network.config.id2label
    if sorted(names) != list(range(len(names))):
        raise EdgedetError(
            f"The id2label in config.json must number its classes from 0 to {len(names) - 1}."
        )
    columns = [column for column in sorted(names) if names[column] != _UNUSED]
    if not wanted:
        return columns
    known = [names[column] for column in columns]
    chosen = dict.fromkeys([wanted] if isinstance(wanted, str) else wanted)
    for name in chosen:
        if name not in known:
            near = ", ".join(get_close_matches(name, known, 5, 0.0))
            raise EdgedetError(f"The model has no class {name!r}. Its nearest are: {near}.")
    return [columns[known.index(name)] for name in chosen]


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
    return ModelSpec(
        classes=tuple(config.id2label[column] for column in columns),
        family=model.family.name,
        preprocess=preprocess,
        decode=Decode(
            num_classes=len(columns),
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
