"""The Python API: a model file in, boxes out."""

from __future__ import annotations

import logging
import os
import re
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgedet.box_filter import BoxFilter, ClassNames, Thresholds, read_thresholds
from edgedet.cuda.driver import using_gpu
from edgedet.detections import Detections
from edgedet.errors import EdgedetError
from edgedet.files import PathLike, require_file
from edgedet.formats.model_file import model_kind, read_spec
from edgedet.openvino_setup import is_x86, openvino_installed
from edgedet.resolve import resolve_model
from edgedet.runtime.backend import Backend
from edgedet.runtime.overlap import Lanes, Overlap
from edgedet.spec import ModelSpec
from edgedet.tiling.grid import Tile, read_tile, tile_size
from edgedet.tiling.merge import WEAKEST_PIECE
from edgedet.tiling.overlap import TiledOverlap
from edgedet.yuv import YuvImage, is_bgr

if TYPE_CHECKING:
    from edgedet.media.inputs import Sources
    from edgedet.media.sources import Frame, Source

Device = str  # "auto", "cpu", "cuda" or "cuda:N".

log = logging.getLogger(__name__)

_CPU_BACKENDS = ("auto", "openvino", "onnxruntime")
_BACKEND_VARIABLE = "EDGEDET_BACKEND"
_MAX_THREADS = 1024
# A back end keeps scores strictly above its threshold, and may round differently. So it is given a
# slightly lower one, and the filter has the last word.
_THRESHOLD_MARGIN = 1e-4
_STREAM_ATTRIBUTES = ("handle", "cuda_stream", "ptr")  # Of PyCUDA, PyTorch and CuPy.


class Detector:
    """Finds objects with a plan, ONNX or TorchScript file. Threads may share one, and take turns.

        with Detector("model.plan", score_thr=0.4) as detector:
            found = detector("street.jpg")

    Args:
        path: The model: a file, whose kind is read from its content, or a pretrained model's name.
        score_thr: Keep scores of at least this. By default, all that the model lets through.
            Classes can have their own, as in "0.4,car=0.6" or {"*": 0.4, "car": 0.6}.
        classes: The names of the classes to keep. Labels and `classes` stay those of the model.
        device: A plan needs a GPU and an ONNX file runs on the CPU. With "auto", TorchScript
            runs on a GPU if PyTorch has one. "cuda:1" names a GPU; "cuda" is that of the current
            CUDA context, or else the first.
        stream: The CUDA stream to run on: its handle, or a PyCUDA, CuPy or PyTorch stream.
        threads: How many CPU threads run the network. By default, one for each core.
        backend: What runs an ONNX file: "openvino", "onnxruntime" or "auto", which is OpenVINO on
            x86 if it is installed and can run the file. By default $EDGEDET_BACKEND, or "auto".
        tile: Detect in overlapping tiles too, to find small objects in large images. True chooses
            their size from the model's scale. Or give their side, or (height, width), in pixels.
        exact_int8: Round an INT8 file as a plan would, even if ONNX Runtime is faster without.

    Attributes:
        tile: The tiles' height and width in pixels of the source, or None.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        score_thr: Thresholds | None = None,
        classes: ClassNames | None = None,
        device: Device = "auto",
        stream: Any = None,
        threads: int | None = None,
        backend: str | None = None,
        tile: Tile = False,
        exact_int8: bool = False,
    ) -> None:
        read_tile(tile)
        read_thresholds(score_thr)
        parse_device(device)
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= _MAX_THREADS):
            raise EdgedetError(
                f"The number of threads must be 1 to {_MAX_THREADS}, not {threads!r}."
            )
        backend = _chosen_backend(backend)
        self.path = resolve_model(path, device=str(device))
        self.spec = read_spec(self.path)
        self.filter = BoxFilter(self.spec.classes, classes=classes, score_thr=score_thr)
        self.score_thr = None if score_thr is None else self.filter.lowest
        self._filters = score_thr is not None or classes is not None
        self._stream = stream  # The object owns the handle, so it must live as long as we do.
        self._lock = threading.RLock()
        self._closed = False
        spec = self.spec
        self.tile = tile_size(
            tile, spec.preprocess.size, spec.trained_size, spec.trained_image_size
        )
        if self.score_thr is not None:  # Weak pieces of an object help to make its box whole.
            spec = _with_threshold(spec, self.score_thr * (WEAKEST_PIECE if self.tile else 1))
        self.backend = _open_backend(
            self.path, spec, device, _stream_handle(stream), threads, backend, exact_int8
        )
        self._lanes = Lanes(self.backend)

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
        """Detect in any number of images or image files of any sizes, `spec.batch` at a time.

        The images of a list or tuple are worked on side by side, where that is faster.
        """
        if isinstance(images, (str, os.PathLike)):
            raise EdgedetError(
                "Detector.batch takes a list of images. For a folder or video, use Detector.stream."
            )
        results: list[Detections] = []
        remaining = (_as_array(image, self.backend.on_gpu) for image in images)
        chunks = iter(lambda: list(islice(remaining, self.spec.batch)), [])
        # An iterator may fill one array again and again, so its images cannot wait.
        if isinstance(images, (list, tuple)) and len(images) > self.spec.batch:
            overlap = self.overlap()
            try:
                for chunk in chunks:
                    results += overlap.submit(chunk)
            finally:  # After a bad image too, the caller may change the others.
                results += overlap.drain()
            return results
        if self.tile:
            for image in remaining:
                overlap = self.overlap()
                results += overlap.submit([image]) + overlap.drain()
            return results
        for chunk in chunks:
            with self._exclusive_use():
                results += self.backend.detect(chunk)
        return list(map(self._refine, results))

    def overlap(self) -> Overlap | TiledOverlap:
        """Return a queue that trades latency for throughput, as `stream` does for files.

        Its `submit` takes up to `spec.batch` checked arrays, or frames' `pixels`.
        """
        parts = (self.backend, self._lanes, self._exclusive_use, self._refine)
        return TiledOverlap(*parts, self.tile) if self.tile else Overlap(*parts)

    def stream(self, source: Sources | Source) -> Generator[tuple[Frame, Detections], None, None]:
        """Yield each frame with its detections, while the next frames are decoded.

        Files are worked on several frames at a time. A camera's frame gets all cores at once.

        Args:
            source: A video, image, folder, camera or stream, or a list of them. Give the result
                of `open_source` to read its counts and problems; it is then yours to close.
        """
        from edgedet.media.frames import make_pixels
        from edgedet.media.sources import Source, open_source  # PyAV takes long to import.

        with nullcontext(source) if isinstance(source, Source) else open_source(source) as opened:
            batches = opened.batches(self.spec.batch, prepare=make_pixels)
            if only_files(opened):
                yield from _overlapped(batches, self.overlap())
                return
            for frames in batches:
                yield from zip(frames, self.batch([frame.pixels for frame in frames]), strict=True)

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
            self._lanes.close()
            self.backend.close()

    def __enter__(self) -> Detector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Detector {self.path}: {self.spec.family}, {self.backend.name}>"

    def _refine(self, found: Detections) -> Detections:
        return self.filter(found) if self._filters else found

    @contextmanager
    def _exclusive_use(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise EdgedetError(f"The detector for {self.path} is closed. Open a new one.")
            yield


def only_files(source: Source) -> bool:
    """Whether the next frame never keeps us waiting, as that of a camera or a pipe may."""
    return all(item.kind in ("image", "animation", "video") for item in source.inputs)


def _overlapped(
    batches: Iterator[list[Frame]], overlap: Overlap | TiledOverlap
) -> Iterator[tuple[Frame, Detections]]:
    """Yield each frame with its detections. A source's error comes after the frames before it."""
    waiting: deque[Frame] = deque()
    while True:
        try:
            frames = next(batches, None)
        except EdgedetError:
            yield from ((waiting.popleft(), found) for found in overlap.drain())
            raise
        if frames is None:
            break
        waiting.extend(frames)
        for found in overlap.submit([frame.pixels for frame in frames]):
            yield waiting.popleft(), found
    yield from ((waiting.popleft(), found) for found in overlap.drain())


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


