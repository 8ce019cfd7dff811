"""Threshold, top-k, decode and NMS, against the PyTorch reference."""

from dataclasses import replace

import numpy as np
import pytest
from support.decodes import CASES, random_case
from support.gpu import GpuArray, assert_same_boxes, result_arrays
from support.heads import GEOMETRY, ROIS, box_decode, dense_decode, head_outputs

from edgedet.cuda.decode import Decoder, Results
from edgedet.runtime.postprocess import Postprocessor
from edgedet.spec import Coder, Decode, Level, Selection

pytestmark = pytest.mark.gpu


def run_kernels(gpu, decode, *frames, geometry=GEOMETRY, rescale=True):
    """Run each list of outputs through one decoder, and return the last one's boxes."""
    batch, stream = len(geometry), gpu.stream()
    decoder = Decoder(
        gpu, decode, batch, rois=ROIS, rescale=rescale, geometry_columns=geometry.shape[1]
    )
    results, sizes = (
        result_arrays(gpu, batch, decode.selection.max_per_img),
        GpuArray(gpu, geometry),
    )
    for outputs in frames:
        inputs = [GpuArray(gpu, output) for output in outputs]
        addresses = Results(*(array.address for array in results))
        decoder.run([array.tensor for array in inputs], sizes.address, addresses, int(stream))
        counts, *rows = (array.get(stream) for array in results)
    for slot, count in enumerate(counts):
        assert not any(part[slot, count:].any() for part in rows), "the padding is not zero"
    return [[part[slot, :count] for part in rows] for slot, count in enumerate(counts)]


def check(gpu, decode, outputs, geometry=GEOMETRY):
    torch = pytest.importorskip("torch")
    from edgedet.models.postprocess import postprocess

    found = run_kernels(gpu, decode, outputs, geometry=geometry)
    expected = postprocess(decode, list(map(torch.from_numpy, outputs)), torch.from_numpy(geometry))
    for actual, wanted in zip(found, expected, strict=True):
        assert_same_boxes(actual, [part.numpy() for part in wanted])
    return [len(scores) for _, scores, _ in found]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("candidates", [0, 1, 1000, 5000, None])
def test_any_number_of_candidates(gpu, candidates, dtype):
    decode = dense_decode(min_size=None)
    outputs = [output.astype(dtype) for output in head_outputs(decode, candidates)]
    assert check(gpu, decode, outputs) == [min(100, 100 if candidates is None else candidates)] * 2


@pytest.mark.parametrize("distinct", [1, 3])
def test_tied_scores_go_in_index_order(gpu, distinct):
    decode = dense_decode(nms_pre=700, max_per_img=300)
    check(gpu, decode, head_outputs(decode, distinct=distinct))


def test_no_candidate_is_dropped_without_limits(gpu):
    decode = dense_decode(nms_pre=None, max_per_img=5000, iou_thr=0.6)
    assert min(check(gpu, decode, head_outputs(decode, 5000))) > 2048


def test_more_ties_than_a_list_holds(gpu):
    decode = dense_decode(60, nms_pre=500)
    outputs = head_outputs(decode, distinct=1)
    outputs[0][:, 1000::97, 59] = 1.5
    check(gpu, decode, outputs)


@pytest.mark.parametrize(
    "decode",
    [
        dense_decode(1, score_thr=0.0, nms_group="level", iou_thr=0.7, max_per_img=1000),
        dense_decode(3, nms_group="all", nms_pre=1, min_size=20.0),
        dense_decode(7, centerness=True, nms_pre=150),
        dense_decode(
            coder=Coder(max_shift=8.0, limit_shrink=False, max_log_scale=0.3), clip="never"
        ),
        dense_decode(coder=Coder(means=(0.1, -0.2, 0.3, 0.0), stds=(0.1, 0.2, 0.3, 0.4))),
        dense_decode(score_thr=0.9, iou_thr=0.0),
        dense_decode(score_thr=1.0),
        box_decode(),
        box_decode(3, class_deltas=False, score_thr=0.5),
    ],
)
def test_each_setting(gpu, decode):
    check(gpu, decode, head_outputs(decode, 3000))


@pytest.mark.parametrize("seed", range(CASES))
def test_every_kind_of_head(gpu, seed):
    decode, outputs, geometry = random_case(seed)
    if seed % 5 == 0:
        outputs[0] = outputs[0].astype(np.float16)
    assert min(check(gpu, decode, outputs, geometry)) > 0


@pytest.mark.parametrize("seed", range(6))
def test_random_levels_at_any_alignment(gpu, seed):
    rng = np.random.default_rng(seed)
    levels = tuple(
        Level(
            grid=tuple(rng.integers(1, 24, 2).tolist()),
            stride=tuple(rng.integers(4, 12, 2).tolist()),
            base_anchors=((-9.0, -7.0, 8.0, 11.0), (-20.0, -3.0, 20.0, 9.0), (0.0, 0.0, 5.0, 5.0)),
        )
        for _ in range(rng.integers(1, 7))
    )
    selection = Selection(nms_pre=int(rng.integers(1, 400)), max_per_img=int(rng.integers(1, 200)))
    decode = replace(dense_decode(int(rng.choice([1, 3, 7]))), levels=levels, selection=selection)
    outputs = head_outputs(decode, int(rng.integers(2000)), distinct=40, seed=seed)
    check(gpu, decode, [output.astype("f2" if seed % 2 else "f4") for output in outputs])


def test_proposals_stay_in_network_pixels(gpu):
    decode = dense_decode(1, score_thr=0.0, nms_group="level")
    outputs = head_outputs(decode)
    for slot, actual in enumerate(run_kernels(gpu, decode, outputs, rescale=False)):
        rows = [output[slot] for output in outputs]
        assert_same_boxes(actual, Postprocessor(decode)(rows, (*GEOMETRY[slot, :2], 1, 1)))


def test_a_blank_frame_after_a_busy_one_has_no_boxes(gpu):
    decode = dense_decode(1)
    found = run_kernels(gpu, decode, head_outputs(decode), head_outputs(decode, 0))
    assert [len(scores) for _, scores, _ in found] == [0, 0]


def test_values_that_are_not_finite_give_no_box(gpu):
    decode = dense_decode(centerness=True)
    outputs = head_outputs(decode, 2000)
    for output in outputs:
        output.reshape(-1)[::7], output.reshape(-1)[3::11] = np.nan, np.inf
    for slot, actual in enumerate(run_kernels(gpu, decode, outputs)):
        rows = [output[slot] for output in outputs]
        assert np.isfinite(actual[0]).all() and len(actual[0])
        assert_same_boxes(actual, Postprocessor(decode)(rows, GEOMETRY[slot]))


def test_large_half_precision_boxes_suppress_each_other(gpu):
    level = Level(grid=(1, 3), stride=(1, 1), base_anchors=((0.0, 0.0, 600.0, 600.0),))
    decode = Decode(
        num_classes=80, coder=Coder(), clip="never", selection=Selection(), levels=(level,)
    )
    logits, deltas = np.full((1, 3, 80), -9, np.float16), np.zeros((1, 3, 4), np.float16)
    logits[0, :2, 79], logits[0, 2, 0], deltas[0, 2, 2:] = (2, 1), 0, 60000
    geometry = np.array([[800, 800, 1, 1]], np.float32)
    ((boxes, _, labels),) = run_kernels(gpu, decode, [logits, deltas], geometry=geometry)
    assert labels.tolist() == [79, 0] and np.isfinite(boxes).all()
