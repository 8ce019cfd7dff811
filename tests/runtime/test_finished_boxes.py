"""The CPU back ends on a model that has no anchors: its graph ends in finished boxes."""

from contextlib import closing

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.toy import graph_model

from edgedet.runtime.onnx_runtime import OnnxBackend
from edgedet.spec import Decode, ModelSpec, Preprocess, Selection

# The canvas is 8 x 8, and an 8 x 16 image fills rows 2 to 6 of it. The first two boxes overlap.
CORNERS = np.float32([[[1, 3, 5, 5], [1, 3, 5, 5.5], [0, 0, 1, 1]]])
SCORES = np.float32([[[0.9], [0.8], [0.01]]])


def open_onnx(path, spec):
    nodes = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
        for name, value in zip(spec.decode.tensors, (SCORES, CORNERS), strict=True)
    ]
    onnx.save(graph_model(spec, nodes), path, format="protobuf")
    return OnnxBackend(path, spec)


def open_torchscript(path, spec):
    torch = pytest.importorskip("torch")
    from edgedet.runtime.torchscript import TorchScriptBackend

    class Network(torch.nn.Module):
        def forward(self, images):
            return torch.from_numpy(SCORES), torch.from_numpy(CORNERS)

    torch.jit.trace(Network(), torch.zeros(1, 3, 8, 8)).save(path)
    return TorchScriptBackend(path, spec)


@pytest.mark.filterwarnings("ignore:.*(torch.jit|torch.from_numpy)")
@pytest.mark.parametrize("open_backend", [open_onnx, open_torchscript])
@pytest.mark.parametrize(("use_nms", "kept"), [(True, 1), (False, 2)])
def test_boxes_come_back_in_source_pixels(tmp_path, open_backend, use_nms, kept):
    spec = ModelSpec(
        classes=("a",),
        family="constant",
        preprocess=Preprocess(size=(8, 8), canvas=(8, 8), padding="centred"),
        decode=Decode(
            num_classes=1,
            boxes="finished",
            scores="probabilities",
            rows=(3,),
            selection=Selection(use_nms=use_nms),
        ),
    )
    with closing(open_backend(tmp_path / "model", spec)) as backend:
        (found,), outputs = backend.detect_with_outputs([np.zeros((8, 16, 3), np.uint8)])
    assert found.boxes.tolist() == [[2, 2, 10, 6], [2, 2, 10, 7]][:kept]
    np.testing.assert_array_equal(found.scores, SCORES[0, :kept, 0])
    np.testing.assert_array_equal(outputs[1], CORNERS)
