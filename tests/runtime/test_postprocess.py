"""Decode and NMS, in NumPy and in ONNX operators, against the PyTorch reference."""

from dataclasses import replace

import numpy as np
import pytest
from support import decodes
from support.heads import GEOMETRY, box_decode, dense_decode, head_outputs, head_spec
from support.toy import graph_model

from edgedet.boxes import nms, pairwise_iou
from edgedet.formats.model_file import output_shapes
from edgedet.graph.nodes import with_nms
from edgedet.runtime.onnx_runtime import open_session
from edgedet.runtime.postprocess import Postprocessor
from edgedet.spec import Coder, Decode, Level, Selection


def in_numpy(decode, outputs, geometry=GEOMETRY):
    return list(map(Postprocessor(decode), zip(*outputs, strict=True), geometry))


def in_onnx(decode, outputs, geometry=GEOMETRY):
    spec = head_spec(decode)
    if geometry.shape[1] == 6:
        spec = replace(spec, preprocess=replace(spec.preprocess, padding="centred"))
    model = with_nms(graph_model(spec, [], inputs=output_shapes(spec)), "onnx")
    session = open_session(model, replace(spec, nms="onnx"), 1)
    feed = {name: o.astype(np.float32) for name, o in zip(decode.tensors, outputs, strict=True)}
    found = []
    for count, *columns in zip(*session.run(None, {**feed, "geometry": geometry}), strict=True):
        assert all(len(column) == decode.selection.max_per_img for column in columns)
        assert not any(column[count:].any() for column in columns)
        found.append(tuple(column[:count] for column in columns))
    return found


def in_torch(decode, outputs, geometry=GEOMETRY):
    torch = pytest.importorskip("torch")
    from edgedet.models.postprocess import postprocess

    found = postprocess(decode, list(map(torch.from_numpy, outputs)), torch.from_numpy(geometry))
    return [tuple(column.numpy() for column in image) for image in found]


def assert_same(expected, actual):
    for (boxes, scores, labels), theirs in zip(actual, expected, strict=True):
        assert (boxes.dtype, scores.dtype, labels.dtype) == (np.float32, np.float32, np.int32)
        np.testing.assert_array_equal(labels, theirs[2])
        np.testing.assert_allclose(scores, theirs[1], rtol=1e-5)
        np.testing.assert_allclose(boxes, theirs[0], rtol=1e-5, atol=1e-3)


both = pytest.mark.parametrize("decoder", [in_numpy, in_onnx])
YOLOF = Coder(max_shift=6.0, limit_shrink=False, means=(0.1, 0.0, 0.0, -0.1))
CASES = {
    "none": (dense_decode(), 0, 4096),
    "one": (dense_decode(min_size=None), 1, 4096),
    "1000": (dense_decode(), 1000, 4096),
    "5000": (dense_decode(nms_pre=5000, max_per_img=5000), 5000, 4096),
    "5000, cut by level": (dense_decode(nms_pre=300, max_per_img=2000), 5000, 4096),
    "every pair": (dense_decode(), None, 4096),
    "every pair, uncapped": (dense_decode(nms_pre=None, max_per_img=20000), None, 4096),
    "every pair, few kept": (dense_decode(80, nms_pre=50), None, 4096),
    "all tied": (dense_decode(nms_pre=40), None, 1),
    "ties": (dense_decode(nms_pre=500, max_per_img=700), None, 3),
    "centerness": (dense_decode(centerness=True, nms_pre=300, max_per_img=400), 3000, 5),
    "proposals": (dense_decode(1, score_thr=0.0, nms_pre=200, nms_group="level"), 900, 64),
    "class-agnostic": (dense_decode(nms_group="all", iou_thr=0.3), 1000, 4096),
    "limited shift": (dense_decode(coder=YOLOF, min_size=30.0), 1000, 4096),
    "not clipped": (dense_decode(clip="never"), 1000, 4096),
    "box head": (box_decode(), 400, 16),
    "box head, none": (box_decode(), 0, 16),
    "box head, shared deltas": (box_decode(class_deltas=False, max_per_img=900), None, 16),
    "box head, cut": (box_decode(nms_pre=50, nms_group="all"), None, 16),
}


@pytest.mark.parametrize(
    ("decoder", "reference"), [(in_numpy, in_torch), (in_onnx, in_torch), (in_onnx, in_numpy)]
)
@pytest.mark.parametrize("case", CASES)
def test_agrees_with_the_reference(case, decoder, reference):
    decode, candidates, distinct = CASES[case]
    outputs = head_outputs(decode, candidates, distinct=distinct)
    expected = reference(decode, outputs)
    assert all(bool(len(image[0])) == (candidates != 0) for image in expected)
    assert_same(expected, decoder(decode, outputs))


@pytest.mark.parametrize("seed", range(decodes.CASES))
def test_every_kind_of_head(seed):
    case = decodes.random_case(seed)
    found = in_numpy(*case)
    assert all(len(scores) for _, scores, _ in found)
    assert_same(found, in_onnx(*case))
    assert_same(in_torch(*case), found)


