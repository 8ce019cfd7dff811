"""Opens any kind of model as the pipeline's detection stage."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from edgedet.detector import Detector
from edgedet.errors import EdgedetError
from edgedet.export.hub.source import find_folder, hub_id, is_hub_model
from edgedet.files import PathLike
from edgedet.formats.checkpoint_file import is_checkpoint
from edgedet.media.addresses import redact
from edgedet.pipeline.protocols import DetectionStage
from edgedet.pipeline.stages import Detect
from edgedet.zoo import catalog

# A wrong label does more harm than a wrong box on a screen, so this is above `infer`'s default.
_THRESHOLD = 0.5
# By `model_type`. These models' scores run lower.
_ZERO_SHOT_THRESHOLDS = {
    "owlvit": 0.1,
    "owlv2": 0.2,
    "grounding-dino": 0.35,
    "mm-grounding-dino": 0.35,
}


@dataclass(frozen=True, kw_only=True)
class Teacher:
    stage: DetectionStage
    classes: tuple[str, ...]
    threshold: float  # The default for labels.


def teacher_name(model: PathLike) -> str:
    """Return what the dataset calls the teacher.

    Raises:
        EdgedetError: If there is no such model.
    """
    if catalog.find(model) or hub_id(model):
        return str(hub_id(model) or model)
    if not os.path.exists(model):
        raise EdgedetError(
            f"The teacher {redact(str(model))} does not exist.\n" + catalog.name_advice(str(model))
        )
    return Path(os.path.abspath(model)).name


@contextmanager
def open_teacher(
    model: PathLike, prompts: Sequence[str], scratch: Path, *, device: str
) -> Iterator[Teacher]:
    """Open `model`. Only a hub model or a checkpoint needs more than the plain install.

    Args:
        prompts: What a zero-shot model looks for.
        scratch: A folder for the export of a hub model or a checkpoint.
    """
    from_hub = is_hub_model(model)
    if from_hub:
        _require_transformers()
        folder = find_folder(model)
        if threshold := _ZERO_SHOT_THRESHOLDS.get(_model_type(folder)):
            from edgedet.label.zero_shot import ZeroShot

            stage = ZeroShot(folder, prompts, shown=str(model), device=device)
            yield Teacher(stage=stage, classes=tuple(prompts), threshold=threshold)
            return
    if from_hub or is_checkpoint(model):
        model = _exported(model, scratch / "teacher.onnx")
    with Detector(model, device=device) as detector:
        yield Teacher(
            stage=Detect(detector),
            classes=detector.classes,
            threshold=detector.spec.best_threshold or _THRESHOLD,
        )


def _exported(model: PathLike, output: Path) -> Path:
    from edgedet.api import export_model

    export_model(model, output)
    return output


def _require_transformers() -> None:
    if find_spec("transformers") is None:
        raise EdgedetError("A teacher from the hub needs: pip install '.[hub]'")


def _model_type(folder: Path) -> str:
    try:
        return str(json.loads((folder / "config.json").read_bytes())["model_type"])
    except (OSError, ValueError, KeyError, TypeError):
        return ""  # Export says what is wrong with it.
