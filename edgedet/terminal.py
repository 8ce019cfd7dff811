"""The console for progress and notes. It writes to stderr, so that stdout holds only results."""

from __future__ import annotations

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

# Markup is off: class names and paths are text, even with brackets or colons in them.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def progress_bar(show: bool = True) -> Progress:
    """Return a progress display that clears itself, and draws only on a terminal."""
    return _bar(MofNCompleteColumn(), TimeElapsedColumn(), show=show)


def transfer_bar() -> Progress:
    """Return a `progress_bar` that counts bytes."""
    return _bar(DownloadColumn(), TransferSpeedColumn(), show=True)


def _bar(*columns: ProgressColumn, show: bool) -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (show and console.is_terminal),
    )
