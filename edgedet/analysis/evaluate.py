"""Runs a checkpoint, an exported model or a plan over a dataset, and scores it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from edgedet.analysis.metrics import Metrics, evaluate_detections
from edgedet.analysis.report.folder import report_outputs, write_report
from edgedet.config.load import is_config
from edgedet.config.settings import Options
from edgedet.data.holdout import HOLDOUT
from edgedet.data.read import load_split
from edgedet.detections import Detections
from edgedet.detector import Detector, Device
from edgedet.errors import EdgedetError
from edgedet.files import PathLike, require_outputs
from edgedet.formats.checkpoint_file import is_checkpoint
from edgedet.spec import Size
from edgedet.terminal import progress_bar
from edgedet.tiling.grid import Tile, read_tile, tile_size
from edgedet.tiling.overlap import detect_in_tiles

Detect = Callable[[Iterable[np.ndarray]], Iterable[Detections]]


def evaluate(
    model: PathLike,
    ckpt: PathLike | None = None,
    *,
    data: PathLike,
    split: str = "val",
    size: Size | None = None,
    frame_size: Size | PathLike | None = None,
    force_size: bool = False,
    options: Options = (),
    device: Device = "auto",
    tile: Tile = False,
    report: PathLike | None = None,
) -> Metrics:
    """Score an exported model through the real runtime, or a checkpoint in PyTorch.

        edgedet.evaluate("model.onnx", data="my-data").summary["AP50"]

    Args:
        model: A plan, ONNX or TorchScript file, or a checkpoint that edgedet trained. Or a preset
            or MMDetection config, with its checkpoint in `ckpt` unless it has published weights.
        data: The folder of a COCO, VOC or YOLO dataset.
        split: "train", "val", "test" or "all".
        size, frame_size, force_size, options: For a checkpoint only, as in `export_model`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        tile: As in `Detector`.
        report: A folder to write a page in, of the model's errors and likely label mistakes.

    Returns:
        COCO's metrics, from 0 to 1: `summary` has them by name, and `to_json()` by class too.
    """
    read_tile(tile)
    require_outputs(report_outputs(report), [model, ckpt, data])

    def score(
        detect: Detect, classes: tuple[str, ...], proposals: bool, holdout: int | None
    ) -> Metrics:
        metrics = _score(detect, data, split, classes, proposals, holdout)
        if report is not None:
            name, place = _short_name(ckpt or model), f"{_short_name(data)}, {split}"
            write_report(metrics, report, model=name, data=place)
        return metrics

    if ckpt is None and not is_config(model) and not is_checkpoint(model):
        if size or frame_size or options:
            raise EdgedetError(
                f"The size and settings of {model} are fixed. Give them to `edgedet export`."
            )
        with Detector(model, device=device, tile=tile, exact_int8=True) as detector:
            proposals, holdout = detector.spec.family == "RPN", detector.spec.holdout
            return score(detector.batch, detector.classes, proposals, holdout)

    # Only a checkpoint needs PyTorch.
    from edgedet.models.checkpoint import load_model
    from edgedet.models.devices import pick_device
    from edgedet.models.input_size import choose_size

    loaded = load_model(model, ckpt, options)
    network = loaded.model.to(pick_device(device))
    trained = loaded.checkpoint.trained_size
    chosen = choose_size(loaded.config, trained, size=size, frame_size=frame_size, force=force_size)
    preprocess = loaded.config.preprocess(chosen) if size or frame_size else None

    tiles = tile_size(tile, chosen, trained, loaded.checkpoint.trained_image_size)

    def detect_whole(image: np.ndarray) -> Detections:
        return network.detect(image, loaded.classes, preprocess)

    def detect(images: Iterable[np.ndarray]) -> Iterable[Detections]:
        if tiles is None:
            return map(detect_whole, images)
        selection = (loaded.config.second or loaded.config).test.to_spec()
        return (detect_in_tiles(detect_whole, image, tiles, selection) for image in images)

    proposals, holdout = loaded.config.proposals_only, loaded.checkpoint.holdout
    return score(detect, loaded.classes, proposals, holdout)


def _score(
    detect: Detect,
    data: PathLike,
    which: str,
    classes: tuple[str, ...],
    proposals: bool,
    holdout: int | None,
) -> Metrics:
    # Another rule than the model's own would hold out images that it was trained on.
    split = load_split(
        data, which, classes=None if proposals else classes, holdout=holdout or HOLDOUT
    )
    with progress_bar() as bar:
        rows = bar.track(range(len(split)), description="Evaluating")
        detections = list(detect(split[row].read() for row in rows))
    return evaluate_detections(split, detections, proposals=proposals)


def _short_name(given: PathLike) -> str:
    """Return a file's name and its folder's, since "best.pth" alone says little. Or a model's."""
    path = Path(given)
    return "/".join(path.resolve().parts[1:][-2:]) if path.exists() else str(given)
