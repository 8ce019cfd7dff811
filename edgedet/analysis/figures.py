"""What all plots share: their style, literal labels and atomic saving."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from matplotlib.text import Text

from edgedet.errors import EdgedetError
from edgedet.files import PathLike, atomic_write
from edgedet.media.fonts import render_text
from edgedet.output_kinds import PLOT

SEABORN_STYLES = ("dark", "darkgrid", "white", "whitegrid", "ticks")

# PGF needs LaTeX, and raw pixels have no place for the mark of a plot.
_FORMATS = FigureCanvasBase.get_supported_filetypes().keys() - {"pgf", "raw", "rgba"}
_FONT = "DejaVu Sans"
_INK_SIZE = 32  # Pixels, for text that is drawn as an image.


@contextmanager
def plot_style(name: str = "whitegrid") -> Iterator[None]:
    """Make and save figures in one of seaborn's or Matplotlib's styles, with text left as text."""
    sheet = f"seaborn-v0_8-{name}" if name in SEABORN_STYLES else name
    if sheet not in (*matplotlib.style.available, "default"):
        raise EdgedetError(f"There is no style {name!r}. Choose from {', '.join(SEABORN_STYLES)}.")
    settings: Any = {"text.parse_math": False, "text.usetex": False, "font.family": _FONT}
    settings |= {"axes.formatter.use_mathtext": False, "figure.constrained_layout.use": True}
    with matplotlib.style.context([sheet, settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def add_legend(axes: Axes, **options: Any) -> None:
    """Add a legend of all lines. Matplotlib would hide a label that starts with an underscore."""
    legend = axes.legend(axes.lines, ["-"] * len(axes.lines), fontsize="small", **options)
    for text, line in zip(legend.get_texts(), axes.lines, strict=True):
        text.set_text(str(line.get_label()).encode(errors="replace").decode())


def check_figure_name(path: PathLike) -> str:
    """Return the format that the suffix names, or else "png". Call it before the work."""
    name = Path(path).suffix[1:].lower() or "png"
    if name not in _FORMATS:
        raise EdgedetError(f"Cannot write {path} in that format. End it with .png, .pdf or .svg.")
    return name


def save_figure(figure: Figure, path: PathLike) -> None:
    """Write the figure atomically, in the format that the suffix names, or else as PNG."""
    name = check_figure_name(path)
    _draw_other_scripts(figure)
    with atomic_write(path, PLOT) as temporary:
        figure.savefig(temporary, format=name, dpi=120)


def _draw_other_scripts(figure: Figure) -> None:
    """Put an image of the text in place of each label that Matplotlib's font cannot write."""
    known = font_manager.get_font(font_manager.findfont(_FONT)).get_charmap()
    for text in figure.findobj(Text):
        if any(ord(letter) not in known for letter in text.get_text() if not letter.isspace()):
            ink = render_text(text.get_text(), _INK_SIZE, _INK_SIZE * 5 // 4)
            pixels = np.dstack([np.zeros_like(ink)] * 3 + [ink])
            image = OffsetImage(pixels, zoom=float(text.get_fontsize()) / _INK_SIZE)
            label = AnnotationBbox(
                image, (0, 0.5), xycoords=text, box_alignment=(0, 0.5), frameon=False, pad=0
            )
            label.set_in_layout(False)
            figure.add_artist(label)
            text.set_alpha(0)
