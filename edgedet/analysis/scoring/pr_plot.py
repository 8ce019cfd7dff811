"""The precision-recall plot."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure

from edgedet.analysis.figures import add_legend, plot_style, save_figure
from edgedet.analysis.metrics import RECALLS, Metrics
from edgedet.files import PathLike

_COLOURS = 10
_LINES = ("solid", "dashed")
MAX_CURVES = _COLOURS * len(_LINES)


def plot_precision_recall(metrics: Metrics, path: PathLike) -> Figure:
    """Save the curves at IoU 0.5 of the classes, worst first, and the mean of all classes."""
    names = sorted(metrics.curves, key=lambda name: metrics.per_class[name]["AP50"])
    with plot_style():
        figure = Figure(figsize=(8, 5))
        axes = figure.subplots()
        for rank, name in enumerate(names[:MAX_CURVES]):
            label = f"{name[:40]} {metrics.per_class[name]['AP50']:.3f}"
            line = _LINES[rank // _COLOURS]
            axes.plot(RECALLS, metrics.curves[name][0], label=label, linewidth=1.2, linestyle=line)
        if len(names) > 1:
            mean = np.mean([curve[0] for curve in metrics.curves.values()], axis=0)
            label = f"mean of {len(names)} classes {metrics.summary['AP50']:.3f}"
            axes.plot(RECALLS, mean, label=label, color="black", linewidth=2.5)
        if best := metrics.best_f1:
            label = f"best F1 {best.f1:.3f} at score {best.threshold:.3f}"
            axes.plot(best.recall, best.precision, "k*", label=label, markersize=12, clip_on=False)
        axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="recall", ylabel="precision")
        axes.set_title("Precision and recall at IoU 0.5")
        if names:
            title = "AP50" if len(names) <= MAX_CURVES else f"AP50 of the worst {MAX_CURVES}"
            add_legend(axes, title=title, loc="upper left", bbox_to_anchor=(1.01, 1))
        save_figure(figure, path)
    return figure
