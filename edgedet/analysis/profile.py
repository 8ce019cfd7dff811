"""The job behind `edgedet profile`: measure models, and put them beside saved reports."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from edgedet import output_kinds
from edgedet.analysis.profile_run import ProfileOptions, profile_model
from edgedet.analysis.profiling.report import Profile, read_report, report_json
from edgedet.errors import EdgedetError
from edgedet.files import PathLike, atomic_write, require_outputs
from edgedet.formats.model_file import model_kind, read_spec
from edgedet.resolve import resolve_model
from edgedet.zoo import catalog

_NOT_SOURCES = {".json", ".onnx", ".plan", ".engine", ".torchscript", ".pt", ".pth"}
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _work; _work()"


def profile(
    paths: Sequence[PathLike],
    options: ProfileOptions | None = None,
    *,
    json_path: PathLike | None = None,
    plot_path: PathLike | None = None,
) -> list[Profile]:
    """Return a profile for each model, and those in each saved report (*.json), in order.

    Each model runs in a new process, so that it starts cold and its memory is its own.

    Args:
        paths: Plans, ONNX or TorchScript files, and saved reports.
        json_path: Where to save the profiles as a report.
        plot_path: Where to draw them, as .png, .jpg or .pdf.

    Raises:
        EdgedetError: A file cannot be read or written, or a model's process failed.
    """
    # Not at the top: the new process imports this module, and must not have NumPy loaded yet.
    from edgedet.analysis.profiling.plot import check_plot_name, plot_profiles
    from edgedet.media.addresses import is_url, redact
    from edgedet.media.inputs import find_inputs, input_files

    options = options or ProfileOptions()
    for name in map(str, paths):
        if is_url(name):
            raise EdgedetError(f"{redact(name)} is not a model. Give the source last.")
    saved = {path: read_report(path) for path in paths if Path(path).suffix.lower() == ".json"}
    for path in paths:  # Every mistake is reported before anything is timed.
        if path not in saved:
            read_spec(resolve_model(path, device=options.device))
    if plot_path is not None:
        check_plot_name(plot_path)
    outputs = [(json_path, output_kinds.PROFILE), (plot_path, output_kinds.PLOT)]
    sources = [] if options.source is None else find_inputs(options.source)
    require_outputs(outputs, [*paths, *input_files(sources)])

    profiles: list[Profile] = []
    for path in paths:
        profiles += saved[path] if path in saved else [_isolated(path, options)]
    if json_path is not None:
        with atomic_write(json_path, output_kinds.PROFILE) as temporary:
            temporary.write_text(report_json(profiles))
    if plot_path is not None:
        plot_profiles(profiles, plot_path)
    return profiles


def split_source(words: Sequence[str]) -> tuple[Sequence[str], str | None]:
    """Part the command's arguments into models and reports, and the source that may end them."""
    if len(words) == 1 or Path(words[-1]).suffix.lower() in _NOT_SOURCES or catalog.find(words[-1]):
        return words, None
    try:
        model_kind(words[-1])
    except (EdgedetError, OSError):
        return words[:-1], words[-1]
    return words, None


def _isolated(path: PathLike, options: ProfileOptions) -> Profile:
    """Profile in a new process. `multiprocessing` would run the calling script's imports again."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")  # Not stdout, to which native libraries also write.
        command = [sys.executable, "-c", _CHILD, *map(str, sys.path)]
        status = subprocess.run(command, input=pickle.dumps((path, options, answer))).returncode
        if status or not answer.exists():
            raise EdgedetError(
                f"The process that timed {path} ended with status {status}.\n"
                "If memory ran out, close other programs, or use a smaller size or batch."
            )
        result = pickle.loads(answer.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _work() -> None:
    """Serve `_isolated` in the new process: read the job from stdin, and write the answer."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and ends us.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # PyTorch's profiler would log to stderr.
    path, options, answer = pickle.load(sys.stdin.buffer)
    try:
        answer.write_bytes(pickle.dumps(profile_model(path, options)))
    except (EdgedetError, OSError) as error:
        answer.write_bytes(pickle.dumps(error))
