"""`infer`, `demo` and `train` with what Windows lacks hidden from edgedet.

This finds what is only POSIX in edgedet's own code. It is not a run on Windows.
"""

import subprocess
import sys
from pathlib import Path

import pytest

# Libraries have their own branches for Windows, so only edgedet gets the reduced modules.
PROGRAM = r"""
import builtins, os, select, signal, sys, types

ABSENT = {"fcntl", "resource", "termios", "tty", "pty", "pwd", "grp"}
BINARY = 1 << 30

def without(module, names, **changes):
    reduced = types.ModuleType(module.__name__)
    vars(reduced).update({k: v for k, v in vars(module).items() if k not in names.split()})
    vars(reduced).update(changes)
    return reduced

def open_binary(path, flags, *rest):
    assert flags & BINARY or path == os.devnull, f"Windows would change line ends in {path}."
    return os.open(path, flags & ~BINARY, *rest)

def refuse_open_files(event, arguments):
    if event in ("os.rename", "os.remove") and isinstance(arguments[0], str):
        held = {os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")}
        path = os.path.abspath(arguments[0])
        if path.startswith(os.getcwd()) and not path.endswith(".lock") and path in held:
            raise AssertionError(f"Windows cannot move or delete {path} while it is open.")

REDUCED = {
    "os": without(
        os,
        "pwrite pread fork killpg setsid getuid mkfifo sched_getaffinity sysconf uname O_NONBLOCK",
        O_BINARY=BINARY,
        open=open_binary,
    ),
    "signal": without(signal, "SIGHUP SIGKILL SIGPIPE SIGALRM SIGQUIT pthread_sigmask"),
    "select": without(select, "poll epoll POLLIN"),
}
usual_import = builtins.__import__

def reduced_import(name, scope=None, *rest, **named):
    if (scope or {}).get("__name__", "").startswith("edgedet"):
        if name in ABSENT:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if name in REDUCED:
            return REDUCED[name]
    return usual_import(name, scope, *rest, **named)

builtins.__import__ = reduced_import
sys.addaudithook(refuse_open_files)
from edgedet.cli.main import main
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run(program):
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM + program], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr[-3000:]


def test_the_demo_runs_twice_and_infer_records_a_stream():
    run("""
from functools import partial
from edgedet import demo
from edgedet.media import sources

demo.find_spec, demo.builder_available, demo._SECONDS = lambda _: None, lambda: False, 1
demo._FPS = 3
demo.ProfileOptions = partial(demo.ProfileOptions, runs=1)
assert main(["demo", "-o", "."]) == main(["demo", "-o", "."]) == 0

from edgedet.media.frames import Picture
from edgedet.media.images import read_image

image = read_image("annotated.jpg")
height, width = image.shape[:2]
picture = Picture(time=None, duration=0.04, height=height, width=width, render=image.copy)
sources.read_stream = lambda *_, **__: (picture for _ in range(99))
outputs = ["-o", "live.mp4", "--json", "live.jsonl", "--max-frames", "1"]
assert main(["infer", str(demo.EXPORTED), "test://camera", *outputs]) == 0
""")
    assert sorted(path.name for path in Path().iterdir()) == [
        "annotated.jpg", "annotated.mp4", "boxes.jsonl", "live.jsonl", "live.mp4", "scenes.mp4"
    ]  # fmt: skip


def test_train_runs(scenes):
    training = pytest.importorskip("support.training")
    words = training.command(scenes, "run", options={"train_cfg.max_epochs": 1})[2:]
    run(f"sys.exit(main({words!r}))")
    assert Path("run/best.pth").exists()
