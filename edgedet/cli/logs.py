"""The command line of `tools/analyze_logs.py`, with the flags of MMDetection's script."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from itertools import count, product
from pathlib import Path

from edgedet.analysis.log_reader import Log, read_log
from edgedet.analysis.logs.timing import train_time
from edgedet.cli.main import discreet_parser, run_guarded
from edgedet.errors import EdgedetError
from edgedet.files import require_output
from edgedet.output_kinds import PLOT
from edgedet.terminal import console


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    parser = discreet_parser(words)(description="Plot or time edgedet and MMDetection runs.")
    tasks = parser.add_subparsers(dest="task", required=True)
    plot = tasks.add_parser("plot_curve", help="plot losses or validation scores")
    timing = tasks.add_parser("cal_train_time", help="average the time of a training iteration")
    for task, run in ((plot, _plot_curve), (timing, _cal_train_time)):
        task.add_argument("json_logs", nargs="+", help="logs with one JSON object on each line")
        task.set_defaults(run=run)
    plot.add_argument("--keys", nargs="+", default=["bbox_mAP"], help="what to plot (bbox_mAP)")
    plot.add_argument("--legend", nargs="+", help="a label for each key of each log")
    plot.add_argument("--title", help="the figure's title")
    plot.add_argument("--out", help="the file to write; by default a window, or curve.png")
    plot.add_argument("--style", default="dark", help="dark, darkgrid, white, whitegrid or ticks")
    plot.add_argument("--backend", help="the Matplotlib back end of the window")
    plot.add_argument("--start-epoch", type=int, default=0, help="leave out earlier epochs")
    plot.add_argument("--eval-interval", type=int, help="not needed: the log gives the epochs")
    timing.add_argument(
        "--include-outliers", action="store_true", help="also count each epoch's first row"
    )
    args = parser.parse_args(words)
    return run_guarded(lambda: args.run(args), words)


def _read(path: str) -> Log:
    log = read_log(path)
    for note in log.notes:
        console.print(note)
    return log


def _cal_train_time(args: argparse.Namespace) -> None:
    for path in args.json_logs:
        found = train_time(_read(path), include_outliers=args.include_outliers)
        print(f"-----Analyze train time of {path}-----")
        for word, pick in (("slowest", max), ("fastest", min)):
            epoch = pick(found.by_epoch, key=found.by_epoch.__getitem__)
            print(f"{word} epoch {epoch}, average time is {found.by_epoch[epoch]:.4f} s/iter")
        print(f"time std over epochs is {found.std_over_epochs:.4f}")
        print(f"average iter time: {found.mean:.4f} s/iter\n")


def _plot_curve(args: argparse.Namespace) -> None:
    from matplotlib import pyplot

    from edgedet.analysis.figures import check_figure_name, plot_style, save_figure
    from edgedet.analysis.log_plot import draw_curves

    if args.out:
        check_figure_name(require_output(args.out, args.json_logs, PLOT))
    pairs = list(product(args.json_logs, args.keys))
    labels = args.legend or [f"{path}_{key}" for path, key in pairs]
    if len(labels) != len(pairs):
        raise EdgedetError(
            f"--legend has {len(labels)} labels for {len(pairs)} curves. "
            "Give one for each key of the first log, then of the next."
        )
    logs = {path: _read(path) for path in args.json_logs}
    curves = [logs[path].curve(key, start_epoch=args.start_epoch) for path, key in pairs]
    try:
        if args.backend or args.out:
            pyplot.switch_backend(args.backend or "agg")
    except (ImportError, ValueError, RuntimeError):
        raise EdgedetError(
            f"Matplotlib's back end {args.backend!r} does not work here. Leave out --backend."
        ) from None
    with plot_style(args.style):
        figure = pyplot.figure()
        try:
            draw_curves(figure, list(zip(labels, curves, strict=True)))
            if args.title:
                figure.suptitle(args.title)
            if args.out or not figure.canvas.required_interactive_framework:
                output = args.out or _free_name()
                save_figure(figure, output)
                print(f"save curve to: {output}")
            else:
                pyplot.show()
        finally:
            pyplot.close(figure)


def _free_name() -> Path:
    """Return curve.png or, if that exists, curve-2.png and so on."""
    names = (Path("curve.png" if n == 1 else f"curve-{n}.png") for n in count(1))
    return next(name for name in names if not os.path.lexists(name))
