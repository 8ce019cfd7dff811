"""The transforms of a training pipeline. All chance comes from one generator for each sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise, product

import cv2
import numpy as np

from edgedet.config import pipeline as steps
from edgedet.spec import Preprocess

# A box that a crop leaves less of than this is neither an object nor background.
_VISIBLE_SHARE = 0.4
_SMALLEST_SIDE = 2.0
_LEAST_ZOOM = 0.3  # The share of the range of scales that never fades.
_MOSAIC_CUT = (0.3, 0.7)  # Where a mosaic's tiles meet, as shares of its sides.
_STRETCH = 0.08  # The most by which each axis's zoom varies by itself, as a natural logarithm.
_AIMED_SHARE = 0.5  # Of windows, those put on an object. Or most on a sparse image would be empty.
_MOSAIC_DRAWS = 100  # The images to try for a mosaic's three others, as steps may reject some.
_HUE_TURN = 180  # In OpenCV's 8-bit HSV.
_BGR_TO_GREY = (0.114, 0.587, 0.299)  # ITU-R BT.601.


@dataclass(frozen=True)
class Example:
    """An image and its boxes, on their way through the pipeline."""

    image: np.ndarray  # (H, W, 3) uint8 BGR. It may be cached, so no step writes to it.
    boxes: np.ndarray  # (N, 4) float32, xyxy in the image's pixels.
    labels: np.ndarray  # (N,) int64.
    ignore: np.ndarray  # (N,) bool.

    @property
    def corner(self) -> np.ndarray:
        """(4,) float32: width, height, width, height, to scale or clip xyxy boxes by."""
        height, width = self.image.shape[:2]
        return np.array([width, height, width, height], np.float32)

    def keep(self, rows: np.ndarray) -> Example:
        return Example(self.image, self.boxes[rows], self.labels[rows], self.ignore[rows])

    def moved(self, image: np.ndarray, boxes: np.ndarray, smallest: float = 0.0) -> Example:
        """Return the example with a new image, and those of its boxes that still show.

        Args:
            boxes: (N, 4) xyxy: where each box is on `image`. They are clipped to it.
            smallest: In pixels. A box with a side no longer than this is dropped.
        """
        result = replace(self, image=image)
        boxes = boxes.astype(np.float32).clip(0, result.corner)
        return replace(result, boxes=boxes).keep(_sides(boxes).min(1) > smallest)


@dataclass(frozen=True)
class Augmenter:
    """Applies a config's training pipeline to one example at a time."""

    pipeline: Sequence[steps.Transform]
    preprocess: Preprocess  # That of inference: ScaleCrop's scales are relative to it.
    draw: Callable[[np.random.Generator], Example]  # Gives another training example.

    def __call__(
        self, example: Example, rng: np.random.Generator, remaining: float = 1.0
    ) -> Example | None:
        """Return the augmented example, or None if the pipeline asks for another image.

        `remaining` is the share of the run that is still to come.
        """
        for index, step in enumerate(self.pipeline):
            if isinstance(step, steps.ScaleCrop):
                strength = min(remaining / step.fade, 1) if step.fade > 0 else 1
                step = replace(step, size=step.size_at(remaining, self.preprocess.canvas))
                example = self._scale_crop(step, example, strength, rng)
            elif isinstance(step, steps.Mosaic):
                if rng.random() < step.prob:
                    others = self._others(index, _MOSAIC_DRAWS, rng, remaining)
                    example = _mosaic(step, chain([example], others), rng)
            elif isinstance(step, steps.MixUp):
                if rng.random() < step.prob:
                    others = self._others(index, step.max_iters, rng, remaining)
                    if other := next((one for one in others if len(one.boxes)), None):
                        example = _mix_up(step, example, other, rng)
            elif isinstance(step, steps.HsvShift):
                example = replace(example, image=_shift_hsv(step, example.image, rng))
            elif isinstance(step, steps.RandomFlip):
                example = _flip(step.direction, example) if rng.random() < step.prob else example
            elif isinstance(step, steps.RandomShift):
                example = _shift(step, example, rng) if rng.random() < step.prob else example
            elif isinstance(step, steps.ColorJitter):
                example = replace(example, image=_jitter(step, example.image, rng))
            elif isinstance(step, steps.PhotoMetricDistortion):
                example = replace(example, image=_distort(step, example.image, rng))
            elif isinstance(step, steps.Pad):
                example = replace(example, image=_pad(step, example.image))
            elif isinstance(step, steps.RandomCrop):
                example = _crop(step, example, rng)
                if not (len(example.boxes) or step.allow_negative_crop):
                    return None
            elif isinstance(step, steps.FilterAnnotations):
                large = (_sides(example.boxes) - step.min_gt_bbox_wh).min(1) > 0
                if len(large) and not large.any() and step.keep_empty:
                    return None
                example = example.keep(large)
            else:
                example = _resize(example, _pick_scale(step, rng), step.keep_ratio)
        return example

    def _others(
        self, stop: int, draws: int, rng: np.random.Generator, remaining: float
    ) -> Iterator[Example]:
        """Yield up to `draws` other examples, as the pipeline's first `stop` steps leave them."""
        earlier = replace(self, pipeline=self.pipeline[:stop])
        for _ in range(draws):
            if other := earlier(self.draw(rng), rng, remaining):
                yield other

    def _scale_crop(
        self, step: steps.ScaleCrop, first: Example, strength: float, rng: np.random.Generator
    ) -> Example:
        width, height = step.size
        mean = self.preprocess.mean[::-1] if self.preprocess.rgb else self.preprocess.mean
        canvas = np.empty((height, width, 3), np.uint8)
        columns, rows = [0, width], [0, height]
        if rng.random() < step.mosaic * strength:
            columns.insert(1, int(width * rng.uniform(*_MOSAIC_CUT)))
            rows.insert(1, int(height * rng.uniform(*_MOSAIC_CUT)))
        parts: list[Example] = []
        for top, bottom in pairwise(rows):
            for left, right in pairwise(columns):
                example = self.draw(rng) if parts else first
                tested = np.array(self.preprocess.resized(*example.image.shape[:2])[::-1])
                log_zoom = rng.uniform(*np.log(step.scale_range))
                log_stretch = rng.uniform(-_STRETCH, _STRETCH, 2)
                zoom = np.exp(log_zoom + log_stretch) ** max(strength, _LEAST_ZOOM)
                part = _window(example, tested * zoom, (right - left, bottom - top), mean, rng)
                canvas[top:bottom, left:right] = part.image
                parts.append(
                    replace(part, boxes=part.boxes + np.array([left, top] * 2, np.float32))
                )
        return _joined(canvas, parts)


