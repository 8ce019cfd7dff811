"""The settings that a run trains with: made for a new run, or taken over from a stopped one."""

from __future__ import annotations

import hashlib
from typing import Any

from edgedet.config.load import is_preset, with_class_count
from edgedet.config.presets import PRESETS
from edgedet.config.settings import Settings, differences, lookup, with_options
from edgedet.data.dataset import Dataset, Split
from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.models.weights_file import Checkpoint
from edgedet.records import digest
from edgedet.train.fit import fit_preset
from edgedet.train.qat import qat_options
from edgedet.train.work_dir import WorkDir

_MAY_CHANGE_ON_RESUME = ("train_cfg.", "train_dataloader.num_workers")


def new_settings(
    cfg: PathLike,
    settings: Settings,
    dataset: Dataset,
    options: dict[str, Any],
    start: Checkpoint | None,
    qat: bool,
) -> Settings:
    """Return the settings with the data's classes, a preset's fit and the user's options.

    Args:
        settings: Those of `cfg`, as loaded.
        options: Dotted keys and their values.
        start: The checkpoint to fine-tune, if any. If it is of this preset, its model is kept.
        qat: Whether the run fine-tunes `start` with INT8 rounding simulated.
    """
    if start and start.settings and start.preset == str(cfg):
        # --qat keeps all but the optimizer and schedule, which may be those of an earlier --qat.
        kept = ("model", "input_size", "train_dataloader") if qat else ("model",)
        settings = {**settings, **{section: start.settings[section] for section in kept}}
        if qat:
            not_refitted = ("input_size", "train_dataloader", "model.test_cfg")
            options = {key: lookup(settings, key) for key in not_refitted} | options
    elif is_preset(cfg):
        settings = with_options(settings, PRESETS[str(cfg)].training_options)
    settings = with_class_count(settings, len(dataset.classes))
    if is_preset(cfg):
        settings = fit_preset(settings, dataset.train, options, trained=start is not None)
    if qat:
        if start is None:
            raise EdgedetError("--qat fine-tunes a trained model. Give its checkpoint with --init.")
        options = {**qat_options(settings), **options}
    # An option may have replaced a head, and the data has the last word on the classes.
    return with_class_count(with_options(settings, options), len(dataset.classes))


def resumed_settings(
    last: Checkpoint,
    folder: WorkDir,
    cfg: PathLike,
    options: dict[str, Any],
    asked: dict[str, Any],
    seed: int | None,
) -> tuple[Settings, dict[str, Any]]:
    """Return the stored run's settings and identity, unless the command asks for another run.

    Args:
        last: The stopped run's last checkpoint.
        asked: The `run_identity` of this command.
        seed: The command's seed, or None if it gave none.
    """
    if last.resume is None or last.settings is None:
        raise EdgedetError(
            f"{folder.last} holds no training state. Fine-tune it with --init instead."
        )
    stored = last.resume["identity"]
    fixed = {k: v for k, v in options.items() if not k.startswith(_MAY_CHANGE_ON_RESUME)}
    if last.preset != (str(cfg) if is_preset(cfg) else None):
        problem = f"is of {last.preset or 'a config file'}"
    elif stored["data"] != asked["data"]:
        problem = "was trained on other images or labels"
    elif stored.get("val", asked["val"]) != asked["val"]:
        problem = "was validated on other images or labels, so its best score would not compare"
    elif stored["config"] != asked["config"]:
        problem = f"began with other settings than {cfg} now has"
    elif seed not in (None, stored["seed"]):
        problem = f"has the seed {stored['seed']}"
    elif asked["qat"] and not stored["qat"]:
        problem = "is not a --qat run"
    elif any(differences(with_options(last.settings, fixed), last.settings, "")):
        problem = "has other settings than these options give"
    else:
        return with_options(last.settings, options), {"val": asked["val"], **stored}
    raise EdgedetError(
        f"Cannot resume: the run in {folder.path} {problem}.\n"
        "Repeat its command, or start a new run from its weights with --init."
    )


def run_identity(
    cfg: PathLike, settings: Settings, dataset: Dataset, seed: int, qat: bool
) -> dict[str, Any]:
    """Return what must not change when the run is resumed."""
    # A score also depends on the boxes' areas and crowd flags.
    scored = fingerprint(dataset.val).encode() + dataset.val.truth.tobytes()
    return {
        "data": fingerprint(dataset.train),
        "val": hashlib.sha256(scored).hexdigest(),
        "config": None if is_preset(cfg) else digest(settings),
        "seed": seed,
        "qat": qat,
    }


def fingerprint(split: Split) -> str:
    """Identify a split. The paths are left out, so that it may be moved."""
    total = hashlib.sha256(repr(split.classes).encode())
    for array in (split.sizes, split.offsets, split.boxes, split.labels):
        total.update(array.tobytes())
    return total.hexdigest()
