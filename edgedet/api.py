"""`train_model`, `export_model` and `build_plan`: what the commands of those names call.

Each imports its work when it runs, so that `build_plan` serves a device with no PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgedet.config.load import is_config, is_preset
from edgedet.config.presets import PRESETS
from edgedet.config.settings import Options, parse_options
from edgedet.errors import EdgedetError
from edgedet.files import PathLike, model_label
from edgedet.formats.checkpoint_file import is_checkpoint
from edgedet.formats.foreign import ImportOptions, is_foreign
from edgedet.formats.model_file import read_spec
from edgedet.formats.names import Names
from edgedet.quantize.options import Int8Options, Method
from edgedet.spec import NmsMode, Precision, Size
from edgedet.zoo import catalog, store

if TYPE_CHECKING:
    from edgedet.export.from_graph import ExportResult
    from edgedet.formats.result import ModelResult
    from edgedet.runtime.parity.images import RealImages
    from edgedet.train.api import TrainResult


def train_model(
    config: PathLike,
    data: PathLike,
    work_dir: PathLike | None = None,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    resume: bool = False,
    init: PathLike | None = None,
    qat: bool = False,
    seed: int | None = None,
    device: str = "auto",
    options: Options = (),
) -> TrainResult:
    """Train a detector. Under torchrun, call it in every process.

        run = edgedet.train_model("retinanet-nano", "my-data", "runs/mine")

    Args:
        config: A preset's name, or an MMDetection config file.
        data: The folder of a COCO, VOC or YOLO dataset.
        work_dir: For the checkpoints, the log and the pictures. By default runs/ and data's name.
        epochs: By default the config's, or what suits the data.
        batch_size: Images in a step, over all processes.
        resume: Continue the run in `work_dir`, or start it if it never began.
        init: A detector's checkpoint to fine-tune, which may have other classes.
        qat: Fine-tune `init` with INT8 rounding simulated, and learn its scales.
        seed: Of the new weights, the data order and the augmentation. 0 by default.
        device: "auto", "cpu", "cuda" or "cuda:N".
        options: Changes to the config, as a mapping of dotted keys or as "key=value" words.

    Returns:
        The paths `best` and `last`, and the validation `metrics` of `best`.
    """
    from edgedet.train.api import train

    changes = parse_options(options)
    if epochs is not None:
        changes |= {"train_cfg.type": "EpochBasedTrainLoop", "train_cfg.max_epochs": epochs}
    if batch_size is not None:
        changes["train_dataloader.batch_size"] = batch_size
        changes["train_dataloader.per_process"] = False
    return train(
        config,
        data,
        work_dir or Path("runs", Path(data).resolve().stem),
        resume=resume,
        init=init,
        qat=qat,
        options=changes,
        seed=seed,
        device=device,
    )


def export_model(
    model: PathLike,
    output: PathLike,
    *,
    config: PathLike | None = None,
    layout: str | None = None,
    names: Names | None = None,
    precision: Precision = "fp32",
    size: Size | None = None,
    frame_size: Size | PathLike | None = None,
    force_size: bool = False,
    batch: int | None = None,
    nms: NmsMode = "runtime",
    classes: Sequence[str] | None = None,
    check_on: PathLike | None = None,
    calib: PathLike | None = None,
    table: PathLike | None = None,
    calib_method: Method | None = None,
    calib_images: int | None = None,
    max_drop: float | None = None,
    options: Options = (),
) -> ExportResult:
    """Write an ONNX or TorchScript file, once it is seen to agree with its source.

        edgedet.export_model("runs/mine/best.pth", "model.onnx", precision="fp16")

    Args:
        model: A checkpoint, a preset that has published weights, another tool's ONNX file, a
            Hugging Face id or folder, or a name that `edgedet models` lists.
        output: NAME.onnx or NAME.torchscript.
        config: The preset or MMDetection config of a checkpoint that edgedet did not train.
        layout: For another tool's ONNX file whose graph could be read two ways, such as "yolox".
        names: For such a file's classes: "coco", a file with a name on each line, or a list.
        precision: "fp32", "fp16" or "int8".
        size: The network's input, as (height, width). By default the trained size.
        frame_size: In place of `size`: a camera's (height, width), or a video or image from it.
        force_size: Accept a size that is far from the trained scale or shape.
        batch: Images in one run of the network. By default 1, or an ONNX file's own.
        nms: Where decoding and NMS run: "runtime", "plugin" or "onnx".
        classes: Keep only these classes, and label them in this order.
        check_on: A dataset, a folder of images or a video to check the result on.
        calib: For INT8, a dataset, a folder of images or a video to calibrate on.
        table: For INT8, a calibration table to use or, with `calib`, to write.
        calib_method: "max", "percentile", "entropy" or, by default, "mse".
        calib_images: The most images to calibrate on. 200 by default.
        max_drop: The AP points, of 100, that INT8 may lose. 0.3 by default.
        options: Changes to the config, as a mapping of dotted keys or as "key=value" words.

    Returns:
        The file's `path` and `spec`, and `notes` on what was checked.
    """
    choices = _given(
        precision=precision,
        size=size,
        frame_size=frame_size,
        force_size=force_size,
        batch=batch,
        nms=nms,
        classes=classes,
        check_on=check_on,
        int8=_int8_options(calib, table, calib_method, calib_images, max_drop),
    )
    source = _source_of(model, config)
    if export := _exporter_of(model, source, config, layout, names, options):
        return export(output, **choices)
    if config is None and str(source).lower().endswith(".onnx") and not is_checkpoint(source):
        read_spec(source)  # Says so if it is missing or damaged.
        raise EdgedetError(f"{source} is already edgedet's. Export from what it was made from.")
    from edgedet.export import api as exporter

    return exporter.export_model(
        *_config_and_checkpoint(config, source), output, options=options, **choices
    )


def build_plan(
    model: PathLike,
    output: PathLike | None = None,
    *,
    config: PathLike | None = None,
    layout: str | None = None,
    names: Names | None = None,
    precision: Precision | None = None,
    size: Size | None = None,
    frame_size: Size | PathLike | None = None,
    force_size: bool = False,
    batch: int | None = None,
    nms: NmsMode | None = None,
    classes: Sequence[str] | None = None,
    check_on: PathLike | None = None,
    calib: PathLike | None = None,
    table: PathLike | None = None,
    calib_method: Method | None = None,
    calib_images: int | None = None,
    max_drop: float | None = None,
    options: Options = (),
) -> ModelResult:
    """Build a TensorRT plan, and check it where there is a GPU.

        edgedet.build_plan("model.onnx", "model.plan")
        edgedet.build_plan("runs/mine/best.pth", precision="fp16")

    The keywords are those of `export_model`. Of an ONNX file of ours, only `nms` can still change.

    Args:
        model: An ONNX file that edgedet exported, or anything that `export_model` takes.
            No ONNX file needs PyTorch.
        output: The plan. By default it goes in engines/.
        nms: By default "onnx" if the file was exported with it. Otherwise "plugin" on TensorRT,
            and "runtime" on TensorRT-RTX.

    Returns:
        The plan's `path` and `spec`, and `notes` on what was and was not checked.
    """
    export_options = _given(
        precision=precision,
        size=size,
        frame_size=frame_size,
        force_size=force_size or None,
        batch=batch,
        classes=classes,
        int8=_int8_options(calib, table, calib_method, calib_images, max_drop),
        options=options or None,
    )
    entry = catalog.find(model) if config is None else None
    source = _source_of(model, config)
    if export := _exporter_of(model, source, config, layout, names, options):
        from edgedet.export.plan import export_and_build

        return export_and_build(
            lambda path: export(path, check_on=check_on, **export_options),
            output,
            name=f"{entry.name if entry else model_label(model)}-{precision or 'fp32'}",
            source=entry.name if entry else model,
            inputs=[calib, table, check_on],
            nms=nms,
        )
    model = source
    if config is not None or is_config(model) or is_checkpoint(model):
        from edgedet.export.plan import build_from_checkpoint

        cfg, ckpt = _config_and_checkpoint(config, model)
        return build_from_checkpoint(
            cfg, ckpt, output, nms=nms, check_on=check_on, **export_options
        )

    from edgedet.engine import builder
    from edgedet.engine.plan_names import default_plan_path

    _require_as_exported(model, export_options)
    output = output or default_plan_path(Path(model).stem, model)
    return builder.build_plan(model, output, nms=nms, check_on=_images_to_check_on(check_on))


def _source_of(model: PathLike, config: PathLike | None) -> PathLike:
    """Return what a pretrained model's name stands for. Anything else is itself."""
    if config is not None or is_preset(model):
        return model
    if entry := catalog.find(model):
        return store.source(entry)
    catalog.refuse_mistyped(model, PRESETS)
    return model


