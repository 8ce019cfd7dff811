"""The parts in docs/extending.md work as that page says."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support.models import TINY
from support.training import log_rows, quick_train

from edgedet import Detector
from edgedet.config.load import load_settings
from edgedet.config.settings import with_options
from edgedet.data.augment import Example
from edgedet.data.loader import collate
from edgedet.errors import EdgedetError
from edgedet.export.api import export_model
from edgedet.formats.model_file import read_spec
from edgedet.models.assigners import ASSIGNERS
from edgedet.models.checkpoint import load_model
from edgedet.models.detector import Model
from edgedet.models.fuse import fuse_batch_norms
from edgedet.models.heads import HEADS
from edgedet.models.losses import BOX_LOSSES
from edgedet.models.necks import NECKS
from edgedet.models.read_model import read_model

NO_ANCHORS = {
    "model.bbox_head.type": "DistanceHead",
    "model.bbox_head.strides": [8, 16, 32, 64],
    "model.bbox_head.anchor_generator": None,
    "model.bbox_head.bbox_coder": None,
    "model.bbox_head.norm_cfg": None,
}


@pytest.fixture(autouse=True)
def manual(monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page.split("## Adding a preset")[0], re.S):
        exec(code, names)
    for table, name in [
        (HEADS, "SingleTowerHead"),
        (HEADS, "DistanceHead"),
        (ASSIGNERS, "DeepestAssigner"),
        (BOX_LOSSES, "squared_loss"),
        (NECKS, "LateralNeck"),
    ]:
        monkeypatch.setitem(table, name, names[name])
    return names


def build(options):
    settings = with_options(load_settings("retinanet-nano"), {**TINY, **NO_ANCHORS, **options})
    return Model(read_model(settings, training=True))


def test_a_head_with_anchors_trains_and_exports(scenes, tmp_path):
    options = {"model.bbox_head.type": "SingleTowerHead", "model.bbox_head.norm_cfg": None}
    best = quick_train(scenes, tmp_path, options=options).best
    result = export_model("retinanet-nano", best, tmp_path / "m.onnx", precision="fp16")
    assert Detector(result.path).classes == ("circle", "square", "triangle")


def test_a_head_with_no_anchors_trains_and_exports(scenes, tmp_path):
    options = {**NO_ANCHORS, "model.test_cfg.score_thr": 0}
    best = quick_train(scenes, tmp_path, options=options).best
    assert all(row["loss_bbox"] > 0 for row in log_rows(tmp_path) if "loss_bbox" in row)
    assert load_model(best).model.head.distances.bias.abs().min() > 0  # It began at 0.
    # An export compares its own boxes with PyTorch's, and fails if they differ.
    path = export_model("retinanet-nano", best, tmp_path / "m.onnx", precision="fp16").path
    decode = read_spec(path).decode
    assert (decode.boxes, decode.levels, decode.rows) == ("finished", (), (192, 48, 12, 4))
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    exp = next(node for node in graph.node if node.op_type == "Exp")
    assert types[exp.output[0]] == onnx.TensorProto.FLOAT
    assert len(Detector(path, score_thr=0)(np.zeros((96, 128, 3), np.uint8))) > 0


def test_a_point_head_decodes_distances_from_each_cells_middle():
    head = build({}).head
    torch.nn.init.zeros_(head.distances.weight)
    head.distances.bias.data = torch.tensor([1.0, 2, 3, 4]).log()
    _, boxes = head([torch.zeros(1, 64, 2, 3)] * 4)
    # Row 1, column 2 of the second level is at x = 40, y = 24.
    torch.testing.assert_close(boxes[0, 11], torch.tensor([40.0 - 16, 24 - 32, 40 + 48, 24 + 64]))


def test_an_assigner_a_loss_and_a_neck_train_and_fuse(manual):
    model = build(
        {
            "model.train_cfg.assigner": {"type": "DeepestAssigner"},
            "model.bbox_head.loss_bbox": {"type": "squared_loss"},
            "model.neck": {"type": "LateralNeck", "out_channels": 8},
            "model.bbox_head.strides": [8, 16, 32],
        }
    )
    pixels, box = np.zeros((64, 64, 3), np.uint8), np.float32([[8, 8, 40, 48]])
    example = Example(pixels, box, np.int64([0]), np.array([False]))
    images, targets = torch.randn(1, 3, 64, 64), collate([example], model.config, (0,))[1]
    assert model.loss(images, targets)["loss_bbox"] > 2  # More than an IoU loss can be.
    before = model.eval()(images)
    fuse_batch_norms(model)
    assert not any(isinstance(block, manual["ResidualConv"]) for block in model.modules())
    torch.testing.assert_close(model(images), before, atol=1e-4, rtol=1e-4)


def test_an_assigner_that_needs_anchors_is_refused_without_them():
    with pytest.raises(EdgedetError, match="ATSSAssigner needs anchors"):
        build({"model.train_cfg.assigner": {"type": "ATSSAssigner", "topk": 9}})
