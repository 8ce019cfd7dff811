"""The plugins' `enqueue`, called as TensorRT calls it, with any of NVIDIA's bindings."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
from support.gpu import GpuArray, assert_same_boxes, result_arrays
from support.heads import (
    GEOMETRY,
    ROIS,
    box_decode,
    dense_decode,
    head_outputs,
    head_spec,
    random_rois,
)

from edgedet.cuda.driver import call
from edgedet.engine import plugins, trt
from edgedet.runtime.postprocess import Postprocessor
from edgedet.spec import Decode, Selection

pytestmark = pytest.mark.gpu


@cache
def library():
    if trt.CLASSIC in trt.installed_packages():
        return trt.load_tensorrt(trt.CLASSIC)
    if not find_spec("tensorrt_lean_bindings"):
        pytest.skip("needs TensorRT or its lean bindings")
    api = import_module("tensorrt_lean_bindings")
    api.TensorFormat = SimpleNamespace(LINEAR=0, HWC8=2)  # They leave it out, with the builder.
    return trt.TensorRT(trt.CLASSIC, api)


def run_plugin(gpu, name, spec, arrays, outputs, owner_spec=None, hwc8=False):
    """Replay the plugin's work from a CUDA graph, and return its outputs."""
    api, creator = library().api, plugins.register_plugins(library())[name]
    text = np.frombuffer(spec.to_json().encode(), np.int8)
    field = api.PluginField("spec", text, api.PluginFieldType.CHAR)
    plugin = creator.create_plugin(
        name, api.PluginFieldCollection([field]), api.TensorRTPhase.RUNTIME
    )
    if owner_spec:
        with plugins.plugins_owned_by(gpu, owner_spec):
            plugin = plugin.attach_to_context(None)
    inputs, described, stream = [], [], gpu.stream()
    for array in arrays:
        last = hwc8 and array.ndim == 4
        inputs.append(GpuArray(gpu, array.transpose(0, 2, 3, 1) if last else array))
        kind = api.float16 if array.itemsize == 2 else api.float32
        layout = api.TensorFormat.HWC8 if last else api.TensorFormat.LINEAR
        described.append(SimpleNamespace(dims=api.Dims(array.shape), type=kind, format=layout))
    addresses = [[array.address for array in side] for side in (inputs, outputs)]
    plugin.on_shape_change(described, [])
    graph = gpu.capture(lambda captured: plugin.enqueue(described, [], *addresses, 0, captured))
    call("cuGraphLaunch", graph.handle, int(stream))
    return [array.get(stream) for array in outputs]


@pytest.mark.parametrize("raised", [False, True])
@pytest.mark.parametrize("decode", [dense_decode(centerness=True), box_decode()])
def test_nms(gpu, decode, raised):
    spec, heads = head_spec(decode), head_outputs(decode, 150)
    heads[0] = heads[0].astype(np.float16)
    if raised:
        decode = replace(decode, selection=replace(decode.selection, score_thr=0.8))
    owner_spec, outputs = raised and head_spec(decode), result_arrays(gpu, 2, 100)
    counts, *rows = run_plugin(gpu, "EdgedetNMS", spec, [*heads, GEOMETRY], outputs, owner_spec)
    for slot, count in enumerate(counts):
        expected = Postprocessor(decode)([head[slot] for head in heads], GEOMETRY[slot])
        assert count > 0
        assert_same_boxes([part[slot, :count] for part in rows], expected)


@pytest.mark.parametrize("use_nms", [True, False])
def test_nms_takes_finished_boxes_and_centred_padding(gpu, use_nms):
    selection = Selection(score_thr=0.5, use_nms=use_nms)
    decode = Decode(
        num_classes=5, boxes="finished", scores="probabilities", rows=(ROIS,), selection=selection
    )
    spec = head_spec(dense_decode())
    spec = replace(spec, decode=decode, preprocess=replace(spec.preprocess, padding="centred"))
    scores, _, corners = head_outputs(box_decode(), 150)
    geometry = np.hstack([GEOMETRY, np.float32([[5, 0], [0, 46]])])
    outputs = result_arrays(gpu, 2, 100)
    counts, *rows = run_plugin(gpu, "EdgedetNMS", spec, [scores, corners, geometry], outputs)
    for slot, count in enumerate(counts):
        expected = Postprocessor(decode)([scores[slot], corners[slot]], geometry[slot])
        assert count > 0
        assert_same_boxes([part[slot, :count] for part in rows], expected)


@pytest.mark.parametrize("blank", [False, True])
def test_proposals(gpu, blank):
    spec = head_spec(box_decode())
    heads = head_outputs(spec.two_stage.proposals)
    heads[0][0] = -np.inf if blank else heads[0][0]
    outputs = result_arrays(gpu, 2, ROIS)[:2]
    counts, rois = run_plugin(gpu, "EdgedetProposals", spec, [*heads, GEOMETRY], outputs)
    assert counts.tolist() == [0 if blank else ROIS, ROIS]
    for slot, count in enumerate(counts):
        geometry = (*GEOMETRY[slot, :2], 1, 1)
        expected = Postprocessor(spec.two_stage.proposals)([h[slot] for h in heads], geometry)[0]
        np.testing.assert_allclose(rois[slot, :count], expected, atol=2e-3)


@pytest.mark.parametrize("hwc8", [False, True])
def test_roi_align_reads_each_box_from_its_image_and_level(gpu, hwc8):
    spec, rois = head_spec(box_decode()), random_rois(np.random.default_rng(0))
    values = np.arange(48, dtype=np.float16).reshape(3, 2, 8, 1, 1)  # Level, image, channel.
    maps = [np.tile(values[level], (80 >> level, 72 >> level)) for level in range(3)]
    pooled = GpuArray(gpu, np.zeros((2 * ROIS, 8, 7, 7), np.float16))
    (pooled,) = run_plugin(gpu, "EdgedetRoiAlign", spec, [rois, *maps], [pooled], hwc8=hwc8)
    sides = np.sqrt((rois[..., 2:] - rois[..., :2]).prod(axis=2))
    levels = np.floor(np.log2(sides / 20)).clip(0, 2).astype(int)
    expected = values[levels, np.arange(2)[:, None]].reshape(-1, 8, 1, 1)
    np.testing.assert_allclose(pooled, np.broadcast_to(expected, pooled.shape), atol=0.02)