def _joined(image: np.ndarray, parts: Sequence[Example]) -> Example:
    """Return an example of `image` with the boxes of all the parts."""
    return Example(
        image=image,
        boxes=np.concatenate([part.boxes for part in parts]),
        labels=np.concatenate([part.labels for part in parts]),
        ignore=np.concatenate([part.ignore for part in parts]),
    )


def _filled(size: np.ndarray, color: Sequence[float]) -> np.ndarray:
    """Return an image of one colour. `size` is width, height."""
    return np.tile(np.array(color, np.uint8), (size[0], 1))[None].repeat(size[1], 0)


def _pasted(example: Example, canvas: np.ndarray, left: int, top: int) -> Example:
    """Draw the example onto `canvas`, over whose edges it may reach, and move its boxes there."""
    x, y = max(left, 0), max(top, 0)
    shown = example.image[y - top : canvas.shape[0] - top, x - left : canvas.shape[1] - left]
    canvas[y : y + shown.shape[0], x : x + shown.shape[1]] = shown
    return example.moved(canvas, example.boxes + np.tile((left, top), 2))


def _fitted(example: Example, room: np.ndarray) -> Example:
    """Resize the example, in proportion, to fit a width and a height."""
    size = example.corner[:2].astype(float)
    # The margin keeps the side that sets the ratio from rounding down by a pixel.
    return _resize(example, size * (room / size).min() + 1e-6, keep_ratio=False)


