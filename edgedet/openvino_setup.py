"""The one place that imports OpenVINO, and says where it is used."""

from __future__ import annotations

import platform
import sys
import threading
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# Importing this converter sends a usage event and writes to the home folder. OpenVINO imports it
# unasked, and does without it if that fails.
_CONVERTER = "openvino.tools.ovc"
_importing = threading.Lock()


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def openvino_installed() -> bool:
    """Whether the `[openvino]` extra is there. This imports nothing."""
    return find_spec("openvino") is not None


@cache
def load_openvino() -> ModuleType:
    """Return the `openvino` module, without having loaded its telemetry."""
    with _importing:
        if "openvino" in sys.modules:
            return import_module("openvino")
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
        try:
            openvino = import_module("openvino")
        finally:
            del sys.modules[_CONVERTER]
        vars(openvino)["convert_model"] = _convert_model
        return openvino


def _convert_model(*arguments: Any, **options: Any) -> Any:
    """`openvino.convert_model`, for a calling program that wants it. It is loaded on first use."""
    return import_module(_CONVERTER).convert_model(*arguments, **options)
