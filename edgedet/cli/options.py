"""Arguments that several commands share."""

from __future__ import annotations

import argparse
import re


def add_model(parser: argparse.ArgumentParser, text: str, name: str = "CKPT") -> None:
    """Add `[CFG] CKPT`. They are parsed as `first` and `second`, which is None with no CFG."""
    parser.usage = f"%(prog)s [options] [CFG] {name}"
    parser.epilog = (
        "CFG is a preset or an MMDetection config. "
        "Only a checkpoint that edgedet did not train needs one."
    )
    parser.add_argument("first", metavar=name, help=text)
    parser.add_argument("second", nargs="?", help=argparse.SUPPRESS)


def config_and_model(args: argparse.Namespace) -> tuple[str | None, str]:
    """Return CFG, or None, and the checkpoint or model."""
    return (None, args.first) if args.second is None else (args.first, args.second)


def add_cfg_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        metavar="KEY=VALUE ...",
        action="append",
        default=[],
        help="change settings of the config or preset, as in model.test_cfg.score_thr=0.2",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    text = "where the model runs: auto (the default), cpu, cuda or cuda:N"
    parser.add_argument("--device", type=_device, default="auto", help=text)


def add_size(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    text = "fit the input to a camera, by its height and width or by a video or image from it"
    add("--frame-size", metavar="HxW|SRC", type=_size_or_source, help=text)
    text = "the network's own input (default: the trained size, or the config's)"
    add("--size", metavar="HxW", type=_size, help=text)
    text = "accept a size that is far from the trained scale or shape"
    parser.add_argument("--force-size", action="store_true", help=text)


def add_tile(parser: argparse.ArgumentParser) -> None:
    """Add --tile and --tile-size. Read them as `args.tile_size or args.tile`."""
    text = "also detect in overlapping tiles, to find small objects in large frames"
    parser.add_argument("--tile", action="store_true", help=text)
    text = "the tiles' size in source pixels; implies --tile (default: from the model's scale)"
    parser.add_argument("--tile-size", metavar="HxW", type=_size, help=text)


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"choose auto, cpu, cuda or cuda:N, not {text!r}")
    return text


def parse_frame_size(text: str) -> tuple[int, int] | None:
    """Return the height and width in "HxW", or None for any other text."""
    match = re.fullmatch(r"(\d{1,9})[xX,](\d{1,9})", text)
    return (int(match[1]), int(match[2])) if match else None


def _size_or_source(text: str) -> tuple[int, int] | str:
    return parse_frame_size(text) or text


def _size(text: str) -> tuple[int, int]:
    size = parse_frame_size(f"{text}x{text}" if text.isdecimal() else text)  # "640" is a square.
    if size is None:
        raise argparse.ArgumentTypeError(f"write it as HEIGHTxWIDTH, such as 384x640, not {text!r}")
    return size