def _mosaic(step: steps.Mosaic, examples: Iterator[Example], rng: np.random.Generator) -> Example:
    """Lay the first four examples around a point, in reading order."""
    room = np.array(step.img_scale)
    canvas = _filled(2 * room, step.color)
    x, y = (rng.uniform(*step.center_ratio_range, 2) * room).astype(int)
    parts = []
    for (above, before), example in zip(product((1, 0), (1, 0)), examples, strict=False):
        tile = _fitted(example, room)
        height, width = tile.image.shape[:2]
        parts.append(_pasted(tile, canvas, x - before * width, y - above * height))
    return _joined(canvas, parts)


def _mix_up(
    step: steps.MixUp, example: Example, other: Example, rng: np.random.Generator
) -> Example:
    room = np.maximum(np.array(step.img_scale) * rng.uniform(*step.ratio_range), 1).astype(int)
    other = _pasted(_fitted(other, room), _filled(room, step.color), 0, 0)
    if rng.random() > step.flip_ratio:
        other = _flip("horizontal", other)
    size = example.corner[:2].astype(int)
    left, top = rng.integers(np.maximum(room - size, 0) + 1)
    other = _pasted(other, _filled(size, step.color), -left, -top)
    return _joined(cv2.addWeighted(example.image, 0.5, other.image, 0.5, 0), [example, other])


def _sides(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2:] - boxes[:, :2]


def _window(
    example: Example,
    scaled: np.ndarray,
    size: tuple[int, int],
    fill: Sequence[float],
    rng: np.random.Generator,
) -> Example:
    """Cut a window of `size` from the example at the size `scaled`. Both are width, height."""
    scale, slack = scaled / example.corner[:2], np.array(size) - scaled
    offset = slack * rng.random(2)
    objects = example.boxes[~example.ignore]
    if len(objects) and rng.random() < _AIMED_SHARE:
        box = objects[rng.integers(len(objects))].reshape(2, 2) * scale
        offset = -box[0] + (size - (box[1] - box[0])) * rng.random(2)
        offset = offset.clip(np.minimum(slack, 0), np.maximum(slack, 0))
    shift = offset + (scale - 1) / 2  # OpenCV puts whole coordinates at the pixels' centres.
    matrix = np.array([[scale[0], 0, shift[0]], [0, scale[1], shift[1]]])
    image = cv2.warpAffine(example.image, matrix, size, borderValue=tuple(fill))
    boxes = example.boxes * np.tile(scale, 2) + np.tile(offset, 2)
    shown = _sides(boxes.clip(0, size * 2))
    poor = shown.prod(1) < _VISIBLE_SHARE * _sides(boxes).prod(1)
    poor |= shown.min(1) < _SMALLEST_SIDE
    return replace(example, ignore=example.ignore | poor).moved(image, boxes)


def _pick_scale(
    step: steps.Resize | steps.RandomResize | steps.RandomChoiceResize, rng: np.random.Generator
) -> np.ndarray:
    if isinstance(step, steps.RandomChoiceResize):
        return np.array(step.scales[rng.integers(len(step.scales))])
    scale = np.array(step.scale)
    if isinstance(step, steps.Resize):
        return scale
    if step.ratio_range:
        return (scale * rng.uniform(*step.ratio_range)).astype(int)
    return rng.integers(scale.min(0), scale.max(0) + 1)


def _resize(example: Example, scale: np.ndarray, keep_ratio: bool) -> Example:
    size = example.corner[:2].astype(float)
    if keep_ratio:
        scale = size * min(scale.max() / size.max(), scale.min() / size.min()) + 0.5
    width, height = (max(int(side), 1) for side in scale)
    image = cv2.resize(example.image, (width, height), interpolation=cv2.INTER_LINEAR)
    return example.moved(image, example.boxes * np.tile((width, height) / size, 2))


def _flip(direction: str, example: Example) -> Example:
    axis = 0 if direction == "horizontal" else 1
    boxes = example.boxes.copy()
    boxes[:, [axis, axis + 2]] = example.corner[axis] - example.boxes[:, [axis + 2, axis]]
    return replace(example, image=cv2.flip(example.image, 1 - axis), boxes=boxes)


