"""Reads clocks, temperature, power and throttling: from NVML for a desktop GPU, else from sysfs."""

from __future__ import annotations

import platform
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from edgedet.analysis.profiling.report import Conditions
from edgedet.cuda.driver import call, current_device
from edgedet.cuda.jetson import read_jetson, read_system_file

# A Jetson module's whole input is one of these sets of rails: the first that it has.
_TOTALS = (("VDD_IN",), ("VIN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"))
_SLOWING_COOLER = re.compile("throttle-alert|cpufreq|devfreq")  # Fans are coolers too.
# Bits of nvmlClocksEventReasons. The others are idleness and the user's own clock settings.
_NVML_REASONS = {
    0x04: "power limit",
    0x08: "hardware slowdown",
    0x20: "temperature",
    0x40: "temperature",
    0x80: "power brake",
}


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The sensors at one moment."""

    clocks_mhz: dict[str, float]
    temperature_c: float | None
    power_w: float | None
    throttled: frozenset[str]  # The reasons that hold now.
    events: dict[str, float] = field(default_factory=dict)  # Reason -> how often since boot.


class Monitor:
    """Collects readings of the device that a model runs on. `root` holds /sys, /proc and /etc."""

    def __init__(self, *, on_gpu: bool, root: Path = Path("/")) -> None:
        jetson = read_jetson(root)
        self._readings: list[Reading] = []
        self._read: Callable[[], Reading] = lambda: read_sysfs(root)
        if jetson:  # Its NVML, if it has one, reports no clocks.
            self._device = str(jetson)
        elif on_gpu:
            gpu = current_device()
            bus = call("cuDeviceGetPCIBusId", 32, gpu.ordinal).partition(b"\0")[0]
            self._device, self._read = str(gpu), _nvml_reader(bus)
        else:
            name = re.search(
                r"^model name\s*: (.+)", read_system_file(root / "proc/cpuinfo"), re.MULTILINE
            )
            self._device = name[1] if name else platform.machine()

    def sample(self) -> None:
        self._readings.append(self._read())

    def conditions(self) -> Conditions:
        """Summarise the samples. There must be at least one."""
        readings, first, last = self._readings, self._readings[0], self._readings[-1]
        throttled = {reason for reading in readings for reason in reading.throttled}
        throttled |= {
            reason for reason, n in last.events.items() if n > first.events.get(reason, n)
        }
        powers = [r.power_w for r in readings if r.power_w is not None]
        temperatures = [r.temperature_c for r in readings if r.temperature_c is not None]
        return Conditions(
            device=self._device,
            clocks_mhz={
                name: fmean(r.clocks_mhz[name] for r in readings if name in r.clocks_mhz)
                for name in last.clocks_mhz
            },
            temperature_c=max(temperatures, default=None),
            power_w=fmean(powers) if powers else None,
            throttled=tuple(sorted(throttled)),
        )


def read_sysfs(root: Path) -> Reading:
    """Read the sensors that Linux shows in `root`/sys, as on a Jetson or any CPU."""
    kinds, cpus = root / "sys/class", root / "sys/devices/system/cpu"
    clocks = {}
    if hertz := _numbers(kinds, "devfreq/*gpu*/cur_freq", "devfreq/*ga10b*/cur_freq"):
        clocks["GPU"] = max(hertz) / 1e6
    if kilohertz := _numbers(cpus, "cpufreq/policy*/scaling_cur_freq"):
        clocks["CPU"] = max(kilohertz) / 1e3
    elif megahertz := re.findall(
        r"^cpu MHz\s*: ([\d.]+)", read_system_file(root / "proc/cpuinfo"), re.M
    ):
        clocks["CPU"] = max(map(float, megahertz))  # A virtual machine has no cpufreq.
    millidegrees = _numbers(kinds, "thermal/thermal_zone*/temp")
    hot = any(
        _SLOWING_COOLER.search(read_system_file(cooler / "type"))
        and any(_numbers(cooler, "cur_state"))
        for cooler in kinds.glob("thermal/cooling_device*")
    )
    quota = re.search(r"nr_throttled (\d+)", read_system_file(root / "sys/fs/cgroup/cpu.stat"))
    return Reading(
        clocks_mhz=clocks,
        temperature_c=max(millidegrees) / 1000 if millidegrees else None,
        power_w=_module_power(kinds / "hwmon"),
        throttled=frozenset(["temperature"] if hot else []),
        events={
            "over-current": sum(_numbers(kinds, "hwmon/*/oc*_event_cnt")),
            "temperature": sum(_numbers(cpus, "cpu0/thermal_throttle/*_throttle_count")),
            "the container's CPU quota": float(quota[1]) if quota else 0.0,
        },
    )


def _module_power(monitors: Path) -> float | None:
    watts = {}
    for label in monitors.glob("*/in?_label"):  # INA3221: millivolts and milliamperes.
        channel = label.name.removeprefix("in").removesuffix("_label")
        both = _numbers(label.parent, f"in{channel}_input", f"curr{channel}_input")
        if len(both) == 2:
            watts[read_system_file(label).strip()] = both[0] * both[1] / 1e6
    for name in monitors.glob("*/name"):  # Thor's INA238 measures the input, in microwatts.
        if read_system_file(name).strip() == "ina238":
            watts.update(("VIN", value / 1e6) for value in _numbers(name.parent, "power1_input"))
    rails = next((rails for rails in _TOTALS if watts.keys() >= set(rails)), None)
    return sum(watts[rail] for rail in rails) if rails else None


def _nvml_reader(bus: bytes) -> Callable[[], Reading]:
    import pynvml as nvml

    handle = None
    with suppress(nvml.NVMLError):  # A container may have CUDA and no NVML.
        nvml.nvmlInit()
        handle = nvml.nvmlDeviceGetHandleByPciBusId(bus)

    def ask(query: Callable[..., Any], *arguments: int) -> Any:
        with suppress(nvml.NVMLError):  # Each GPU model supports its own set of queries.
            return query(handle, *arguments)
        return None

    def read() -> Reading:
        kinds = {"GPU": nvml.NVML_CLOCK_SM, "memory": nvml.NVML_CLOCK_MEM}
        clocks = {name: ask(nvml.nvmlDeviceGetClockInfo, kind) for name, kind in kinds.items()}
        degrees = ask(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU)
        milliwatts = ask(nvml.nvmlDeviceGetPowerUsage)
        reasons = ask(nvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
        return Reading(
            clocks_mhz={name: float(mhz) for name, mhz in clocks.items() if mhz},
            temperature_c=None if degrees is None else float(degrees),
            power_w=None if milliwatts is None else milliwatts / 1000,
            throttled=frozenset(why for bit, why in _NVML_REASONS.items() if reasons & bit),
        )

    return read


def resident_bytes() -> int | None:
    """Return this process's resident memory, on Linux."""
    found = re.search(r"VmRSS:\s*(\d+) kB", read_system_file(Path("/proc/self/status")))
    return int(found[1]) * 1024 if found else None


def _numbers(folder: Path, *patterns: str) -> list[float]:
    texts = (
        read_system_file(path).strip() for pattern in patterns for path in folder.glob(pattern)
    )
    return [float(text) for text in texts if text.isdecimal()]
