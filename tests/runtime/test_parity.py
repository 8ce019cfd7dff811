from dataclasses import replace

import numpy as np
import pytest
from support.heads import GEOMETRY, box_decode, dense_decode, head_outputs

from edgedet import Detections
from edgedet.runtime.parity.boxes import check_boxes
from edgedet.runtime.parity.check import compare_detections, probe_image
from edgedet.runtime.postprocess import Postprocessor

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
