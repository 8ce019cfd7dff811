"""The Python API: a model file in, boxes out."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgedet.cuda.driver import using_gpu
from edgedet.detections import Detections
from edgedet.errors import EdgedetError
from edgedet.files import PathLike, require_file
from edgedet.formats.model_file import model_kind, read_spec
from edgedet.runtime.backend import Backend
from edgedet.spec import ModelSpec

if TYPE_CHECKING:
    from edgedet.media.inputs import Sources
    from edgedet.media.sources import Frame, Source

Device = str  # "auto", "cpu", "cuda" or "cuda:N".

_MAX_THREADS = 1024
# A back end keeps scores strictly above its threshold, and may round differently. So it is given a
# slightly lower one, and `Detections.above` has the last word.
_THRESHOLD_MARGIN = 1e-4
_STREAM_ATTRIBUTES = ("handle", "cuda_stream", "ptr")  # Of PyCUDA, PyTorch and CuPy.


class Detector:
    """Finds objects with a plan, ONNX or TorchScript file. Threads may share one, and take turns.

        with Detector("model.plan", score_thr=0.4) as detector:
            found = detector("street.jpg")

    Args:
        path: The model. Its kind is read from its content, not from its name.
        score_thr: Keep scores of at least this. By default, all that the model lets through.
        device: A plan needs a GPU and an ONNX file runs on the CPU. With "auto", TorchScript
            runs on a GPU if PyTorch has one. "cuda:1" names a GPU; "cuda" is that of the current
            CUDA context, or else the first.
        stream: The CUDA stream to run on: its handle, or a PyCUDA, CuPy or PyTorch stream.
        threads: How many CPU threads run the network. By default, one for each core.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        score_thr: float | None = None,
        device: Device = "auto",
        stream: Any = None,
        threads: int | None = None,
    ) -> None:
        if score_thr is not None and not (isinstance(score_thr, Real) and 0 <= score_thr <= 1):
            raise EdgedetError(f"The score threshold must be 0 to 1, not {score_thr!r}.")
        parse_device(device)
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= _MAX_THREADS):
            raise EdgedetError(
                f"The number of threads must be 1 to {_MAX_THREADS}, not {threads!r}."
            )
        self.path = Path(path)
        self.spec = read_spec(path)
        self.score_thr = None if score_thr is None else float(score_thr)
        self._stream = stream  # The object owns the handle, so it must live as long as we do.
        self._lock = threading.RLock()
        self._closed = False
        spec = _with_threshold(self.spec, self.score_thr)
        self.backend = _open_backend(self.path, spec, device, _stream_handle(stream), threads)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.spec.classes

    def __call__(self, image: Any) -> Detections:
        """Detect in one image, and return its boxes in its own pixels, best score first.

        Args:
            image: An image file's path, or an (H, W, 3) uint8 BGR array: a NumPy array or, on a
                GPU, a GPU array.

        Raises:
            EdgedetError: If it is anything else, or unreadable. The detector can still be used.
        """
        return self.batch([image])[0]

    def batch(self, images: Iterable[Any]) -> list[Detections]:
        """Detect in any number of images or image files of any sizes, `spec.batch` at a time."""
        if isinstance(images, (str, os.PathLike)):
            raise EdgedetError(
                "Detector.batch takes a list of images. For a folder or video, use Detector.stream."
            )
        results: list[Detections] = []
        remaining = (_as_array(image, self.backend.on_gpu) for image in images)
        while chunk := list(islice(remaining, self.spec.batch)):
            with self._exclusive_use():
                results += self.backend.detect(chunk)
        if self.score_thr is None:
            return results
        return [found.above(self.score_thr) for found in results]

    def stream(self, source: Sources | Source) -> Generator[tuple[Frame, Detections], None, None]:
        """Yield each frame with its detections, while the next frames are decoded.

        Args:
            source: A video, image, folder, camera or stream, or a list of them. Give the result
                of `open_source` to read its counts and problems; it is then yours to close.
        """
        from edgedet.media.sources import Source, open_source  # PyAV takes long to import.

        with nullcontext(source) if isinstance(source, Source) else open_source(source) as opened:
            for frames in opened.batches(self.spec.batch):
                yield from zip(frames, self.batch([frame.image for frame in frames]), strict=True)

    def pinned_frame(self, height: int, width: int) -> np.ndarray:
        """Return a (height, width, 3) uint8 array to fill, which a GPU reads with no extra copy."""
        if height < 1 or width < 1:
            raise EdgedetError(f"A frame cannot be {height} pixels high and {width} wide.")
        with self._exclusive_use():
            return self.backend.pinned_frame(height, width)

    def close(self) -> None:
        """Free the model, after any call in progress. A second call does nothing."""
        with self._lock:
            self._closed = True
            self.backend.close()

    def __enter__(self) -> Detector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Detector {self.path}: {self.spec.family}, {self.backend.name}>"

    @contextmanager
    def _exclusive_use(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise EdgedetError(f"The detector for {self.path} is closed. Open a new one.")
            yield


def parse_device(device: object) -> tuple[str, int | None]:
    """Return "auto", "cpu" or "cuda", and the GPU's index if `device` names one.

    `device` is text such as "cuda:1", or a `torch.device`.
    """
    match = re.fullmatch(r"(auto|cpu|cuda)|cuda:([0-9]{1,4})", str(device))
    if not match:
        raise EdgedetError(
            f"The device must be 'auto', 'cpu', 'cuda' or a GPU such as 'cuda:1', not {device!r}."
        )
    return (match[1], None) if match[1] else ("cuda", int(match[2]))


def _with_threshold(spec: ModelSpec, score_thr: float | None) -> ModelSpec:
    """Let the back end drop low scores early. No box changes: they never suppress higher ones."""
    floor = (score_thr or 0) - _THRESHOLD_MARGIN
    if floor <= spec.decode.selection.score_thr:
        return spec
    selection = replace(spec.decode.selection, score_thr=floor)
    return replace(spec, decode=replace(spec.decode, selection=selection))


def _stream_handle(stream: Any) -> int | None:
    if stream is None:
        return None
    candidates = [stream, *(getattr(stream, name, None) for name in _STREAM_ATTRIBUTES)]
    for value in candidates:
        if isinstance(value, Integral) or type(value).__name__ in ("CUstream", "cudaStream_t"):
            return int(value)  # type: ignore[arg-type]
    raise EdgedetError(
        f"A {type(stream).__name__} is not a CUDA stream. "
        "Give a PyCUDA, CuPy or PyTorch stream, or its handle as an integer."
    )


def _open_backend(
    path: Path, spec: ModelSpec, device: Device, stream: int | None, threads: int | None
) -> Backend:
    kind = model_kind(path)
    device, gpu_index = parse_device(device)
    if kind == "plan":
        if device == "cpu":
            raise EdgedetError(f"{path} is a plan, which needs a GPU. On a CPU, use an ONNX file.")
        from edgedet.engine.plan_backend import PlanBackend

        with using_gpu(gpu_index):
            return PlanBackend(path, spec, stream=stream)
    if kind == "onnx":
        if device == "cuda":
            raise EdgedetError(
                f"{path} is an ONNX file, which runs on the CPU.\n"
                "For a GPU, make a plan from it with `edgedet build`."
            )
        from edgedet.runtime.onnx_runtime import OnnxBackend

        return OnnxBackend(path, spec, threads=threads)

    try:
        import torch
    except ModuleNotFoundError:
        raise EdgedetError(
            f"{path} is a TorchScript file, which needs PyTorch.\n"
            "Run `pip install torch torchvision`, or export to ONNX."
        ) from None
    if device != "cpu" and torch.cuda.is_available():
        from edgedet.runtime.torchscript_gpu import TorchScriptGpuBackend

        with using_gpu(gpu_index):
            return TorchScriptGpuBackend(path, spec, stream=stream)
    if device == "cuda":
        raise EdgedetError("PyTorch finds no CUDA GPU. `edgedet doctor` shows what is missing.")
    from edgedet.runtime.torchscript import TorchScriptBackend

    return TorchScriptBackend(path, spec, threads=threads)


def _read_still(path: PathLike) -> np.ndarray:
    """Read an image file, and refuse whatever holds more than one picture."""
    from edgedet.media.images import count_pages, read_image  # Arrays need no Pillow.

    advice = "For a video, folder, camera or stream, use Detector.stream."
    if "://" in str(path):  # Not shown, as it may hold a password.
        raise EdgedetError(f"An address is not an image file.\n{advice}")
    try:
        pages = count_pages(require_file(path, "image"))  # First, as it reads only the header.
    except EdgedetError as error:
        raise EdgedetError(f"{error}\n{advice}") from None
    if pages > 1:
        raise EdgedetError(f"{path} holds {pages} pictures. Use Detector.stream to get each.")
    return read_image(path)


def _as_array(image: Any, on_gpu: bool) -> Any:
    """Return `image` as an (H, W, 3) uint8 array that the back end can read."""
    if isinstance(image, (str, os.PathLike)):
        return _read_still(os.fspath(image))
    if isinstance(image, np.ndarray):
        shape, dtype = image.shape, image.dtype
    elif (interface := getattr(image, "__cuda_array_interface__", None)) is not None:
        if not on_gpu:
            raise EdgedetError(
                "This detector runs on the CPU. Copy the GPU array to a NumPy array."
            )
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    elif image is None:
        raise EdgedetError("The image is None. cv2.imread returns that for a file it cannot read.")
    else:
        raise EdgedetError(
            "An image must be a path or a (height, width, 3) uint8 BGR array, not a "
            f"{type(image).__name__}.\nFor several images, use Detector.batch."
        )
    if dtype != np.uint8 or len(shape) != 3 or shape[2] != 3 or 0 in shape:
        raise EdgedetError(
            f"An image must be (height, width, 3) uint8 BGR, not {shape} {dtype}. Convert it first."
        )
    return image
