"""What is installed, what is missing, and the command that fixes it."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Literal

from edgedet import __version__
from edgedet.cuda import nvrtc
from edgedet.cuda.driver import Gpu, gpu_available, gpu_problem
from edgedet.cuda.jetson import INSTALL_JETPACK, Jetson, read_jetson
from edgedet.cuda.versions import (
    bindings_major,
    cuda_12_command,
    driver_version,
    installed_version,
)
from edgedet.engine import trt
from edgedet.errors import EdgedetError
from edgedet.onnx_setup import load_onnxruntime

# "missing" limits what this machine can do. "problem" is a set-up that is wrong.
Status = Literal["ok", "missing", "problem"]

_REQUIRED = {  # Module -> its title and package.
    "numpy": ("NumPy", "numpy"),
    "PIL": ("Pillow", "pillow"),
    "onnx": ("ONNX", "onnx"),
    "onnxruntime": ("ONNX Runtime", "onnxruntime"),
    "av": ("PyAV", "av"),
}
_TRAINING = (
    "torch",
    "torchvision",
    "timm",
    "mmengine",
    "onnxsim",
    "faster_coco_eval",
    "matplotlib",
)
_EXTRAS = {  # Extra -> its title, its package, and what needs it.
    "hub": ("Hub models", "transformers", "Converting Hugging Face's detectors"),
    "openvino": ("OpenVINO", "openvino", "The faster back end for x86 CPUs"),
    "serve": ("Service", "aiohttp", "`edgedet serve`"),
}
_OPENCV_WHEELS = (
    "opencv-python",
    "opencv-python-headless",
    "opencv-contrib-python",
    "opencv-contrib-python-headless",
)
_OLDEST_JETSON_LINUX = (36, 4)  # That of JetPack 6.1.


@dataclass(frozen=True)
class Finding:
    """One line of the report, and the step that mends it if there is one."""

    name: str
    status: Status
    detail: str
    fix: str = ""


def diagnose() -> list[Finding]:
    """Examine this machine. It loads the libraries, and the kernels if there is a GPU."""
    jetson = read_jetson()
    system = f"{__version__}, Python {platform.python_version()}, {platform.machine()}"
    findings = [Finding("edgedet", "ok", system), *_required()]
    if jetson:
        findings += check_jetson(jetson)
    return [*findings, *_gpu(jetson), *_tensorrt(), *_training(), *_extras()]


def format_findings(findings: list[Finding]) -> str:
    """Return the table that `edgedet doctor` prints, with each fix under its finding."""
    lines = []
    for finding in findings:
        lines.append(f"{finding.status:<9}{finding.name:<15}{finding.detail}")
        if finding.fix:
            lines.append(f"{'':<24}{finding.fix}")
    return "\n".join(lines)


def _failed(name: str, status: Status, error: EdgedetError) -> Finding:
    cause, _, fix = str(error).partition("\n")
    return Finding(name, status, cause, fix)


def _last_line(problem: Exception) -> str:
    return str(problem).strip().rpartition("\n")[2][:200]


def _required() -> Iterator[Finding]:
    for module, (name, package) in _REQUIRED.items():
        try:
            loaded = load_onnxruntime() if module == "onnxruntime" else import_module(module)
            yield Finding(name, "ok", loaded.__version__)
        except EdgedetError as error:
            yield _failed(name, "problem", error)
        except Exception as problem:  # A binary that does not fit can raise anything.
            fix = f"Run: pip install --force-reinstall --no-deps {package}"
            yield Finding(name, "problem", f"It does not load: {_last_line(problem)}", fix)


def check_jetson(jetson: Jetson) -> Iterator[Finding]:
    """Look for the usual mistakes: pip's wheels in front of JetPack's, and a slow power mode."""
    if jetson.linux < _OLDEST_JETSON_LINUX:
        yield Finding("Jetson", "problem", str(jetson), "Flash JetPack 6.1 or later.")
    else:
        yield Finding("Jetson", "ok", str(jetson))
    version = installed_version("numpy")
    if version and not version.startswith("1."):
        detail = f"JetPack's OpenCV and PyTorch are built for NumPy 1.x, not {version}."
        yield Finding("NumPy", "problem", detail, "Run: pip install 'numpy<2'")
    for wheel in filter(installed_version, _OPENCV_WHEELS):
        detail = f"pip's {wheel} hides JetPack's OpenCV, which has GStreamer, from other programs."
        yield Finding("OpenCV", "missing", detail, f"Run: pip uninstall {wheel}")

    if mode := re.search(r"Power Mode: *(\S+)", _output("nvpmodel", "-q")):
        fix = "" if "MAXN" in mode[1] else "For full speed, choose MAXN: sudo nvpmodel -m NUMBER"
        yield Finding("Power mode", "ok", mode[1], fix)
    if _has_hardware_decoder():
        yield Finding("Video decoder", "ok", "nvv4l2decoder")
    else:
        fix = "Run: sudo apt install gstreamer1.0-tools nvidia-l4t-gstreamer"
        yield Finding("Video decoder", "missing", "Video is decoded on the CPU.", fix)


def _has_hardware_decoder() -> bool:
    try:
        from edgedet.media.gstreamer import has_element
    except (ImportError, OSError):  # It needs PyAV, which has a finding of its own.
        return False
    return has_element("nvv4l2decoder")


def _output(*command: str) -> str:
    try:
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, text=True, errors="replace", timeout=30
        )
    except (OSError, subprocess.SubprocessError):
        return ""


def _gpu(jetson: Jetson | None) -> Iterator[Finding]:
    driver = driver_version()
    if problem := gpu_problem():
        status: Status = "problem" if driver or jetson else "missing"
        yield Finding("GPU", status, f"None can be used: {problem}.", _gpu_fix(driver, jetson))
        return
    assert driver
    try:
        gpu = Gpu()
        device = f"{gpu.device}, {gpu.device.multiprocessors} multiprocessors"
        bindings = installed_version("cuda-bindings")
        versions = f"driver for CUDA {driver[0]}.{driver[1]}, bindings {bindings}"
        yield Finding("GPU", "ok", f"{device}, {versions}")
        with gpu.current():
            gpu.load_kernels()
        gpu.close()
        yield Finding(
            "Kernels", "ok", f"NVRTC {nvrtc.load_nvrtc()[1]} compiles them, and they load"
        )
    except EdgedetError as error:
        yield _failed("Kernels", "problem", error)


def _gpu_fix(driver: tuple[int, int] | None, jetson: Jetson | None) -> str:
    if driver is None and jetson:
        return f"Run `{INSTALL_JETPACK}`. A container needs --runtime nvidia."
    if driver is None:
        return "ONNX files run on the CPU. For a GPU, install NVIDIA's driver (580 or later)."
    bindings = installed_version("cuda-bindings")
    if driver[0] < 12:
        return "Install a newer NVIDIA driver: 580 or later."
    if bindings is None or bindings_major() > driver[0]:
        if driver[0] == 12 and not jetson:
            return f"Install driver 580 or later or, in edgedet's folder, run: {cuda_12_command()}"
        return f"Run: pip install 'cuda-bindings=={driver[0]}.*'"
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return "CUDA_VISIBLE_DEVICES may hide the GPU. Run: unset CUDA_VISIBLE_DEVICES"
    if jetson:
        return "Run `sudo usermod -aG video,render $USER`, and log in again."
    return "Check `nvidia-smi`. After a driver update, reboot. A container needs --gpus all."


def _tensorrt() -> Iterator[Finding]:
    packages = trt.installed_packages()
    if not packages:
        advice = trt.install_advice(trt.CLASSIC if gpu_available() else trt.RTX)
        yield Finding("TensorRT", "missing", "Plans can be neither built nor run.", advice)
    for package in packages:
        try:
            version = trt.load_tensorrt(package).version
        except EdgedetError as error:
            yield _failed(trt.TITLES[package], "problem", error)
        else:
            role = ", which builds the plans" if package == trt.builder_package() else ""
            yield Finding(trt.TITLES[package], "ok", version + role)


def _training() -> Iterator[Finding]:
    if absent := [module for module in _TRAINING if not find_spec(module)]:
        detail = f"Training and export need {', '.join(absent)}. Building and running do not."
        yield Finding(
            "Training", "missing", detail, "In edgedet's folder, run: pip install '.[train]'"
        )
        return
    try:
        import torch

        from edgedet.cuda.torch_support import require_torch_kernels
    except Exception as problem:  # torchvision raises several kinds beside another PyTorch.
        fix = "Install torch and torchvision together, from the same build."
        yield Finding("Training", "problem", f"It does not load: {_last_line(problem)}", fix)
        return
    if torch.cuda.is_available():
        try:
            require_torch_kernels()
            yield Finding("Training", "ok", f"PyTorch {torch.__version__} on the GPU")
        except EdgedetError as error:
            yield _failed("Training", "problem", error)
    elif gpu_available():
        detail = f"PyTorch {torch.__version__} cannot use the GPU, so it trains on the CPU."
        yield Finding("Training", "missing", detail, "Install a build for this driver's CUDA.")
    else:
        yield Finding("Training", "ok", f"PyTorch {torch.__version__} on the CPU")


def _extras() -> Iterator[Finding]:
    """Read the versions from the packages' records: importing them would take seconds."""
    for extra, (name, package, use) in _EXTRAS.items():
        fix = f"In edgedet's folder, run: pip install '.[{extra}]'"
        if version := installed_version(package):
            yield Finding(name, "ok", f"{package} {version}")
        else:
            yield Finding(name, "missing", f"{use} needs {package}.", fix)
