"""Draws profiles as bar charts. It uses Pillow, because a device has no matplotlib."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict
from itertools import count, cycle
from pathlib import Path

from PIL import Image, ImageDraw

from edgedet import output_kinds
from edgedet.analysis.profiling.report import Profile, labels
from edgedet.analysis.profiling.table import figure, slowest, stage_order
from edgedet.errors import EdgedetError
from edgedet.files import PathLike, atomic_write
from edgedet.media.fonts import render_text
from edgedet.runtime.model_info import printable

_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf")
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c8c8c", "#6a51a3")
_LAYERS = 8  # The slowest of each profile that are drawn.
_MOST_TICKS = 6

# In pixels.
_WIDTH = 1280
_LEFT, _RIGHT = 420, 1140  # The ends of the longest bar.
_MARGIN = 24
_LINE = 26

Bar = tuple[str, float, str]  # Its name, milliseconds and colour.


def check_plot_name(path: PathLike) -> None:
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise EdgedetError(f"Cannot write a plot as {path}. End the name in .png, .jpg or .pdf.")


def plot_profiles(profiles: Sequence[Profile], path: PathLike) -> None:
    """Write latency, stages and the slowest layers. Each profile keeps one colour throughout."""
    check_plot_name(path)
    series = list(zip(labels(profiles), profiles, cycle(_COLOURS), strict=False))
    latency = [
        (f"{name}  {point}", asdict(profile.latency_ms)[point], colour)
        for point in ("p50", "p90", "p99", "worst")
        for name, profile, colour in series
    ]
    stages = [
        (f"{name}  {stage}", profile.stages_ms[stage], colour)
        for stage in stage_order(profiles)
        for name, profile, colour in series
        if stage in profile.stages_ms
    ]
    charts = {"Latency": latency, "Time by stage": stages}
    for name, profile, colour in series:
        charts[f"Slowest layers of {name}"] = [
            (f"{layer.name}  {layer.precision}", layer.ms, colour)
            for layer in slowest(profile, _LAYERS)
        ]
    charts = {title: bars for title, bars in charts.items() if bars}

    lines = len(series) + sum(len(bars) + 3 for bars in charts.values())
    page = Image.new("RGB", (_WIDTH, lines * _LINE + 2 * _MARGIN), "white")
    top = _MARGIN
    for name, profile, colour in series:
        page.paste(colour, (_MARGIN, top + 5, _MARGIN + 16, top + 21))
        about = f"{profile.precision}, {figure(profile.throughput_fps)} fps, {profile.backend}"
        _write(page, f"{name}: {about}, {profile.conditions.device}", _MARGIN + 26, top)
        top += _LINE
    for title, bars in charts.items():
        _write(page, title, _MARGIN, top + _LINE, size=20)
        _chart(page, bars, top + 2 * _LINE)
        top += (len(bars) + 3) * _LINE
    with atomic_write(path, output_kinds.PLOT) as temporary:
        page.save(temporary, Image.registered_extensions()[Path(path).suffix.lower()])


def _chart(page: Image.Image, bars: Sequence[Bar], top: int) -> None:
    draw, bottom = ImageDraw.Draw(page), top + len(bars) * _LINE
    longest = max(1e-6, *(ms for _, ms, _ in bars))
    power = 10.0 ** math.floor(math.log10(longest / _MOST_TICKS))
    round_steps = (power * factor for factor in (1, 2, 5, 10))
    step = next(step for step in round_steps if round(longest / step, 3) <= _MOST_TICKS)
    for tick in count():
        x = _LEFT + round(tick * step / longest * (_RIGHT - _LEFT))
        if x > _RIGHT:
            break
        draw.line((x, top, x, bottom), "#dddddd")
        _write(page, f"{tick * step:g} ms", x - 4, bottom, size=13)
    for row, (name, ms, colour) in enumerate(bars):
        y, end = top + row * _LINE, _LEFT + round(ms / longest * (_RIGHT - _LEFT))
        draw.rectangle((_LEFT, y + 4, end, y + _LINE - 4), colour)
        _write(page, name, _LEFT - 10, y, ending=True)
        _write(page, f"{figure(ms)} ms", end + 8, y)


def _write(
    page: Image.Image, text: str, x: int, top: int, *, size: int = 15, ending: bool = False
) -> None:
    """Write a line that starts at `x` or, if `ending`, ends there and is shortened to fit."""
    text = printable(text)[-300:]
    ink = render_text(text, size, _LINE)
    while ending and ink.shape[1] > x - _MARGIN:
        text = "..." + text[4 + len(text) // 10 :]
        ink = render_text(text, size, _LINE)
    page.paste("#222222", (x - ink.shape[1] if ending else x, top), Image.fromarray(ink))
