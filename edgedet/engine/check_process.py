"""Runs a new plan's check in a process of its own.

A build can take an hour, and the libraries that check it can abort a process with no exception.
So only a verdict may cost the plan: anything else that ends the check becomes a note.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from edgedet.cuda.driver import GpuMemoryError, using_gpu
from edgedet.errors import EdgedetError

# By name, so that the process that holds the plan never imports ONNX Runtime.
CHECK = "edgedet.engine.plan_check:check_plan"

_TIMEOUT_S = 1800  # Far above any check that is not stuck.
# The child imports from where its parent does, and not from the folder that it starts in.
_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m._main(sys.argv[1])"


class CannotCheckError(EdgedetError):
    """The check could not be made, which says nothing against the plan."""


def run_check(arguments: Sequence[Any], gpu_index: int | None = None) -> list[str]:
    """Call `check_plan(*arguments)` on a GPU, and return its notes or one on why it did not run.

    Args:
        arguments: They are pickled, and sent to the child process.
        gpu_index: The GPU that built the plan. With None, no CUDA context is made current.

    Raises:
        EdgedetError: The check ran, and the plan failed it.
    """
    try:
        answer = _run_child(arguments, gpu_index)
    except subprocess.TimeoutExpired:
        answer = CannotCheckError(f"the check did not end within {_TIMEOUT_S // 60} minutes")
    except OSError as problem:
        answer = CannotCheckError(f"the check could not start ({problem})")
    if isinstance(answer, (CannotCheckError, GpuMemoryError)):
        return [f"The plan was not checked: {str(answer).splitlines()[0].rstrip('.')}."]
    if isinstance(answer, EdgedetError):
        raise answer
    return answer


def _run_child(arguments: Sequence[Any], gpu_index: int | None) -> list[str] | EdgedetError:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")  # Not stdout, to which native libraries also write.
        child = subprocess.run(
            [sys.executable, "-c", _CHILD, str(answer), *map(str, sys.path)],
            input=pickle.dumps((CHECK, arguments, gpu_index)),
            capture_output=True,
            timeout=_TIMEOUT_S,
        )
        if answer.exists():  # Whatever the status: a crash on the way out changes no verdict.
            return pickle.loads(answer.read_bytes())
    code = child.returncode
    ending = f"was ended by signal {-code}" if code < 0 else f"ended with status {code}"
    last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2][-300:]
    return CannotCheckError(f"the check {ending}" + (f" ({last_line})" if last_line else ""))


def _main(path: str) -> None:
    """Run the check that stdin describes, and pickle its notes or its error to `path`."""
    check, arguments, gpu_index = pickle.load(sys.stdin.buffer)
    try:
        with using_gpu(gpu_index):
            try:
                answer = resolve_name(check)(*arguments)
            except EdgedetError as error:
                answer = error
    except EdgedetError as error:  # As when the GPU is set to admit only one process.
        answer = CannotCheckError(str(error))
    partial = Path(f"{path}.partial")
    partial.write_bytes(pickle.dumps(answer))
    partial.replace(path)
