"""edgedet export, and the options that `edgedet build` shares with it."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from edgedet.cli.options import add_cfg_options, add_model, add_size, config_and_model

if TYPE_CHECKING:
    from edgedet.export.from_graph import ExportResult
    from edgedet.formats.result import ModelResult

SOURCES = (
    "a checkpoint, a preset that has published weights, another tool's ONNX file, "
    "a Hugging Face id or folder, or a name from `edgedet models`"
)
_SAME_NAME_IN_PYTHON = ["precision", "size", "frame_size", "force_size", "batch", "nms", "check_on"]
_SAME_NAME_IN_PYTHON += ["calib", "table", "calib_method", "calib_images", "max_drop"]
_SAME_NAME_IN_PYTHON += ["layout", "names"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, SOURCES)
    text = "the file to write: NAME.onnx or NAME.torchscript"
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help=text)
    add_export_options(parser)


def add_export_options(parser: argparse.ArgumentParser) -> None:
    precision = parser.add_mutually_exclusive_group()
    for name, text in (
        ("fp16", "half precision (default: FP32)"),
        ("int8", "INT8, with FP16 for the rest"),
    ):
        precision.add_argument(
            f"--{name}", dest="precision", action="store_const", const=name, help=text
        )
    add = parser.add_argument
    add_size(parser)
    add("--batch", metavar="N", type=int, help="images that the model takes at once (default 1)")
    add(
        "--nms",
        choices=("runtime", "plugin", "onnx"),
        help="where decoding and NMS run: in edgedet's runtime, in its TensorRT plugin, or as "
        "standard ONNX operators",
    )
    add("--classes", metavar="A,B", help="keep only these classes")
    add("--check-on", metavar="SRC", help="a dataset, a folder of images or a video to check on")
    add_cfg_options(parser)
    add = parser.add_argument_group("another tool's ONNX file").add_argument
    text = "if its graph could be read two ways: yolov5, yolov8, yolox, rt-detr or rf-detr"
    add("--layout", metavar="L", help=text)
    add("--names", metavar="FILE|coco", help="its classes: a file of one name a line, or coco")
    add = parser.add_argument_group("INT8").add_argument
    add("--calib", metavar="SRC", help="a dataset, a folder of images or a video to calibrate on")
    add("--table", metavar="FILE", help="a calibration table to use or, with --calib, to write")
    add("--calib-method", choices=("max", "percentile", "entropy", "mse"), help="default: mse")
    add(
        "--calib-images",
        metavar="N",
        type=int,
        help="the most images to calibrate on (default 200)",
    )
    add(
        "--max-drop",
        metavar="AP",
        type=float,
        help="the AP points, of 100, that INT8 may lose (default 0.3)",
    )


def export_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options that the user gave, as keywords of `export_model` and `build_plan`."""
    options = {name: getattr(args, name) for name in _SAME_NAME_IN_PYTHON}
    options["options"] = args.cfg_options
    if args.classes is not None:
        options["classes"] = [name.strip() for name in args.classes.split(",")]
    return {name: value for name, value in options.items() if value is not None}


def run(args: argparse.Namespace) -> None:
    from edgedet.api import export_model

    config, model = config_and_model(args)
    report(export_model(model, args.output, config=config, **export_options(args)))


def report(result: ExportResult | ModelResult) -> None:
    """Print what was checked, and what was written."""
    from edgedet.terminal import console

    spec, megabytes = result.spec, result.path.stat().st_size / 1e6
    height, width = spec.preprocess.size
    facts = f"{spec.precision.upper()}, {height}x{width}, batch {spec.batch}, {megabytes:.1f} MB"
    console.print(*result.notes, f"Wrote {result.path} ({facts}).", sep="\n")
