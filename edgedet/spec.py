"""What a deployed model is: all that the training side tells the device side.

The spec travels as JSON inside every ONNX file, TorchScript file and plan. The tensors that it
describes are listed in docs/formats.md. Sizes are (height, width) and boxes are x1, y1, x2, y2.
"""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Literal

from edgedet.errors import EdgedetError
from edgedet.records import from_plain, require

FORMAT_VERSION = 2
ONNX_KEY = "edgedet.spec"  # In the ONNX model's `metadata_props`.
TORCHSCRIPT_FILE = "edgedet_spec.json"  # In the TorchScript archive's extra files.

MAX_SIDE = 8192
MAX_BATCH = 256
MAX_DETECTIONS = 100_000
DEFAULT_THRESHOLD = 0.3  # For a model that carries no threshold of its own.

Size = tuple[int, int]
Triple = tuple[float, float, float]
Quad = tuple[float, float, float, float]
Precision = Literal["fp32", "fp16", "int8"]
NmsMode = Literal["runtime", "plugin", "onnx"]


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """Resize an image into `size`, normalise it, and pad it right and below to `canvas`."""

    size: Size
    canvas: Size
    keep_ratio: bool = True
    # "opencv" is cv2.resize with INTER_LINEAR on uint8, to a size rounded to nearest.
    # "torch" is unrounded float bilinear (align_corners=False), to a size rounded down.
    resample: Literal["opencv", "torch"] = "opencv"
    rgb: bool = True
    # These three are in the network's channel order. `mean` and `std` are on the 0-255 scale.
    mean: Triple = (123.675, 116.28, 103.53)
    std: Triple = (58.395, 57.12, 57.375)
    pad: Triple = (0.0, 0.0, 0.0)  # Written as it is, after normalising.

    def __post_init__(self) -> None:
        fits = all(1 <= s <= c <= MAX_SIDE for s, c in zip(self.size, self.canvas, strict=True))
        require(fits, f"the input's sides must be 1 to {MAX_SIDE} pixels, not {self.size}")
        require(min(self.std) > 1e-6, f"std must be above 1e-6, not {self.std}")

    def resized(self, height: int, width: int) -> Size:
        """Return the size of a `height` x `width` image after resizing, before padding."""
        if not self.keep_ratio:
            return self.size
        scale = min(self.size[0] / height, self.size[1] / width)
        half = 0.5 if self.resample == "opencv" else 0.0
        return max(int(height * scale + half), 1), max(int(width * scale + half), 1)

    def geometry(self, height: int, width: int) -> Quad:
        """Return an image's row of the `geometry` tensor: resized height and width, y and x scale.

        Boxes are clipped to the resized size, then divided by the scales to give source pixels.
        """
        new_height, new_width = self.resized(height, width)
        return new_height, new_width, new_height / height, new_width / width


@dataclass(frozen=True, kw_only=True)
class Coder:
    """How (dx, dy, dw, dh) deltas move an anchor.

    With d = delta * stds + means, the centre moves by d[:2] * the anchor's size, limited to
    +-`max_shift` pixels, and the size is multiplied by exp(d[2:]).
    """

    means: Quad = (0.0, 0.0, 0.0, 0.0)
    stds: Quad = (1.0, 1.0, 1.0, 1.0)
    max_log_scale: float = math.log(1000 / 16)  # The upper limit of d[2:].
    limit_shrink: bool = True  # Whether -max_log_scale is also their lower limit.
    max_shift: float | None = None
    clip: bool = True  # Whether boxes are clipped to the resized image.

    def __post_init__(self) -> None:
        require(min(self.stds) > 0, f"the coder's stds must be above 0, not {self.stds}")
        require(0 < self.max_log_scale < 20, "max_log_scale must be between 0 and 20")


