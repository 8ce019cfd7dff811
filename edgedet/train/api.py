"""Training, from a config and a dataset's folder to checkpoints."""

from __future__ import annotations

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from edgedet.analysis.log_plot import plot_training
from edgedet.config.load import is_preset, load_settings, published_weights_url
from edgedet.config.model import ModelConfig
from edgedet.config.settings import Options, parse_options
from edgedet.config.training import TrainConfig
from edgedet.data.dataset import Dataset, Split
from edgedet.data.holdout import HOLDOUT
from edgedet.data.loader import BatchMaker, DataOrder, fit_workers, load_batches
from edgedet.data.read import load_dataset
from edgedet.data.summary import summary_table
from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.models.checkpoint import open_checkpoint
from edgedet.models.detector import Model
from edgedet.models.read_model import read_model
from edgedet.models.weights_file import Checkpoint, read_checkpoint
from edgedet.quantize.simulate import SimulatedModel
from edgedet.spec import Size
from edgedet.terminal import console
from edgedet.train.fit import describe_anchor_fit, most_boxes
from edgedet.train.heap import keep_freed_memory
from edgedet.train.initial import load_initial_weights
from edgedet.train.learner import Learner, half_type
from edgedet.train.loop import Trainer
from edgedet.train.processes import Processes, join_processes
from edgedet.train.qat import prepare_qat
from edgedet.train.read_training import read_training
from edgedet.train.run_settings import new_settings, resumed_settings, run_identity
from edgedet.train.schedule import Schedule
from edgedet.train.teacher import Lesson, make_lesson
from edgedet.train.work_dir import WorkDir


@dataclass(frozen=True)
class TrainResult:
    best: Path
    last: Path
    metrics: dict[str, float]  # Of `best`, on the validation split.
    qat: bool = False  # Whether it learned INT8 scales.


def train(
    cfg: PathLike,
    data: PathLike,
    work_dir: PathLike,
    *,
    resume: bool = False,
    init: PathLike | None = None,
    qat: bool = False,
    options: Options = (),
    seed: int | None = None,
    device: str = "auto",
) -> TrainResult:
    """Train a preset or an MMDetection config. Under torchrun, call it in every process.

    Args:
        cfg: A preset's name, or a config file.
        data: The folder of a COCO, VOC or YOLO dataset.
        work_dir: For the checkpoints, the log and the pictures.
        resume: Continue the run in `work_dir`, or start it if it never began.
        init: A detector's checkpoint to fine-tune, which may have other classes.
        qat: Fine-tune `init` with INT8 rounding simulated, and learn its scales.
        seed: Of the new weights, the data order and the augmentation. 0 by default.
        options: Changes to the config, as a mapping of dotted keys or as "key=value" words.
        device: "auto", "cpu", "cuda" or "cuda:N".
    """
    folder, options = WorkDir(work_dir), parse_options(options)
    if not 0 <= (seed or 0) < 2**63:
        raise EdgedetError(f"The seed must be 0 or more, and fit in 63 bits, not {seed}.")
    with join_processes(device) as processes, ExitStack() as stack:
        processes.from_first(lambda: folder.check(resume))
        settings, dataset = load_settings(cfg), load_dataset(data)
        processes.from_first(lambda: stack.enter_context(folder.locked(resume)))
        last = read_checkpoint(folder.last) if processes.from_first(folder.last.exists) else None
        start: Checkpoint | None
        if last is not None:
            start, init = last, folder.last
        else:
            init = init or options.get("load_from", settings.get("load_from"))
            start = open_checkpoint(cfg, init) if init or published_weights_url(cfg) else None
        holdout = HOLDOUT
        if start and (last or qat) and start.holdout and start.holdout != HOLDOUT:
            holdout = start.holdout  # Or it would be validated on images that it was trained on.
            dataset = load_dataset(data, holdout=holdout)

        identity = run_identity(cfg, settings, dataset, seed or 0, qat)
        if last is not None:
            settings, identity = resumed_settings(last, folder, cfg, options, identity, seed)
        else:
            settings = new_settings(cfg, settings, dataset, options, start, qat)

        config, order = _share_batch(read_training(settings), dataset.train, identity, processes)
        torch.manual_seed(identity["seed"])
        model = (SimulatedModel if identity["qat"] else Model)(read_model(settings, training=True))
        classes = ("object",) if model.config.proposals_only else dataset.classes
        note = load_initial_weights(model, classes, start, str(init or cfg))
        if isinstance(model, SimulatedModel):
            model.start_rounding(
                last.ranges if last else prepare_qat(model, classes, dataset.train, processes)
            )

        if processes.device.type == "cpu":
            stack.enter_context(keep_freed_memory())
        if processes.first:  # Before the teacher, which takes minutes.
            console.print(summary_table(dataset))
        lesson = processes.from_first(lambda: _lesson(config, model, dataset.train, processes))
        steps = config.loop.length * (order.steps_per_epoch if config.loop.by_epoch else 1)
        schedule = Schedule(config.schedulers, order.steps_per_epoch, steps)
        template = Checkpoint(
            weights={},
            classes=classes,
            preset=str(cfg) if is_preset(cfg) else None,
            settings=settings,
            best_threshold=last.best_threshold if last else None,
            trained_size=_trained_size(model.config, dataset.train),
            trained_image_size=_typical_size(dataset.train),
            dataset=str(Path(data).resolve()),
            holdout=holdout,
        )
        run = Trainer(
            learner=Learner(model, config, schedule, processes, lesson),
            schedule=schedule,
            loop=config.loop,
            val=dataset.val,
            folder=folder,
            processes=processes,
            template=template,
            identity=identity,
        )
        run.start(last)
        if processes.first:
            _print_plan(dataset, note, run, order)
        grids = lesson.grids if lesson else None
        maker = BatchMaker(dataset.train, order, config.loading, model.config, grids)
        shares = order.shares(range(run.step, steps), processes.rank, processes.count)
        pin = processes.device.type == "cuda"
        workers = _workers(config, processes, maker)
        run.train(load_batches(maker, shares, workers=workers, pin=pin))
        if processes.first:
            plot_training(folder.log, folder.curves)
        return TrainResult(folder.best, folder.last, run.best, qat=identity["qat"])


