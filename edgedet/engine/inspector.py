"""Reads the JSON of TensorRT's engine inspector: each layer's kind and precision."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# TensorRT 10 has prose such as "Channel major FP16 format", or a type's name as 11 has.
_PRECISIONS = {"int8": r"\bint8\b", "fp16": r"\b(fp16|half)\b", "fp32": r"\b(fp32|float)\b"}
_CONVOLUTION = re.compile("conv|correlation", re.IGNORECASE)


@dataclass(frozen=True)
class EngineLayer:
    """One layer of a built engine. TensorRT may have fused several ONNX nodes into it."""

    name: str
    precision: str  # "int8", "fp16", "fp32", or "" if the inspector does not say.
    is_convolution: bool


def read_layers(report: str | None) -> list[EngineLayer]:
    """Return the layers in `get_engine_information`'s JSON. TensorRT does not promise its form."""
    try:
        entries = json.loads(report or "", strict=False)["Layers"]
    except (ValueError, KeyError):
        return []
    return [_layer(entry if isinstance(entry, dict) else {"Name": entry}) for entry in entries]


def _layer(entry: dict[str, Any]) -> EngineLayer:
    # An INT8 convolution may write floats, so the input is what tells.
    tensor = (entry.get("Inputs") or entry.get("Outputs") or [{}])[0]
    data_type = (tensor.get("Datatype") or tensor.get("Format/Datatype", "")).lower()
    matching = (name for name, pattern in _PRECISIONS.items() if re.search(pattern, data_type))
    described = " ".join(entry.get(key, "") for key in ("LayerType", "ParameterType"))
    # Convolution kernels have "fprop", for forward propagation, in their names.
    is_convolution = bool(_CONVOLUTION.search(described)) or "fprop" in entry.get("TacticName", "")
    return EngineLayer(
        name=entry.get("Name", ""), precision=next(matching, ""), is_convolution=is_convolution
    )


def int8_note(layers: Sequence[EngineLayer]) -> str:
    """Say how much of a plan built from an INT8 graph really runs in INT8."""
    precisions = [layer.precision for layer in layers if layer.is_convolution]
    if not any(precisions):
        return (
            "TensorRT does not say which layers run in INT8. Compare with FP16: `edgedet profile`."
        )
    if "int8" not in precisions:
        return (
            f"This plan gains nothing from INT8: none of its {len(precisions)} convolutions runs "
            "in INT8 here. Build with --fp16, which is more accurate."
        )
    return f"{precisions.count('int8')} of {len(precisions)} convolutions run in INT8."