@dataclass(frozen=True, kw_only=True)
class Level:
    """One feature map's anchors, in the order row, column, base anchor."""

    grid: Size
    stride: Size
    base_anchors: tuple[Quad, ...]  # Those of the cell at row 0, column 0.

    def __post_init__(self) -> None:
        in_range = all(1 <= side <= MAX_SIDE for side in (*self.grid, *self.stride))
        require(in_range and bool(self.base_anchors), "a level needs a grid, stride and anchors")

    @property
    def count(self) -> int:
        return self.grid[0] * self.grid[1] * len(self.base_anchors)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which (anchor, class) pairs become detections, in the order of the fields.

    Where scores tie, the lower `anchor * classes + class` goes first.
    """

    score_thr: float = 0.05  # A score must be above this.
    nms_pre: int | None = 1000  # Then the best of each level stay.
    min_size: float | None = 0.0  # Decoded, in source pixels, both sides must be above this.
    iou_thr: float = 0.5  # A better box of the same group with an IoU above this suppresses.
    nms_group: Literal["class", "level", "all"] = "class"
    max_per_img: int = 100

    def __post_init__(self) -> None:
        require(0 <= self.score_thr <= 1, f"score_thr must be 0 to 1, not {self.score_thr}")
        require(0 <= self.iou_thr <= 1, f"iou_threshold must be 0 to 1, not {self.iou_thr}")
        require(self.nms_pre is None or self.nms_pre > 0, "nms_pre must be above 0")
        require(
            1 <= self.max_per_img <= MAX_DETECTIONS,
            f"max_per_img must be 1 to {MAX_DETECTIONS}, not {self.max_per_img}",
        )


@dataclass(frozen=True, kw_only=True)
class Decode:
    """How a head's outputs become boxes.

    A dense head has `levels`. It gives `logits` (B, N, C), whose sigmoid is the score, and
    `deltas` (B, N, 4). With `centerness` it also gives logits (B, N) of that name, whose sigmoid
    multiplies the scores after `score_thr` and `nms_pre` have chosen the candidates.

    A box head has no `levels`, and counts as one level. It gives `probs` (B, R, C), which are the
    scores, `deltas` (B, R, 4) or (B, R, 4 * C) with `class_deltas`, and its anchors as `rois`
    (B, R, 4). Rows that only pad the proposals have a score of 0.
    """

    num_classes: int
    coder: Coder
    selection: Selection
    levels: tuple[Level, ...] = ()
    centerness: bool = False
    class_deltas: bool = False

    @property
    def tensors(self) -> tuple[str, ...]:
        """The names of the head's outputs, in order."""
        if not self.levels:
            return ("probs", "deltas", "rois")
        return ("logits", "deltas", "centerness") if self.centerness else ("logits", "deltas")


@dataclass(frozen=True, kw_only=True)
class RoiPooling:
    """Aligned, averaging RoIAlign. A box of side s = sqrt(w * h) reads the feature map
    floor(log2(s / finest_scale + 1e-6)), limited to those that exist."""

    strides: tuple[int, ...] = (4, 8, 16, 32)
    output_size: int = 7
    sampling_ratio: int = 0  # 0 takes ceil(bin size) samples along each side of a bin.
    finest_scale: float = 56.0

    def __post_init__(self) -> None:
        positive = (
            bool(self.strides) and min(*self.strides, self.output_size, self.finest_scale) > 0
        )
        require(positive and self.sampling_ratio >= 0, "RoI pooling needs positive sizes")
        require(max(self.output_size, self.sampling_ratio) <= 64, "RoI pooling's sizes end at 64")


@dataclass(frozen=True, kw_only=True)
class TwoStage:
    """What runs in mid-graph. Proposals stay in resized pixels: their scales count as 1."""

    proposals: Decode  # Its `max_per_img` is R, the number of RoIs.
    pooling: RoiPooling
    stages: int = 1


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    classes: tuple[str, ...]
    family: str
    precision: Precision = "fp32"
    batch: int = 1
    nms: NmsMode = "runtime"
    preprocess: Preprocess
    decode: Decode
    two_stage: TwoStage | None = None
    # What training learned. Models from elsewhere have none of it.
    best_threshold: float | None = None  # The score from which boxes gave the best counts.
    trained_size: Size | None = None  # The input size that the weights were validated at.
    holdout: int | None = None  # The version of the rule that held images out of unsplit data.
    built_with: dict[str, str] = field(default_factory=dict)  # Tool or device -> version or name.

    def __post_init__(self) -> None:
        require(1 <= self.batch <= MAX_BATCH, f"batch must be 1 to {MAX_BATCH}, not {self.batch}")
        require(0 < len(self.classes) == self.decode.num_classes, "each class needs one name")
        require(bool(self.decode.levels) == (self.two_stage is None), "the anchors are missing")
        require(0 <= self.threshold <= 1, f"best_threshold must be 0 to 1, not {self.threshold}")

    @property
    def threshold(self) -> float:
        """The score from which to show and count boxes, unless the user names another."""
        return DEFAULT_THRESHOLD if self.best_threshold is None else self.best_threshold

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT_VERSION, **asdict(self)}, separators=(",", ":"))

    @staticmethod
    def from_json(text: str | bytes, source: object) -> ModelSpec:
        """Read a spec. `source` is the file that it came from, for error messages."""
        try:
            plain = json.loads(text)
            require(isinstance(plain, dict), "it is not a JSON object")
            version = plain.pop("format", None)
            require(type(version) is int and version >= 1, "it has no format version")
            if version > FORMAT_VERSION:
                raise EdgedetError(
                    f"{source} has model format {version}, and this edgedet reads up to "
                    f"{FORMAT_VERSION}. Upgrade edgedet."
                )
            if version == 1:
                plain["holdout"] = 1
            return from_plain(ModelSpec, plain, "spec")
        except (ValueError, RecursionError) as problem:
            raise EdgedetError(
                f"The spec in {source} is damaged: {problem}.\nExport the model again."
            ) from None
