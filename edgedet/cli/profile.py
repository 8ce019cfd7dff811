"""edgedet profile: where the time goes."""

from __future__ import annotations

import argparse
import math

from edgedet.cli.options import add_device, parse_frame_size
from edgedet.errors import EdgedetError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] MODEL [MODEL ...] [SOURCE]"
    add = parser.add_argument
    add(
        "inputs",
        metavar="MODEL",
        nargs="+",
        help="a plan, ONNX or TorchScript file, or a saved report (.json). A video, image, folder, "
        "camera or stream may come last; without one, frames are generated",
    )
    add("--json", metavar="FILE", help="write the report; - is stdout")
    add("-o", "--plot", metavar="FILE", help="write a plot: .png, .jpg or .pdf")
    add("--budget", metavar="MS", type=float, help="exit with status 1 if a p99 is over this")
    add("--runs", metavar="N", type=int, help="timed calls (default: 3 s of them, at least 10)")
    add(
        "--layers",
        metavar="N",
        type=int,
        default=10,
        help="how many of the slowest layers to list (default 10); 0 skips timing them",
    )
    add(
        "--frame-size",
        metavar="HxW",
        default="1080x1920",
        help="generated frames' size (1080x1920)",
    )
    add("--score-thr", metavar="T", type=float, help="the lowest score (default: the model's own)")
    add_device(parser)
    add("--threads", metavar="N", type=int, help="CPU threads for the network (default: all)")


def run(args: argparse.Namespace) -> None:
    from rich.console import Console

    from edgedet.analysis.profile import profile, split_source
    from edgedet.analysis.profile_run import ProfileOptions
    from edgedet.analysis.profiling.report import report_json
    from edgedet.analysis.profiling.table import figure, print_profiles
    from edgedet.terminal import console

    if args.budget is not None and not 0 < args.budget < math.inf:
        raise EdgedetError(f"--budget must be above 0 ms, not {args.budget}.")
    if args.layers < 0:
        raise EdgedetError(f"--layers must be 0 or more, not {args.layers}.")
    frame_size = parse_frame_size(args.frame_size)
    if frame_size is None:
        raise EdgedetError(f"--frame-size must be like 1080x1920, not {args.frame_size!r}.")
    paths, source = split_source(args.inputs)
    options = ProfileOptions(
        source=source,
        frame_size=frame_size,
        runs=args.runs,
        layers=args.layers > 0,
        score_thr=args.score_thr,
        device=args.device,
        threads=args.threads,
    )
    piped = args.json == "-"
    with console.status("Timing"):
        profiles = profile(
            paths, options, json_path=None if piped else args.json, plot_path=args.plot
        )
    screen = Console(stderr=piped)
    if not screen.is_terminal:
        screen.width = 200  # A log has no edge to wrap at.
    print_profiles(profiles, screen, layers=args.layers)
    if piped:
        print(report_json(profiles), end="")
    worst = max(profiles, key=lambda each: each.latency_ms.p99)
    if args.budget is not None and worst.latency_ms.p99 > args.budget:
        raise EdgedetError(
            f"The p99 latency of {worst.model} is {figure(worst.latency_ms.p99)} ms, "
            f"over the budget of {args.budget:g} ms."
        )
