"""edgedet export, and the options that `edgedet build` shares with it."""

from __future__ import annotations

import argparse
from typing import Any

from edgedet.cli.options import add_cfg_options, add_size
from edgedet.spec import ModelSpec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cfg", metavar="CFG", help="a preset or an MMDetection config")
    parser.add_argument("ckpt", metavar="CKPT", nargs="?", help="its checkpoint")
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
    add("--batch", metavar="N", type=int, help="images in one run (default 1)")
    add("--nms", choices=("runtime", "plugin", "onnx"), help="where decoding and NMS run")
    add("--classes", metavar="A,B", help="keep only these classes")
    add("--check-on", metavar="SRC", help="a dataset, a folder of images or a video to check on")
    add_cfg_options(parser)
    add = parser.add_argument_group("INT8").add_argument
    add("--calib", metavar="SRC", help="a dataset, a folder of images or a video to calibrate on")
    add("--table", metavar="FILE", help="a calibration table to use or, with --calib, to write")
    add("--calib-method", choices=("max", "percentile", "entropy", "mse"), help="default: mse")
    add("--calib-images", metavar="N", type=int, help="the most to calibrate on (default 200)")
    add(
        "--max-drop",
        metavar="AP",
        type=float,
        help="the AP points, of 100, that INT8 may lose (default 0.3)",
    )


def export_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options that the user gave, as arguments of `export_model`."""
    from edgedet.quantize.options import Int8Options

    int8 = _given(
        calib=args.calib,
        table=args.table,
        method=args.calib_method,
        images=args.calib_images,
        max_drop=args.max_drop,
    )
    return _given(
        precision=args.precision,
        size=args.size,
        frame_size=args.frame_size,
        force_size=args.force_size or None,
        check_on=args.check_on,
        batch=args.batch,
        nms=args.nms,
        classes=None
        if args.classes is None
        else [name.strip() for name in args.classes.split(",")],
        int8=Int8Options(**int8) if int8 else None,
        options=args.cfg_options or None,
    )


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def run(args: argparse.Namespace) -> None:
    from edgedet.export.api import export_model

    report(export_model(args.cfg, args.ckpt, args.output, **export_options(args)))


def summarise(spec: ModelSpec) -> str:
    height, width = spec.preprocess.size
    return f"{spec.precision.upper()}, {height}x{width}, batch {spec.batch}"


def report(result: Any) -> None:
    """Print the result of an export or a build."""
    from edgedet.terminal import console

    megabytes = result.path.stat().st_size / 1e6
    last = f"Wrote {result.path} ({summarise(result.spec)}, {megabytes:.1f} MB)."
    console.print(*result.notes, last, sep="\n")
