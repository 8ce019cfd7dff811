"""Runs tests/gpu with no GPU, on a driver that executes the same .cu files on the CPU.

That checks the kernels' logic and edgedet's calls. It says nothing of a real driver or of speed.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edgedet.cuda.nvrtc import kernel_source, load_nvrtc
from edgedet.cuda.versions import bindings_major
from edgedet.errors import EdgedetError

HERE = Path(__file__).parent


def build_shim(folder):
    (folder / "kernels.cu").write_text(kernel_source())
    options = ["-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-U_FORTIFY_SOURCE"]
    options += ["-fsanitize=alignment,bounds,shift", "-fsanitize-undefined-trap-on-error"]
    options += [
        f"-DCUDA_VERSION={bindings_major() * 1000}",
        "-Wl,-soname,libcuda.so.1",
        "-I",
        folder,
    ]
    source, library = HERE / "shim" / "driver.cpp", folder / "libcuda.so.1"
    subprocess.run(["g++", *options, source, "-o", library], check=True)


@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++"
)
def test_gpu_tests_pass_on_the_host_shim(tmp_path):
    try:
        load_nvrtc()
    except EdgedetError:
        pytest.skip("needs NVRTC")
    build_shim(tmp_path)
    libraries = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    environment = {**os.environ, "LD_LIBRARY_PATH": libraries, "XDG_CACHE_HOME": str(tmp_path)}
    files = sorted((HERE.parent / "gpu").glob("test_kernel_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", *files]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout and "needs an NVIDIA GPU" not in done.stdout, done.stdout
