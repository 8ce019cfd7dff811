"""From a config's plain data to a `TrainConfig`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, get_args, get_type_hints

from edgedet.config import pipeline
from edgedet.config.read_pipeline import PLUMBING, read_steps
from edgedet.config.settings import Settings, innermost_dataset, lookup, typed, without
from edgedet.config.training import (
    EarlyStopping,
    Ema,
    LaterPipeline,
    Loading,
    Loop,
    OptimWrapper,
    PipelineSwitch,
    Scheduler,
    Teacher,
    TrainConfig,
)
from edgedet.errors import EdgedetError
from edgedet.models.read_model import read_model
from edgedet.spec import Size

_Hook = Ema | EarlyStopping | PipelineSwitch
_IDLE_HOOKS = {"NumClassCheckHook", "CheckInvalidLossHook", "MemoryProfilerHook"}
_WRAPPERS = ("RepeatDataset", "MultiImageMixDataset")
_RESIZING = (
    pipeline.Resize,
    pipeline.RandomResize,
    pipeline.RandomChoiceResize,
    pipeline.ScaleCrop,
)


def read_training(settings: Settings) -> TrainConfig:
    """Read how a config trains. A model that is not supported is reported before its recipe."""
    model = read_model(settings, training=True)
    if "optim_wrapper" not in settings:
        raise EdgedetError(
            "The config has no optim_wrapper, which training needs.\n"
            "Train with an MMDetection 3.x config or a preset."
        )
    schedulers = lookup(settings, "param_scheduler", [])
    schedulers = [schedulers] if isinstance(schedulers, dict) else schedulers
    listed: tuple[object, ...] = typed(
        tuple[object, ...], lookup(settings, "custom_hooks", []), "custom_hooks"
    )
    _refuse_unsupported(
        _unsupported(listed, _Hook, _IDLE_HOOKS, "custom_hooks"),
        *(
            _unsupported(dataset.get("pipeline"), pipeline.Transform, PLUMBING, f"{where}.pipeline")
            for where, dataset in _datasets(settings).items()
        ),
        *(
            _unsupported(
                lookup(hook, "switch_pipeline"),
                pipeline.Transform,
                PLUMBING,
                f"custom_hooks.{index}.switch_pipeline",
            )
            for index, hook in enumerate(listed)
        ),
    )
    hooks_by_path: dict[str, _Hook] = {
        f"custom_hooks.{index}": typed(_Hook, hook, f"custom_hooks.{index}")
        for index, hook in enumerate(listed)
        if hook is not None and str(lookup(hook, "type")) not in _IDLE_HOOKS
    }
    hooks = hooks_by_path.values()
    switches = {at: hook for at, hook in hooks_by_path.items() if isinstance(hook, PipelineSwitch)}
    loop: Loop = typed(Loop, settings.get("train_cfg"), "train_cfg")
    stopping = loop.early_stopping or next((h for h in hooks if isinstance(h, EarlyStopping)), None)
    if stopping and stopping.metric in ("AR@300", "AR@1000") and not model.proposals_only:
        raise EdgedetError(f"Early stopping cannot monitor {stopping.metric}: only an RPN has it.")
    config = TrainConfig(
        optim=typed(OptimWrapper, settings["optim_wrapper"], "optim_wrapper"),
        schedulers=typed(tuple[Scheduler, ...], schedulers, "param_scheduler"),
        loop=replace(loop, early_stopping=stopping),
        loading=_read_loading(settings, switches, model.input.size),
        ema=next((hook for hook in hooks if isinstance(hook, Ema)), None),
        teacher=typed(Teacher | None, settings.get("teacher"), "teacher"),
    )
    if lookup(settings, "auto_scale_lr.enable"):
        base: int = typed(
            int, lookup(settings, "auto_scale_lr.base_batch_size"), "auto_scale_lr.base_batch_size"
        )
        config = replace(config, base_batch_size=base)
    return config


def _unsupported(entries: object, kinds: Any, idle: set[str], where: str) -> dict[str, str]:
    """Return the path and type of each entry in a list that is not in the union `kinds`."""
    known = set(idle)
    for kind in get_args(kinds):
        known.update(get_args(get_type_hints(kind)["type"]))
    listed = entries if isinstance(entries, (list, tuple)) else ()
    return {
        f"{where}.{index}": str(name)
        for index, entry in enumerate(listed)
        if (name := lookup(entry, "type")) and str(name) not in known
    }


def _refuse_unsupported(*groups: dict[str, str]) -> None:
    """Name all such hooks and transforms at once, with the option that leaves them out."""
    found = {path: name for group in groups for path, name in group.items()}
    if found:
        raise EdgedetError(
            f"Cannot use this config: training does not support {', '.join(found.values())}.\n"
            f"To train without {'them' if len(found) > 1 else 'it'}, add --cfg-options "
            + " ".join(f"{path}=None" for path in found)
        )


def _datasets(settings: Settings) -> dict[str, Settings]:
    """Return the training dataset and then each wrapper around it, by their paths."""
    where, dataset = "train_dataloader.dataset", lookup(settings, "train_dataloader.dataset", {})
    chain: dict[str, Settings] = {}
    while isinstance(dataset, dict):
        chain = {where: dataset, **chain}
        if dataset.get("dataset"):
            if (wrapper := dataset.get("type")) not in _WRAPPERS:
                raise EdgedetError(f"Cannot use this config: {where}.type cannot be {wrapper!r}.")
            where, dataset = f"{where}.dataset", dataset["dataset"]
        elif isinstance(joined := dataset.get("datasets"), (list, tuple)) and joined:
            where, dataset = f"{where}.datasets.0", joined[0]
        else:
            break
    return chain


def _read_pipeline(sections: dict[str, Any], tested: Size) -> tuple[pipeline.Transform, ...]:
    """Join lists of steps, which are given by their paths. `tested` is the model's input size."""
    if not sections:
        raise EdgedetError("Cannot use this config: train_dataloader.dataset has no pipeline.")
    steps = tuple(
        step
        for where, section in sections.items()
        for step in read_steps(section, pipeline.Transform, where)
    )
    gaps = [
        f"{where}.{index}"
        for where, section in sections.items()
        for index, step in enumerate(section)
        if step is None
    ]
    if gaps and not any(isinstance(step, _RESIZING) for step in steps):
        height, width = tested
        raise EdgedetError(
            "With those steps left out, nothing resizes the training images.\n"
            f"After the other options, add {gaps[0]}.type=Resize {gaps[0]}.keep_ratio=True "
            f"{gaps[0]}.scale=[{width},{height}]"
        )
    return steps