def _exporter_of(
    model: PathLike,
    source: PathLike,
    config: PathLike | None,
    layout: str | None,
    names: Names | None,
    options: Options,
) -> Callable[..., ExportResult] | None:
    """Return what exports another tool's ONNX file or a hub model, or None for any other model.

    It takes the output's path, and the keywords that all exporters share. `source` is the
    model's `_source_of`.
    """
    from edgedet.export.hub.source import is_hub_model

    is_onnx = is_foreign(source)
    if not is_onnx and (layout or names):
        if config is None and str(source).lower().endswith(".onnx"):
            read_spec(source)  # Says so if it is missing or damaged.
        raise EdgedetError("--layout and --names are only for another tool's ONNX file.")
    if not (is_onnx or (config is None and is_hub_model(source))):
        return None
    if config is not None or options:
        raise EdgedetError(f"{source} is from another tool, and takes no config or --cfg-options.")
    if not is_onnx:
        from edgedet.export.hub.api import export_hub

        return partial(export_hub, source)
    from edgedet.export.imported import export_imported

    described = ImportOptions(layout=layout, names=names)
    if entry := catalog.find(model):
        described = ImportOptions(
            layout=layout or entry.layout,
            names=names or "coco",
            licence=entry.licence,
            origin=entry.source,
        )
    return partial(export_imported, source, described=described)


