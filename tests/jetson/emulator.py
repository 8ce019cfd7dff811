"""A Jetson's CPU side: aarch64 Python 3.10 and the wheels that JetPack 6 gets, under qemu.

`python tests/jetson/emulator.py FOLDER` installs it. That needs Debian's qemu-user-static and
micromamba. There is no GPU, and qemu says nothing about speed.
"""

import configparser
import os
import shlex
import shutil
import stat
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = Path(__file__).parents[2]
QEMU = "qemu-aarch64-static"
# What pip's markers see on JetPack 6.2, whose Ubuntu 22.04 has glibc 2.35.
JETPACK_6 = {
    "platform_machine": "aarch64",
    "platform_release": "5.15.148-tegra",
    "platform_system": "Linux",
    "python_full_version": "3.10.12",
    "python_version": "3.10",
    "sys_platform": "linux",
}
# The folder with the last ONNX Runtime for Python 3.10, which a user's own pip command gives.
UNPINNED = "unpinned"
_WHEEL_TAGS = ["manylinux2014_aarch64", *(f"manylinux_2_{n}_aarch64" for n in range(17, 36))]
_TEGRA_RELEASE = "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic, EABI: aarch64\n"
_CPU_INFO = """processor\t: {}
model name\t: ARMv8 Processor rev 1 (v8l)
BogoMIPS\t: 62.50
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd42
CPU revision\t: 1

"""
_CLUSTER = 4  # Cores.


def requirements():
    """Return what `pip install .` asks for on JetPack 6. `pip --platform` ignores markers."""
    setup = configparser.ConfigParser()
    setup.read(PROJECT / "setup.cfg")
    listed = map(Requirement, setup["options"]["install_requires"].strip().splitlines())
    return [
        f"{r.name}{r.specifier}" for r in listed if not r.marker or r.marker.evaluate(JETPACK_6)
    ]


def install_wheels(target, wanted):
    platforms = [f"--platform={tag}" for tag in _WHEEL_TAGS]
    options = ["--quiet", "--disable-pip-version-check", "--no-warn-conflicts", "--no-compile"]
    options += ["--python-version=3.10", "--only-binary=:all:", f"--target={target}"]
    shutil.rmtree(target, ignore_errors=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, *platforms, *wanted], check=True
    )


def install(folder):
    """Put Python in `folder/python`, and the project's dependencies in `folder/packages`."""
    if missing := [program for program in (QEMU, "micromamba") if not shutil.which(program)]:
        sys.exit(f"The emulated Jetson needs {' and '.join(missing)}. See CONTRIBUTING.md.")
    if not (folder / "python/bin/python3.10").exists():
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", folder / "python"]
        source = ["--platform=linux-aarch64", "--override-channels", "--channel=conda-forge"]
        subprocess.run(
            [*create, *source, "python=3.10", "sysroot_linux-aarch64=2.34", "libstdcxx"],
            env={**os.environ, "CONDA_OVERRIDE_GLIBC": "2.35"},
            check=True,
        )
    install_wheels(folder / "packages", requirements())
    install_wheels(folder / UNPINNED, ["--no-deps", "onnxruntime==1.23.2"])


@dataclass(frozen=True)
class Jetson:
    python: Path  # A script that starts the emulated interpreter.

    def run(self, *arguments):
        """Run Python with these arguments, and return the finished process."""
        command = [self.python, *map(str, arguments)]
        return subprocess.run(
            command, cwd=self.python.parent, env={}, capture_output=True, text=True
        )

    def edgedet(self, *arguments, first="pass"):
        """Run the `edgedet` command, after the Python statements `first`."""
        program = f"{first}; import sys; from edgedet.cli.main import main; sys.exit(main())"
        return self.run("-c", program, *arguments)


def boot(installed, folder, *, online, cores, paths=()):
    """Make a board in `folder`, in a power mode that leaves `online` of its `cores` on.

    Args:
        installed: The folder that `install` filled.
        paths: Where Python looks first for packages.
    """
    root, prefix = folder / "root", installed / "python"
    _write_system_files(root, online, cores)
    for name in ("lib", "lib64"):
        (root / name).symlink_to(prefix / "aarch64-conda-linux-gnu/sysroot/lib64")
    (folder / "home").mkdir()
    script = folder / "python"
    variables = {
        "HOME": folder / "home",
        "LANG": "C.UTF-8",
        "PATH": "/usr/bin:/bin",
        "PYTHONHOME": prefix,
        "PYTHONPATH": os.pathsep.join(map(str, [*paths, PROJECT, installed / "packages"])),
        "PYTHONPYCACHEPREFIX": installed / "bytecode",
        "QEMU_SET_ENV": f"LD_LIBRARY_PATH={prefix / 'lib'}",
    }
    # qemu looks for every absolute path under -L first. -0 makes the script `sys.executable`, so
    # that child processes are emulated too.
    qemu = [shutil.which(QEMU), "-cpu", "cortex-a76", "-r", JETPACK_6["platform_release"]]
    qemu += ["-L", root, "-0", script, prefix / "bin/python3.10"]
    command = ["env", *(f"{name}={value}" for name, value in variables.items()), *qemu]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
    return Jetson(script)


def _write_system_files(root, online, cores):
    """As on Linux 5.15, a core that is off has no topology and is not in /proc/cpuinfo."""
    cpu = "sys/devices/system/cpu"
    files = {
        "etc/nv_tegra_release": _TEGRA_RELEASE,
        "proc/cpuinfo": "".join(map(_CPU_INFO.format, range(online))),
        "sys/firmware/devicetree/base/model": "NVIDIA Jetson AGX Orin Developer Kit\0",
        f"{cpu}/kernel_max": "255\n",
        f"{cpu}/possible": f"0-{cores - 1}\n",
        f"{cpu}/present": f"0-{cores - 1}\n",
        f"{cpu}/online": f"0-{online - 1}\n",
    }
    for core in range(cores):
        cluster = core // _CLUSTER
        siblings = f"{cluster * _CLUSTER}-{min((cluster + 1) * _CLUSTER, online) - 1}"
        facts = {
            "cpufreq/cpuinfo_max_freq": 2201600,
            "cpufreq/cpuinfo_min_freq": 115200,
            "topology/core_cpus_list": core,
            "topology/core_id": core,
            "topology/core_siblings_list": siblings,
            "topology/package_cpus_list": siblings,
            "topology/physical_package_id": cluster,
            "topology/thread_siblings_list": core,
        }
        files[f"{cpu}/cpu{core}/online"] = f"{int(core < online)}\n"
        for name, value in facts.items():
            files[f"{cpu}/cpu{core}/{name}"] = f"{value}\n" if core < online else None
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:  # It cannot be opened. Were it absent, qemu would read the host's.
            os.mknod(root / name, stat.S_IFSOCK)
        else:
            (root / name).write_text(text)


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve())
