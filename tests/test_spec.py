"""The spec's arithmetic, its rules, and its migration from format 1."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.heads import box_decode, dense_decode, head_spec

from edgedet.errors import EdgedetError
from edgedet.runtime.letterbox import letterbox
from edgedet.runtime.postprocess import Postprocessor
from edgedet.spec import Coder, Decode, ModelSpec, Preprocess, Selection

FINISHED = Decode(num_classes=1, boxes="finished", rows=(2,), selection=Selection(use_nms=False))


@pytest.mark.parametrize(
    ("rounding", "heights"), [("half_up", [3, 4, 3]), ("half_even", [2, 4, 3]), ("down", [2, 3, 2])]
)
def test_rounding(rounding, heights):
    preprocess = Preprocess(size=(8, 8), canvas=(8, 8), rounding=rounding)
    assert [preprocess.resized(height, 32) for height in (10, 14, 11)] == [(h, 8) for h in heights]
    assert preprocess.resized(1, 1000) == (1, 8)


@pytest.mark.parametrize("seed", range(24))
def test_the_pixels_that_the_letterbox_fills_map_back_to_the_image(seed):
    rng = np.random.default_rng(seed)
    preprocess = Preprocess(
        size=(60, 90),
        canvas=(64, 96),
        rounding=["half_up", "half_even", "down"][seed % 3],
        padding=["right_below", "centred"][seed % 2],
        map_back=["each_side", "one_ratio"][seed // 6 % 2],
    )
    height, width = rng.integers(40, 300, 2).tolist()
    y, x = letterbox(np.full((height, width, 3), 255, np.uint8), preprocess)[0].nonzero()
    corners = np.float32([[x.min(), y.min(), x.max() + 1, y.max() + 1], [-99, -99, 999, 999]])
    outputs, geometry = [np.float32([[2], [1]]), corners], preprocess.geometry(height, width)
    assert len(geometry) == preprocess.geometry_columns

    filled = Postprocessor(replace(FINISHED, clip="never"))(outputs, geometry)[0][0]
    far_corner = np.array([width, height])
    if preprocess.map_back == "one_ratio":
        far_corner = (corners[0, 2:] - corners[0, :2]) / min(60 / height, 90 / width)
    np.testing.assert_allclose(filled, [0, 0, *far_corner], rtol=1e-6)
    clipped = Postprocessor(FINISHED)(outputs, geometry)[0][1]
    np.testing.assert_allclose(clipped, [0, 0, width, height], rtol=1e-6)


@pytest.mark.parametrize(
    ("record", "changes"),
    [
        (FINISHED, {"coder": Coder()}),
        (FINISHED, {"rows": ()}),
        (FINISHED, {"rows": (3, 0)}),
        (FINISHED, {"class_deltas": True}),
        (dense_decode(), {"levels": ()}),
        (dense_decode(), {"coder": None}),
        (box_decode(), {"centerness": True}),
        (head_spec(box_decode()), {"two_stage": None}),
        (
            head_spec(box_decode()),
            {"preprocess": Preprocess(size=(8, 8), canvas=(8, 8), padding="centred")},
        ),
        (Preprocess(size=(8, 8), canvas=(8, 8), keep_ratio=False), {"map_back": "one_ratio"}),
    ],
)
def test_a_contradiction_is_refused(record, changes):
    with pytest.raises(ValueError):
        replace(record, **changes)


def as_format_1(spec):
    """Return the spec with only the keys that format 1 had."""
    plain = {**json.loads(spec.to_json()), "format": 1}

    def drop(section, names):
        for name in names.split():
            del section[name]

    drop(plain, "licence origin best_threshold trained_size trained_image_size holdout")
    drop(plain["preprocess"], "rounding padding map_back")
    for decode in [plain["decode"], *([plain["two_stage"]["proposals"]] if spec.two_stage else [])]:
        decode["coder"]["clip"] = decode["clip"] == "before_nms"
        drop(decode, "boxes scores clip rows")
        drop(decode["selection"], "best_class_only use_nms")
    return plain


@pytest.mark.parametrize("decode", [dense_decode(), dense_decode(clip="never"), box_decode()])
@pytest.mark.parametrize(("resample", "rounding"), [("opencv", "half_up"), ("torch", "down")])
def test_format_1_opens_with_what_it_implied(decode, resample, rounding):
    spec = head_spec(decode, holdout=1)
    spec = replace(spec, preprocess=replace(spec.preprocess, resample=resample, rounding=rounding))
    assert ModelSpec.from_json(json.dumps(as_format_1(spec)), "m.onnx") == spec


@pytest.mark.parametrize("section", ["preprocess", "decode", "two_stage"])
def test_a_damaged_format_1_spec_is_named(section):
    plain = {**as_format_1(head_spec(box_decode())), section: [1]}
    with pytest.raises(EdgedetError, match=f"m.onnx is damaged: its {section}"):
        ModelSpec.from_json(json.dumps(plain), "m.onnx")
