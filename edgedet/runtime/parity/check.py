"""The parity check: does a model file, or a plan, compute what it was made from?

The question is split in two, so that neither half needs a loose tolerance. `outputs.py` asks
whether the network's raw outputs are near the reference's, which depends on the precision.
`boxes.py` asks whether the boxes are those of the tested run's own raw outputs, which does not.
Where a peer gives nothing but boxes, `compare_detections` compares those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw

from edgedet.detections import Detections
from edgedet.runtime.backend import Backend
from edgedet.runtime.parity.boxes import check_boxes
from edgedet.runtime.parity.images import RealImages
from edgedet.runtime.parity.lists import compare_detections
from edgedet.runtime.parity.outputs import check_colour_order, check_outputs
from edgedet.spec import Decode, Geometry, ModelSpec, Precision, Preprocess

__all__ = [
    "ParityError",
    "Reference",
    "Run",
    "check_boxes_only",
    "check_parity",
    "choose_images",
    "compare_detections",
    "probe_image",
    "run_backend",
]

ENOUGH_BOXES = 50  # With fewer, the boxes are checked again with no score threshold.
_RANKED_FAMILIES = ("LW-DETR", "RF-DETR")  # See `ranked` in `check_outputs`.
_TRIANGLE = [(-1, 1), (1, 1), (0, -1)]
_SQUARE = [(-1, -1), (1, -1), (1, 1), (-1, 1)]


class ParityError(Exception):
    """The two runs differ. The message says how, as a clause that callers put in their own."""


@dataclass(frozen=True)
class Run:
    """What one model made of one image."""

    outputs: Sequence[np.ndarray]  # `decode.tensors` in float32, without their batch axis.
    detections: Detections


@dataclass(frozen=True, kw_only=True)
class Reference:
    """What the source of a model made of the images from `choose_images`."""

    name: str  # Such as "PyTorch".
    spec: ModelSpec  # As the source describes itself.
    images: Sequence[np.ndarray]
    runs: Sequence[Run]
    real: RealImages | None


# Loads the tested model with a spec, which may have a lower threshold than its own, and runs it.
Runner = Callable[[ModelSpec, Sequence[np.ndarray]], Sequence[Run]]


def choose_images(preprocess: Preprocess, real: RealImages | None) -> list[np.ndarray]:
    """Return a generated image, the same with red and blue swapped, and then the real ones.

    With no real ones, a second generated image follows. Generated images need resizing and padding.
    """
    height, width = (max(side, 8) for side in preprocess.size)
    probe = probe_image(height * 5 // 4, width * 6 // 5)
    others = real.images if real else [probe_image(height * 3 // 4, width * 9 // 10, seed=1)]
    return [probe, probe[..., ::-1].copy(), *others]


def check_parity(reference: Reference, spec: ModelSpec, run: Runner) -> str:
    """Return what was checked, as text to follow "The plan" or "It", or raise a `ParityError`.

    Args:
        spec: The tested model's.
    """
    for part in ("classes", "preprocess", "decode", "two_stage"):
        if getattr(spec, part) != getattr(reference.spec, part):
            raise ParityError(f"its spec differs in {part!r}")
    images, decode = reference.images, spec.decode
    geometry = [spec.preprocess.geometry(*image.shape[:2]) for image in images]

    def count_boxes(runs: Sequence[Run], rules: Decode, blame: str = "") -> int:
        for one, row in zip(runs, geometry, strict=True):
            if problem := check_boxes(rules, one.outputs, row, one.detections):
                raise ParityError(blame + problem)
        return sum(len(one.detections) for one in runs)

    # This ties the decoder that judges the boxes to the source's own.
    count_boxes(reference.runs, decode, f"edgedet decodes otherwise than {reference.name}: ")
    runs = run(spec, images)
    _require_near_outputs(reference, runs, geometry, spec.precision)
    boxes = count_boxes(runs, decode)
    if boxes < ENOUGH_BOXES and decode.selection.score_thr > 0:
        # A trained model may see nothing in the images. With no threshold, its best guesses count.
        lowered = replace(decode, selection=replace(decode.selection, score_thr=0.0))
        boxes = count_boxes(run(replace(spec, decode=lowered), images), lowered)
    return _summary(reference, boxes, f"its raw outputs and {boxes} boxes")


def check_boxes_only(reference: Reference, spec: ModelSpec, run: Runner) -> str:
    """The weaker check, for a model that hides its raw outputs and fixes its own threshold."""
    found = [one.detections for one in run(spec, reference.images)]
    for expected, actual in zip(reference.runs, found, strict=True):
        if problem := compare_detections(
            expected.detections, actual, precision=spec.precision, selection=spec.decode.selection
        ):
            raise ParityError(problem)
    boxes = sum(map(len, found))
    return _summary(reference, boxes, f"{boxes} boxes (it has no raw outputs to compare)")


def run_backend(
    backend: Backend, images: Sequence[np.ndarray], *, network: Backend | None = None
) -> list[Run]:
    """Run images in full batches, so that every slot of the batch is used.

    Args:
        network: What gives the raw outputs, if `backend` itself cannot.
    """
    runs, batch = [], backend.spec.batch
    for start in range(0, len(images), batch):
        chunk = images[start : start + batch]
        # Images go in the last slots too: a wrong stride between the slots shows most there.
        slots = np.linspace(0, batch - 1, len(chunk)).round().astype(int).tolist()
        filled = [images[slot % len(images)] for slot in range(batch)]
        for slot, image in zip(slots, chunk, strict=True):
            filled[slot] = image
        if network is None:
            found, outputs = backend.detect_with_outputs(filled)
        else:
            found, outputs = backend.detect(filled), network.run_network(filled)
        runs += [Run([x[slot].astype(np.float32) for x in outputs], found[slot]) for slot in slots]
    return runs


def _require_near_outputs(
    reference: Reference, runs: Sequence[Run], geometry: Sequence[Geometry], precision: Precision
) -> None:
    expected, actual = ([one.outputs for one in side] for side in (reference.runs, runs))
    # Generated images lie outside what INT8 was calibrated for, so real ones judge it if they can.
    judged = slice(2 if precision == "int8" and reference.real else 0, None)
    decode = reference.spec.decode
    ranked = reference.spec.family.upper().startswith(_RANKED_FAMILIES)
    problem = check_outputs(
        decode, expected[judged], actual[judged], geometry[judged], precision, ranked=ranked
    )
    if problem := problem or check_colour_order(decode, expected[:2], actual[:2]):
        raise ParityError(problem)


def _summary(reference: Reference, boxes: int, compared: str) -> str:
    real = len(reference.real.images) if reference.real else 0
    where = f"{len(reference.images) - real} generated images"
    if reference.real:
        where += f" and {real} from {reference.real.source}"
    text = f"agrees with {reference.name} in {compared}, on {where}."
    if boxes < ENOUGH_BOXES:
        return f"{text} That is few boxes: give --check-on images with more objects."
    return text if real else f"{text} Add --check-on to check on real ones."


def probe_image(height: int, width: int, seed: int = 0) -> np.ndarray:
    """Return a (height, width, 3) uint8 scene of shapes of many sizes on a textured ground.

    No part of it is flat, because flat parts give tied scores.
    """
    rng = np.random.default_rng(seed)
    ground = Image.fromarray(rng.integers(0, 256, (6, 6, 3), dtype=np.uint8))
    picture = ground.resize((width, height), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    for shape in range(30):
        centre = rng.random(2) * (width, height)
        radii = min(height, width) * 0.25 * 0.93**shape * rng.uniform(0.5, 1.5, 2)
        colour = tuple(rng.integers(0, 256, 3).tolist())
        if shape % 3 == 0:
            pen.ellipse([*(centre - radii), *(centre + radii)], colour)
        else:
            corners = _TRIANGLE if shape % 3 == 1 else _SQUARE
            pen.polygon((centre + radii * corners).ravel().tolist(), colour)
    image = np.asarray(picture)
    noise = rng.integers(-12, 13, image.shape, dtype=np.int16)
    return (image + noise).clip(0, 255).astype(np.uint8)