def _share_batch(
    config: TrainConfig, split: Split, identity: dict[str, Any], processes: Processes
) -> tuple[TrainConfig, DataOrder]:
    """Settle the whole batch's size. A resumed run keeps its own, on any number of processes."""
    loading = config.loading
    asked = loading.batch_size * processes.count if loading.per_process else loading.batch_size
    size = identity.setdefault("batch", asked)
    if size < processes.count:
        raise EdgedetError(
            f"{processes.count} processes cannot share a batch of {size}. Raise --batch-size."
        )
    if config.base_batch_size:  # The learning rate grows in proportion to the batch.
        optimizer = config.optim.optimizer
        optimizer = replace(optimizer, lr=optimizer.lr * size / config.base_batch_size)
        config = replace(config, optim=replace(config.optim, optimizer=optimizer))
    return config, DataOrder(split, loading, size, identity["seed"])


def _lesson(config: TrainConfig, model: Model, split: Split, processes: Processes) -> Lesson | None:
    if config.teacher is None:
        return None
    device = processes.device
    return make_lesson(config.teacher, split, model.config, device, half_type(config.optim, device))


def _trained_size(config: ModelConfig, split: Split) -> Size:
    """Return the input size, turned as a config's test pipeline turns it for most of the images."""
    height, width = config.input.size
    turns = config.input.keep_ratio and not config.input.fixed
    heights, widths = split.sizes.T
    mostly_tall = (heights > widths).mean() > 0.5
    return (width, height) if turns and mostly_tall else (height, width)


def _typical_size(split: Split) -> Size:
    """Return the height and width of the image whose area is the median."""
    height, width = sorted(split.sizes.tolist(), key=lambda size: size[0] * size[1])[
        len(split) // 2
    ]
    return height, width


def _workers(config: TrainConfig, processes: Processes, maker: BatchMaker) -> int:
    if processes.device.type == "cpu":
        return 0  # They would only take cores from the network.
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # The processes on this machine.
    wanted = min(config.loading.num_workers, (os.cpu_count() or 1) // neighbours)
    workers = fit_workers(wanted, maker.batch_bytes(processes.count), neighbours)
    if workers < wanted and processes.first:
        console.print(
            f"Loading with {workers} workers, not {wanted}, as shared memory is short. "
            "In Docker, --shm-size=1g gives more."
        )
    return workers


def _print_plan(dataset: Dataset, origin: str, run: Trainer, order: DataOrder) -> None:
    config, schedule = run.learner.model.config, run.schedule
    height, width = config.input.size
    console.print(describe_anchor_fit(config, dataset.train))
    rules = config.second.test if config.second else config.test
    limit, fullest = rules.to_spec().max_per_img, most_boxes(dataset.train)
    grouping = "across classes" if rules.nms.class_agnostic else "within each class"
    console.print(f"Up to {limit} boxes an image, with NMS {grouping}.")
    if fullest > limit:
        console.print(f"An image has {fullest} objects. Raise max_per_img in model.test_cfg.")
    console.print(
        f"Input {height}x{width}; {schedule.steps / schedule.steps_per_epoch:.4g} epochs of "
        f"{schedule.steps_per_epoch} steps of {order.batch_size} images, "
        f"on {run.processes.device.type}."
    )
    console.print(f"Resuming after step {run.step} of {schedule.steps}." if run.step else origin)
