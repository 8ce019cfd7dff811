"""The one place that imports ONNX Runtime, and what its releases need to run well."""

from __future__ import annotations

import os
import platform
import re
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from edgedet.errors import EdgedetError

_CPUS = Path("/sys/devices/system/cpu")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
# On ARM Linux, the releases from the first up to the second write past the end of their table of
# cores if one is off (onnxruntime#24092). That aborts the process while they are being imported.
_FIRST_ABORTING, _FIRST_FIXED = (1, 19), (1, 27)


@cache
def load_onnxruntime() -> ModuleType:
    """Return the `onnxruntime` module, with its telemetry off.

    Raises:
        EdgedetError: Importing the installed release would abort this process.
    """
    if "onnxruntime" not in sys.modules and platform.machine() == "aarch64" and _cores_are_off():
        _require_fixed_release()
    import onnxruntime

    # The switch that `import edgedet` sets comes too late if the program loaded the library first.
    if os.environ.get("ORT_DISABLE_TELEMETRY") != "0":
        onnxruntime.disable_telemetry_events()
    return onnxruntime


def fp16_is_wrong() -> bool:
    """Whether FP16 graphs must be widened to FP32 before they run.

    Only on ARM does ONNX Runtime convolve in FP16, and before 1.19 it gets that wrong
    (onnxruntime#18992). JetPack 6 has such a release.
    """
    major, minor = map(int, load_onnxruntime().__version__.split(".")[:2])
    return platform.machine().lower() in ("aarch64", "arm64") and (major, minor) < (1, 19)


def default_threads() -> int:
    """Return the number of physical cores that this process may use.

    ONNX Runtime's own choice, 0, is left to it only outside Linux. On Linux it counts cores that
    are off or outside the container, and pins a thread to each.
    """
    if not hasattr(os, "sched_getaffinity"):
        return 0
    cores = {
        _read(_CPUS / f"cpu{number}/topology/thread_siblings_list") or str(number)
        for number in os.sched_getaffinity(0)
    }
    quota, _, period = _read(_CPU_QUOTA).partition(" ")
    if not quota.isdigit():  # No control group, or a quota of "max".
        return len(cores)
    cores_in_quota = max(round(int(quota) / int(period)), 1)
    return min(len(cores), cores_in_quota)


def _cores_are_off() -> bool:
    return _read(_CPUS / "online") != _read(_CPUS / "present")


def _require_fixed_release() -> None:
    # Several packages provide this module, so only its own file tells which one would load.
    module = find_spec("onnxruntime")
    source = _read(Path(module.origin)) if module and module.origin else ""
    version = re.search(r'__version__ = "(\d+)\.(\d+)', source)
    if version and _FIRST_ABORTING <= (int(version[1]), int(version[2])) < _FIRST_FIXED:
        wanted = "onnxruntime>=1.27" if sys.version_info >= (3, 11) else "onnxruntime==1.18.1"
        raise EdgedetError(
            f"ONNX Runtime {version[1]}.{version[2]} crashes while some CPU cores are off, "
            f"as in this power mode.\nRun: pip install '{wanted}'"
        )


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except OSError:
        return ""