def _crop(step: steps.RandomCrop, example: Example, rng: np.random.Generator) -> Example:
    whole, size = example.corner[:2].astype(int), np.array(step.crop_size)
    if step.crop_type == "absolute_range":
        size = rng.integers(np.minimum(whole, int(size[0])), np.minimum(whole, int(size[1])) + 1)
    elif step.crop_type == "relative":
        size = whole * size + 0.5
    elif step.crop_type == "relative_range":  # MMDetection reads this one as height, width.
        size = whole * rng.uniform(size[::-1], 1) + 0.5
    width, height = size = size.astype(int).clip(1, whole)
    left, top = rng.integers(whole - size + 1)
    image = example.image[top : top + height, left : left + width]
    return example.moved(image, example.boxes - (left, top, left, top))


def _shift(step: steps.RandomShift, example: Example, rng: np.random.Generator) -> Example:
    x, y = rng.integers(-step.max_shift_px, step.max_shift_px + 1, 2)
    matrix, size = np.array([[1.0, 0, x], [0, 1, y]]), example.image.shape[1::-1]
    image = cv2.warpAffine(example.image, matrix, size, flags=cv2.INTER_NEAREST)
    shifted = example.moved(image, example.boxes + np.tile((x, y), 2), step.filter_thr_px)
    return shifted if len(shifted.boxes) else example


def _pad(step: steps.Pad, image: np.ndarray) -> np.ndarray:
    own, multiple = image.shape[1::-1], step.size_divisor or 1
    width, height = (
        math.ceil(max(sides) / multiple) * multiple
        for sides in zip(own, step.size or own, strict=True)
    )
    margins = (0, height - own[1], 0, width - own[0])
    return cv2.copyMakeBorder(image, *margins, cv2.BORDER_CONSTANT, value=step.color)


def _jitter(step: steps.ColorJitter, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """All four changes are linear in the colours, so one matrix applies them in one pass."""
    limits = np.array([step.brightness, step.contrast, step.saturation, step.hue])
    brightness, contrast, saturation, hue = rng.uniform(-limits, limits) + np.array([1, 1, 1, 0])
    turn = cv2.Rodrigues(np.full(3, 2 * math.pi * hue / math.sqrt(3)))[0]  # About the grey axis.
    grey = np.tile(_BGR_TO_GREY, (3, 1))
    mix = contrast * (grey + saturation * (turn - grey))
    lift = np.full((3, 1), (1 - contrast) * image[::8, ::8].mean())
    return cv2.transform(image, brightness * np.hstack([mix, lift]))


def _shift_hsv(step: steps.HsvShift, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    limits = np.array([step.hue_delta, step.saturation_delta, step.value_delta])
    shifts = (rng.uniform(-1, 1, 3) * limits * rng.integers(2, size=3)).astype(int)
    table = np.arange(256)[:, None] + shifts
    table[:, 0] %= _HUE_TURN
    hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
    return cv2.cvtColor(cv2.LUT(hsv, table.clip(0, 255).astype(np.uint8)[None]), cv2.COLOR_HSV2BGR)


def _distort(
    step: steps.PhotoMetricDistortion, image: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Follow MMDetection's order of changes. The result is rounded and clipped to 8 bits."""

    def half_the_time(low: float, high: float, otherwise: float) -> float:
        return rng.uniform(low, high) if rng.random() < 0.5 else otherwise

    brightness = half_the_time(-step.brightness_delta, step.brightness_delta, 0.0)
    contrast = half_the_time(*step.contrast_range, 1.0)
    saturation = half_the_time(*step.saturation_range, 1.0)
    hue = half_the_time(-step.hue_delta, step.hue_delta, 0.0)
    # Contrast is a plain factor, so it is the same before the changes in HSV as after them.
    colours = ((image.astype(np.float32) + brightness) * contrast).clip(min=0)
    if saturation != 1 or hue != 0:
        hsv = cv2.cvtColor(colours, cv2.COLOR_BGR2HSV)
        hsv[..., 0] = (hsv[..., 0] + hue) % 360
        hsv[..., 1] = (hsv[..., 1] * saturation).clip(max=1)
        colours = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)
    channels = rng.permutation(3) if rng.random() < 0.5 else np.arange(3)
    return colours.round().clip(0, 255).astype(np.uint8).take(channels, axis=2)
