"""What the rows share: the device, the frames, and models that are made once."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from benchmarks.measure import in_turn
from benchmarks.peers import torchvision_model, torchvision_pipeline
from benchmarks.seeded import CLASSES, model_settings, seed_weights
from edgedet import Detector
from edgedet.engine.builder import build_plan, load_builder
from edgedet.export.api import export_model
from edgedet.models.detector import Model
from edgedet.models.read_model import read_model
from edgedet.models.weights_file import Checkpoint, write_checkpoint
from edgedet.quantize.options import Int8Options
from edgedet.runtime.parity.check import probe_image
from edgedet.spec import Precision, Size

TORCHVISION = "torchvision"  # The model whose weights are those of torchvision's RetinaNet-R50.
FRAME_SIZE = (1080, 1920)
_WIDTHS = {"nano": 512, "small": 640}  # Of the input. The latter is that of YOLO26n.
_STRIDE = 32  # Inputs are padded to a multiple of this.
_TURN_S = 0.2  # How long one contestant runs before the next one's turn.


class Bench:
    """Files are kept in `folder`, and one that is there is used again.

    Args:
        backend: "plan", "torchscript" or "onnx".
        scale: Shrinks the models' inputs, for a trial run.
        yolo, video: For the rows against Ultralytics, in place of seeded weights and a made clip.
        trained: A checkpoint or another tool's ONNX file, whose INT8 boxes on `video` are checked.
        names: Its classes, as `export_model` takes them.
    """

    def __init__(
        self,
        folder: Path,
        *,
        device: str,
        backend: str,
        threads: int,
        rounds: int,
        scale: float,
        yolo: Path | None = None,
        video: Path | None = None,
        trained: Path | None = None,
        names: str | None = None,
    ) -> None:
        self.yolo, self.video, self.trained, self.names = yolo, video, trained, names
        self.folder = folder / f"{device}-{scale:g}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.device, self.backend, self.on_gpu = torch.device(device), backend, device == "cuda"
        self.threads, self.rounds, self.scale = threads, rounds, scale
        self.precision: Precision = "fp16" if self.on_gpu else "fp32"
        # A pan over one scene: seeded weights give a realistic number of candidates only on theirs.
        self.frames = [np.roll(probe_image(*FRAME_SIZE), 20 * step, 1) for step in range(3)]

    def time(
        self, *contestants: Callable[[Any], object], inputs: Sequence[Any] = ()
    ) -> list[float]:
        """Return each contestant's median milliseconds on `inputs`, by default the frames."""
        return in_turn(contestants, inputs or self.frames, self.rounds, _TURN_S * self.scale)

    def size(self, name: str) -> Size:
        """Return an input size that a 16:9 frame fills."""
        width = round(_WIDTHS.get(name, 1333) * self.scale)
        height = math.ceil(width * 9 / 16 / _STRIDE) * _STRIDE
        return height, width

    @cached_property
    def images(self) -> Path:
        """A folder with the frames."""
        (folder := self.folder / "images").mkdir(exist_ok=True)
        for index, frame in enumerate(self.frames):
            Image.fromarray(frame[..., ::-1]).save(folder / f"{index}.jpg", quality=95)
        return folder

    def torchvision(self, kind: str = "retinanet") -> nn.Module:
        """Return torchvision's seeded "retinanet" or "fasterrcnn", on the CPU."""
        model, file = torchvision_model(kind, self.size(kind)[1]), self.folder / f"{kind}.pth"
        if file.exists():
            model.load_state_dict(torch.load(file, weights_only=True))
        else:
            seed_weights(model, lambda: torchvision_pipeline(model)(self.frames[0]), background=0)
            torch.save(model.state_dict(), file)
        return model

    def source(self, name: str) -> tuple[str, Path]:
        """Return a model's CFG and CKPT."""
        if name == TORCHVISION:
            if not (checkpoint := self.folder / "retinanet.pth").exists():
                self.torchvision()
            return "retinanet-r50-coco", checkpoint
        config, checkpoint = self.folder / f"{name}.json", self.folder / f"{name}.pth"
        if not checkpoint.exists():
            settings = model_settings(name)
            config.write_text(json.dumps(settings))
            model = Model(read_model(settings))
            preprocess = model.config.preprocess(self.size(name))
            seed_weights(model, lambda: model.detect(self.frames[0], CLASSES, preprocess))
            write_checkpoint(checkpoint, Checkpoint(weights=model.state_dict(), classes=CLASSES))
        return str(config), checkpoint

    def export(self, name: str, suffix: str, precision: Precision, *, plain: bool = False) -> Path:
        """Return an "onnx" or "torchscript" file. A `plain` one has no graph rewrites."""
        tag = "-plain" if plain else ""
        file = self.folder / f"{name}-{precision}{tag}.{suffix}"
        if not file.exists():
            # Seeded weights have no accuracy to protect, so every layer is quantized.
            int8 = Int8Options(calib=self.images, max_drop=100) if precision == "int8" else None
            size, source = self.size(name), self.source(name)
            export_model(
                *source, file, precision=precision, size=size, int8=int8, rewrite=not plain
            )
        return file

    def file(self, name: str, *, plain: bool = False, bare: bool = False) -> Path:
        """Return a model for the back end.

        Args:
            plain: With no graph rewrites. It is also bare.
            bare: With NMS after the network, even where the default puts it inside.
        """
        rtx = self.backend == "plan" and load_builder().is_rtx
        if self.backend == "torchscript" or (rtx and "rcnn" in name):
            return self.export(name, "torchscript", self.precision, plain=plain)
        exported = self.export(name, "onnx", self.precision, plain=plain)
        if self.backend == "onnx":
            return exported
        bare = bare or plain or rtx
        tag = ".bare" if bare else ""
        plan = exported.with_suffix(f".{load_builder().package}{tag}.plan")
        if not plan.exists():
            build_plan(exported, plan, nms="runtime" if bare else None)
        return plan

    def open(self, file: Path, onnx_backend: str = "onnxruntime") -> Detector:
        device = "cuda" if self.on_gpu else "cpu"
        return Detector(file, device=device, threads=self.threads, backend=onnx_backend)
