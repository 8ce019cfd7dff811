"""What a competent user writes without edgedet. Only the spec's numbers come from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.ops import batched_nms

from benchmarks.measure import Pipeline
from benchmarks.seeded import CLASSES
from edgedet import Detections
from edgedet.boxes import grid_anchors
from edgedet.engine.builder import load_builder
from edgedet.formats.model_file import output_shapes, read_spec
from edgedet.spec import ModelSpec

Network = Callable[[Tensor], Sequence[Tensor]]  # From normalised images to logits and deltas.


def torchvision_model(kind: str, long_side: int) -> nn.Module:
    """Return an untrained R50 "retinanet" or "fasterrcnn" that resizes to `long_side` pixels."""
    build = getattr(detection, f"{kind}_resnet50_fpn")
    classes = len(CLASSES)
    if kind == "fasterrcnn":
        classes += 1  # It counts the background.
    sizes = {"min_size": long_side * 800 // 1333, "max_size": long_side}
    return build(weights=None, weights_backbone=None, num_classes=classes, **sizes).eval()


def torchvision_pipeline(model: nn.Module, device: str | torch.device = "cpu") -> Pipeline:
    """Run a model eagerly. On a GPU it becomes FP16 and channels-last, with float32 boxes."""
    on_gpu = torch.device(device).type == "cuda"
    if on_gpu:
        model.to(device, torch.float16, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for name, layer in model.named_modules():
            if name in ("head", "rpn.head", "roi_heads.box_predictor"):
                layer.register_forward_hook(lambda _, __, output: _as_float(output))

    def run(frame: np.ndarray) -> Detections:
        with torch.no_grad(), torch.autocast(torch.device(device).type, enabled=on_gpu):
            image = torch.from_numpy(frame).to(device).permute(2, 0, 1).flip(0) / 255
            found = model([image])[0]
        return _downloaded(found["boxes"], found["scores"], found["labels"])

    return run


def _as_float(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_float(item) for key, item in value.items()}
    return value.float() if isinstance(value, Tensor) else type(value)(map(_as_float, value))


def _downloaded(boxes: Tensor, scores: Tensor, labels: Tensor) -> Detections:
    arrays = (boxes.cpu().numpy(), scores.cpu().numpy(), labels.int().cpu().numpy())
    return Detections(*arrays, (*CLASSES, "one more, as torchvision's labels may start at 1"))


class BareRetinaNet(nn.Module):
    """torchvision's RetinaNet without its resizing and its NMS."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.backbone, self.head = model.backbone, model.head

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.head(list(self.backbone(images).values()))
        return outputs["cls_logits"], outputs["bbox_regression"]