def _with_threshold(spec: ModelSpec, score_thr: float) -> ModelSpec:
    """Let the back end drop low scores early. No box changes: they never suppress higher ones."""
    floor = score_thr - _THRESHOLD_MARGIN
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


def _chosen_backend(argument: str | None) -> str:
    name, source = argument, "The back end"
    if name is None:
        name = os.environ.get(_BACKEND_VARIABLE, "").strip().lower() or "auto"
        source = _BACKEND_VARIABLE
    if name not in _CPU_BACKENDS:
        raise EdgedetError(f"{source} must be 'auto', 'openvino' or 'onnxruntime', not {name!r}.")
    return name


def _open_onnx(
    path: Path, spec: ModelSpec, threads: int | None, backend: str, exact_int8: bool
) -> Backend:
    if backend == "openvino" and not (is_x86() and openvino_installed()):
        raise EdgedetError(
            "The back end 'openvino' needs an x86 CPU and OpenVINO.\n"
            "Run `pip install '.[openvino]'`, or choose 'auto'."
        )
    if backend != "onnxruntime" and is_x86() and openvino_installed():
        from edgedet.runtime.openvino_backend import CannotRunError, OpenVinoBackend

        try:
            return OpenVinoBackend(path, spec, threads=threads)
        except CannotRunError as problem:
            if backend == "openvino":
                raise
            log.debug("%s", problem)  # The back end's name shows what runs instead.
    from edgedet.runtime.onnx_runtime import OnnxBackend

    return OnnxBackend(path, spec, threads=threads, exact_int8=exact_int8)


def _open_backend(
    path: Path,
    spec: ModelSpec,
    device: Device,
    stream: int | None,
    threads: int | None,
    backend: str,
    exact_int8: bool,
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
        return _open_onnx(path, spec, threads, backend, exact_int8)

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
    if isinstance(image, YuvImage):
        return image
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
    if not is_bgr(shape, dtype):
        raise EdgedetError(
            f"An image must be (height, width, 3) uint8 BGR, not {shape} {dtype}. Convert it first."
        )
    return image
