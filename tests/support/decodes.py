"""Seeded heads that cover what a `Decode` can say, for testing each decoder against the others."""

from dataclasses import replace
from itertools import product

import numpy as np
from support.heads import GEOMETRY, box_decode, dense_decode, head_outputs, random_rois

from edgedet.spec import Decode, Selection

_KINDS = list(
    product(
        ["grid_deltas", "roi_deltas", "finished"],
        ["logits", "probabilities"],
        ["before_nms", "after_nms", "never"],
        [True, False],  # use_nms
        [True, False],  # best_class_only
    )
)
CASES = len(_KINDS)
CENTRED = np.hstack([GEOMETRY, np.float32([[5, 0], [0, 46]])])


def random_case(seed):
    """Return a `Decode`, its tensors for two images, and their geometry.

    The seeds below `CASES` give each kind once. The other settings are drawn at random.
    """
    rng = np.random.default_rng(seed)
    boxes, scores, clip, use_nms, best_class_only = _KINDS[seed % CASES]

    def any_of(*options):
        return options[rng.integers(len(options))]

    selection = Selection(
        best_class_only=best_class_only,
        score_thr=any_of(0.05, 0.4),
        nms_pre=any_of(None, 30, 200),
        min_size=any_of(None, 0.0, 12.0),
        use_nms=use_nms,
        iou_thr=any_of(0.3, 0.65),
        nms_group=any_of("class", "level", "all"),
        max_per_img=any_of(20, 300),
    )
    if boxes == "roi_deltas":
        source = box_decode(class_deltas=any_of(True, False))
    else:
        source = dense_decode(centerness=any_of(True, False, False))
    # Few distinct scores give ties, within a row too.
    outputs = head_outputs(
        source, 3000 if boxes == "finished" else 500, distinct=any_of(3, 64), seed=seed
    )
    if scores != source.scores:
        values = outputs[0]
        outputs[0] = (
            np.log(values / (1 - values)) if scores == "logits" else 1 / (1 + np.exp(-values))
        )
    if boxes == "finished":
        rows = any_of((300,), (200, 77, 23))
        source = Decode(
            num_classes=5, boxes=boxes, rows=rows, selection=selection, centerness=source.centerness
        )
        outputs = [np.ascontiguousarray(tensor[:, :300]) for tensor in outputs]
        outputs[1] = random_rois(rng, 300) * 1.4 - 20  # Some cross each edge of the image.
    geometry = GEOMETRY if boxes == "roi_deltas" else any_of(GEOMETRY, CENTRED)
    decode = replace(source, scores=scores, clip=clip, selection=selection)
    return replace(decode, rest_column=any_of(False, boxes == "finished")), outputs, geometry
