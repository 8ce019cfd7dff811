"""edgedet demo"""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-o",
        "--output",
        metavar="DIR",
        default="runs/demo",
        help="the folder for the models, video and boxes (default runs/demo)",
    )
    add("--train", action="store_true", help="train the detector first, in a few minutes")


def run(args: argparse.Namespace) -> None:
    from rich.console import Console

    from edgedet.analysis.profiling.table import print_profiles
    from edgedet.demo import run_demo

    result = run_demo(args.output, train=args.train)
    print_profiles([result.profile], Console(), layers=0)
    print(f"Watch {result.video}, or look at {result.picture}.")