def _config_and_checkpoint(
    config: PathLike | None, model: PathLike
) -> tuple[PathLike, PathLike | None]:
    """Return `load_model`'s two arguments. A model that needs no config is the first, alone."""
    return (model, None) if config is None else (config, model)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _int8_options(
    calib: PathLike | None,
    table: PathLike | None,
    method: Method | None,
    images: int | None,
    max_drop: float | None,
) -> Int8Options | None:
    given = _given(calib=calib, table=table, method=method, images=images, max_drop=max_drop)
    return Int8Options(**given) if given else None


def _require_as_exported(onnx_path: PathLike, export_options: dict[str, Any]) -> None:
    """Refuse options that ask for anything but what the file already is."""
    spec = read_spec(onnx_path)
    height, width = spec.preprocess.size
    fixed: dict[str, list[object]] = {
        "precision": [spec.precision],
        "size": [(height, width), [height, width]],
        "batch": [spec.batch],
    }
    if any(value not in fixed.get(name, []) for name, value in export_options.items()):
        raise EdgedetError(
            f"{onnx_path} is {spec.precision.upper()}, {height}x{width}, batch {spec.batch}, and "
            "only its --nms can change here.\nGive the other options to `edgedet export`."
        )


def _images_to_check_on(source: PathLike | None) -> PathLike | RealImages | None:
    """Read a dataset's images, where the training side is installed. The builder reads the rest."""
    if source is None:
        return None
    try:
        from edgedet.data.read import is_dataset

        if not is_dataset(source):
            return source
        from edgedet.export.check import find_real_images
    except ImportError:
        return source
    return find_real_images(source)
