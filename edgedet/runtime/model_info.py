"""Describes a model file, for `edgedet info`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from edgedet.files import PathLike
from edgedet.formats.foreign import is_foreign, stated_spec
from edgedet.formats.model_file import model_kind, read_spec
from edgedet.spec import DEFAULT_THRESHOLD

_KINDS = {"onnx": "ONNX", "torchscript": "TorchScript", "plan": "TensorRT plan"}
_GROUPS = {
    "class": "within each class, so classes can overlap",
    "level": "within each level",
    "all": "across classes, so an object gets one class",
}


def describe_model(path: PathLike) -> dict[str, Any]:
    """Return the file's name, kind, bytes and input size, and its spec's fields, as JSON data.

    Another tool's ONNX file is described from its metadata, and is not converted. What only its
    graph tells, the rows and kind of its scores, is then left out.
    """
    foreign = is_foreign(path)
    spec = stated_spec(Path(path)) if foreign else read_spec(path)
    fields = json.loads(spec.to_json())
    if foreign:
        del fields["decode"]["rows"], fields["decode"]["scores"]
    return {
        "file": str(path),
        "kind": model_kind(path),
        "bytes": Path(path).stat().st_size,
        "size": list(spec.preprocess.size),
        **fields,
    }


def format_description(model: dict[str, Any]) -> str:
    """Return the result of `describe_model` as a table for the terminal."""
    preprocess, selection = model["preprocess"], model["decode"]["selection"]
    size = "{}x{} (height x width)".format(*preprocess["size"])
    if preprocess["canvas"] != preprocess["size"]:
        size += ", padded to {}x{}".format(*preprocess["canvas"])
    size += ", keeping the aspect ratio" if preprocess["keep_ratio"] else ", stretched"
    if preprocess["padding"] == "centred":
        size += ", centred"
    if model["trained_size"]:
        size += ", trained at {}x{}".format(*model["trained_size"])
    threshold = f"{DEFAULT_THRESHOLD:g}, the default: the model carries none of its own"
    if model["best_threshold"] is not None:
        why = "its maker's default" if model["origin"] else "fitted in training"
        threshold = f"{model['best_threshold']:g}, {why}"
    tools = [f"{key} {value}" for key, value in model["built_with"].items() if key != "source"]
    nms = f"none is needed; the best boxes are chosen in mode {model['nms']}"
    if selection["use_nms"]:
        nms = f"{model['nms']}, at IoU {selection['iou_thr']:g}, {_GROUPS[selection['nms_group']]}"
    rows = {
        "File": f"{model['file']} ({_KINDS[model['kind']]}, {model['bytes'] / 1e6:.1f} MB)",
        "Family": model["family"],
        "Origin": model["origin"],
        "Licence": model["licence"],
        "Precision": model["precision"],
        "Size": size,
        "Batch": str(model["batch"]),
        "Classes": f"{len(model['classes'])}: {', '.join(model['classes'])}",
        "Boxes": f"up to {selection['max_per_img']}, with scores above {selection['score_thr']:g}",
        "Threshold": threshold,
        "NMS": nms,
        "Built with": ", ".join(tools) or "unknown",
    }
    return "\n".join(f"{name:<12}{printable(text)}" for name, text in rows.items() if text)


def printable(text: str) -> str:
    """Escape control characters, so that a name in a file cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
