"""What the user can choose about INT8, and what the quantizer is told about the model."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, get_args

from edgedet.errors import EdgedetError
from edgedet.files import PathLike

Method = Literal["max", "percentile", "entropy", "mse"]
_DEFAULT_MAX_DROP = 0.3


@dataclass(frozen=True, kw_only=True)
class Int8Options:
    """How to calibrate. The fields are the command line's options: see docs/int8.md."""

    calib: PathLike | None = None  # A dataset, a folder of images or a video.
    table: PathLike | None = None  # With `calib`, where the table goes. Alone, the table to use.
    method: Method = "mse"
    images: int = 200  # The most that calibration reads.
    max_drop: float | None = None  # In AP points, of 100. By default 0.3, or a table's own.

    @property
    def budget(self) -> float:
        """The most AP points that INT8 may lose."""
        return _DEFAULT_MAX_DROP if self.max_drop is None else self.max_drop

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise EdgedetError(
                f"The calibration method must be one of {', '.join(get_args(Method))}."
            )
        if self.images < 1:
            raise EdgedetError(f"Calibration needs 1 image or more, not {self.images}.")
        if not 0 <= self.budget <= 100:
            raise EdgedetError(f"--max-drop is in AP points, from 0 to 100, not {self.max_drop}.")


@dataclass(frozen=True, kw_only=True)
class ModelOrigin:
    """What a graph was made from, as far as its calibration depends on that."""

    label: str  # Starts the name of a new table.
    digest: str  # Of the weights, the architecture and the classes. A table serves only its own.
    learned_ranges: dict[str, float] = field(default_factory=dict)  # From `train --qat`.
