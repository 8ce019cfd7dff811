"""Recognises the files of YOLO tools, so that the first error about one says what it is."""

from __future__ import annotations

import re
import zipfile

from edgedet.errors import EdgedetError
from edgedet.files import PathLike

# A checkpoint's pickle names the classes of a whole model, or the keys of a state_dict.
_YOLO_SIGNS = re.compile(
    rb"c(ultralytics\.nn|yolov\d+\.models|yolox\.models|models\.yolo)[\w.]*\n"
    rb"|model\.0\.conv\.(conv\.)?weight"  # Ultralytics' layers are numbered, from version 5 on.
    rb"|backbone\.backbone\.stem\.conv\.conv\.weight"  # YOLOX.
)
_SEARCHED_BYTES = 1_000_000  # The first layer comes first.


def yolo_error(path: PathLike, kind: str) -> EdgedetError:
    """Return the error for a YOLO tool's file. `kind` is "checkpoint" or "config"."""
    return EdgedetError(
        f"{path} is a YOLO {kind}, and edgedet has no YOLO network.\n"
        "Export it to ONNX with its own tool, as in `yolo export model=FILE format=onnx`, and "
        "give edgedet that file.\n"
        "Its dataset can be used as it is: `edgedet train retinanet-nano --data DATASET`."
    )


def refuse_yolo_checkpoint(path: PathLike) -> None:
    """Raise if the file is a YOLO checkpoint. It needs no PyTorch, and unpickles nothing."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as stream:
                pickled = stream.read(_SEARCHED_BYTES)
    except Exception:  # It is damaged or something else, which the caller's own reader will say.
        return
    if _YOLO_SIGNS.search(pickled):
        raise yolo_error(path, "checkpoint")
