"""edgedet eval"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from edgedet.cli.options import add_cfg_options, add_device, add_model, add_size, add_tile
from edgedet.files import atomic_write, require_outputs
from edgedet.output_kinds import COCO_RESULTS, METRICS, PLOT, Kind


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a checkpoint, plan, ONNX file or TorchScript file, or a name from `edgedet models`"
    add_model(parser, text, "MODEL")
    add = parser.add_argument
    add(
        "--data",
        metavar="PATH",
        required=True,
        help="a COCO, VOC or YOLO dataset's folder or its data file",
    )
    add("--split", default="val", choices=("train", "val", "test", "all"), help="default: val")
    add("--json", metavar="FILE", help="write the metrics")
    add("--plot", metavar="FILE", help="draw precision against recall, as PNG, PDF or SVG")
    add("--results", metavar="FILE", help="write the detections, in COCO's results format")
    add("--report", metavar="DIR", help="write a page of errors and likely label mistakes")
    add_size(parser)
    add_tile(parser)
    add_device(parser)
    add_cfg_options(parser)


def run(args: argparse.Namespace) -> None:
    from rich.console import Console

    from edgedet.analysis.evaluate import evaluate
    from edgedet.analysis.metrics import coco_results, metrics_table
    from edgedet.analysis.report.folder import PAGE_NAME, report_outputs
    from edgedet.data.summary import split_notes
    from edgedet.terminal import console

    outputs = [(args.json, METRICS), (args.results, COCO_RESULTS), (args.plot, PLOT)]
    require_outputs([*outputs, *report_outputs(args.report)], [args.first, args.second, args.data])
    if args.plot:
        from edgedet.analysis.figures import check_figure_name

        check_figure_name(args.plot)
    metrics = evaluate(
        args.first,
        args.second,
        data=args.data,
        split=args.split,
        size=args.size,
        frame_size=args.frame_size,
        force_size=args.force_size,
        options=args.cfg_options,
        device=args.device,
        tile=args.tile_size or args.tile,
        report=args.report,
    )
    for note in split_notes(metrics.split):
        console.print(note)
    Console().print(metrics_table(metrics))
    if args.report:
        console.print(f"The report is {Path(args.report, PAGE_NAME)}", soft_wrap=True)
    if args.json:
        _write_json(args.json, METRICS, metrics.to_json())
    if args.results:
        _write_json(args.results, COCO_RESULTS, coco_results(metrics.split, metrics.detections))
    if args.plot:
        from edgedet.analysis.scoring.pr_plot import plot_precision_recall

        plot_precision_recall(metrics, args.plot)


def _write_json(path: str, kind: Kind, content: object) -> None:
    with atomic_write(path, kind) as temporary:
        temporary.write_text(json.dumps(content) + "\n", encoding="utf-8")
