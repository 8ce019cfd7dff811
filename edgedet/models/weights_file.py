"""Fetches, reads and writes checkpoint files. Nothing in a file is ever run."""

from __future__ import annotations

import json
import pickle
import re
import warnings
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from edgedet import __version__
from edgedet.config.settings import Settings, lookup
from edgedet.errors import EdgedetError
from edgedet.files import PathLike, atomic_write, require_file
from edgedet.formats.other_tools import refuse_yolo_checkpoint
from edgedet.records import digest
from edgedet.spec import Size
from edgedet.zoo import download as downloader

FORMAT_VERSION = 2
_PUBLISHED_IN_FORMAT_1 = ("retinanet-r50-coco", "retinanet-r50-coco-v2")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    weights: dict[str, Tensor]
    classes: object = None  # As the file has them: unchecked.
    # The rest is in edgedet's own files only.
    preset: str | None = None
    settings: Settings | None = None  # Those that the model was trained with.
    ranges: dict[str, float] = field(default_factory=dict)  # Learned by --qat.
    best_threshold: float | None = None  # The score from which boxes gave the best counts.
    trained_size: Size | None = None  # The input size, if edgedet trained these weights.
    trained_image_size: Size | None = None  # That of a typical training image, before resizing.
    dataset: str | None = None  # The absolute path of the data that it was trained on.
    holdout: int | None = None  # The version of the rule that held images out of unsplit data.
    resume: dict[str, Any] | None = None


class _Inert:
    """Stands in for a class or function that MMEngine's training state refers to."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _InertDict:
    """The same for a dict subclass. The safe loader fills only dicts of the standard types."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict(*(content for content in arguments[:1] if isinstance(content, dict)))


def _stand_ins() -> list[Any]:
    inert = ["mmengine.logging.history_buffer.HistoryBuffer", "builtins.getattr"]
    inert += ["numpy.ndarray", "numpy.dtype"]
    inert += [
        f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("_reconstruct", "scalar")
    ]
    dicts = [
        "mmengine.config.config.ConfigDict",
        "mmcv.utils.config.ConfigDict",
        "collections.defaultdict",
    ]
    inert += ["builtins.dict", "builtins.list"]  # As a defaultdict's factory.
    return [*((_Inert, name) for name in inert), *((_InertDict, name) for name in dicts)]


def download(url: str, what: str) -> Path:
    """Return PyTorch's cached copy of a file, which is fetched if it is not there."""
    name = url.rpartition("/")[2]
    # By PyTorch's custom a name ends in the start of its SHA-256. Other names need not be unique.
    checksum = re.search(r"-(?!\d+\.)([a-f0-9]{8,})\.\w+$", name)
    file = Path(torch.hub.get_dir(), "checkpoints", name if checksum else f"{digest(url)[:16]}.pth")
    return downloader.download(url, file, what, sha256_start=checksum[1] if checksum else None)


def read_checkpoint(path: PathLike) -> Checkpoint:
    """Read edgedet's or MMDetection's checkpoint, or a bare state_dict, onto the CPU.

    Raises:
        EdgedetError: The file is damaged, holds code, or is from a later edgedet.
    """
    file = require_file(path, "checkpoint")
    refuse_yolo_checkpoint(file)
    try:
        with (
            torch.serialization.safe_globals(_stand_ins()),
            warnings.catch_warnings(),
            file.open("rb") as stream,
        ):
            warnings.simplefilter("ignore")
            content = torch.load(stream, map_location="cpu", weights_only=True)
    except Exception as error:  # Damaged pickles fail in many ways.
        named = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and named:
            raise EdgedetError(
                f"{file} holds Python code or objects ({named[1]}), which edgedet never runs.\n"
                "Save it again with only its state_dict."
            ) from None
        raise EdgedetError(
            f"{file} is not a PyTorch checkpoint, or it is cut short. Check the file."
        ) from None

    state = lookup(content, "state_dict", lookup(content, "model", content))
    if not (
        isinstance(state, dict) and state and all(isinstance(v, Tensor) for v in state.values())
    ):
        raise EdgedetError(f"{file} holds no state_dict of weights. Give a detector's checkpoint.")
    weights = {str(key).removeprefix("module."): value for key, value in state.items()}
    classes = lookup(content, "meta.dataset_meta.classes") or lookup(
        content, "meta.dataset_meta.CLASSES"
    )
    classes = classes or lookup(content, "meta.CLASSES")
    own = lookup(content, "meta.edgedet")
    if own is None:
        return Checkpoint(weights=weights, classes=classes)
    if lookup(own, "format") not in range(1, FORMAT_VERSION + 1):
        raise EdgedetError(
            f"{file} has checkpoint format {lookup(own, 'format')}, and this edgedet reads "
            f"up to {FORMAT_VERSION}. Upgrade edgedet."
        )
    settings = json.loads(own["settings"])
    if own["format"] == 1:
        # Only training can have made the weights of a preset that has no published ones.
        trained = own["preset"] not in (None, *_PUBLISHED_IN_FORMAT_1)
        own = {"holdout": 1, "trained_size": settings["input_size"] if trained else None, **own}
    trained_size, image_size = own.get("trained_size"), own.get("trained_image_size")
    return Checkpoint(
        weights=weights,
        classes=classes,
        preset=own["preset"],
        settings=settings,
        ranges=own["ranges"],
        best_threshold=own.get("best_threshold"),
        trained_size=(trained_size[0], trained_size[1]) if trained_size else None,
        trained_image_size=(image_size[0], image_size[1]) if image_size else None,
        dataset=own.get("dataset"),
        holdout=own.get("holdout"),
        resume=content.get("resume"),
    )


def write_checkpoint(path: PathLike, checkpoint: Checkpoint) -> None:
    """Write in MMDetection's layout, with edgedet's own entries beside its."""
    own = {
        "format": FORMAT_VERSION,
        "version": __version__,
        "preset": checkpoint.preset,
        "settings": json.dumps(checkpoint.settings, default=str),
        "ranges": checkpoint.ranges,
        "best_threshold": checkpoint.best_threshold,
        "trained_size": checkpoint.trained_size,
        "trained_image_size": checkpoint.trained_image_size,
        "dataset": checkpoint.dataset,
        "holdout": checkpoint.holdout,
    }
    # A weight that several levels share is stored once.
    plain = {x.data_ptr(): x.cpu().contiguous() for x in checkpoint.weights.values()}
    content = {
        "meta": {"dataset_meta": {"classes": checkpoint.classes}, "edgedet": own},
        "state_dict": {key: plain[x.data_ptr()] for key, x in checkpoint.weights.items()},
        **({"resume": checkpoint.resume} if checkpoint.resume else {}),
    }
    with atomic_write(path) as temporary, temporary.open("wb") as stream:
        torch.save(content, stream)
