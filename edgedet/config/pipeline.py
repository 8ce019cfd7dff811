"""The settings of the transforms in a training pipeline. Their sizes are width, height."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from edgedet.records import require
from edgedet.spec import Size

_LARGEST_WHOLE = 640  # A side. A larger input would run out of memory only near the end of a run.

WidthHeight = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class _ResizeStep:
    keep_ratio: bool = False
    clip_object_border: Literal[True] = True
    backend: Literal["cv2"] = "cv2"
    interpolation: Literal["bilinear"] = "bilinear"


@dataclass(frozen=True, kw_only=True)
class Resize(_ResizeStep):
    type: Literal["Resize"]
    scale: WidthHeight


@dataclass(frozen=True, kw_only=True)
class RandomResize(_ResizeStep):
    type: Literal["RandomResize"]
    scale: WidthHeight | tuple[WidthHeight, WidthHeight]
    ratio_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        one_scale = isinstance(self.scale[0], int)
        require(one_scale == bool(self.ratio_range), "give two scales, or one and a ratio_range")


@dataclass(frozen=True, kw_only=True)
class RandomChoiceResize(_ResizeStep):
    type: Literal["RandomChoiceResize"]
    scales: tuple[WidthHeight, ...]


@dataclass(frozen=True, kw_only=True)
class RandomFlip:
    type: Literal["RandomFlip"]
    prob: float
    direction: Literal["horizontal", "vertical"] = "horizontal"


@dataclass(frozen=True, kw_only=True)
class RandomCrop:
    type: Literal["RandomCrop"]
    crop_size: tuple[float, float]
    crop_type: Literal["absolute", "absolute_range", "relative", "relative_range"] = "absolute"
    allow_negative_crop: bool = False
    bbox_clip_border: Literal[True] = True
    recompute_bbox: object = None  # It acts only on masks.


@dataclass(frozen=True, kw_only=True)
class RandomShift:
    type: Literal["RandomShift"]
    prob: float = 0.5
    max_shift_px: int = 32
    filter_thr_px: float = 1.0


@dataclass(frozen=True, kw_only=True)
class FilterAnnotations:
    type: Literal["FilterAnnotations"]
    min_gt_bbox_wh: tuple[float, float] = (1.0, 1.0)
    keep_empty: bool = True  # MMDetection's name for "draw another image if no box is left".


@dataclass(frozen=True, kw_only=True)
class PadValue:
    img: tuple[float, float, float] | float = 0.0
    seg: object = None


@dataclass(frozen=True, kw_only=True)
class Pad:
    type: Literal["Pad"]
    size: WidthHeight | None = None
    size_divisor: int | None = None
    pad_val: PadValue | float = 0.0

    @property
    def color(self) -> tuple[float, float, float]:
        value = self.pad_val.img if isinstance(self.pad_val, PadValue) else self.pad_val
        return value if isinstance(value, tuple) else (value, value, value)


@dataclass(frozen=True, kw_only=True)
class ColorJitter:
    """Each is the most that a factor may differ from 1. `hue` is in turns of the colour wheel."""

    type: Literal["ColorJitter"]
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0


@dataclass(frozen=True, kw_only=True)
class PhotoMetricDistortion:
    """Each of its changes, and a shuffle of the channels, is made to half of the images."""

    type: Literal["PhotoMetricDistortion"]
    brightness_delta: float = 32.0  # In grey levels.
    contrast_range: tuple[float, float] = (0.5, 1.5)
    saturation_range: tuple[float, float] = (0.5, 1.5)
    hue_delta: float = 18.0  # In degrees.

    def __post_init__(self) -> None:
        require(min(self.brightness_delta, self.hue_delta) >= 0, "no delta may be below 0")
        for low, high in (self.contrast_range, self.saturation_range):
            require(0 <= low <= high, "each range must rise from 0 or above")


@dataclass(frozen=True, kw_only=True)
class ScaleCrop:
    """Fill a canvas of `size` with a crop of an image at `scale_range` times its size in testing.

    With chance `mosaic` the canvas holds crops of four images. Over the last `fade` of the run,
    that chance and the range shrink, so that training ends on images like those of testing. Over
    the last `whole` of the run, the canvas is the network's whole input: channel attention takes
    the mean of all that it sees, padding included.
    """

    type: Literal["ScaleCrop"]
    size: WidthHeight
    scale_range: tuple[float, float] = (0.67, 1.5)
    mosaic: float = 0.5
    fade: float = 0.0
    whole: float = 0.0

    def __post_init__(self) -> None:
        require(
            0 < self.scale_range[0] <= self.scale_range[1], "scale_range must rise from above 0"
        )
        require(min(self.size) >= 32, "size must be 32 or more")

    def size_at(self, remaining: float, canvas: Size) -> WidthHeight:
        """Return the size with this share of the run to come, for an input of `canvas`."""
        if remaining > self.whole:
            return self.size
        width, height = (min(side, max(_LARGEST_WHOLE, *self.size)) for side in canvas[::-1])
        return width, height


@dataclass(frozen=True, kw_only=True)
class HsvShift:
    """Each channel is shifted in half of the images. Hue is in OpenCV's units of 2 degrees."""

    type: Literal["YOLOXHSVRandomAug"]
    hue_delta: float = 5.0
    saturation_delta: float = 30.0
    value_delta: float = 30.0


@dataclass(frozen=True, kw_only=True)
class _MixingStep:
    """Joins other images to this one, each made by the steps before.

    They are drawn from the whole dataset, not from a cache of recent ones, which would make a
    step's data depend on the steps before it.
    """

    img_scale: WidthHeight = (640, 640)
    pad_val: tuple[float, float, float] | float = 114.0
    prob: float = 1.0
    bbox_clip_border: Literal[True] = True
    max_cached_images: object = None
    random_pop: object = None

    def __post_init__(self) -> None:
        require(min(self.img_scale) >= 1, "img_scale must be above 0")

    @property
    def color(self) -> tuple[float, float, float]:
        value = self.pad_val
        return value if isinstance(value, tuple) else (value, value, value)


@dataclass(frozen=True, kw_only=True)
class Mosaic(_MixingStep):
    """Four images, each fitted into `img_scale`, meet at a point on a canvas of twice that size."""

    type: Literal["CachedMosaic"]
    center_ratio_range: tuple[float, float] = (0.5, 1.5)  # The point, in units of `img_scale`.

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = self.center_ratio_range
        require(0 <= low <= high <= 2, "center_ratio_range must rise within 0 to 2")


@dataclass(frozen=True, kw_only=True)
class MixUp(_MixingStep):
    """The mean of this image and another, which is fitted into `img_scale` and then zoomed."""

    type: Literal["CachedMixUp"]
    ratio_range: tuple[float, float] = (0.5, 1.5)
    flip_ratio: float = 0.5  # As in MMDetection, the chance that the other is not flipped.
    max_iters: int = 15  # The images to try, for one with boxes.

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = self.ratio_range
        require(0 < low <= high, "ratio_range must rise from above 0")


Transform = (
    Resize
    | RandomResize
    | RandomChoiceResize
    | RandomFlip
    | RandomCrop
    | RandomShift
    | FilterAnnotations
    | Pad
    | ColorJitter
    | PhotoMetricDistortion
    | ScaleCrop
    | HsvShift
    | Mosaic
    | MixUp
)
