"""No command tries a connection, or writes anything but its outputs and edgedet's cache.

Each runs with an empty home folder, in a network namespace with no route, and strace watches it
and its children. So this also holds for what native libraries do.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec

import pytest
from PIL import Image

from edgedet.data.scenes import Scene
from edgedet.demo import CHECKPOINT, EXPORTED
from edgedet.engine.builder import builder_available
from edgedet.openvino_setup import is_x86, openvino_installed

_NETWORK_CALLS = "connect,sendto,sendmsg,sendmmsg"
_FILE_CALLS = "?open,openat,?creat,?mkdir,mkdirat,?rename,renameat,renameat2"
_WRITES = re.compile(r"O_WRONLY|O_RDWR|O_CREAT|^\d+ +(creat|mkdir|rename)")
_NOT_FILES = ("/dev/", "/proc/")
_COMMANDS = """
import sys
from functools import partial
from edgedet import demo
from edgedet.cli.main import main

demo._FPS, demo._SECONDS = 4, 1
demo.ProfileOptions = partial(demo.ProfileOptions, runs=10)
for words in {}:
    assert main(words) == 0 or words == ["doctor"], words
"""


@dataclass(frozen=True)
class Trace:
    connections: list[str]
    stray_files: list[str]  # Written outside the working folder and the cache, or left in /tmp.


@pytest.fixture(scope="module")
def no_network():
    """The start of a command that runs a program with no network."""
    if not (shutil.which("strace") and shutil.which("unshare")):
        pytest.skip("needs strace and unshare")
    for start in (["unshare", "--net"], ["unshare", "--map-root-user", "--net"]):
        if subprocess.run([*start, "strace", "true"], capture_output=True).returncode == 0:
            return start
    pytest.skip("may not make a network namespace, or trace a process")


@pytest.fixture
def watch(no_network, tmp_path):
    """Runs a Python program in `tmp_path/work`, and returns its `Trace`."""
    home, work, scratch = (tmp_path / name for name in ("home", "work", "tmp"))
    for folder in (home, work, scratch):
        folder.mkdir()
    Image.fromarray(Scene(0).frame()[0]).save(work / "scene.png")
    kept = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "OMP_NUM_THREADS")
    environment = {name: os.environ[name] for name in kept if name in os.environ}
    environment |= {"HOME": str(home), "TMPDIR": str(scratch), "PYTHONDONTWRITEBYTECODE": "1"}
    allowed = (*_NOT_FILES, *(f"{path}/" for path in (work, scratch, home / ".cache/edgedet")))

    def run(program):
        log = tmp_path / "trace"
        strace = ["strace", "-f", "--seccomp-bpf", "-o", log, f"-e{_NETWORK_CALLS},{_FILE_CALLS}"]
        done = subprocess.run(
            [*no_network, *strace, sys.executable, "-c", program],
            cwd=work,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        calls = log.read_text().splitlines()
        written = {
            os.path.normpath(work / name)
            for call in calls
            if _WRITES.search(call) and " = -1 " not in call
            for name in re.findall(r'"([^"]+)"', call)
        }
        written.discard(str(home / ".cache"))
        stray = [path for path in sorted(written) if not f"{path}/".startswith(allowed)]
        return Trace(
            connections=[call for call in calls if "sa_family=AF_INET" in call],
            # Importing PyTorch leaves an empty folder in the temporary one.
            stray_files=[*stray, *(str(file) for file in scratch.rglob("*") if file.is_file())],
        )

    return run


def test_the_watch_sees_a_childs_connection_and_file(watch, tmp_path):
    child = (
        "import pathlib, socket; (pathlib.Path.home() / 'id').touch(); "
        "socket.socket().connect_ex(('127.0.0.1', 9))"
    )
    trace = watch(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])")
    assert len(trace.connections) == 1
    assert trace.stray_files == [str(tmp_path / "home" / "id")]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_infer_keeps_to_itself(watch, tmp_path, backend):
    if backend == "openvino" and not (is_x86() and openvino_installed()):
        pytest.skip("needs OpenVINO")
    choice = f"import os; os.environ['EDGEDET_BACKEND'] = {backend!r}"
    infer = ["infer", str(EXPORTED), "scene.png", "-o", "out.png", "--json", "out.jsonl"]
    assert watch(choice + _COMMANDS.format([infer])) == Trace([], [])
    assert any(tmp_path.glob("home/.cache/edgedet/openvino/*")) == (backend == "openvino")
    assert sorted(os.listdir(tmp_path / "work")) == ["out.jsonl", "out.png", "scene.png"]


def test_export_build_demo_and_doctor_keep_to_themselves(watch, tmp_path):
    commands = []
    if find_spec("torch"):  # First, as its simplifier loads ONNX Runtime before edgedet does.
        export = ["export", "retinanet-nano", str(CHECKPOINT), "-o", "model.onnx"]
        commands.append([*export, "--cfg-options", "model.test_cfg.score_thr=0.2"])
    if builder_available():
        commands.append(["build", str(EXPORTED), "-o", "model.plan"])
    commands += [["demo", "-o", "demo"], ["doctor"]]
    assert watch(_COMMANDS.format(commands)) == Trace([], [])
    outputs = {words[words.index("-o") + 1] for words in commands if "-o" in words}
    assert set(os.listdir(tmp_path / "work")) == {"scene.png", *outputs}
