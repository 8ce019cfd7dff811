"""A whole model's settings."""

from __future__ import annotations

from dataclasses import dataclass, replace

from edgedet.config import parts
from edgedet.config.heads import HeadSettings, RoiHeadSettings
from edgedet.config.objective import TrainRules
from edgedet.errors import EdgedetError
from edgedet.spec import Preprocess, Size


@dataclass(frozen=True, kw_only=True)
class SecondStage:
    roi_head: RoiHeadSettings
    test: parts.TestRules
    train: tuple[TrainRules, ...]  # One for each stage.
    train_proposals: parts.TestRules


@dataclass(frozen=True, kw_only=True)
class InputRules:
    """What the test pipeline does to an image."""

    size: Size
    keep_ratio: bool = True
    # True if the network always sees a canvas of `size`. If False, as in MMDetection, `size`
    # turns with the image and each image is padded only to the next multiple of the divisor.
    fixed: bool = False
    pad_color: tuple[float, float, float] | None = None  # BGR, for padding before normalising.


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """`head`, `test` and `train` are the first stage's, which in most models is the only one."""

    family: str
    preprocessor: parts.Preprocessor
    input: InputRules
    backbone: parts.BackboneSettings
    neck: parts.PartSettings | None
    head: HeadSettings
    test: parts.TestRules
    train: TrainRules
    second: SecondStage | None

    @property
    def num_classes(self) -> int:
        return (self.second.roi_head.bbox_head[0] if self.second else self.head).num_classes

    @property
    def proposals_only(self) -> bool:
        return self.family == "RPN"

    def preprocess(self, size: Size | None = None) -> Preprocess:
        """Return the preprocessing for a static input that holds images resized into `size`."""
        size, settings = size or self.input.size, self.preprocessor
        rgb = settings.bgr_to_rgb or settings.rgb_to_bgr
        pad = [settings.pad_value] * 3
        if color := self.input.pad_color:
            ordered = color[::-1] if rgb else color
            pad = [(ordered[i] - settings.mean[i]) / settings.std[i] for i in range(3)]
        try:
            return Preprocess(
                size=size,
                canvas=settings.padded(*size),
                keep_ratio=self.input.keep_ratio,
                resample="torch" if settings.type == "TorchvisionPreprocessor" else "opencv",
                rounding="down" if settings.type == "TorchvisionPreprocessor" else "half_up",
                # MMDetection's RTMDet takes the image with its padding for the image.
                clip_to="canvas" if color and self.family == "RTMDet" else "image",
                rgb=rgb,
                mean=settings.mean,
                std=settings.std,
                pad=(pad[0], pad[1], pad[2]),
            )
        except ValueError as problem:
            raise EdgedetError(f"Bad input size: {problem}.") from None

    def preprocess_for(self, height: int, width: int) -> Preprocess:
        """Return the preprocessing that the config's own test pipeline gives this image."""
        if self.input.fixed or not self.input.keep_ratio:
            return self.preprocess()
        short, long = sorted(self.input.size)
        turned = self.preprocess((long, short) if height > width else (short, long))
        resized = turned.resized(height, width)
        return replace(
            turned, size=resized, canvas=self.preprocessor.padded(*resized), keep_ratio=False
        )
