"""Train a detector, build a TensorRT engine from it, and run it on video."""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from edgedet.errors import EdgedetError

if TYPE_CHECKING:
    from edgedet.detections import Detections
    from edgedet.detector import Detector

__version__ = "0.1.0"
__all__ = ["Detections", "Detector", "EdgedetError", "__version__"]

# Nothing leaves the machine unless the user asks. These libraries read their switch once, as they
# load, and other libraries may load them before edgedet does.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# Loaded on first use, so that `edgedet --help` does not wait for NumPy.
_LAZY = {"Detections": "edgedet.detections", "Detector": "edgedet.detector"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'edgedet' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