# In the image, which is 100 x 100 at (20, 10), the first two are one box. Whole, they overlap by
# 0.1. The last is inside out. Each row's second class is its worse one.
CORNERS = [[20, 10, 60, 50], [-340, 10, 60, 50], [100, 90, 140, 130], [60, 50, 20, 10]]
PROBS = [[0.9, 0.6], [0.8, 0.0], [0.7, 0.7], [0.5, np.nan]]
SAME, WIDE = [0, 0, 80, 80], [-720, 0, 80, 80]
CUT, WHOLE, TURNED = [160, 160, 200, 200], [160, 160, 240, 240], [80, 80, 0, 0]


@pytest.mark.parametrize("decoder", [in_numpy, in_onnx, in_torch])
@pytest.mark.parametrize(
    ("clip", "rules", "boxes", "labels"),
    [
        ("before_nms", {}, [SAME, CUT, TURNED], [0, 0, 0]),
        ("after_nms", {}, [SAME, SAME, CUT, TURNED], [0, 0, 0, 0]),
        ("never", {}, [SAME, WIDE, WHOLE, TURNED], [0, 0, 0, 0]),
        ("before_nms", {"use_nms": False, "max_per_img": 3}, [SAME, SAME, CUT], [0, 0, 0]),
        ("before_nms", {"best_class_only": False}, [SAME, CUT, CUT, SAME, TURNED], [0, 0, 1, 1, 0]),
    ],
)
def test_finished_boxes_worked_by_hand(decoder, clip, rules, boxes, labels):
    selection = Selection(**{"best_class_only": True, "min_size": None, **rules})
    decode = Decode(
        num_classes=2,
        boxes="finished",
        scores="probabilities",
        rows=(4,),
        clip=clip,
        selection=selection,
    )
    outputs = [np.float32([PROBS] * 2), np.float32([CORNERS] * 2)]
    found = decoder(decode, outputs, np.float32([[100, 100, 0.5, 0.5, 10, 20]] * 2))[1]
    assert (found[0].tolist(), found[2].tolist()) == (boxes, labels)


@pytest.mark.parametrize("score_thr", [0.0, 0.05, 0.5, 0.7, 1.0])
def test_half_outputs_give_what_their_float_values_give(score_thr):
    decode = dense_decode(20, score_thr=score_thr, nms_pre=60, max_per_img=200)
    half = [output.astype(np.float16) for output in head_outputs(decode, 30000)]
    half[0][:, :4, 0] = 0.0, -0.0, np.nan, -np.inf
    assert_same(in_onnx(decode, half), in_numpy(decode, half))


@both
def test_near_equal_large_boxes_of_the_last_class_in_half_precision(decoder):
    anchors = ((0.0, 0.0, 600.0, 600.0), (1.0, 1.0, 601.0, 601.0))
    level = Level(grid=(1, 1), stride=(8, 8), base_anchors=anchors)
    decode = replace(dense_decode(80, clip="never", nms_pre=100), levels=(level,))
    logits, deltas = np.full((2, 2, 80), -9, np.float16), np.zeros((2, 2, 4), np.float16)
    logits[:, :, 79] = 2, 3
    deltas[1, 1, 2:] = 60000  # A huge size delta, in the second image.
    first, second = decoder(decode, [logits, deltas])
    np.testing.assert_allclose(first[0] * GEOMETRY[0, [3, 2, 3, 2]], [anchors[1]], rtol=1e-5)
    assert first[2].tolist() == [79]
    assert len(second[0]) == 2 and np.isfinite(second[0]).all()


@both
@pytest.mark.parametrize("tensor", ["logits", "deltas", "centerness"])
def test_a_pair_that_is_not_a_number_is_no_candidate(decoder, tensor):
    decode = dense_decode(centerness=True, nms_pre=1000, max_per_img=500)
    clean, broken = head_outputs(decode, 600), head_outputs(decode, 600)
    clean[0][:, ::3] = -9
    broken[decode.tensors.index(tensor)][:, ::3] = np.nan
    assert_same(in_numpy(decode, clean), decoder(decode, broken))


@pytest.mark.parametrize("seed", range(30))
def test_nms_equals_the_plain_greedy_loop(seed):
    rng = np.random.default_rng(seed)
    count, iou_thr = rng.choice([2, 191, 193, 700]), rng.choice([0.0, 0.3, 0.5, 1.0])
    corners = rng.integers(0, rng.choice([8, 300]), (count, 2))
    boxes = np.hstack([corners, corners + rng.integers(0, 20, (count, 2))]).astype(np.float32)
    groups, limit = rng.integers(rng.choice([1, 4]), size=count), rng.choice([5, 1000])
    beats = (pairwise_iou(boxes, boxes) > iou_thr) & (groups[:, None] == groups)
    kept = []
    for row in range(count):
        if not beats[kept, row].any():
            kept.append(row)
    assert nms(boxes, groups, iou_thr, limit).tolist() == kept[:limit]


def test_a_chain_in_which_each_box_overlaps_only_the_next():
    left = np.arange(500, dtype=np.float32)[:, None] * [3, 0, 3, 0]
    boxes = (left + np.array([0, 0, 10, 10])).astype(np.float32)
    assert nms(boxes, np.zeros(500, int), 0.5, 500).tolist() == list(range(0, 500, 2))
