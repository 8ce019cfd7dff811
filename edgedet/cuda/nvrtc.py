"""Compiles the kernels for one GPU architecture on first use, and keeps the result on disk."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from edgedet.cache import read_cache, write_cache
from edgedet.cuda.jetson import INSTALL_JETPACK, read_jetson
from edgedet.cuda.versions import bindings_major, cuda_12_command, driver_version
from edgedet.errors import EdgedetError

_NVRTC_12 = ("libnvrtc.so.12", "nvrtc64_120_0.dll")
_FOLDER = Path(__file__).parent / "kernels"
_FILES = ("common.cuh", "letterbox.cu", "candidates.cu", "nms.cu", "roi_align.cu")
# With no fused multiply-add, the GPU rounds as PyTorch and NumPy do on a CPU.
_OPTIONS = ("--std=c++17", "--fmad=false")


def kernel_source() -> str:
    """Return all kernels as one program. They include nothing, so no CUDA headers are needed."""
    return "".join(f'#line 1 "{name}"\n{(_FOLDER / name).read_text("utf-8")}' for name in _FILES)


def install_command() -> str:
    """Return the command that installs the newest NVRTC of the installed bindings' CUDA."""
    if read_jetson():
        return INSTALL_JETPACK
    major = bindings_major()
    package = "nvidia-cuda-nvrtc-cu12" if major == 12 else f"'nvidia-cuda-nvrtc=={major}.*'"
    return f"pip install --upgrade {package}"


@cache
def _prefer_nvrtc_12() -> None:
    """The bindings take an NVRTC that is already loaded, or else the newest of any CUDA."""
    wheel = []
    with suppress(metadata.PackageNotFoundError):
        files = metadata.files("nvidia-cuda-nvrtc-cu12") or []
        wheel = [str(file.locate()) for file in files if file.name in _NVRTC_12]
    for library in (*wheel, *_NVRTC_12):  # JetPack's is on the system's path.
        with suppress(OSError):
            ctypes.CDLL(library)
            return


def load_nvrtc(arch: int | None = None) -> tuple[Any, str]:
    """Return NVRTC and its version, checking that it suits the driver and the GPU's `arch`."""
    if bindings_major() == 12:
        _prefer_nvrtc_12()
    from cuda.bindings import nvrtc  # The package is optional.

    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError):
        raise EdgedetError(
            f"NVRTC, which compiles the GPU kernels, is not installed.\nRun: {install_command()}"
        ) from None
    driver = driver_version()
    if driver and major > driver[0]:
        fix = "pip uninstall nvidia-cuda-nvrtc" if read_jetson() else cuda_12_command()
        raise EdgedetError(
            f"NVRTC is for CUDA {major} and the driver for CUDA {driver[0]}, so its kernels would "
            f"not load.\nIn edgedet's folder, run: {fix}"
        )
    known = nvrtc.nvrtcGetSupportedArchs()[1]
    if arch is not None and arch not in known:
        fix = install_command() if arch > min(known) else cuda_12_command()
        raise EdgedetError(
            f"NVRTC {major}.{minor} compiles for sm_{min(known)} to sm_{max(known)}, "
            f"and not for this GPU, which is sm_{arch}.\nRun: {fix}"
        )
    return nvrtc, f"{major}.{minor}"


def compile_kernels(arch: int) -> bytes:
    """Return the kernels as a cubin. Unlike PTX, it loads on an older driver of the same major."""
    nvrtc, release = load_nvrtc(arch)
    options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture=sm_{arch}")]
    _, program = nvrtc.nvrtcCreateProgram(kernel_source().encode(), b"edgedet.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            reason = log.decode(errors="replace").strip("\0\n").partition("\n")[0] or status.name
            raise EdgedetError(
                f"NVRTC {release} could not compile the kernels: {reason}\nRun: {install_command()}"
            )
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def compiled_kernels(arch: int) -> bytes:
    """`compile_kernels` through the disk cache. `arch` is 87 for compute capability 8.7."""
    key = (kernel_source(), _OPTIONS, arch, load_nvrtc(arch)[1])
    cubin = read_cache("kernels", key)
    if not cubin:
        cubin = compile_kernels(arch)
        write_cache("kernels", key, cubin)
    return cubin
