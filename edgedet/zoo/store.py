"""The folder of named models: the makers' files, our ONNX files of them, and this GPU's plans.

A file there is complete if it has its name, so using one takes no lock and no right to write.
"""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from edgedet import __version__
from edgedet.errors import EdgedetError
from edgedet.files import cache_dir, cache_root, local_path
from edgedet.formats.model_file import read_spec
from edgedet.formats.onnx_header import read_header
from edgedet.records import digest
from edgedet.zoo.catalog import Entry
from edgedet.zoo.locks import making

FOLDER = "EDGEDET_MODELS"
# In the names of converted files. Raise it when those already made should be made again.
_REVISION = 1

# What an ONNX file is for. A CPU's is FP32. A GPU's is FP16, unless that fails its check.
Target = Literal["cpu", "gpu"]

log = logging.getLogger(__name__)


def folder() -> Path:
    """Return where named models are kept. It may not exist yet."""
    chosen = os.environ.get(FOLDER)
    return local_path(chosen).expanduser() if chosen else cache_root() / "models"


def onnx_path(entry: Entry, target: Target) -> Path:
    """Return where our ONNX file of `entry` is, or will be."""
    return folder() / f"{entry.name}.{target}.v{_REVISION}.onnx"


def cached(entry: Entry) -> list[Path]:
    """Return the usable ONNX files that there are of `entry`, the CPU's first. It makes nothing."""
    return list(filter(_usable, [onnx_path(entry, "cpu"), onnx_path(entry, "gpu")]))


def model_file(entry: Entry, device: str = "cpu") -> Path:
    """Return the file that runs `entry` on `device`, and first make whatever that needs.

    Args:
        device: "cpu" gives an FP32 ONNX file, and "cuda" or "cuda:N" a plan. "auto" gives
            the plan if there are a GPU and TensorRT.
    """
    if device == "cpu":
        return onnx_file(entry, "cpu")
    from edgedet.cuda import driver
    from edgedet.engine import trt

    if device == "auto" and not (driver.gpu_available() and trt.builder_package()):
        if driver.gpu_available():
            advice = trt.install_advice(trt.CLASSIC)
            log.warning("%s runs on the CPU, as the GPU needs TensorRT. %s", entry.name, advice)
        return onnx_file(entry, "cpu")
    driver.require_gpu(f"The device {device}")
    index = device.partition(":")[2]
    with driver.using_gpu(int(index) if index else None):
        return _plan_file(entry)


def source(entry: Entry) -> str:
    """Return what `export` reads: the makers' ONNX file, now downloaded, a preset or a hub id."""
    if entry.layout is None:
        _require_extra(entry)
        return entry.source
    from edgedet.zoo.download import download

    file = folder() / entry.source.rpartition("/")[2]
    if not file.exists():
        _require_writable(entry)
    download(entry.source, file, entry.name, check=_check_onnx)
    try:
        _check_onnx(file)  # It may have been saved by hand.
    except ValueError:
        raise EdgedetError(f"{file} is cut short or damaged. Delete it, and try again.") from None
    return str(file)


def onnx_file(entry: Entry, target: Target) -> Path:
    """Return our ONNX file of `entry`, which is downloaded, converted and checked only once."""
    file = onnx_path(entry, target)
    if _usable(file):
        return file
    from edgedet.terminal import console
    from edgedet.zoo.export_process import export_in_child

    source(entry)  # Here, so that a missing extra or network stops it before any other work.
    _require_writable(entry)
    with making(file):
        if not _usable(file):
            console.print(f"Converting {entry.name} for a {target.upper()}. This happens once.")
            with _drafting(file) as draft:
                export_in_child(entry, draft, "fp16" if target == "gpu" else "fp32")
    return file


def _plan_file(entry: Entry) -> Path:
    """Return a plan for the current GPU and this TensorRT, neither of which runs another's."""
    from edgedet.cuda import driver
    from edgedet.engine import builder
    from edgedet.terminal import console
    from edgedet.zoo.download import file_sha256

    library, gpu = builder.load_builder(), driver.current_device()
    onnx = onnx_file(entry, "gpu")
    # The plugins are edgedet's, and a Jetson's power mode changes the multiprocessors.
    key = [file_sha256(onnx), __version__, str(library), str(gpu), gpu.multiprocessors]
    name = f"{entry.name}.{digest(key)[:16]}.plan"
    if _usable(folder() / name):
        return folder() / name
    # A folder that was fetched elsewhere is often mounted read-only.
    plan = (folder() if _writable(folder()) else cache_dir("models")) / name
    if _usable(plan):
        return plan
    with making(plan):
        if not _usable(plan):
            console.print(
                f"Building a plan of {entry.name} for {gpu} with {library}. This happens once, "
                "and can take minutes. The device 'cpu' needs none."
            )
            with _drafting(plan) as draft:
                for note in builder.build_plan(onnx, draft).notes:
                    console.print(note)
    return plan


@contextmanager
def _drafting(file: Path) -> Iterator[Path]:
    """Yield a path in a scratch folder, which becomes `file` if the block ends well.

    The caller holds the file's lock, so what is in that folder was left by a killed process.
    """
    scratch = file.with_name(f".{file.name}.work")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        yield scratch / file.name
        (scratch / file.name).replace(file)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _usable(file: Path) -> bool:
    try:
        read_spec(file)
    except (EdgedetError, OSError):
        return False
    return True


def _check_onnx(file: Path) -> None:
    if not read_header(file).outputs:
        raise ValueError("it holds no network")


def _writable(place: Path) -> bool:
    nearest = next(path for path in (place, *place.absolute().parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _require_writable(entry: Entry) -> None:
    if not _writable(folder()):
        raise EdgedetError(
            f"{entry.name} is not ready in {folder()}, and nothing can be written there.\n"
            f"Set {FOLDER} to a folder that you can write in."
        )


def _require_extra(entry: Entry) -> None:
    if not entry.convertible:
        raise EdgedetError(
            f"Converting {entry.name} needs an extra. In edgedet's folder, run: "
            f"pip install '.[{entry.extra}]'\nOr run `edgedet models --fetch {entry.name} --to DIR`"
            f" on a machine that has it, copy DIR here, and set {FOLDER}=DIR."
        )
