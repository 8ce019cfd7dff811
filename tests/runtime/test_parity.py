from dataclasses import replace

import numpy as np
import pytest
from support.decodes import CASES, random_case
from support.heads import GEOMETRY, box_decode, dense_decode, head_outputs

from edgedet import Detections
from edgedet.runtime.parity.boxes import check_boxes
from edgedet.runtime.parity.check import compare_detections, probe_image
from edgedet.runtime.parity.outputs import check_colour_order, check_outputs
from edgedet.runtime.postprocess import Postprocessor
from edgedet.spec import Decode, Selection

DECODE = dense_decode(score_thr=0.3)


def detections(seed, dtype=np.float32):
    outputs = [output[0].astype(dtype) for output in head_outputs(DECODE, 300, seed=seed)]
    return Detections(*Postprocessor(DECODE)(outputs, GEOMETRY[0]), tuple("abcde"))


def verdict(expected, actual, precision):
    return compare_detections(expected, actual, precision=precision, selection=DECODE.selection)


@pytest.mark.parametrize("seed", range(10))
def test_rounding_is_forgiven(seed):
    assert verdict(detections(seed), detections(seed), "fp32") is None
    assert verdict(detections(seed), detections(seed, np.float16), "fp16") is None


FAULTS = {
    "moved": lambda found: replace(found, boxes=found.boxes + 25),
    "scaled": lambda found: replace(found, boxes=found.boxes * 1.3),
    "relabelled": lambda found: replace(found, labels=(found.labels + 1) % 5),
    "collapsed scores": lambda found: replace(found, scores=found.scores / 2),
    "overflowed": lambda found: replace(found, scores=found.scores * np.nan),
    "empty": lambda found: found.above(2),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_on_either_side(fault, precision):
    good = detections(0)
    assert verdict(good, FAULTS[fault](good), precision)
    assert verdict(FAULTS[fault](good), good, precision)


def test_half_a_pixel_or_one_lost_box_fails_in_fp32():
    good = detections(0)
    assert verdict(good, replace(good, boxes=good.boxes + 0.5), "fp32")
    lacking = Detections(good.boxes[1:], good.scores[1:], good.labels[1:], good.classes)
    assert "1 of 100 expected boxes are missing" in verdict(good, lacking, "fp32")


@pytest.mark.parametrize("size", [(1, 1), (33, 500)])
def test_the_probe_image_is_seeded(size):
    assert probe_image(*size).shape == (*size, 3)
    assert (probe_image(*size) == probe_image(*size)).all()
    assert (probe_image(*size) != probe_image(*size, seed=1)).any()


def without(found, rows):
    keep = np.delete(np.arange(len(found)), rows)
    return Detections(found.boxes[keep], found.scores[keep], found.labels[keep], found.classes)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_best_box_lost_or_three_pixels_fail_in_every_precision(precision):
    good = Detections(
        *Postprocessor(DECODE)(outputs_of(DECODE, 0, 60), GEOMETRY[0]), tuple("abcde")
    )
    assert "missing" in verdict(good, without(good, [0]), precision)
    assert verdict(good, replace(good, boxes=good.boxes + 3), precision)


def outputs_of(decode, seed, candidates=400):
    return [output[0] for output in head_outputs(decode, candidates, distinct=64, seed=seed)]


@pytest.mark.parametrize("seed", range(12))
def test_boxes_must_be_those_of_the_raw_outputs(seed):
    rules = {"score_thr": 0.3, "max_per_img": [60, 1000][seed % 2], "iou_thr": 0.3}
    rules["nms_group"] = ["class", "all", "level"][seed % 3]
    decode = box_decode(**rules) if seed > 8 else dense_decode(centerness=seed > 5, **rules)
    outputs = outputs_of(decode, seed)

    def decoded(**changes):
        changed = replace(decode, selection=replace(decode.selection, **changes))
        return Detections(*Postprocessor(changed)(outputs, GEOMETRY[0]), tuple("abcde"))

    def problem(found):
        return check_boxes(decode, outputs, GEOMETRY[0], found)

    good = decoded()
    assert problem(good) is None
    assert problem(replace(good, boxes=good.boxes + 1e-3, scores=good.scores * (1 + 2e-6))) is None
    for row in (0, len(good) // 2, len(good) - 1):
        assert "lacks" in problem(without(good, [row]))
    assert "not in its raw outputs" in problem(replace(good, boxes=good.boxes + 0.1))
    assert "should have removed" in problem(decoded(iou_thr=0.9))
    assert "lacks" in problem(decoded(iou_thr=0.02))


@pytest.mark.parametrize("seed", range(CASES))
def test_every_kind_of_head_passes_and_can_fail(seed):
    decode, batch, geometry = random_case(seed)
    outputs, row = [tensor[0] for tensor in batch], geometry[0]
    good = Detections(*Postprocessor(decode)(outputs, row), tuple("abcde"))
    assert check_boxes(decode, outputs, row, good) is None
    assert check_boxes(decode, outputs, row, without(good, [0]))
    assert check_boxes(decode, outputs, row, replace(good, boxes=good.boxes + 0.1))
    assert check_outputs(decode, [outputs], [outputs], [row], "fp32") is None
    moved = [outputs[0], outputs[1] + 3, *outputs[2:]]
    assert check_outputs(decode, [outputs], [moved], [row], "int8")


def queries():
    """A transformer's outputs: 200 rows, of which the first five are confident."""
    rng = np.random.default_rng(0)
    selection = Selection(use_nms=False, nms_pre=None)
    decode = Decode(num_classes=5, boxes="finished", rows=(200,), selection=selection)
    logits, corner = rng.normal(-4, 1, (200, 5)), rng.uniform(0, 600, (200, 2))
    logits[range(5), range(5)] = 3
    corners = np.hstack([corner, corner + rng.uniform(20, 60, (200, 2))])
    return decode, np.float32(logits), np.float32(corners)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_queries_may_come_in_any_order_but_must_be_the_same(precision):
    decode, logits, corners = queries()
    order = np.random.default_rng(1).permutation(200)

    def problem(their_logits=logits, their_corners=corners):
        theirs = [their_logits[order], their_corners[order]]
        return check_outputs(decode, [[logits, corners]], [theirs], [(640, 640, 1, 1)], precision)

    def with_row(values, row, value):
        changed = values.copy()
        changed[row] = value
        return changed

    assert problem() is None
    assert problem(their_corners=with_row(corners, 150, (1, 2, 300, 400))) is None  # A weak query.
    assert problem(their_logits=with_row(logits, 0, -4))
    assert problem(their_logits=with_row(logits, 150, (4, -4, -4, -4, -4)))
    assert problem(their_logits=logits[:, [1, 0, 2, 3, 4]])
    assert problem(their_corners=corners + 3)


@pytest.mark.parametrize(("precision", "swapped"), [("fp32", 4), ("fp16", 100), ("int8", 150)])
def test_ranked_queries_may_change_where_proposals_tie_and_nowhere_else(precision, swapped):
    decode, logits, corners = queries()
    tied_logits, tied_corners = logits.copy(), corners.copy()
    tied_logits[-swapped:] = np.random.default_rng(1).normal(-4, 1, (swapped, 5))
    tied_corners[-swapped:] = corners[-swapped:][::-1]

    def problem(their_logits=tied_logits, their_corners=tied_corners):
        runs = [[logits, corners]], [[their_logits, their_corners]]
        return check_outputs(decode, *runs, [(640, 640, 1, 1)], precision, ranked=True)

    assert problem() is None
    assert problem(their_logits=tied_logits[:, [1, 0, 2, 3, 4]])
    assert problem(their_logits=tied_logits - 1)
    assert problem(their_corners=tied_corners + 1.1)
    assert "elsewhere" in problem(their_corners=tied_corners + 30)
    lost = tied_corners.copy()
    lost[0] += 100
    assert "confident" in problem(their_corners=lost)


def test_the_colour_order_is_seen_in_queries_that_came_in_another_order():
    decode, logits, corners = queries()
    straight, crossed = [logits, corners], [logits + 0.1, corners]
    theirs = [[x[::-1] for x in run] for run in (straight, crossed)]
    assert check_colour_order(decode, [straight, crossed], theirs) is None
    assert check_colour_order(decode, [straight, crossed], theirs[::-1])


def test_probabilities_are_judged_as_logits_so_one_faint_object_is_no_fault():
    decode = Decode(
        num_classes=40, boxes="finished", scores="probabilities", rows=(200,), selection=Selection()
    )
    corners = queries()[2]
    probs = np.exp(np.random.default_rng(0).normal(-11, 1.5, (200, 40)), dtype=np.float32)
    probs[0, 3] = 0.02

    def problem(factor, where):
        theirs = probs.copy()
        theirs[where] *= factor
        runs = [[probs, corners]], [[theirs, corners]]
        return check_outputs(decode, *runs, [(640, 640, 1, 1)], "fp16")

    assert problem(1.06, np.s_[0, 3]) is None
    assert "column 7" in problem(1.5, np.s_[:, 7])


def test_int8_may_move_anchors_that_no_result_shows():
    decode = Decode(
        num_classes=2, boxes="finished", scores="probabilities", rows=(200,), selection=Selection()
    )
    probs = np.exp(np.random.default_rng(0).normal(-7, 1.5, (200, 2)), dtype=np.float32)
    probs[:2, 0] = 0.9, 0.7
    corners = queries()[2]
    corners[1] = corners[0] + 0.5

    def problem(row):
        theirs = probs.copy()
        theirs[row, 0] -= 0.5
        runs = [[probs, corners]], [[theirs, corners]]
        return check_outputs(decode, *runs, [(640, 640, 1, 1)], "int8")

    assert problem(1) is None
    assert "change in a score" in problem(0)

    def with_grown_boxes(rows, precision):
        grown = corners.copy()
        grown[rows] += np.float32([-200, -200, 200, 200])
        runs = [[probs, corners]], [[probs, grown]]
        return check_outputs(decode, *runs, [(640, 640, 1, 1)], precision)

    background = probs.max(axis=1) < decode.selection.score_thr
    assert with_grown_boxes(background, "int8") is None
    assert "corners" in with_grown_boxes(background, "fp16")
    assert "corners" in with_grown_boxes(~background, "int8")


def test_finished_boxes_that_grew_about_their_centres_fail():
    decode, logits, corners = queries()
    grown = [logits, corners + np.float32([-4, -4, 4, 4])]
    problem = check_outputs(decode, [[logits, corners]], [grown], [(640, 640, 1, 1)], "fp16")
    assert "corners" in problem


def test_without_nms_an_overlapping_box_is_not_forgiven_as_a_tie():
    boxes = np.float32([[0, 0, 100, 100], [0, 0, 100, 50]])
    both = Detections(boxes, np.float32([0.9, 0.8]), np.int32([0, 0]), ("a",))
    lists = {"expected": both, "actual": without(both, [1]), "precision": "fp16"}
    assert compare_detections(**lists, selection=Selection()) is None
    assert "missing" in compare_detections(**lists, selection=Selection(use_nms=False))
