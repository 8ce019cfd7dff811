"""Turns another tool's ONNX detector into one of ours, and checks it against the original.

It needs only the plain install. `export.imported` adds INT8 and the other NMS modes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper
from onnx.inliner import inline_local_functions

from edgedet.detections import Detections
from edgedet.engine.onnx_check import run_onnx
from edgedet.errors import EdgedetError
from edgedet.files import atomic_write
from edgedet.formats import foreign
from edgedet.formats.foreign import Description, ImportOptions, Layout
from edgedet.formats.model_file import damaged
from edgedet.formats.names import COCO, COCO_BY_ID, choose_columns, column_names, rest_columns
from edgedet.graph.channel_copies import with_fewer_copies
from edgedet.graph.cures import cure
from edgedet.graph.layouts.find import find_head
from edgedet.graph.layouts.focus import fuse_focus
from edgedet.graph.layouts.head import Head, end_at_head
from edgedet.graph.layouts.static import Feeds, make_static, tensor_reader, tidy, with_batch_of_one
from edgedet.graph.nodes import with_opset, with_spec
from edgedet.runtime.letterbox import letterbox
from edgedet.runtime.parity.boxes import check_boxes
from edgedet.runtime.parity.check import ParityError, Reference, Run, check_parity, choose_images
from edgedet.runtime.parity.images import RealImages
from edgedet.runtime.parity.outputs import check_outputs
from edgedet.runtime.postprocess import Postprocessor
from edgedet.spec import MAX_BATCH, MAX_SIDE, Decode, ModelSpec, Size

_MAX_PIXELS = 1 << 26  # In one batch.
_SAME_BOX = 0.02  # Pixels.
_SIZES_INPUT = "orig_target_sizes"  # RT-DETR scales its boxes to this width and height.
_QUANTISED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv"}


@dataclass(frozen=True)
class Conversion:
    """An FP32 graph in our form, which is yet to be checked."""

    graph: ModelProto
    spec: ModelSpec
    reference: Reference  # What the original made of the check's images.
    notes: tuple[str, ...]


def convert(
    path: Path,
    options: ImportOptions,
    *,
    size: Size | None = None,
    batch: int | None = None,
    classes: Sequence[str] | None = None,
    real: RealImages | None = None,
) -> Conversion:
    """Read another tool's ONNX file, and end its graph in scores and finished boxes.

    Args:
        size, batch: By default the file's. Only an axis that it leaves free can take another.
        classes: Keep only these classes, and label them in this order.
        real: Images for the reference, beside generated ones.

    Raises:
        EdgedetError: If the file is no known detector, or needs an option to be read one way.
    """
    stated, layout = foreign.read_description(path), _layout_named(options.layout)
    with _reading(path):
        original = _load(path)
        image, shape = _image_input(original, path, stated, size, batch)
        size = (shape[2], shape[3])
        probe = {image: np.random.default_rng(0).random(shape, np.float32)}
        extras = _other_inputs(original, path, image, shape)
        static = make_static(original, image, probe | extras)
        head = find_head(static, path, stated, layout, probe)
        names, notes = _names(path, stated, options, head)
        columns = choose_columns(names, classes)
        rest = rest_columns(head.classes, columns, head.selection)
        graph = with_opset(end_at_head(static, head, size, columns, rest))
        # A newer opset takes as constants what an older one had as attributes.
        graph = cure(fuse_focus(make_static(graph, "images", {"images": probe[image]})))
        spec = ModelSpec(
            classes=tuple(names[column] for column in columns),
            family=foreign.FAMILIES[head.layout],
            batch=shape[0],
            preprocess=foreign.preprocess_of(head.layout, size, stated),
            decode=_decode(head, len(columns), rest_column=bool(rest)),
            licence=options.licence or stated.licence,
            origin=options.origin or foreign.origin_of(path, stated),
            best_threshold=foreign.ULTRALYTICS_THRESHOLD if stated.layout else None,
        )
        images = choose_images(spec.preprocess, real)
        results = list(_run_original(original, image, extras, head, spec, images))
    if head.chosen:
        _require_same_choice(path, head, names, size, results)
    decoder, runs = Postprocessor(spec.decode), []
    for picture, tensors in zip(images, results, strict=True):
        scores, corners = head.read(tensors, size)
        outputs = [scores[0][:, columns], corners[0]]
        if rest:
            outputs[0] = np.column_stack([outputs[0], scores[0][:, rest].max(axis=1)])
        found = decoder(outputs, spec.preprocess.geometry(*picture.shape[:2]))
        runs.append(Run(outputs, Detections(*found, spec.classes)))
    reference = Reference(name=path.name, spec=spec, images=images, runs=runs, real=real)
    return Conversion(graph, spec, reference, notes)


def write_converted(path: Path, target: Path) -> None:
    """Convert a file that describes itself to FP32, and write it once it passes its check."""
    made = convert(path, ImportOptions())
    with atomic_write(target) as temporary:
        graph = with_fewer_copies(made.graph)
        temporary.write_bytes(with_spec(graph, made.spec).SerializeToString())
        try:
            check_parity(made.reference, made.spec, partial(run_onnx, temporary))
        except ParityError as problem:
            raise EdgedetError(
                f"The converted model disagrees with {path}: {problem}.\n"
                "Please report this, with how the file was exported."
            ) from None


def single_image_graph(made: Conversion, path: Path) -> ModelProto:
    """Return the graph at batch 1, which INT8 calibrates on, for a file whose batch is fixed."""
    spec, expected = made.spec, made.reference.runs[0].outputs
    feeds = {"images": letterbox(made.reference.images[0], spec.preprocess)[None]}
    with suppress(EdgedetError), _reading(path):
        graph = with_batch_of_one(made.graph)
        found = tensor_reader(graph, spec.decode.tensors)(feeds).values()
        if all(len(values) == 1 for values in found):
            actual, geometry = [values[0] for values in found], (*spec.preprocess.size, 1, 1)
            if not check_outputs(spec.decode, [expected], [actual], [geometry], "fp32"):
                return graph
    raise EdgedetError(
        f"INT8 calibrates on one image at a time, and {path} has a fixed batch of "
        f"{spec.batch}.\nExport it again with dynamic axes, and give --batch here."
    )


def _layout_named(name: str | None) -> Layout | None:
    if name is None:
        return None
    for known, layout in foreign.LAYOUTS.items():
        if known.replace("-", "") == name.lower().replace("-", "").replace("_", ""):
            return layout
    raise EdgedetError(f"The layout must be one of {', '.join(foreign.LAYOUTS)}, not {name!r}.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Report what ONNX and its runtime cannot do with a file. Their errors share no base."""
    try:
        yield
    except Exception as problem:
        theirs = type(problem).__module__.startswith(("onnx", "google"))
        if isinstance(problem, EdgedetError) or not (theirs or isinstance(problem, RuntimeError)):
            raise
        reason = " ".join(str(problem).split())[:400].rstrip(".")
        raise EdgedetError(
            f"Cannot convert {path}: {reason}.\n"
            "Export it again with standard operators, at the size and batch that you want."
        ) from None


