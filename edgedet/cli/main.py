"""The `edgedet` command: picks a subcommand, and turns expected failures into short messages."""

from __future__ import annotations

import argparse
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from edgedet import __version__
from edgedet.errors import EdgedetError
from edgedet.media.addresses import scrub
from edgedet.signals import on_first_signal

# Each has a module of its name here, with `add_arguments(parser)` and `run(args) -> int | None`.
COMMANDS = {
    "demo": "Try it: export, build and run a shipped detector on a generated video",
    "models": "List the pretrained models that can be named in place of a file, or fetch them",
    "label": "Turn videos, images or a camera into a dataset, with a model as the teacher",
    "train": "Train a detector on a COCO, VOC or YOLO dataset",
    "eval": "Measure the COCO metrics of a checkpoint, an exported model or a plan",
    "fuse": "Fold batch normalisation into the convolutions",
    "export": "Write an ONNX or TorchScript file",
    "build": "Build a TensorRT plan from a checkpoint or an ONNX file",
    "infer": "Detect objects in videos, images, folders, cameras or streams",
    "serve": "Run cameras as a service, with a live page, stored events and metrics",
    "profile": "Measure latency by stage and by layer",
    "info": "Describe an exported model or plan",
    "doctor": "Show what is installed, what is missing and how to fix it",
}
_TRAIN_EXTRA = {"torch", "torchvision", "timm", "mmengine", "onnxsim", "matplotlib"}
_TRAIN_EXTRA |= {"faster_coco_eval", "yaml"}
# Exit statuses as a shell gives them: 128 plus the number of SIGINT or SIGPIPE.
INTERRUPTED, _PIPE_CLOSED = 130, 141
_KEY_AND_VALUE = re.compile(r"\w[\w.]*=")
_OUT_OF_MEMORY = re.compile("CUDA out of memory|can't allocate memory")  # PyTorch's words.


def discreet_parser(words: Sequence[str]) -> type[argparse.ArgumentParser]:
    """Return a class of parser whose errors leave out the secrets of addresses among `words`."""

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            super().error(scrub(message, *words))

    return Parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit status."""
    # PyTorch's threads spin for milliseconds by default. If another program then needs a core,
    # they spend their turns waiting for each other, and training slows down tenfold or more.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    words = list(sys.argv[1:] if argv is None else argv)
    args = parse_command(words)
    return run_guarded(lambda: args.run(args), words)


def parse_command(words: list[str]) -> argparse.Namespace:
    """Return a command line's arguments, with the command's function as `run`.

    For help, the version or a mistake, it prints and exits, as argparse does.
    """
    parser_class = discreet_parser(words)
    if not words or words[0] not in COMMANDS:
        overview = parser_class(prog="edgedet", description=sys.modules["edgedet"].__doc__)
        overview.add_argument("--version", action="version", version=f"edgedet {__version__}")
        commands = overview.add_subparsers(title="commands", metavar="COMMAND", required=True)
        for name, summary in COMMANDS.items():
            commands.add_parser(name, help=summary)
        overview.parse_args(words or ["--help"])  # Prints help, the version or an error, and exits.
    command = import_module(f"edgedet.cli.{words[0]}")
    parser = parser_class(prog=f"edgedet {words[0]}", description=COMMANDS[words[0]])
    command.add_arguments(parser)
    parser.set_defaults(run=command.run)
    return parser.parse_intermixed_args(_bind_cfg_options(words[1:]))


def run_guarded(action: Callable[[], int | None], words: Sequence[str] = ()) -> int:
    """Run a command and return its exit status, printing what a user can fix with no traceback.

    SIGTERM and SIGHUP unwind the command as Ctrl-C does, so that it leaves no temporary file,
    and then end the process.

    Args:
        words: The command line. The secrets of any address in it are kept out of the message.
    """
    with on_first_signal(_interrupt, ctrl_c=False) as signals:
        status = _exit_status(action, words)
    if signals:
        signal.raise_signal(signals[0])
    return status


def _interrupt() -> NoReturn:
    raise KeyboardInterrupt


def _exit_status(action: Callable[[], int | None], words: Sequence[str]) -> int:
    try:
        return action() or 0
    except KeyboardInterrupt:
        with suppress(OSError):  # After SIGHUP there may be no terminal.
            print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the exit flush fails.
        return _PIPE_CLOSED
    except (EdgedetError, OSError) as error:
        message = str(error)
    except ModuleNotFoundError as error:
        if error.name not in _TRAIN_EXTRA:
            raise
        message = f"This needs {error.name}. In edgedet's folder, run: pip install '.[train]'"
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        message = "Memory ran out. Use a smaller batch or input size, or close other programs."
    print(f"error: {scrub(message, *words)}", file=sys.stderr)
    return 1


def _bind_cfg_options(words: list[str]) -> list[str]:
    """Give `--cfg-options` only its KEY=VALUE words, so that file names may follow them."""
    bound: list[str] = []
    for word in words:
        previous = bound[-1] if bound else ""
        if previous == "--cfg-options":
            bound[-1] = f"--cfg-options={word}"
        elif previous.startswith("--cfg-options=") and _KEY_AND_VALUE.match(word):
            bound.append(f"--cfg-options={word}")
        else:
            bound.append(word)
    return bound
