"""edgedet infer"""

from __future__ import annotations

import argparse
import warnings

from edgedet.cli.main import INTERRUPTED
from edgedet.cli.options import add_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a plan, ONNX or TorchScript file")
    add(
        "sources",
        metavar="SOURCE",
        nargs="+",
        help="a video, image or folder; a USB camera (0); a CSI camera (csi://0); an RTSP or HTTP "
        "address; a GStreamer pipeline in quotes; or - for stdin",
    )
    add("-o", "--output", metavar="PATH", help="the annotated video, image or folder")
    add("--json", metavar="FILE", help="one JSON line for each frame; - is stdout")
    text = "the lowest score (default: the best that training found, or else 0.3)"
    add("--score-thr", metavar="T", type=float, help=text)
    add_device(parser)
    add("--max-frames", metavar="N", type=int, help="stop after this many frames")


def run(args: argparse.Namespace) -> int:
    from PIL import Image

    from edgedet.media.infer import infer
    from edgedet.terminal import console

    # Pillow warns of a phone's 108-megapixel photo. `read_image` has its own limit.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    summary = infer(
        args.model,
        args.sources,
        output=args.output,
        json_path=args.json,
        score_thr=args.score_thr,
        device=args.device,
        max_frames=args.max_frames,
    )
    if args.output is None and args.json is None:
        console.print("Nothing was saved. Add -o for pictures with boxes, or --json for the boxes.")
    if summary.interrupted:
        return INTERRUPTED
    return 1 if summary.problems else 0