def _load(path: Path) -> ModelProto:
    foreign.weight_files(path)  # Names one that is missing.
    try:
        model = onnx.load(path, format="protobuf")
    except ValueError as problem:  # A file of weights that is too short.
        raise damaged(path, problem) from None
    if any(node.op_type in _QUANTISED for node in model.graph.node):
        raise EdgedetError(
            f"{path} is already quantised. Give its FP32 or FP16 file, with --int8 --calib."
        )
    if model.functions:
        model = inline_local_functions(model)
    tidy(model)
    return model


def _image_input(
    model: ModelProto, path: Path, stated: Description, size: Size | None, batch: int | None
) -> tuple[str, tuple[int, int, int, int]]:
    """Return the name of the image's input, and the shape that it is to have."""
    shapes = stated.header.inputs
    value = next((value for value in model.graph.input if len(shapes[value.name]) == 4), None)
    is_float = value is not None and value.type.tensor_type.elem_type == TensorProto.FLOAT
    if value is None or not is_float or 0 < shapes[value.name][1] != 3:
        raise EdgedetError(
            f"{path} does not take float images as (batch, 3, height, width).\n"
            "Export it again in that form, with no preprocessing inside."
        )
    own_batch, _, *sides = shapes[value.name]
    if own_batch > 0 and batch not in (None, own_batch):
        raise EdgedetError(
            f"{path} has a fixed batch of {own_batch}. For {batch}, export it again from its own "
            "tool, with that batch or with dynamic axes."
        )
    if min(sides) > 0:
        if size and list(size) != sides:
            raise EdgedetError(
                f"{path} has a fixed size of {sides[0]}x{sides[1]}. For {size[0]}x{size[1]}, "
                "export it again from its own tool, at that size or with dynamic axes."
            )
        size = (sides[0], sides[1])
    elif size and stated.layout and any(side % stated.stride for side in size):
        raise EdgedetError(f"The sides of --size must be multiples of {stated.stride} for {path}.")
    size, batch = size or stated.size, batch or (own_batch if 0 < own_batch <= MAX_BATCH else 1)
    if size is None:
        raise EdgedetError(
            f"{path} takes any size, and does not say which it was trained at. Give --size:\n"
            f"{foreign.export_command(path, '--size', '640x640')}"
        )
    if not 0 < min(size) <= max(size) <= MAX_SIDE or batch * math.prod(size) > _MAX_PIXELS:
        raise EdgedetError(
            f"A side must be 1 to {MAX_SIDE} pixels, and a batch may hold at most "
            f"{_MAX_PIXELS:,}. Change --size or --batch."
        )
    return value.name, (batch, 3, *size)


