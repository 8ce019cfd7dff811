"""Finds and loads TensorRT or TensorRT-RTX, and collects the errors that it logs."""

from __future__ import annotations

import logging
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from edgedet.cuda.driver import gpu_available
from edgedet.cuda.jetson import INSTALL_JETPACK, read_jetson
from edgedet.cuda.versions import cuda_12_command, driver_version
from edgedet.errors import EdgedetError

# The names of the packages, which are also the keys in a plan's `built_with`.
CLASSIC, RTX = "tensorrt", "tensorrt-rtx"
TITLES = {CLASSIC: "TensorRT", RTX: "TensorRT-RTX"}

_OLDEST_RELEASE = {CLASSIC: (10, 3), RTX: (1, 4)}
_NEWEST_MAJOR = {CLASSIC: 11, RTX: 1}
_log = logging.getLogger("edgedet.tensorrt")


def installed_packages() -> list[str]:
    """Return which of `CLASSIC` and `RTX` are installed, in that order, without importing them."""
    return [package for package in TITLES if find_spec(package.replace("-", "_"))]


def builder_package() -> str | None:
    """Return the package that can build here. TensorRT times kernels, so it needs a GPU."""
    return next((p for p in installed_packages() if p == RTX or gpu_available()), None)


def install_advice(package: str) -> str:
    """Return a sentence on how to install `CLASSIC` or `RTX` on this machine."""
    if read_jetson():
        return f"Run `{INSTALL_JETPACK}`, and make the venv with --system-site-packages."
    driver = driver_version()
    if package == CLASSIC and driver and driver[0] == 12:
        return f"In edgedet's folder, run: {cuda_12_command()}"
    return f"In edgedet's folder, run: pip install '.[{'rtx' if package == RTX else package}]'"


def is_out_of_memory(reason: str) -> bool:
    """Whether a message of TensorRT's tells of too little memory."""
    words = "out ?of ?memory|insufficient (device )?memory|insufficient workspace|bad_alloc"
    return bool(re.search(words, reason, re.IGNORECASE))


class TensorRT:
    """One of the two libraries. `api` is its module."""

    def __init__(self, package: str, api: Any) -> None:
        self.package = package
        self.api = api
        self.version = api.__version__
        self.is_rtx = package == RTX
        self.release = tuple(map(int, re.findall(r"\d+", self.version)[:2]))
        oldest, newest = _OLDEST_RELEASE[package], _NEWEST_MAJOR[package]
        if self.release < oldest or self.release[0] > newest:
            fix = "Use JetPack 6.1 or later." if read_jetson() else install_advice(package)
            raise EdgedetError(
                f"{self} is not supported: edgedet needs {oldest[0]}.{oldest[1]} to {newest}.x.\n"
                f"{fix}"
            )
        self.errors: deque[str] = deque(maxlen=20)
        self.warning_level = logging.DEBUG  # A build warns of much that no user can act on.
        self.logger = _logger(self)

    def __str__(self) -> str:
        return f"{TITLES[self.package]} {self.version}"

    @contextmanager
    def showing_warnings(self) -> Iterator[None]:
        """Log TensorRT's warnings as warnings. At load, they tell of a plan that may hang."""
        before, self.warning_level = self.warning_level, logging.WARNING
        try:
            yield
        finally:
            self.warning_level = before

    def reason(self) -> str:
        """Return the first error logged since the last call, as one line."""
        first = next(iter(self.errors.copy()), "it gave no reason")
        self.errors.clear()
        return " ".join(first.split())[:400].rstrip(".")


@cache
def load_tensorrt(package: str) -> TensorRT:
    """Import `CLASSIC` or `RTX`, once.

    Raises:
        EdgedetError: It is missing, does not load, or is of a release that is not supported.
    """
    try:
        return TensorRT(package, import_module(package.replace("-", "_")))
    except (ImportError, OSError) as problem:
        state = f"does not load: {problem}" if package in installed_packages() else "is missing"
        raise EdgedetError(f"{TITLES[package]} {state}.\n{install_advice(package)}") from None


def _logger(library: TensorRT) -> Any:
    api = library.api

    class Logger(api.ILogger):  # type: ignore[name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(api.ILogger.ERROR):
                library.errors.append(message)
            if int(severity) == int(api.ILogger.WARNING):
                _log.log(library.warning_level, "%s warns: %s", library, message)
            else:
                _log.debug("%s: %s", severity.name, message)

    return Logger()
