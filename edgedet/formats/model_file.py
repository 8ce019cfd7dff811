"""Recognises a model file by its content and reads its spec, quickly and with no heavy imports."""

from __future__ import annotations

import shlex
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NoReturn

from edgedet.errors import EdgedetError
from edgedet.files import PathLike, require_file
from edgedet.formats.onnx_header import Shapes, read_header
from edgedet.formats.other_tools import refuse_yolo_checkpoint
from edgedet.formats.plan_file import is_plan, read_plan_spec
from edgedet.spec import ONNX_KEY, TORCHSCRIPT_FILE, ModelSpec

ModelKind = Literal["onnx", "torchscript", "plan"]

_MAX_SPEC_BYTES = 64 << 20
_GIVE = "Give a plan, ONNX or TorchScript file from `edgedet build` or `edgedet export`."
# What people pass by mistake: (offset, bytes) -> what it is.
_MISTAKES = {
    (4, b"ftyp"): "a video or an image",
    (0, b"RIFF"): "a video or an image",
    (0, b"\x1aE\xdf\xa3"): "a video",
    (0, b"\xff\xd8\xff"): "an image",
    (0, b"\x89PNG"): "an image",
    (0, b"version https://git-lfs"): "a Git LFS pointer (`git lfs pull` fetches its file)",
}


def model_kind(path: PathLike) -> ModelKind:
    """Return what kind of model a file holds, whatever its name."""
    file = require_file(path, "model")
    with file.open("rb") as opened:
        head = opened.read(64)
    if head.startswith(b"PK\x03\x04"):
        _archived_spec(file)  # A checkpoint is a zip archive too.
        return "torchscript"
    if head.startswith(b"\x08"):  # Field 1, `ir_version`, which protobuf writes first.
        return "onnx"

    if is_plan(head):
        return "plan"
    if head.startswith(b"\x80\x02"):  # A pickle, as PyTorch wrote before version 1.6.
        _refuse_checkpoint(file)
    for (offset, signature), what in _MISTAKES.items():
        if head.startswith(signature, offset):
            raise EdgedetError(f"{file} is {what}, not a model.\n{_GIVE}")
    raise EdgedetError(f"{file} is not a model file.\n{_GIVE}")


def _refuse_checkpoint(file: Path) -> NoReturn:
    refuse_yolo_checkpoint(file)
    raise EdgedetError(
        f"{file} is a PyTorch checkpoint, not an exported model.\n"
        f"Make a model from it with: edgedet export {shlex.quote(str(file))} -o model.onnx"
    )


def read_spec(path: PathLike) -> ModelSpec:
    """Return the spec of a plan, ONNX or TorchScript file. Needs no GPU and no PyTorch."""
    file, kind = Path(path), model_kind(path)
    if kind == "plan":
        return read_plan_spec(file)
    if kind == "torchscript":
        return ModelSpec.from_json(_archived_spec(file), file)
    try:
        header = read_header(file)
    except ValueError as problem:
        raise damaged(file, problem) from None
    if ONNX_KEY.encode() not in header.metadata:
        raise _foreign(file, "an ONNX")
    spec = ModelSpec.from_json(header.metadata[ONNX_KEY.encode()], file)
    check_shapes(file, header.inputs, input_shapes(spec))
    check_shapes(file, header.outputs, output_shapes(spec))
    return spec


def uses_plugins(spec: ModelSpec) -> bool:
    """Say whether the graph that `spec` describes has nodes of edgedet's own."""
    return spec.nms == "plugin" or (spec.nms == "runtime" and spec.two_stage is not None)


def input_shapes(spec: ModelSpec) -> Shapes:
    """Return the inputs of the graph that `spec` describes."""
    shapes: Shapes = {"images": (spec.batch, 3, *spec.preprocess.canvas)}
    if spec.two_stage or spec.nms != "runtime":
        shapes["geometry"] = (spec.batch, spec.preprocess.geometry_columns)
    return shapes


def output_shapes(spec: ModelSpec) -> Shapes:
    """Return the outputs of the graph that `spec` describes, in order."""
    decode = spec.decode
    if spec.nms != "runtime":
        rows = (spec.batch, decode.selection.max_per_img)
        return {"count": (spec.batch,), "boxes": (*rows, 4), "scores": rows, "labels": rows}
    rows, classes = (spec.batch, spec.rows), decode.num_classes
    shapes = {
        "logits": (*rows, classes),
        "probs": (*rows, classes),
        "deltas": (*rows, 4 * classes if decode.class_deltas else 4),
        "corners": (*rows, 4),
        "rois": (*rows, 4),
        "centerness": rows,
    }
    return {name: shapes[name] for name in decode.tensors}


def check_shapes(source: object, found: Mapping[str, Sequence[int]], wanted: Shapes) -> None:
    """Refuse a model whose tensors are not those of its spec: its boxes would be wrong."""
    for name in {**wanted, **found}:
        actual = tuple(found[name]) if name in found else "absent"
        if actual != wanted.get(name):
            raise EdgedetError(
                f"The network in {source} does not match its spec: {name!r} is {actual}, and "
                f"should be {wanted.get(name, 'absent')}.\nExport the model again."
            )


def check_outputs(source: object, shapes: Iterable[Sequence[int]], spec: ModelSpec) -> None:
    """`check_shapes` for outputs that have an order and no names, as TorchScript's do."""
    wanted = output_shapes(spec)
    check_shapes(source, dict(zip([*wanted, "a further output"], shapes, strict=False)), wanted)


def damaged(source: object, problem: object) -> EdgedetError:
    """Return the error for a model file that cannot be read. `problem` may be a long message."""
    lines = str(problem).strip().splitlines() or [type(problem).__name__]
    return EdgedetError(
        f"{source} is cut short or damaged: {lines[-1][:300].rstrip('.')}.\n"
        "Copy or export it again."
    )


def _foreign(file: Path, kind: str) -> EdgedetError:
    return EdgedetError(
        f"{file} is {kind} file with no edgedet spec, so its anchors and classes are unknown.\n"
        "Convert it, or export its checkpoint, with `edgedet export`."
    )


def _archived_spec(file: Path) -> bytes:
    try:
        with zipfile.ZipFile(file) as archive:
            # PyTorch puts everything in one folder, named after the file as it was first saved.
            names = {name.partition("/")[2]: name for name in archive.namelist()}
            if name := names.get(f"extra/{TORCHSCRIPT_FILE}"):
                with archive.open(name) as member:
                    return member.read(_MAX_SPEC_BYTES)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as problem:
        raise damaged(file, problem) from None
    if "constants.pkl" in names:
        raise _foreign(file, "a TorchScript")
    if "data.pkl" in names:
        _refuse_checkpoint(file)
    raise EdgedetError(f"{file} is a zip archive, not a model.\n{_GIVE}")
