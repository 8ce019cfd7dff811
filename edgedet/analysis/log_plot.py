"""Plots of training logs."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from edgedet.analysis.figures import add_legend, plot_style, save_figure
from edgedet.analysis.log_reader import Curve, read_log
from edgedet.files import PathLike

_DENSE_POINTS = 500  # A curve with more is drawn thin.
# The validation scores that a run's own plot shows.
_HEADLINES = {"bbox_mAP", "bbox_mAP_50", "bbox_mAP_75", "mAP", "AP50", "recall50@100"}
_HEADLINES |= {"AR@100", "AR@300", "AR@1000"}


def draw_curves(figure: Figure, curves: Sequence[tuple[str, Curve]]) -> None:
    """Draw labelled curves, with a panel for training and one for validation."""
    kinds = sorted({(curve.validation, curve.axis) for _, curve in curves})
    figure.set_size_inches(1.5 + 5.5 * len(kinds), 4.8)
    (panels,) = figure.subplots(1, len(kinds), squeeze=False)
    for kind, axes in zip(kinds, panels, strict=True):
        _draw(axes, [(label, c) for label, c in curves if (c.validation, c.axis) == kind])


def plot_training(log_path: PathLike, png_path: PathLike) -> Figure:
    """Save a run's losses, learning rate and validation scores, as far as it has them."""
    log = read_log(log_path)
    train, val = log.keys(validation=False), log.keys(validation=True)
    headlines = [key for key in val if key.rpartition("/")[2] in _HEADLINES]
    panels = {
        "Loss": [key for key in train if "loss" in key],
        "Learning rate": [key for key in train if key == "lr"],
        "Validation": headlines or [key for key in val if key not in train],
    }
    panels = {title: keys for title, keys in panels.items() if keys} or {"Log": train or val}
    with plot_style():
        figure = Figure(figsize=(4.6 * len(panels), 4))
        for at, (title, keys) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), at, title=title)
            _draw(axes, [(key, log.curve(key)) for key in keys])
        save_figure(figure, png_path)
    return figure


def _draw(axes: Axes, curves: list[tuple[str, Curve]]) -> None:
    for label, curve in curves:
        marker = "o" if curve.validation or len(curve.x) == 1 else None
        width = 0.5 if len(curve.x) > _DENSE_POINTS else 1.2
        axes.plot(curve.x, curve.y, label=label, marker=marker, markersize=4, linewidth=width)
    axes.set_xlabel(curves[0][1].axis)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    add_legend(axes, loc="lower right" if curves[0][1].validation else "upper right")
