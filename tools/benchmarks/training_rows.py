"""A training step of RetinaNet-R50, from JPEG files to the optimizer.

Both sides have torchvision's layers and the same weights, frozen stages and norms, images,
resizing, flips, batch size, workers and SGD. On a GPU both use FP16 mixed precision.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7
from torchvision.transforms.v2 import functional as transforms

from benchmarks.bench import TORCHVISION, Bench
from benchmarks.measure import Row
from benchmarks.seeded import CLASSES
from edgedet.data.loader import BatchMaker, DataOrder, load_batches
from edgedet.data.read import load_dataset
from edgedet.models.checkpoint import load_model
from edgedet.runtime.parity.check import probe_image
from edgedet.train.learner import Learner
from edgedet.train.processes import Processes
from edgedet.train.read_training import read_training
from edgedet.train.schedule import Schedule

_IMAGES, _HEIGHT, _WIDTH = 64, 480, 640  # With 7 boxes each on average, as in COCO.
_SGD = {"lr": 1e-6, "momentum": 0.9, "weight_decay": 1e-4}


def training_step(bench: Bench) -> Iterator[Row]:
    """One side runs after the other: in short turns, each would find its batches already loaded."""
    if bench.on_gpu:
        batch, workers = 8, min(os.cpu_count() or 1, 8)
        warm_up, timed = 3 * workers, 10 * bench.rounds
    else:
        batch, workers = 2, 0
        warm_up, timed = 1, bench.rounds
    folder = _write_dataset(bench.folder / "dataset")
    times_ms, losses = [], []
    for side in (_ours, _reference):
        steps = side(bench, folder, batch, workers, warm_up + timed)
        float(list(islice(steps, warm_up))[-1])  # Reading a loss waits for the GPU.
        start = perf_counter()
        losses.append(float(list(islice(steps, timed))[-1]))
        times_ms.append((perf_counter() - start) * 1000 / timed)
        del steps
    report = f"last losses {losses[0]:.2f} and {losses[1]:.2f}"
    yield Row(
        name=f"R50: a training step of {batch} images / torchvision's reference",
        ours_ms=times_ms[0],
        peer_ms=times_ms[1],
        target=(">=", 2) if bench.on_gpu else None,
        checked=report,
        problem=None if all(map(math.isfinite, losses)) else report,
    )


def _sides(bench: Bench) -> tuple[int, int]:
    return round(800 * bench.scale), round(1333 * bench.scale)


def _ours(bench: Bench, folder: Path, batch: int, workers: int, steps: int) -> Iterator[Tensor]:
    short, long = _sides(bench)
    loaded = load_model(
        *bench.source(TORCHVISION), {"model.backbone.norm_cfg.requires_grad": False}, training=True
    )
    pipeline = [
        {"type": "Resize", "scale": [long, short], "keep_ratio": True},
        {"type": "RandomFlip", "prob": 0.5},
    ]
    wrapper = {"type": "AmpOptimWrapper", "dtype": "float16"} if bench.on_gpu else {}
    config = read_training(
        {
            "optim_wrapper": {
                "type": "OptimWrapper",
                "optimizer": {"type": "SGD", **_SGD},
                **wrapper,
            },
            "train_cfg": {"type": "EpochBasedTrainLoop", "max_epochs": 1},
            "train_dataloader": {"batch_size": batch, "dataset": {"pipeline": pipeline}},
        }
    )
    split = load_dataset(folder).train
    order = DataOrder(split, config.loading, batch, 0)
    schedule = Schedule(config.schedulers, order.steps_per_epoch, steps)
    learner = Learner(loaded.model, config, schedule, Processes(bench.device))
    maker = BatchMaker(split, order, config.loading, loaded.config)
    batches = load_batches(
        maker, order.shares(range(steps), 0, 1), workers=workers, pin=bench.on_gpu
    )
    for step, examples in enumerate(batches):
        yield learner.step(examples, step)["loss"]


def _reference(
    bench: Bench, folder: Path, batch: int, workers: int, steps: int
) -> Iterator[Tensor]:
    backbone = resnet_fpn_backbone(
        backbone_name="resnet50",
        weights=None,
        returned_layers=[2, 3, 4],
        extra_blocks=LastLevelP6P7(256, 256),
    )
    model = RetinaNet(backbone, len(CLASSES), *_sides(bench))
    model.load_state_dict(bench.torchvision().state_dict())
    model.to(bench.device).train()
    optimizer = torch.optim.SGD([w for w in model.parameters() if w.requires_grad], **_SGD)  # type: ignore[arg-type]
    scaler = torch.amp.GradScaler(bench.device.type, enabled=bench.on_gpu)
    data = _Coco(folder)
    sampler = RandomSampler(data, num_samples=steps * batch)
    for pairs in DataLoader(
        data, batch, sampler=sampler, num_workers=workers, collate_fn=list, pin_memory=bench.on_gpu
    ):
        images = [image.to(bench.device, non_blocking=True) for image, _ in pairs]
        targets = [
            {k: v.to(bench.device, non_blocking=True) for k, v in t.items()} for _, t in pairs
        ]
        with torch.autocast(bench.device.type, enabled=bench.on_gpu):
            loss = torch.stack(list(model(images, targets).values())).sum()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss.detach()


class _Coco(Dataset):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._annotations: list[list[dict]] = [[] for _ in range(_IMAGES)]
        for annotation in json.loads((folder / "train.json").read_text())["annotations"]:
            self._annotations[annotation["image_id"]].append(annotation)

    def __len__(self) -> int:
        return _IMAGES

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        image = Image.open(self._folder / "train" / f"{index}.jpg").convert("RGB")
        boxes = torch.tensor([annotation["bbox"] for annotation in self._annotations[index]])
        if torch.rand(1) < 0.5:
            image, boxes[:, 0] = transforms.hflip(image), _WIDTH - boxes[:, 0] - boxes[:, 2]
        boxes[:, 2:] += boxes[:, :2]
        labels = torch.tensor(
            [annotation["category_id"] for annotation in self._annotations[index]]
        )
        return transforms.pil_to_tensor(image) / 255, {"boxes": boxes, "labels": labels}


def _write_dataset(folder: Path) -> Path:
    rng, frame = np.random.default_rng(0), np.array([_WIDTH, _HEIGHT])
    for split, count in (("train", _IMAGES), ("val", 1)):
        (folder / split).mkdir(parents=True, exist_ok=True)
        images, annotations = [], []
        for index in range(count):
            name = f"{index}.jpg"
            Image.fromarray(probe_image(_HEIGHT, _WIDTH, index)).save(folder / split / name)
            images.append({"id": index, "file_name": name, "height": _HEIGHT, "width": _WIDTH})
            for _ in range(rng.integers(1, 14)):
                size = frame * np.exp(rng.uniform(-3, -0.3, 2))
                box = [*(rng.random(2) * (frame - size)).tolist(), *size.tolist()]
                label = int(rng.integers(len(CLASSES)))
                annotations.append({"image_id": index, "category_id": label, "bbox": box})
        data = {
            "images": images,
            "annotations": [
                {"id": number, **annotation} for number, annotation in enumerate(annotations, 1)
            ],
            "categories": [{"id": index, "name": name} for index, name in enumerate(CLASSES)],
        }
        (folder / f"{split}.json").write_text(json.dumps(data))
    return folder
