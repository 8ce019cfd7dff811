"""What another tool's ONNX file says of itself, and how each tool feeds and reads its models.

It reads only the file's header, so `edgedet info` can use it. `graph.layouts` reads the graph.
"""

from __future__ import annotations

import ast
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NoReturn

from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.formats.model_file import damaged, model_kind
from edgedet.formats.names import UNUSED, Names, listed_names
from edgedet.formats.onnx_header import OnnxHeader, read_header, weight_locations
from edgedet.spec import ONNX_KEY, Decode, ModelSpec, Preprocess, Selection, Size

Layout = Literal["yolov5", "yolov8", "yolox", "rt-detr", "rf-detr"]
# What --layout takes. Later models that kept an earlier one's tensors go by either name.
LAYOUTS: dict[str, Layout] = {
    "yolov5": "yolov5",
    "yolov8": "yolov8",
    "yolo11": "yolov8",
    "yolo26": "yolov8",
    "yolox": "yolox",
    "rt-detr": "rt-detr",
    "d-fine": "rt-detr",
    "rf-detr": "rf-detr",
}
FAMILIES: dict[Layout, str] = {
    "yolov5": "YOLOv5",
    "yolov8": "YOLO",
    "yolox": "YOLOX",
    "rt-detr": "RT-DETR",
    "rf-detr": "RF-DETR",
}
ULTRALYTICS_THRESHOLD = 0.25  # From which its `predict` shows boxes.

_LOWEST_SCORE = 0.01
_NMS_IOU = {"yolov5": 0.45, "yolov8": 0.7, "yolox": 0.65}  # Each maker's default.
_OTHER_TASKS = {
    "segment": "a segmentation",
    "pose": "a pose",
    "obb": "an oriented-box (OBB)",
    "classify": "a classification",
}


@dataclass(frozen=True, kw_only=True)
class Description:
    """A file's metadata. Ultralytics writes it as Python literals, and most tools write none."""

    header: OnnxHeader
    layout: Layout | None = None
    names: tuple[str, ...] | None = None
    size: Size | None = None  # That of the export, which a file with free axes may leave.
    stride: int = 32
    licence: str | None = None
    maker: str | None = None  # The tool and its version.
    end_to_end: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # Those that it was exported with.

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The first input with four axes: the image's. A free axis is -1."""
        return next((shape for shape in self.header.inputs.values() if len(shape) == 4), ())


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """What a file may not say of itself. Each that is given overrides the file's own word."""

    layout: str | None = None  # A key of `LAYOUTS`.
    names: Names | None = None
    licence: str | None = None
    origin: str | None = None


def is_foreign(path: PathLike) -> bool:
    """Whether `path` is an ONNX file that edgedet did not write. A damaged one is not."""
    try:
        if not Path(path).is_file() or model_kind(path) != "onnx":
            return False
        return ONNX_KEY.encode() not in read_header(Path(path)).metadata
    except (EdgedetError, OSError, ValueError):
        return False


def read_description(path: Path) -> Description:
    """Return what a file says of itself. Refuse one that says that it is no plain detector."""
    try:
        header = read_header(path)
    except ValueError as problem:
        raise damaged(path, problem) from None
    texts = {
        key.decode(errors="replace"): value.decode(errors="replace")
        for key, value in header.metadata.items()
    }
    licence = texts.get("license") or texts.get("licence")
    if not {"names", "stride"} <= texts.keys():
        return Description(header=header, licence=licence)
    if (task := texts.get("task", "detect")) != "detect":
        refuse_task(path, task)

    layout: Layout = "yolov8" if "task" in texts else "yolov5"  # YOLOv5 has no other keys.
    if "rtdetr" in f"{texts.get('head')} {texts.get('description')}".lower().replace("-", ""):
        layout = "rt-detr"
    try:
        height, width = map(int, ast.literal_eval(texts.get("imgsz", "[0, 0]")))
        return Description(
            header=header,
            layout=layout,
            names=listed_names(ast.literal_eval(texts["names"])),
            size=(height, width) if height else None,
            stride=max(int(float(texts["stride"])), 1),
            licence=licence,
            maker=f"{texts.get('author', '')} {texts.get('version', '')}".strip() or None,
            end_to_end=texts.get("end2end") == "True",
            options=dict(ast.literal_eval(texts.get("args", "{}"))),
        )
    except (ValueError, SyntaxError, TypeError, RecursionError, OverflowError):
        raise damaged(path, "its metadata cannot be read") from None