def _read_loading(settings: Settings, switches: dict[str, PipelineSwitch], tested: Size) -> Loading:
    """The dataset's own paths and type are not read: --data says where the images are."""
    where = "train_dataloader"
    loader: Settings = typed(dict[str, object], settings.get(where), where)
    for part, supported in {
        "sampler": ("DefaultSampler", "InfiniteSampler"),
        "batch_sampler": ("AspectRatioBatchSampler",),
    }.items():
        if (kind := lookup(loader, f"{part}.type", supported[0])) not in supported:
            raise EdgedetError(f"Cannot use this config: {where}.{part}.type cannot be {kind!r}.")
    datasets = _datasets(settings)
    section = {
        **without(
            loader, "dataset", "sampler", "batch_sampler", "persistent_workers", "pin_memory"
        ),
        "group_by_shape": bool(loader.get("batch_sampler")),
        "repeat": next((part["times"] for part in datasets.values() if "times" in part), 1),
        "filter_cfg": innermost_dataset(settings, where).get("filter_cfg") or {},
        "pipeline": (),
    }
    loading: Loading = typed(Loading, section, where)
    sections = {
        f"{path}.pipeline": dataset["pipeline"]
        for path, dataset in datasets.items()
        if "pipeline" in dataset
    }
    inner = dict(list(sections.items())[:-1])  # A switch replaces only the outermost pipeline.
    later = tuple(
        LaterPipeline(
            first_epoch=hook.switch_epoch,
            steps=_read_pipeline(
                {**inner, f"{path}.switch_pipeline": hook.switch_pipeline}, tested
            ),
        )
        for path, hook in sorted(switches.items(), key=lambda item: item[1].switch_epoch)
    )
    return replace(loading, pipeline=_read_pipeline(sections, tested), later_pipelines=later)
