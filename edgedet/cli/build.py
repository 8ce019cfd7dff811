"""edgedet build"""

from __future__ import annotations

import argparse
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from edgedet.cli.export import add_export_options, export_options, report, summarise
from edgedet.errors import EdgedetError

if TYPE_CHECKING:
    from edgedet.runtime.parity.images import RealImages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="CFG", help="a preset or an MMDetection config; or an ONNX file, alone")
    add("ckpt", metavar="CKPT", nargs="?", help="its checkpoint")
    add("-o", "--output", metavar="FILE", help="the plan to write (default: in engines/)")
    add_export_options(parser)


def run(args: argparse.Namespace) -> None:
    from edgedet.config.load import is_config

    options = export_options(args)
    if args.ckpt is not None or is_config(args.model):
        from edgedet.export.plan import build_from_checkpoint

        report(build_from_checkpoint(args.model, args.ckpt, args.output, **options))
        return

    from edgedet.engine.builder import build_plan
    from edgedet.engine.plan_names import default_plan_path
    from edgedet.formats.model_file import read_spec

    spec = read_spec(args.model)
    fixed = {"precision": spec.precision, "size": spec.preprocess.size, "batch": spec.batch}
    for name, value in options.items():
        if name not in ("nms", "check_on") and fixed.get(name) != value:
            raise EdgedetError(
                f"{args.model} is {summarise(spec)}, and only its --nms can change here.\n"
                "Give the other options to `edgedet export`."
            )
    output = args.output or default_plan_path(Path(args.model).stem, args.model)
    report(build_plan(args.model, output, nms=args.nms, check_on=_check_source(args.check_on)))


def _check_source(source: str | None) -> str | RealImages | None:
    """Read a dataset's images, where the training side is installed. The builder reads the rest."""
    with suppress(ImportError):
        if source is not None:
            from edgedet.data.read import is_dataset

            if is_dataset(source):
                from edgedet.export.check import find_real_images

                return find_real_images(source)
    return source