def weight_files(path: Path) -> list[Path]:
    """Return the files beside an ONNX file that hold its weights. Most have none."""
    try:
        files = [path.parent / location for location in weight_locations(path)]
    except ValueError as problem:
        raise damaged(path, problem) from None
    for file in files:
        if not file.is_file():
            raise EdgedetError(f"{path} has its weights in {file}, which is missing. Copy it too.")
    return files


def refuse_task(path: PathLike, task: str) -> NoReturn:
    """Refuse a model that is not a plain detector. `task` is in Ultralytics' words."""
    raise EdgedetError(
        f"{path} is {_OTHER_TASKS.get(task, f'a {task!r}')} model, and edgedet runs only "
        "detectors of upright boxes.\nExport the detection model of the same family."
    )


def export_command(path: PathLike, *options: str) -> str:
    """Return the command that converts a file, for an error to show."""
    output = f"{Path(path).stem}-edgedet.onnx"
    return shlex.join(["edgedet", "export", str(path), "-o", output, *options])


def preprocess_of(layout: Layout, size: Size, stated: Description) -> Preprocess:
    """Return how the makers of a file with this layout prepare an image."""
    unit = Preprocess(size=size, canvas=size, mean=(0.0,) * 3, std=(255.0,) * 3)
    if layout == "rt-detr":
        # Its authors and D-FINE's use Pillow. Ultralytics uses OpenCV, and only it has one output.
        by_ultralytics = stated.layout or len(stated.header.outputs) == 1
        return replace(unit, keep_ratio=False, resample="opencv" if by_ultralytics else "pillow")
    if layout == "rf-detr":  # With ImageNet's mean and std, and no antialiasing.
        return Preprocess(size=size, canvas=size, keep_ratio=False, resample="torch")
    if layout == "yolox":
        raw = replace(unit, rgb=False, std=(1.0,) * 3, pad=(114.0,) * 3)
        return replace(raw, rounding="down", map_back="one_ratio")
    centred = replace(unit, padding="centred", rounding="half_even", pad=(114 / 255,) * 3)
    return replace(centred, map_back="one_ratio") if layout == "yolov5" else centred


def selection_of(layout: Layout, *, end_to_end: bool = False, limit: int = 300) -> Selection:
    """Return how a layout's makers choose at most `limit` boxes."""
    common = Selection(score_thr=_LOWEST_SCORE, min_size=None, max_per_img=limit)
    if end_to_end or layout not in _NMS_IOU:
        return replace(common, use_nms=False, nms_pre=limit)
    return replace(common, best_class_only=True, nms_pre=3000, iou_thr=_NMS_IOU[layout])


def origin_of(path: Path, description: Description) -> str:
    """Return what a converted model says of where it came from."""
    return f"{path.name}, from {description.maker}" if description.maker else path.name


def stated_spec(path: Path) -> ModelSpec:
    """Return the spec of a file that describes itself, without reading its graph.

    Only the graph tells how many rows the head has, so `decode.rows` is not to be used.
    """
    stated = read_description(path)
    shape, options = stated.input_shape, stated.options
    size = (shape[2], shape[3]) if shape and min(shape[2:]) > 0 else stated.size
    if not (stated.layout and stated.names and size and shape):
        raise EdgedetError(
            f"{path} is another tool's ONNX file, which does not say how it is used.\n"
            f"Convert it, with --layout {'|'.join(FAMILIES)} if that asks for it:\n"
            f"{export_command(path, '--names', 'coco')}"
        )
    selection = selection_of(stated.layout, end_to_end=stated.end_to_end)
    if options.get("nms") is True and selection.use_nms:
        selection = replace(
            selection,
            score_thr=options.get("conf") or ULTRALYTICS_THRESHOLD,
            iou_thr=options.get("iou") or selection.iou_thr,
            nms_group="all" if options.get("agnostic_nms") else "class",
        )
    classes = tuple(name for name in stated.names if name != UNUSED)
    return ModelSpec(
        classes=classes,
        family=FAMILIES[stated.layout],
        batch=max(shape[0], 1),
        preprocess=preprocess_of(stated.layout, size, stated),
        decode=Decode(
            num_classes=len(classes),
            boxes="finished",
            selection=selection,
            clip="after_nms",
            rows=(1,),
        ),
        licence=stated.licence,
        origin=origin_of(path, stated),
        best_threshold=ULTRALYTICS_THRESHOLD,
    )
