"""What a deployed model is: all that the training side tells the device side.

The spec travels as JSON inside every ONNX file, TorchScript file and plan. The tensors that it
describes are listed in docs/formats.md. Sizes are (height, width) and boxes are x1, y1, x2, y2.
"""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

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
Geometry = tuple[float, ...]  # What `Preprocess.geometry` returns.
Precision = Literal["fp32", "fp16", "int8"]
NmsMode = Literal["runtime", "plugin", "onnx"]
Clip = Literal["before_nms", "after_nms", "never"]


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """Resize an image into `size`, normalise it, and pad it to `canvas`."""

    size: Size
    canvas: Size
    keep_ratio: bool = True
    # "opencv" is cv2.resize with INTER_LINEAR on uint8.
    # "torch" is unrounded float bilinear (align_corners=False).
    # "pillow" is Pillow's bilinear on uint8, which averages over all the pixels that it shrinks.
    resample: Literal["opencv", "torch", "pillow"] = "opencv"
    # How a side that keeps the ratio becomes whole pixels. "half_even" is Python's `round`.
    rounding: Literal["half_up", "half_even", "down"] = "half_up"
    # Of centred padding, an odd pixel goes right or below.
    padding: Literal["right_below", "centred"] = "right_below"
    # Boxes return to source pixels by each side's rounded length, or by the ratio before rounding.
    map_back: Literal["each_side", "one_ratio"] = "each_side"
    # What boxes are clipped to. MMDetection clips to the padded canvas after a Pad step.
    clip_to: Literal["image", "canvas"] = "image"
    rgb: bool = True
    # These three are in the network's channel order. `mean` and `std` are on the 0-255 scale.
    mean: Triple = (123.675, 116.28, 103.53)
    std: Triple = (58.395, 57.12, 57.375)
    pad: Triple = (0.0, 0.0, 0.0)  # Written as it is, after normalising.

    def __post_init__(self) -> None:
        fits = all(1 <= s <= c <= MAX_SIDE for s, c in zip(self.size, self.canvas, strict=True))
        require(fits, f"the input's sides must be 1 to {MAX_SIDE} pixels, not {self.size}")
        require(min(self.std) > 1e-6, f"std must be above 1e-6, not {self.std}")
        require(self.keep_ratio or self.map_back == "each_side", "a stretched image has two ratios")
        centred = self.padding == "centred"
        require(not (centred and self.clip_to == "canvas"), "centred boxes clip to the image")

    def resized(self, height: int, width: int) -> Size:
        """Return the size of a `height` x `width` image after resizing, before padding."""
        if not self.keep_ratio:
            return self.size
        ratio = self._ratio(height, width)
        return self._whole_pixels(height * ratio), self._whole_pixels(width * ratio)

    def offset(self, height: int, width: int) -> tuple[int, int]:
        """Return the padding above and left of a `height` x `width` image, in canvas pixels."""
        if self.padding == "right_below":
            return 0, 0
        new_height, new_width = self.resized(height, width)
        return (self.canvas[0] - new_height) // 2, (self.canvas[1] - new_width) // 2

    @property
    def geometry_columns(self) -> int:
        """The length of what `geometry` returns."""
        return 6 if self.padding == "centred" else 4

    def geometry(self, height: int, width: int) -> Geometry:
        """Return a `height` x `width` image's row of the `geometry` tensor.

        The row is the image's height and width in canvas pixels, the y and x scales, and, only
        where the padding is centred, `offset`. A box returns to source pixels when the offset is
        subtracted and the rest is divided by the scales. With "one_ratio" the height and width
        are not rounded, so that clipping to them is clipping to the source image.
        """
        row: Geometry
        if self.map_back == "one_ratio":
            ratio = self._ratio(height, width)
            row = (height * ratio, width * ratio, ratio, ratio)
        else:
            new_height, new_width = self.resized(height, width)
            row = (new_height, new_width, new_height / height, new_width / width)
        if self.clip_to == "canvas":
            row = (*self.canvas, *row[2:])
        return row + self.offset(height, width) if self.padding == "centred" else row

    def _ratio(self, height: int, width: int) -> float:
        return min(self.size[0] / height, self.size[1] / width)

    def _whole_pixels(self, side: float) -> int:
        if self.rounding == "half_even":
            return max(round(side), 1)
        return max(int(side + 0.5 if self.rounding == "half_up" else side), 1)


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
    """Which (row, class) pairs become detections, in the order of the fields.

    Where scores tie, the lower `row * classes + class` goes first.
    """

    best_class_only: bool = False  # Whether only the class of a row's highest value may pass.
    score_thr: float = 0.05  # A score must be above this.
    nms_pre: int | None = 1000  # Then the best of each level stay.
    min_size: float | None = 0.0  # Decoded, in source pixels, both sides must be above this.
    use_nms: bool = True  # Without it, the next two fields do nothing.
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
    """How a head's outputs become boxes. An image has N rows: anchors, RoIs or queries.

    The first tensor is (B, N, C): `logits`, whose sigmoid is the score, or `probs`, which are the
    scores. What follows it depends on `boxes`:

    - "grid_deltas": `deltas` (B, N, 4), by which `coder` moves the anchors of `levels`.
    - "roi_deltas": `deltas`, and their anchors as `rois` (B, N, 4). Rows that only pad the
      proposals have a score of 0.
    - "finished": `corners` (B, N, 4), float32 boxes in canvas pixels. There is no coder and there
      are no anchors. `rows` is `(N,)`, or each level's share of N if `nms_pre` is by level.
    """

    num_classes: int
    boxes: Literal["grid_deltas", "roi_deltas", "finished"] = "grid_deltas"
    scores: Literal["logits", "probabilities"] = "logits"
    selection: Selection
    clip: Clip = "before_nms"  # When boxes are clipped to the image. `min_size` comes between.
    coder: Coder | None = None
    levels: tuple[Level, ...] = ()
    rows: tuple[int, ...] = ()
    # Whether logits (B, N) named `centerness` come last. Their sigmoid multiplies the scores after
    # `score_thr` and `nms_pre` have chosen the candidates.
    centerness: bool = False
    class_deltas: bool = False  # Whether each class has its own `deltas`: (B, N, 4 * C).
    # Whether the last of the C columns is no class, but the best score of those that the export
    # left out. It can win a row under `best_class_only`, and is itself never a candidate.
    rest_column: bool = False

    def __post_init__(self) -> None:
        require(self.num_classes > 0, f"num_classes must be above 0, not {self.num_classes}")
        finished, grid = self.boxes == "finished", self.boxes == "grid_deltas"
        require(bool(self.levels) == grid, "grid_deltas need levels, and other boxes have none")
        require(bool(self.rows) == finished, "finished boxes need rows, and others have none")
        require((self.coder is None) == finished, "deltas need a coder, and finished boxes none")
        require(all(count > 0 for count in self.rows), f"rows must be above 0, not {self.rows}")
        require(not (finished and self.class_deltas), "finished boxes have no deltas")
        require(not (self.boxes == "roi_deltas" and self.centerness), "RoIs have no centerness")

    @property
    def tensors(self) -> tuple[str, ...]:
        """The names of the head's outputs, in order."""
        names = ["logits" if self.scores == "logits" else "probs"]
        names.append("corners" if self.boxes == "finished" else "deltas")
        if self.boxes == "roi_deltas":
            names.append("rois")
        if self.centerness:
            names.append("centerness")
        return tuple(names)

    @property
    def level_rows(self) -> tuple[int, ...]:
        """The number of rows in each level. Empty for RoIs: they are one level, of any length."""
        return self.rows or tuple(level.count for level in self.levels)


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

    def __post_init__(self) -> None:
        require(self.proposals.boxes == "grid_deltas", "proposals must come from a grid")
        require(self.proposals.num_classes == 1, "proposals have one class")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A deployed model: its input, its outputs, and how they become named boxes."""

    classes: tuple[str, ...]
    family: str
    precision: Precision = "fp32"
    batch: int = 1
    nms: NmsMode = "runtime"
    preprocess: Preprocess
    decode: Decode
    two_stage: TwoStage | None = None
    licence: str | None = None  # That of the weights, in their maker's words.
    origin: str | None = None  # Where a model from elsewhere came from.
    # What training learned. Models from elsewhere have none of it.
    best_threshold: float | None = None  # The score from which boxes gave the best counts.
    trained_size: Size | None = None  # The input size that the weights were validated at.
    trained_image_size: Size | None = None  # That of a typical training image, before resizing.
    holdout: int | None = None  # The version of the rule that held images out of unsplit data.
    built_with: dict[str, str] = field(default_factory=dict)  # Tool or device -> version or name.

    def __post_init__(self) -> None:
        require(1 <= self.batch <= MAX_BATCH, f"batch must be 1 to {MAX_BATCH}, not {self.batch}")
        named = self.decode.num_classes - self.decode.rest_column
        require(0 < len(self.classes) == named, "each class needs one name")
        from_rois = self.decode.boxes == "roi_deltas"
        require(from_rois == (self.two_stage is not None), "roi_deltas and two_stage go together")
        require(not from_rois or self.preprocess.padding != "centred", "RoIs cannot be centred")
        require(0 <= self.threshold <= 1, f"best_threshold must be 0 to 1, not {self.threshold}")

    @property
    def threshold(self) -> float:
        """The score from which to show and count boxes, unless the user names another."""
        return DEFAULT_THRESHOLD if self.best_threshold is None else self.best_threshold

    @property
    def rows(self) -> int:
        """N: how many anchors, RoIs or queries an image has in `decode.tensors`."""
        if self.two_stage:
            return self.two_stage.proposals.selection.max_per_img
        return sum(self.decode.level_rows)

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
                _upgrade_format_1(plain)
            return from_plain(ModelSpec, plain, "spec")
        except (ValueError, RecursionError) as problem:
            raise EdgedetError(
                f"The spec in {source} is damaged: {problem}.\nExport the model again."
            ) from None


def _upgrade_format_1(plain: dict[str, Any]) -> None:
    """Write out, in place, what a spec of format 1 implied."""
    plain["holdout"] = 1
    upgrade_preprocess(_section(plain, "preprocess"))
    decodes = [_section(plain, "decode")]
    if plain.get("two_stage") is not None:
        decodes.append(_section(_section(plain, "two_stage"), "proposals"))
    for decode in decodes:
        dense = bool(decode.get("levels"))
        decode["boxes"] = "grid_deltas" if dense else "roi_deltas"
        decode["scores"] = "logits" if dense else "probabilities"
        decode["clip"] = "before_nms" if _section(decode, "coder").pop("clip", True) else "never"


def upgrade_preprocess(plain: dict[str, Any]) -> None:
    """Complete, in place, a `Preprocess` that was stored when `resample` implied the rounding."""
    plain.setdefault("rounding", "down" if plain.get("resample") == "torch" else "half_up")


def _section(plain: dict[str, Any], name: str) -> dict[str, Any]:
    require(isinstance(plain.get(name), dict), f"its {name} is not a JSON object")
    return plain[name]
