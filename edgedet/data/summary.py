"""What a user should know about a dataset before a model is trained or scored on it."""

from __future__ import annotations

import numpy as np
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from edgedet.data.dataset import Dataset, Split
from edgedet.data.leftovers import first_few

MAX_ROWS = 100


def summary_table(dataset: Dataset) -> Group:
    """Return images and boxes by class and split, then the notes and what was skipped."""
    splits = {"train": dataset.train, "val": dataset.val}
    counts = np.column_stack([_class_counts(split) for split in splits.values()])
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column(f"{dataset.format} class")
    for header in ("train images", "train boxes", "val images", "val boxes"):
        table.add_column(header, justify="right")
    for name, row in zip(dataset.classes[:MAX_ROWS], counts.tolist(), strict=False):
        table.add_row(Text(name), *(f"{count:,}" for count in row))
    if len(counts) > MAX_ROWS:
        table.add_row(f"and {len(counts) - MAX_ROWS:,} more")
    table.add_section()
    totals = [count for s in splits.values() for count in (len(s), np.count_nonzero(~s.ignore))]
    table.add_row("total", *(f"{count:,}" for count in totals), style="bold")
    empty = [f"{np.count_nonzero(np.diff(s.offsets) == 0):,}" for s in splits.values()]
    table.add_row("no objects", empty[0], "", empty[1])

    lines = list(dataset.notes)
    if dataset.test_images:
        lines.append(f"test: Images kept for `eval --split test`: {dataset.test_images:,}.")
    for name, split in splits.items():
        lines += [f"{name}: {line}" for line in _skipped(split)]
        if marked := np.count_nonzero(split.ignore):
            lines.append(f"{name}: Crowd or difficult boxes, which are not trained on: {marked:,}.")
    for name, boxes in zip(splits, counts[:, 1::2].T, strict=True):
        if absent := [dataset.classes[label] for label in np.flatnonzero(boxes == 0)]:
            lines.append(f"{name}: No boxes of {first_few(absent, limit=10)}.")
    return Group(table, *map(Text, lines))


def split_notes(split: Split) -> list[str]:
    """Return the lines to show when one split is used: its notes, and what was skipped."""
    return [*split.notes, *_skipped(split)]


def _skipped(split: Split) -> list[str]:
    return [
        f"Skipped {reason}: {len(places):,}, first {places[0]}."
        for reason, places in split.skipped.items()
    ]


def _class_counts(split: Split) -> np.ndarray:
    """Return (classes, 2): how many images and boxes each class has."""
    count, labels = max(len(split.classes), 1), split.labels[~split.ignore]
    # Each (image, class) as one number, so that an image counts once for a class.
    pairs = np.unique(split.box_images[~split.ignore] * count + labels)
    images = np.bincount(pairs % count, minlength=count)
    return np.column_stack([images, np.bincount(labels, minlength=count)])
