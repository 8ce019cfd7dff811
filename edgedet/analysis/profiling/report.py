"""What `edgedet profile` measures, and the JSON file that holds it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from edgedet.errors import EdgedetError
from edgedet.files import PathLike, require_file
from edgedet.records import from_plain, require
from edgedet.spec import Size

FORMAT_VERSION = 1
_MAX_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class Latency:
    """Milliseconds from a batch of frames in host memory to its boxes."""

    p50: float
    p90: float
    p99: float
    worst: float


@dataclass(frozen=True)
class ProfiledLayer:
    """The milliseconds that one layer takes for a batch."""

    name: str
    precision: str
    ms: float


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """The device while it was timed. What it has no sensor for is None or absent."""

    device: str
    clocks_mhz: dict[str, float]  # Means.
    temperature_c: float | None = None  # The highest.
    power_w: float | None = None  # The mean.
    throttled: tuple[str, ...] = ()  # Why.


@dataclass(frozen=True, kw_only=True)
class Profile:
    """All that is measured of one model. Sizes are (height, width)."""

    model: str
    backend: str
    precision: str
    size: Size
    batch: int
    source: str
    frame_size: Size
    boxes_per_frame: float
    runs: int
    cold_start_ms: float
    latency_ms: Latency
    throughput_fps: float
    host_memory_mb: float | None = None
    gpu_memory_mb: float | None = None
    energy_mj_per_frame: float | None = None
    stages_ms: dict[str, float]  # Medians for one batch, in order.
    layers: tuple[ProfiledLayer, ...] = ()
    conditions: Conditions

    def __post_init__(self) -> None:
        layers = (layer.ms for layer in self.layers)
        times = (*astuple(self.latency_ms), *self.stages_ms.values(), *layers)
        require(min(times) >= 0, "a time is below 0")
        require(self.latency_ms.p50 > 0, "the latency is 0")


def labels(profiles: Sequence[Profile]) -> list[str]:
    """Return a short name for each profile, that no other has."""
    names = [Path(profile.model).name for profile in profiles]
    if len(set(names)) == len(names):
        return names
    return [f"{number}: {name}" for number, name in enumerate(names, 1)]


def report_json(profiles: Sequence[Profile]) -> str:
    report = {"format": FORMAT_VERSION, "profiles": list(map(asdict, profiles))}
    return json.dumps(report, indent=1) + "\n"


def read_report(path: PathLike) -> tuple[Profile, ...]:
    """Return the profiles in a file that `edgedet profile --json` wrote."""
    file = require_file(path, "report")
    try:
        require(file.stat().st_size <= _MAX_BYTES, f"it is larger than {_MAX_BYTES >> 20} MiB")
        report = json.loads(file.read_bytes())
        require(isinstance(report, dict) and report.get("profiles"), "it has no profiles")
        version = from_plain(int, report.get("format"), "format")
        if version > FORMAT_VERSION:
            raise EdgedetError(
                f"{file} has report format {version}, and this edgedet reads up to "
                f"{FORMAT_VERSION}. Upgrade edgedet."
            )
        return from_plain(tuple[Profile, ...], report["profiles"], "profiles")
    except (ValueError, RecursionError) as problem:
        raise EdgedetError(
            f"{file} is not a profile report: {problem}.\n"
            "Make one with: edgedet profile MODEL --json FILE"
        ) from None
