"""Train a detector, build a TensorRT engine from it, and run it on video."""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from edgedet.errors import EdgedetError

__version__ = "0.2.0"
__all__ = [
    "Detection",
    "Detections",
    "Detector",
    "EdgedetError",
    "Tracker",
    "VideoWriter",
    "__version__",
    "build_plan",
    "draw_detections",
    "evaluate",
    "export_model",
    "infer",
    "label_dataset",
    "open_source",
    "read_image",
    "train_model",
    "write_image",
]

# Nothing leaves the machine unless the user asks. These libraries read their switch once, as they
# load, and other libraries may load them before edgedet does.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# Each name's module is loaded on first use, so that `edgedet --help` does not wait for NumPy.
_MODULES = {
    "Detection": "edgedet.detections",
    "Detections": "edgedet.detections",
    "Detector": "edgedet.detector",
    "Tracker": "edgedet.tracking.tracker",
    "VideoWriter": "edgedet.media.writer",
    "build_plan": "edgedet.api",
    "draw_detections": "edgedet.media.draw",
    "evaluate": "edgedet.analysis.evaluate",
    "export_model": "edgedet.api",
    "infer": "edgedet.media.infer",
    "label_dataset": "edgedet.label.api",
    "open_source": "edgedet.media.sources",
    "read_image": "edgedet.media.images",
    "train_model": "edgedet.api",
    "write_image": "edgedet.media.images",
}

if TYPE_CHECKING:
    from edgedet.analysis.evaluate import evaluate
    from edgedet.api import build_plan, export_model, train_model
    from edgedet.detections import Detection, Detections
    from edgedet.detector import Detector
    from edgedet.label.api import label_dataset
    from edgedet.media.draw import draw_detections
    from edgedet.media.images import read_image, write_image
    from edgedet.media.infer import infer
    from edgedet.media.sources import open_source
    from edgedet.media.writer import VideoWriter
    from edgedet.tracking.tracker import Tracker
else:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'edgedet' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
