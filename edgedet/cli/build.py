"""edgedet build"""

from __future__ import annotations

import argparse

from edgedet.cli.export import SOURCES, add_export_options, export_options, report
from edgedet.cli.options import add_model, config_and_model
from edgedet.errors import EdgedetError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, f"an ONNX file of edgedet's, {SOURCES}", "MODEL")
    text = "the plan to write (default: in engines/)"
    parser.add_argument("-o", "--output", metavar="FILE", help=text)
    add_export_options(parser)


def run(args: argparse.Namespace) -> None:
    from edgedet.api import build_plan

    config, model = config_and_model(args)
    if config is not None and config.lower().endswith(".onnx"):
        raise EdgedetError(f"An ONNX file is built alone. To name the plan, write -o {model}")
    report(build_plan(model, args.output, config=config, **export_options(args)))