def onnx_network(file: Path, threads: int) -> Network:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Or its idle workers would take the cores from whoever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(str(file), options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda images: list(map(torch.from_numpy, session.run(None, {name: images.numpy()})))


def torchscript_network(file: Path, device: torch.device) -> Network:
    module = torch.jit.load(str(file), device).eval()
    return torch.no_grad()(module)


class PlanNetwork:
    """Runs a plan on PyTorch's tensors, with its outputs allocated once."""

    def __init__(self, file: Path) -> None:
        library, spec = load_builder(), read_spec(file)
        self._stream = torch.cuda.Stream()  # TensorRT adds waits on the default stream.
        self._runtime = library.api.Runtime(library.logger)
        self._engine = self._runtime.deserialize_cuda_engine(file.read_bytes())
        self._context = self._engine.create_execution_context()
        self._outputs = []
        for name, shape in output_shapes(spec).items():
            half = self._engine.get_tensor_dtype(name) == library.api.float16
            output = torch.empty(
                shape, dtype=torch.float16 if half else torch.float32, device="cuda"
            )
            self._context.set_tensor_address(name, output.data_ptr())
            self._outputs.append(output)

    def __call__(self, images: Tensor) -> Sequence[Tensor]:
        self._context.set_tensor_address("images", images.data_ptr())
        self._stream.wait_stream(torch.cuda.current_stream())
        if not self._context.execute_async_v3(self._stream.cuda_stream):
            raise RuntimeError("TensorRT could not run the plan")
        torch.cuda.current_stream().wait_stream(self._stream)
        return self._outputs


def load_network(file: Path, device: torch.device, threads: int) -> Network:
    if file.suffix == ".plan":
        return PlanNetwork(file)
    return (
        onnx_network(file, threads) if file.suffix == ".onnx" else torchscript_network(file, device)
    )


class StockPipeline:
    """OpenCV resizing and NumPy normalising, a float upload, the network, topk and batched_nms."""

    def __init__(self, spec: ModelSpec, network: Network, device: torch.device) -> None:
        self._spec, self._network, self._device = spec, network, device
        self._mean, self._std = (
            np.array(values, np.float32)[:, None, None]
            for values in (spec.preprocess.mean, spec.preprocess.std)
        )
        self._input = np.zeros((1, 3, *spec.preprocess.canvas), np.float32)
        self.decode = StockDecoder(spec, device)

    def __call__(self, frame: np.ndarray) -> Detections:
        geometry = self._spec.preprocess.geometry(*frame.shape[:2])
        return self.decode(self._network(self.prepare(frame)), geometry)

    def prepare(self, frame: np.ndarray) -> Tensor:
        height, width = self._spec.preprocess.resized(*frame.shape[:2])
        planes = cv2.resize(frame, (width, height)).transpose(2, 0, 1)[::-1]
        target = self._input[0, :, :height, :width]  # The frames have one size: padding stays 0.
        np.subtract(planes, self._mean, out=target)
        target /= self._std
        return torch.from_numpy(self._input).to(self._device)


class StockDecoder:
    """Takes each level's best logits, and decodes only those."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._decode = decode = spec.decode
        self._anchors = torch.from_numpy(grid_anchors(decode.levels)).to(device)
        assert decode.coder  # The benchmark's models all have anchors.
        self._stds = torch.tensor(decode.coder.stds, device=device)
        self._max_log_scale = decode.coder.max_log_scale
        self._sizes = [level.count * decode.num_classes for level in decode.levels]

    def __call__(self, outputs: Sequence[Tensor], geometry: Sequence[float]) -> Detections:
        rules, classes = self._decode.selection, self._decode.num_classes
        logits, indices, start = [], [], 0
        for level in outputs[0].reshape(-1).split(self._sizes):
            best = level.topk(min(rules.nms_pre or len(level), len(level)), sorted=False)
            logits.append(best.values)
            indices.append(best.indices + start)
            start += len(level)
        scores = torch.cat(logits).float().sigmoid()
        passed = (scores > rules.score_thr).nonzero()[:, 0]
        scores, index = scores[passed], torch.cat(indices)[passed]
        rows, labels = index // classes, index % classes

        anchors, deltas = self._anchors[rows], outputs[1][0, rows].float() * self._stds
        size = anchors[:, 2:] - anchors[:, :2]
        centre = anchors[:, :2] + size * (deltas[:, :2] + 0.5)
        half = size * deltas[:, 2:].clamp(max=self._max_log_scale).exp() / 2
        boxes = torch.cat([centre - half, centre + half], 1)
        height, width, scale_y, scale_x = geometry
        boxes[:, 0::2].clamp_(0, width).div_(scale_x)
        boxes[:, 1::2].clamp_(0, height).div_(scale_y)
        if rules.min_size is not None:
            sized = (boxes[:, 2:] - boxes[:, :2] > rules.min_size).all(1).nonzero()[:, 0]
            boxes, scores, labels = boxes[sized], scores[sized], labels[sized]
        kept = batched_nms(boxes, scores, labels, rules.iou_thr)[: rules.max_per_img]
        return _downloaded(boxes[kept], scores[kept], labels[kept])
