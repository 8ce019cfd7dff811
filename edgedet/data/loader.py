"""Training batches. What a step holds depends only on the seed and the step's number.

So a resumed run, and a run on any number of processes or workers, sees the same data.
"""

from __future__ import annotations

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from edgedet.config.model import ModelConfig
from edgedet.config.pipeline import ScaleCrop
from edgedet.config.training import Loading
from edgedet.data.augment import Augmenter, Example
from edgedet.data.dataset import Split
from edgedet.data.patches import PatchGrid, take_patches, with_patches
from edgedet.errors import EdgedetError
from edgedet.models.batch import Targets

_CACHE_BYTES = 2**30  # A dataset whose decoded images fit in this is decoded once.
_CACHE_SCALE = 0.75  # An image that is never shown larger than this is shrunk once, when read.
_REDRAWS = 100  # The images to try in place of one that augmentation leaves with no box.
_SHARED_MEMORY = Path("/dev/shm")  # On Linux, workers hand their batches over in it.
_SHARED_MEMORY_SHARE = 0.8  # NCCL needs some too.
_PREFETCH = 2  # The batches that a DataLoader's worker keeps ready.


@dataclass(frozen=True)
class Share:
    """One process's part of a step."""

    images: list[tuple[int, int]]  # Each one's index and seed.
    remaining: float  # The share of the run that is still to come.
    epoch: int  # From 0.


@dataclass(frozen=True)
class Batch:
    """Images padded to one size, with their boxes and the files that they were made from."""

    pixels: Tensor  # (B, H, W, 3) uint8, in the network's channel order.
    targets: Targets
    files: tuple[str, ...]
    patches: Tensor | None = None  # (B, P, 3), from `take_patches`, if there is a teacher.

    def pin_memory(self) -> Batch:
        patches = None if self.patches is None else self.patches.pin_memory()
        return Batch(self.pixels.pin_memory(), self.targets.pin_memory(), self.files, patches)


class Normaliser:
    """Makes the network's input from a batch on its device, as uint8 is four times less to copy."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        settings = config.preprocessor
        self._mean, self._std = (
            torch.tensor(x, device=device) for x in (settings.mean, settings.std)
        )
        self._pad, self._device = settings.pad_value, device

    def __call__(self, batch: Batch) -> tuple[Tensor, Targets]:
        pixels = batch.pixels.to(self._device, non_blocking=True)
        targets = batch.targets.to(self._device)
        images = (pixels - self._mean).div_(self._std)
        for image, (height, width) in zip(images, batch.targets.sizes.int().tolist(), strict=True):
            image[height:] = image[:, width:] = self._pad
        return images.permute(0, 3, 1, 2), targets


class DataOrder:
    """Which images each step of the run holds."""

    def __init__(self, split: Split, loading: Loading, batch_size: int, seed: int) -> None:
        self.batch_size, self._seed = batch_size, seed
        owner = split.box_images[~split.ignore]
        usable = split.sizes.min(1) >= loading.filter_cfg.min_size
        if loading.filter_cfg.filter_empty_gt:
            usable &= np.bincount(owner, minlength=len(split)) > 0
        if not usable.any():
            raise EdgedetError("The config's filter_cfg leaves no training images. Check min_size.")
        rarity = _rarity(owner, split.labels[~split.ignore], len(split))
        weights = rarity**loading.balance * usable
        self._cumulative = np.cumsum(weights / weights.sum())
        self._repeat = loading.repeat
        groups = [usable]  # A batch is drawn from one group.
        if loading.group_by_shape:
            wide = split.sizes[:, 1] >= split.sizes[:, 0]
            groups = [usable & wide, usable & ~wide]
        self._groups = [(np.flatnonzero(group), weights[group]) for group in groups if group.any()]
        self.steps_per_epoch = sum(self._steps(members) for members, _ in self._groups)

    def _steps(self, members: np.ndarray) -> int:
        return math.ceil(len(members) * self._repeat / self.batch_size)

    def draw(self, rng: np.random.Generator) -> int:
        """Return the index of a random image, by the same weights as an epoch's."""
        return int(self._cumulative.searchsorted(rng.random() * self._cumulative[-1], "right"))

    def shares(self, steps: range, rank: int, processes: int) -> Iterator[Share]:
        """Yield one process's part of each step.

        Args:
            steps: From the first step to make, counted from 0, to the run's end.
            rank: The process's number, from 0, among `processes`.
        """
        epoch, indices, seeds = -1, np.empty(0), np.empty(0)
        for step in steps:
            if step // self.steps_per_epoch != epoch:
                epoch = step // self.steps_per_epoch
                indices, seeds = self._epoch(epoch)
            row = step % self.steps_per_epoch
            images = list(zip(indices[row].tolist(), seeds[row].tolist(), strict=True))
            yield Share(images[rank::processes], 1 - step / steps.stop, epoch)

    def _epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        rng, batches = np.random.default_rng([self._seed, epoch]), []
        for members, weights in self._groups:
            # Evenly spaced draws: each image comes as near to its share of the slots as can be.
            slots, order = self._steps(members) * self.batch_size, rng.permutation(len(members))
            edges = np.cumsum(weights[order])
            positions = (np.arange(slots) + rng.random()) * edges[-1] / slots
            drawn = edges[:-1].searchsorted(positions)
            batches.append(rng.permutation(members[order[drawn]]).reshape(-1, self.batch_size))
        indices = rng.permutation(np.concatenate(batches))
        return indices, rng.integers(2**62, size=indices.shape)


