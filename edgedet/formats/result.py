"""What export and build return."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from edgedet.spec import ModelSpec


@dataclass(frozen=True)
class ModelResult:
    """A model file that has just been written."""

    path: Path
    spec: ModelSpec
    notes: tuple[str, ...]  # What was and was not checked, for the user to read.
