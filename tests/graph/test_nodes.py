from dataclasses import replace
from itertools import permutations

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.heads import (
    CANVAS,
    GEOMETRY,
    ROIS,
    box_decode,
    head_outputs,
    head_spec,
    random_rois,
)
from support.toy import graph_model, toy_model, toy_scene

from edgedet import Detector, EdgedetError
from edgedet.graph.nodes import DOMAIN, NMS, PROPOSALS, ROI_ALIGN, lower, with_nms
from edgedet.runtime.onnx_runtime import open_session
from edgedet.runtime.postprocess import Postprocessor

MODES = ("runtime", "plugin", "onnx")
BOXES = [(10, 10, 30, 40), (60, 50, 100, 90)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    path = tmp_path_factory.mktemp("modes") / "toy.onnx"
    return {mode: onnx.load(toy_model(path, nms=mode, precision="fp16")) for mode in MODES}


@pytest.mark.parametrize(("start", "mode"), list(permutations(MODES, 2)))
def test_any_mode_becomes_any_other(models, start, mode, tmp_path):
    before = models[start].SerializeToString()
    model = with_nms(models[start], mode)
    assert models[start].SerializeToString() == before
    assert model == models[mode]
    onnx.checker.check_model(model, full_check=True)
    ours = [node.op_type for node in model.graph.node if node.domain]
    assert ours == ([NMS] if mode == "plugin" else [])
    onnx.save(model, tmp_path / "m.onnx")
    with Detector(tmp_path / "m.onnx") as detector:
        assert detector.spec.nms == mode
        np.testing.assert_allclose(detector(toy_scene(96, 128, BOXES)).boxes, BOXES, atol=0.1)


def test_inner_tensors_may_have_the_names_of_the_results(models):
    model = with_nms(models["runtime"], "runtime")
    taken = {model.graph.node[0].output[0]: "scores", model.graph.node[1].output[0]: "count"}
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [taken.get(name, name) for name in names]
    onnx.checker.check_model(with_nms(model, "onnx"), full_check=True)


def test_a_graph_that_another_tool_rewrote_is_refused(models):
    model = with_nms(models["onnx"], "onnx")
    for node in model.graph.node:
        node.doc_string = ""
    with pytest.raises(EdgedetError, match="Another tool"):
        with_nms(model, "plugin")


def run_node(spec, kind, feed, outputs):
    """Run one of our nodes by itself. `outputs` maps names to types."""
    node = helper.make_node(kind, list(feed), list(outputs), domain=DOMAIN)
    model = graph_model(spec, [node], inputs={name: value.shape for name, value in feed.items()})
    for declared, value in zip(model.graph.input, feed.values(), strict=True):
        declared.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    del model.graph.output[:]
    model.graph.output.extend(helper.make_tensor_value_info(*o, None) for o in outputs.items())
    return open_session(lower(model, spec), replace(spec, nms="onnx"), 1).run(None, feed)


def test_proposals_stay_in_network_pixels_and_an_image_may_have_none():
    spec = head_spec(box_decode())
    decode = spec.two_stage.proposals
    logits, deltas = head_outputs(decode, 900)
    deltas[1, :, 0] = 1000  # Every box leaves the second image.
    feed = {"logits": logits, "deltas": deltas, "geometry": GEOMETRY}
    kinds = {"count": TensorProto.INT32, "rois": TensorProto.FLOAT}
    count, rois = run_node(spec, PROPOSALS, feed, kinds)
    expected = Postprocessor(decode)([logits[0], deltas[0]], (*GEOMETRY[0, :2], 1, 1))[0]
    assert count.tolist() == [ROIS, 0] and not rois[1].any()
    np.testing.assert_allclose(rois[0], expected, atol=1e-3)


@pytest.mark.parametrize("mode", ["runtime", "onnx"])
@pytest.mark.parametrize(("dtype", "ratio"), [(np.float32, 0), (np.float32, 2), (np.float16, 0)])
@pytest.mark.parametrize("one_level", [False, True])
def test_pooling_equals_torchvision(mode, dtype, ratio, one_level):
    torch = pytest.importorskip("torch")
    from edgedet.runtime.torch_pooling import pool_rois

    spec = head_spec(box_decode(), nms=mode)
    pooling = replace(spec.two_stage.pooling, sampling_ratio=ratio)
    spec = replace(spec, two_stage=replace(spec.two_stage, pooling=pooling))
    rng = np.random.default_rng(0)
    rois = random_rois(rng) * (0.1 if one_level else 1)
    rois[0, 0], rois[0, 1] = 0, np.nan
    if not one_level:
        rois[0, 2] = 8, 8, 48, 48  # Exactly on the border between two maps.
    shapes = [(2, 3, CANVAS[0] // stride, CANVAS[1] // stride) for stride in pooling.strides]
    maps = [rng.normal(size=shape).astype(dtype) for shape in shapes]
    feed = {"rois": rois, **{f"map{index}": value for index, value in enumerate(maps)}}
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    (pooled,) = run_node(spec, ROI_ALIGN, feed, {"pooled": kind})
    expected = pool_rois(pooling, torch.from_numpy(rois), list(map(torch.from_numpy, maps)))
    np.testing.assert_allclose(pooled, expected.numpy(), atol=1e-4 if dtype == np.float32 else 4e-3)
