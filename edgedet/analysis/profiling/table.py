"""Prints profiles side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from edgedet.analysis.profiling.report import Profile, ProfiledLayer, labels
from edgedet.runtime.model_info import printable

STAGES = ("read", "upload", "letterbox", "network", "decode", "nms", "download")


def print_profiles(profiles: Sequence[Profile], console: Console, *, layers: int = 10) -> None:
    """Print one column for each profile, then the `layers` slowest layers of each."""
    names = labels(profiles)
    table = _table("", *names)

    def row(title: str, value: Callable[[Profile], str | float | None], unit: str = "") -> None:
        values = list(map(value, profiles))
        if any(each is not None for each in values):
            table.add_row(*_texts([title, *(_cell(each, unit) for each in values)]))

    row("Back end", lambda p: p.backend)
    row("Device", lambda p: p.conditions.device)
    row("Model", lambda p: f"{p.precision}, {p.size[0]}x{p.size[1]}, batch {p.batch}")
    row("Frames", lambda p: f"{p.source}, {p.frame_size[0]}x{p.frame_size[1]}")
    row("Boxes a frame", lambda p: p.boxes_per_frame)
    table.add_section()
    row("Cold start", lambda p: p.cold_start_ms, "ms")
    for point in ("p50", "p90", "p99", "worst"):
        row(f"Latency {point}", lambda p, k=point: asdict(p.latency_ms)[k], "ms")  # type: ignore[misc]
    row("Runs", lambda p: f"{p.runs:,}")
    row("Throughput", lambda p: p.throughput_fps, "fps")
    if len(profiles) > 1 and profiles[0].throughput_fps:
        row("Relative", lambda p: f"{p.throughput_fps / profiles[0].throughput_fps:.2f}x")
    table.add_section()
    for stage in stage_order(profiles):
        row(f"Stage: {stage}", lambda p, k=stage: p.stages_ms.get(k), "ms")  # type: ignore[misc]
    table.add_section()
    row("Host memory", lambda p: p.host_memory_mb, "MB")
    row("GPU memory", lambda p: p.gpu_memory_mb, "MB")
    row("Clocks", _clocks)
    row("Temperature", lambda p: p.conditions.temperature_c, "C")
    row("Power", lambda p: p.conditions.power_w or "no sensor", "W")
    row("Energy a frame", lambda p: p.energy_mj_per_frame, "mJ")
    console.print(table)

    for name, profile in zip(names, profiles, strict=True):
        if layers and profile.layers:
            console.print(_layer_table(name, profile, layers))
        if reasons := ", ".join(profile.conditions.throttled):
            note = f"The device was throttled while {name} was timed: {reasons}."
            console.print(*_texts([note]))


def stage_order(profiles: Sequence[Profile]) -> list[str]:
    """Return the stages that any profile has, in a frame's order. Unknown ones go with NMS."""
    found = dict.fromkeys(stage for profile in profiles for stage in profile.stages_ms)
    return sorted(found, key=lambda s: STAGES.index(s) if s in STAGES else STAGES.index("nms"))


def slowest(profile: Profile, count: int) -> list[ProfiledLayer]:
    return sorted(profile.layers, key=lambda layer: -layer.ms)[:count]


def figure(value: float) -> str:
    """Round to about three significant digits."""
    for decimals, least in enumerate((100, 10, 1)):
        if abs(value) >= least:
            return f"{value:,.{decimals}f}"
    return f"{value:,.3f}"


def _layer_table(name: str, profile: Profile, count: int) -> Table:
    shown, total = slowest(profile, count), sum(layer.ms for layer in profile.layers) or 1
    title = f"{name}: the slowest {len(shown)} of {len(profile.layers)} layers"
    table = _table(title, "Precision", "ms", "Share")
    sums: dict[str, float] = {}
    for layer in profile.layers:
        sums[layer.precision] = sums.get(layer.precision, 0) + layer.ms
    for section in (shown, [ProfiledLayer("All layers in", *each) for each in sums.items()]):
        for layer in section:
            cells = [layer.name[:160], layer.precision, figure(layer.ms), f"{layer.ms / total:.0%}"]
            table.add_row(*_texts(cells))
        table.add_section()
    return table


def _clocks(profile: Profile) -> str | None:
    clocks = profile.conditions.clocks_mhz.items()
    return ", ".join(f"{name} {mhz:.0f} MHz" for name, mhz in clocks) or None


def _cell(value: str | float | None, unit: str) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else f"{figure(value)} {unit}".strip()


def _table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in _texts(headers))
    return Table(*columns, box=box.HORIZONTALS)


def _texts(cells: Iterable[str]) -> list[Text]:
    return [Text(printable(cell)) for cell in cells]
