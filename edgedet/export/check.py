"""The checks of an export, whatever it was made from. None of them needs PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from onnx import ModelProto

from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.formats.model_file import read_spec
from edgedet.graph.edit import GraphEditor
from edgedet.graph.half import HALF_MAX
from edgedet.graph.regions import is_fp32
from edgedet.quantize.placement import module_name
from edgedet.quantize.probe import Probe, network_input
from edgedet.runtime.parity.check import ParityError, Reference, Run, check_parity
from edgedet.runtime.parity.images import REAL_IMAGES, RealImages, read_real_images
from edgedet.spec import ModelSpec, Precision

# Runs a file, by a spec that may have a lower threshold than its own, on images.
FileRunner = Callable[[Path, ModelSpec, Sequence[np.ndarray]], list[Run]]

_FP16_SAFE = HALF_MAX / 2  # Other images may drive a layer further than the check's do.
_ADVICE = {
    "fp32": "Please report this, with the config.",
    "fp16": "Export it in FP32.",
    "int8": "Give --calib and --check-on images like those that it will see, or use --fp16.",
}


def find_real_images(check_on: PathLike | None, *others: PathLike | None) -> RealImages | None:
    """Read images from `check_on` or, with none, from the first of `others` that has some.

    Each is a dataset, a folder of images or a video. The others may be gone, or be no source of
    images at all, as a calibration table is. The check's result names the source that was used.
    """
    if check_on is not None:
        return _read_source(check_on)
    for source in others:
        if source is not None and Path(source).exists():
            with suppress(EdgedetError):
                return _read_source(source)
    return None


def _read_source(source: PathLike) -> RealImages | None:
    # Only here: an export with no real images works without PyAV.
    from edgedet.media.video import spread

    try:
        from edgedet.data.read import is_dataset, load_split
    except ImportError:  # The plain install reads images and videos, but no datasets.
        if Path(source).is_dir() and any(path.is_dir() for path in Path(source).iterdir()):
            raise
        return read_real_images(source)
    if not is_dataset(source):
        return read_real_images(source)
    try:
        split = load_split(source, "train")
    except EdgedetError:
        split = load_split(source, "all")
    chosen = split.subset(spread(len(split), REAL_IMAGES))
    return RealImages([sample.read() for sample in chosen], str(source))


def graph_peaks(
    model: ModelProto, spec: ModelSpec, images: Sequence[np.ndarray]
) -> dict[str, float]:
    """Return the largest magnitude in each layer's weights, input and output. NaN counts as inf.

    Args:
        model: An FP32 graph whose NMS mode is "runtime". Its layers marked FP32 are left out.
    """
    op = GraphEditor(model, "peaks/")
    seen: list[tuple[str, float]] = []
    watched: dict[str, str] = {}  # A tensor that holds a peak -> the module that it belongs to.
    for node in model.graph.node:
        op.keep(node)
        if is_fp32(node) or not op.index.has_weights(node):
            continue
        module = module_name(node)
        for name in filter(None, (*node.input, node.output[0])):
            if name in op.index.constants:
                seen.append((module, float(np.abs(op.index.array(name)).max())))
            else:
                watched[op("ReduceMax", op("Abs", name), keepdims=0)] = module
    if watched:
        probe = Probe(op.finish(outputs=watched), spec, watched)
        for start in range(0, len(images), spec.batch):
            batch = [images[(start + slot) % len(images)] for slot in range(spec.batch)]
            feeds = [network_input(image, spec) for image in batch]
            found = probe({key: np.concatenate([feed[key] for feed in feeds]) for key in feeds[0]})
            seen += [(module, float(found[name])) for name, module in watched.items()]
    peaks: dict[str, float] = {}
    for module, peak in seen:
        peaks[module] = max(peaks.get(module, 0.0), np.inf if np.isnan(peak) else peak)
    return peaks


def require_half_range(peaks: Mapping[str, float]) -> None:
    """Refuse a model if any of its layers' largest magnitudes is too large for FP16."""
    name, peak = max(peaks.items(), key=lambda item: item[1], default=("", 0.0))
    if peak > _FP16_SAFE:
        raise EdgedetError(
            f"{name} reaches {peak:.3g}, too near or over FP16's "
            f"limit of {HALF_MAX:.0f}.\nExport this model in FP32."
        )


def check_file(path: Path, precision: Precision, reference: Reference, run: FileRunner) -> str:
    """Run a file by the spec that it holds, as users will, and return what was checked.

    Raises:
        EdgedetError: If the file differs from the reference. The message says how.
    """
    try:
        return f"It {check_parity(reference, read_spec(path), partial(run, path))}"
    except ParityError as problem:
        raise EdgedetError(
            f"The exported model disagrees with {reference.name}: {problem}.\n"
            f"Nothing was written. {_ADVICE[precision]}"
        ) from None
