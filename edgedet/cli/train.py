"""edgedet train"""

from __future__ import annotations

import argparse
import os
import shlex

from edgedet.cli.options import add_cfg_options, add_device

# A model that only proposes regions is scored by its recall, and has no AP.
_HEADLINE_METRICS = ("AP", "AP50", "AR@100", "recall50@100")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from edgedet.config.presets import PRESETS  # Here, as `cli` also loads on a device.

    parser.formatter_class = argparse.RawDescriptionHelpFormatter  # One preset on each line.
    parser.epilog = "\n  ".join(
        ["presets (retinanet-nano is quick, retinanet-small more accurate):", *PRESETS]
    )
    add = parser.add_argument
    add("cfg", metavar="CFG", help="a preset from the list below, or an MMDetection config")
    add(
        "--data",
        metavar="PATH",
        required=True,
        help="a COCO, VOC or YOLO dataset's folder or its data file",
    )
    add(
        "--work-dir",
        metavar="DIR",
        help="the folder for the results (default: runs/ and the dataset's name)",
    )
    add("--resume", action="store_true", help="continue the run in the work folder")
    add("--init", metavar="CKPT", help="fine-tune this checkpoint, which may have other classes")
    add("--qat", action="store_true", help="fine-tune --init for INT8, and learn its scales")
    add(
        "--epochs",
        metavar="N",
        type=int,
        help="passes over the data (default: the config's, or what suits the data)",
    )
    add("--batch-size", metavar="N", type=int, help="images in a step, over all processes")
    add(
        "--seed",
        metavar="N",
        type=int,
        help="the random seed for new weights, data order and augmentation (default 0)",
    )
    add_device(parser)
    add_cfg_options(parser)


def run(args: argparse.Namespace) -> None:
    from edgedet.api import train_model
    from edgedet.terminal import console

    result = train_model(
        args.cfg,
        args.data,
        args.work_dir,
        epochs=args.epochs,
        batch_size=args.batch_size,
        resume=args.resume,
        init=args.init,
        qat=args.qat,
        seed=args.seed,
        device=args.device,
        options=args.cfg_options,
    )
    if os.environ.get("RANK", "0") != "0":  # Under torchrun, only the first process reports.
        return
    shown = [name for name in _HEADLINE_METRICS if name in result.metrics][:2]
    scores = ", ".join(f"{name} {result.metrics[name]:.3f}" for name in shown)
    precision = "--int8" if result.qat else "--fp16"
    output = result.best.with_name("model.onnx")
    command = shlex.join(["edgedet", "export", str(result.best), precision, "-o", str(output)])
    console.print(f"The best weights are in {result.best}: {scores} on the validation images.")
    console.print(f"Next: {command}")
