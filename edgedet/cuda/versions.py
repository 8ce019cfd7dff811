"""Which CUDA release the driver and the installed packages are for, and how to match them."""

from __future__ import annotations

import ctypes
from functools import cache
from importlib import metadata

# Those of TensorRT share their modules' names with CUDA 12's, so both cannot be installed.
_CUDA_13_PACKAGES = (
    "tensorrt",
    "tensorrt-cu13",
    "tensorrt-cu13-bindings",
    "tensorrt-cu13-libs",
    "nvidia-cuda-nvrtc",
)


@cache
def driver_version() -> tuple[int, int] | None:
    """Return the newest CUDA version that the driver supports, or None with no driver."""
    version = ctypes.c_int()
    for name in ("libcuda.so.1", "nvcuda.dll"):
        try:
            ctypes.CDLL(name).cuDriverGetVersion(ctypes.byref(version))
        except OSError:
            continue
        major, rest = divmod(version.value, 1000)  # 12060 is CUDA 12.6.
        return major, rest // 10
    return None


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def bindings_major() -> int:
    """Return the major CUDA version of cuda-bindings."""
    return int(metadata.version("cuda-bindings").partition(".")[0])


def cuda_12_command() -> str:
    """Return the command that moves a desktop's install to CUDA 12, from edgedet's folder."""
    install = "pip install '.[tensorrt-cu12]'"
    if in_the_way := list(filter(installed_version, _CUDA_13_PACKAGES)):
        return f"pip uninstall -y {' '.join(in_the_way)} && {install}"
    return install
