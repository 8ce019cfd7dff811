"""edgedet infer"""

from __future__ import annotations

import argparse
import warnings

from edgedet.cli.main import INTERRUPTED
from edgedet.cli.options import add_device, add_tile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a plan, ONNX or TorchScript file, or a name from `edgedet models`",
    )
    add(
        "sources",
        metavar="SOURCE",
        nargs="+",
        help="a video, image or folder; a USB camera (0); a CSI camera (csi://0); an RTSP or HTTP "
        "address; a GStreamer pipeline in quotes; or - for stdin",
    )
    add("-o", "--output", metavar="PATH", help="the annotated video, image or folder")
    add("--json", metavar="FILE", help="one JSON line for each frame; - is stdout")
    text = (
        "the lowest score, also by class, as in 0.4,car=0.6 (default: the best that training "
        "found, or else 0.3)"
    )
    add("--score-thr", metavar="T", help=text)
    add("--classes", metavar="A,B", help="keep only these classes")
    add_device(parser)
    text = "what runs an ONNX file (default: $EDGEDET_BACKEND, or else auto)"
    add("--backend", choices=("auto", "openvino", "onnxruntime"), help=text)
    add("--max-frames", metavar="N", type=int, help="stop after this many frames")
    add("--fps", metavar="N", type=float, help="look at N frames a second")
    add_tile(parser)

    add = parser.add_argument_group("tracking and counting, in pixels of the source").add_argument
    add("--track", action="store_true", help="give each object an id")
    text = "count crossings; facing from the first point to the second, left to right is 'in'"
    add("--line", metavar="NAME=X1,Y1,X2,Y2", action="append", default=[], help=text)
    text = "count and time the visits to a polygon"
    add("--zone", metavar="NAME=X1,Y1,X2,Y2,X3,Y3,...", action="append", default=[], help=text)
    add("--events", metavar="FILE", help="one JSON line for each event; - is stdout")
    text = "the point of a box that counts (default: center)"
    add("--anchor", choices=("center", "bottom"), default="center", help=text)


def run(args: argparse.Namespace) -> int:
    from PIL import Image

    from edgedet.media.infer import infer
    from edgedet.terminal import console
    from edgedet.tracking.geometry import Line, Zone, read_options

    # Pillow warns of a phone's 108-megapixel photo. `read_image` has its own limit.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    summary = infer(
        args.model,
        args.sources,
        output=args.output,
        json_path=args.json,
        score_thr=args.score_thr,
        classes=args.classes,
        device=args.device,
        backend=args.backend,
        max_frames=args.max_frames,
        fps=args.fps,
        tile=args.tile_size or args.tile,
        track=args.track,
        lines=read_options(Line, args.line),
        zones=read_options(Zone, args.zone),
        events_path=args.events,
        anchor=args.anchor,
    )
    if args.output is None and args.json is None and args.events is None:
        console.print("Nothing was saved. Add -o for pictures with boxes, or --json for the boxes.")
    if summary.interrupted:
        return INTERRUPTED
    return 1 if summary.problems else 0
