"""Exports a named model in a process of its own.

So the process that goes on to detect never loads the training side, or PyTorch's memory.
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

from edgedet.errors import EdgedetError
from edgedet.runtime.parity.check import ParityError
from edgedet.terminal import console
from edgedet.zoo.catalog import MODELS, Entry

# The child imports from where its parent does, and not from the folder that it starts in.
_CHILD = f"import sys; sys.path[:] = sys.argv[4:]; import {__name__} as m; m._main(*sys.argv[1:4])"


def export_in_child(entry: Entry, output: Path, precision: str) -> None:
    """Do what `edgedet export NAME -o OUTPUT` does. Its progress shows on our stderr.

    Args:
        output: A path in an empty scratch folder.
        precision: "fp32", or "fp16", which gives way to FP32 if the model fails its check in it.
    """
    status = subprocess.run(
        [sys.executable, "-c", _CHILD, entry.name, str(output), precision, *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,  # Ours may be carrying detections.
        check=False,
    ).returncode
    message = output.with_suffix(".error")
    if message.exists() and (text := message.read_text("utf-8", "replace")):
        raise EdgedetError(text)
    if status:
        raise EdgedetError(
            f"Converting {entry.name} ended with status {status}. Check the free memory and disk.\n"
            f"`edgedet models --fetch {entry.name} --to DIR` can convert it on another machine."
        )


def _main(name: str, output: str, precision: str) -> None:
    try:
        _export(MODELS[name], output, precision)
    except (EdgedetError, OSError) as error:
        Path(output).with_suffix(".error").write_text(str(error), "utf-8", "replace")
        sys.exit(1)
    except KeyboardInterrupt:  # The parent got it too, and says so.
        sys.exit(1)


def _export(entry: Entry, output: str, precision: str) -> None:
    export_model = resolve_name("edgedet.api:export_model")
    try:
        export_model(entry, output, precision=precision)
    except EdgedetError as error:
        if precision == "fp32" or not isinstance(error.__context__, ParityError):
            raise
        console.print(f"{entry.name} stays in FP32, which is slower: {error.__context__}.")
        export_model(entry, output)