def _other_inputs(
    model: ModelProto, path: Path, image: str, shape: tuple[int, int, int, int]
) -> dict[str, np.ndarray]:
    """Return the values under which the graph gives boxes in pixels of its own input."""
    batch, _, height, width = shape
    feeds = {}
    for value in model.graph.input:
        if value.name == _SIZES_INPUT:
            kind = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            feeds[value.name] = np.array([[width, height]] * batch, kind)
        elif value.name != image:
            raise EdgedetError(f"{path} has an input that edgedet cannot fill: {value.name!r}.")
    return feeds


def _names(
    path: Path, stated: Description, options: ImportOptions, head: Head
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return a name for each score column, and notes for the user."""
    if names := options.names or stated.names:
        return column_names(names, head.classes), ()
    if options.layout:
        note = "The file names no classes, so they are numbered. Give --names FILE or --names coco."
        return tuple(f"class{number}" for number in range(head.classes)), (note,)
    fits_coco = head.classes in (len(COCO), len(COCO_BY_ID))
    example = "coco" if fits_coco else "names.txt"
    raise EdgedetError(
        f"{path} is a {foreign.FAMILIES[head.layout]} model that does not name its {head.classes} "
        f"classes. Give {'coco, or ' if fits_coco else ''}a file with a name on each line:\n"
        f"{foreign.export_command(path, '--layout', head.layout, '--names', example)}"
    )


def _decode(head: Head, classes: int, *, rest_column: bool = False) -> Decode:
    return Decode(
        num_classes=classes + rest_column,
        rest_column=rest_column,
        boxes="finished",
        scores="logits" if head.are_logits else "probabilities",
        selection=head.selection,
        clip="after_nms",
        rows=(head.rows,),
    )


def _run_original(
    model: ModelProto,
    image_input: str,
    extras: Feeds,
    head: Head,
    spec: ModelSpec,
    images: Sequence[np.ndarray],
) -> Iterator[Feeds]:
    """Yield the head's tensors for each image, with a batch axis of 1."""
    read = tensor_reader(model, head.tensors)
    for start in range(0, len(images), spec.batch):
        chunk = [letterbox(image, spec.preprocess) for image in images[start : start + spec.batch]]
        filled = np.stack([chunk[slot % len(chunk)] for slot in range(spec.batch)])
        tensors = read({image_input: filled, **extras})
        for slot in range(len(chunk)):
            yield {name: values[slot : slot + 1] for name, values in tensors.items()}


def _require_same_choice(
    path: Path, head: Head, names: Sequence[str], size: Size, results: Sequence[Feeds]
) -> None:
    """Refuse a file whose own TopK or NMS, which was cut off, does not choose as ours will."""
    decode = replace(_decode(head, head.classes), clip="never")
    for tensors in results:
        boxes, scores, labels = (values[0] for values in head.read_chosen(tensors, size))
        kept = np.flatnonzero(scores > head.selection.score_thr)
        kept = kept[np.argsort(-scores[kept], kind="stable")]
        problem: str | None = "it gives classes that it has no scores for"
        if ((labels[kept] >= 0) & (labels[kept] < head.classes)).all():
            found = Detections(boxes[kept], scores[kept], labels[kept], names)
            outputs = [values[0] for values in head.read(tensors, size)]
            if head.selection.use_nms:
                outputs[0] = _without_strays(outputs[0], outputs[1], found.boxes, size)
            problem = check_boxes(decode, outputs, (*size, 1.0, 1.0), found)
        if problem:
            raise EdgedetError(
                f"{path} chooses its boxes in a way that edgedet does not know: {problem}.\n"
                "Export it again without NMS or other postprocessing."
            )


def _without_strays(
    scores: np.ndarray, corners: np.ndarray, chosen: np.ndarray, size: Size
) -> np.ndarray:
    """Return (N, C) scores in which boxes that leave the input, and were not chosen, cannot pass.

    Ultralytics' embedded NMS keeps classes apart by moving each by one input's side. So a box that
    reaches past the edge may lose to one of the next class, which is no rule to be kept.
    """
    outside = np.flatnonzero(((corners < 0) | (corners > size[::-1] * 2)).any(axis=1))
    apart = np.abs(corners[outside, None] - chosen).max(axis=2).min(axis=1, initial=np.inf)
    scores = scores.copy()
    scores[outside[apart > _SAME_BOX]] = -np.inf
    return scores
