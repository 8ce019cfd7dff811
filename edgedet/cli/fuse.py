"""edgedet fuse"""

from __future__ import annotations

import argparse

from edgedet.cli.options import add_cfg_options, add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a checkpoint, or a preset that has published weights")
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the new checkpoint")
    add_cfg_options(parser)


def run(args: argparse.Namespace) -> None:
    from edgedet.export.api import fuse_checkpoint
    from edgedet.terminal import console

    count = fuse_checkpoint(args.first, args.second, args.output, args.cfg_options)
    console.print(f"Folded {count} batch norms, and wrote {args.output}.")