def _rarity(owner: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """How many times fewer images show each image's rarest class than the commonest class."""
    rarity = np.ones(count)
    if len(labels):
        classes, images = np.divmod(np.unique(labels * count + owner), count)  # Each pair once.
        showing = np.bincount(classes)
        np.maximum.at(rarity, images, showing.max() / showing[classes])
    return rarity


class BatchMaker(torch.utils.data.Dataset):
    """Reads, augments and pads the images of a `Share`.

    Args:
        grids: The patches that a teacher has seen, by the image's index.
    """

    def __init__(
        self,
        split: Split,
        order: DataOrder,
        loading: Loading,
        config: ModelConfig,
        grids: Mapping[int, PatchGrid] | None = None,
    ) -> None:
        self._split, self._order, self._config = split, order, config
        self._grids = grids or {}
        self._preprocess = config.preprocess()
        self._loading = loading
        first = loading.pipeline[0] if loading.pipeline else None
        self._largest_zoom = math.inf
        if isinstance(first, ScaleCrop) and not loading.later_pipelines:
            self._largest_zoom = first.scale_range[1]
        self._cache: dict[int, Example] = {}
        self._cached_bytes = 0
        self._files: list[str] = []

    def __getitem__(self, share: Share) -> Batch | EdgedetError:
        self._files = []
        try:
            examples = [self._augmented(*image, share) for image in share.images]
        except EdgedetError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.
        seeds, patches = tuple(seed for _, seed in share.images), None
        if self._grids:
            parts = list(map(take_patches, examples, seeds))
            examples = [example for example, _ in parts]
            patches = torch.from_numpy(np.stack([taken for _, taken in parts]))
        pixels, targets = collate(examples, self._config, seeds)
        return Batch(pixels, targets, tuple(dict.fromkeys(self._files)), patches)

    def batch_bytes(self, processes: int) -> int:
        """Estimate the size of the pixels in one process's part of a step."""
        share = next(self._order.shares(range(1), 0, processes))
        batch = self[replace(share, remaining=1e-9)]  # Crops are largest at the run's end.
        if isinstance(batch, EdgedetError):
            raise batch
        if self._config.input.fixed:
            return batch.pixels.nbytes
        # Such a config's batches differ in size, up to about that of its test pipeline.
        tested = len(share.images) * math.prod(self._preprocess.canvas) * 3
        return max(batch.pixels.nbytes, tested)

    def _augmented(self, index: int, seed: int, share: Share) -> Example:
        augment = Augmenter(self._loading.pipeline_in(share.epoch), self._preprocess, self._draw)
        rng = np.random.default_rng(seed)
        for attempt in range(_REDRAWS):
            original = self._draw(rng) if attempt else self._read(index)
            example = augment(original, rng, share.remaining)
            if example is not None:
                return example
        raise EdgedetError(
            f"The training pipeline left no box in {_REDRAWS} images. Check its crops and filters."
        )

    def _draw(self, rng: np.random.Generator) -> Example:
        return self._read(self._order.draw(rng))

    def _read(self, index: int) -> Example:
        sample = self._split[index]
        self._files.append(str(sample.path))
        if index in self._cache:
            return self._cache[index]
        example = Example(sample.read(), sample.boxes, sample.labels, sample.ignore)
        test_scale = max(self._preprocess.geometry(sample.height, sample.width)[2:])
        needed = test_scale * self._largest_zoom
        if needed < _CACHE_SCALE:
            size = (math.ceil(sample.width * needed), math.ceil(sample.height * needed))
            image = cv2.resize(example.image, size, interpolation=cv2.INTER_LINEAR)
            example = example.moved(image, example.boxes * (size * 2) / example.corner)
        if index in self._grids:
            example = with_patches(example, self._grids[index])
        # Only with no workers, as each would hold a copy.
        if self._cached_bytes < _CACHE_BYTES and torch.utils.data.get_worker_info() is None:
            self._cache[index] = example
            self._cached_bytes += example.image.nbytes
        return example


def collate(
    examples: Sequence[Example], config: ModelConfig, seeds: tuple[int, ...]
) -> tuple[Tensor, Targets]:
    """Pad B examples at the bottom and right to one size, and their boxes to one count.

    Args:
        seeds: One for each example, for the random choices that the loss makes.

    Returns:
        (B, H, W, 3) uint8 pixels in the network's channel order, and their targets.
    """
    settings = config.preprocessor
    sizes = np.array([example.image.shape[:2] for example in examples])
    padded = np.array([settings.padded(*size) for size in sizes])
    canvas = padded.max(0)
    for fixed in settings.batch_augments or ():
        canvas = np.maximum(canvas, fixed.size)
        padded[:] = canvas
    shape = (len(examples), max(1, *(len(example.boxes) for example in examples)))
    pixels = np.zeros((len(examples), *canvas, 3), np.uint8)
    boxes, labels = np.zeros((*shape, 4), np.float32), np.zeros(shape, np.int64)
    real, crowd = np.zeros(shape, bool), np.zeros(shape, bool)
    rgb = config.preprocess().rgb
    for slot, example in enumerate(examples):
        image, count = example.image, len(example.boxes)
        if rgb:
            image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        pixels[slot, : image.shape[0], : image.shape[1]] = image
        boxes[slot, :count], labels[slot, :count] = example.boxes, example.labels
        real[slot, :count], crowd[slot, :count] = ~example.ignore, example.ignore
    return torch.from_numpy(pixels), Targets(
        boxes=torch.from_numpy(boxes),
        labels=torch.from_numpy(labels),
        real=torch.from_numpy(real),
        crowd=torch.from_numpy(crowd),
        sizes=torch.from_numpy(sizes).float(),
        padded=torch.from_numpy(padded).float(),
        seeds=seeds,
    )


def fit_workers(wanted: int, batch_bytes: int, processes: int) -> int:
    """Return how many workers, up to `wanted`, each of a machine's processes has memory for."""
    if not _SHARED_MEMORY.is_dir():
        return wanted
    room = shutil.disk_usage(_SHARED_MEMORY).free * _SHARED_MEMORY_SHARE / processes
    waiting = int(room / batch_bytes) - 1  # One more is being copied out.
    return max(min(wanted, waiting // _PREFETCH), 0)


def load_batches(
    maker: BatchMaker, shares: Iterator[Share], *, workers: int, pin: bool
) -> Iterator[Batch]:
    """Yield the batch of each share, in order.

    One loader serves the whole run, so workers start once and read ahead across epochs.

    Args:
        workers: The processes that make batches. With 0, this one does.
        pin: Whether to page-lock batches, for faster copies to a GPU.
    """
    loader = DataLoader(
        maker,
        batch_size=None,  # `maker` gives whole batches.
        sampler=shares,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # Or it draws from the global one.
    )
    for batch in loader:
        if isinstance(batch, EdgedetError):
            raise batch
        yield batch


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)
