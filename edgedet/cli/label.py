"""edgedet label"""

from __future__ import annotations

import argparse

from edgedet.cli.options import add_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "a video, image, folder, camera or stream, as in `edgedet infer`"
    add("sources", metavar="SOURCE", nargs="+", help=text)
    text = "a model file, a checkpoint, a name from `edgedet models`, or a hub id or folder"
    add("--teacher", metavar="MODEL", required=True, help=text)
    text = (
        "the teacher's classes to label, or a zero-shot teacher's prompts; several can become "
        "one, as in person,vehicle=car+bus"
    )
    add("--classes", metavar="A,B", required=True, help=text)
    add("-o", "--output", metavar="DIR", required=True, help="the dataset's folder")
    text = "the most frames that the teacher sees (default: %(default)s)"
    add("--images", metavar="N", type=int, default=300, help=text)
    text = (
        "the lowest score of a label, also by class, as in 0.5,car=0.8; from half of it, a box is "
        "an ignore region (default: one that suits the teacher)"
    )
    add("--score-thr", metavar="T", help=text)
    text = "choose among N frames a second (default: %(default)s)"
    add("--fps", metavar="N", type=float, default=2.0, help=text)
    text = "read this much of each video or camera (default: to its end, or until Ctrl-C)"
    add("--seconds", metavar="S", type=float, help=text)
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    from edgedet.label.api import label_dataset

    summary = label_dataset(
        args.sources,
        teacher=args.teacher,
        classes=args.classes,
        output=args.output,
        images=args.images,
        score_thr=args.score_thr,
        fps=args.fps,
        seconds=args.seconds,
        device=args.device,
    )
    return 1 if summary.problems else 0
