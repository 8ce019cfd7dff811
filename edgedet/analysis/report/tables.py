"""The page's tables: errors by kind, the confusion matrix and the classes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edgedet.analysis.metrics import Metrics
from edgedet.analysis.report.errors import NOTHING, Cost
from edgedet.analysis.report.markup import Html, clipped, join, meter, table, tag
from edgedet.analysis.scoring.matching import Outcome

_MATRIX_CLASSES = 20
_MOST_PAIRS = 10
_MOST_CLASSES = 2000
_MEANINGS = {
    Outcome.MISSED: "A label with no box on it or near it",
    Outcome.FALSE: "A box on no label",
    Outcome.WRONG_CLASS: "A box on a label of another class",
    Outcome.BADLY_PLACED: "The right class, with an IoU from 0.1 to 0.5",
    Outcome.DUPLICATE: "A second box on a label that was found",
}


def outcome_chip(kind: Outcome, count: int | None = None) -> Html:
    """Return an outcome's name in its colour."""
    name = kind.name.lower().replace("_", " ")
    text = name.capitalize() if count is None else f"{count:,} {name}"
    return tag("span", text, class_=f"chip {kind.name.lower()}")


def cost_table(costs: Sequence[Cost]) -> Html:
    """Return a row for each kind of error, the dearest first."""
    longest = max(1e-9, *(max(cost.ap50, cost.f1) for cost in costs))
    rows = [
        [
            join([outcome_chip(cost.kind), tag("small", _MEANINGS[cost.kind])]),
            f"{cost.count:,}",
            meter(cost.f1 / longest, f"{cost.f1:+.3f}", cost.kind.name.lower()),
            meter(cost.ap50 / longest, f"{cost.ap50:+.3f}", cost.kind.name.lower()),
        ]
        for cost in sorted(costs, key=lambda cost: -cost.f1)
    ]
    return table(["Kind", "Count", "F1 if mended", "AP50 if mended"], rows, "costs")


def confusion_matrix(cells: np.ndarray, classes: Sequence[str]) -> Html:
    """Return the matrix of `errors.confusion`. Of many classes, the most confused get a row."""
    present = np.setdiff1d(cells[:, :2], [NOTHING])
    # Whole pairs, so that both sides of each of the commonest mix-ups are in view.
    by_errors = cells[cells[:, 0] != cells[:, 1]]
    by_errors = by_errors[np.argsort(-by_errors[:, 2], kind="stable")]
    wanted = np.concatenate([_mix_ups(cells)[:, :2].ravel(), by_errors[:, :2].ravel(), present])
    shown = sorted(list(dict.fromkeys(wanted[wanted != NOTHING].tolist()))[:_MATRIX_CLASSES])
    names = [clipped(classes[label]) for label in shown]
    if others := len(present) - len(shown):
        names.append(f"the other {others:,}")
    places = np.full(len(classes) + 1, len(shown))
    places[shown], places[NOTHING] = np.arange(len(shown)), len(names)
    counts = np.zeros((len(names) + 1, len(names) + 1), np.int64)
    np.add.at(counts, (places[cells[:, 0]], places[cells[:, 1]]), cells[:, 2])

    columns = [*names, "not found"]
    heads = (tag("th", tag("span", name), title=name, scope="col") for name in columns)
    rows = [tag("tr", tag("td", "label ↓", tag("small", "found as →"), class_="axes"), *heads)]
    for row, name in enumerate([*names, "no label"]):
        line = [tag("th", name, title=name, scope="row")]
        for column, count in enumerate(counts[row].tolist()):
            share = count / max(counts[row].sum(), 1)
            hue = "good" if row == column else "bad"
            if row == column == len(shown):  # The others, both right and mixed up.
                hue = "plain"
            title = f"{name} → {columns[column]}: {count:,}, {share:.0%} of the row"
            style = f"--share:{share**0.5:.2f}"
            filled = tag("td", f"{count:,}", class_=hue, style=style, title=title)
            line.append(filled if count else tag("td"))
        rows.append(tag("tr", *line))
    size = "matrix dense" if len(names) > _MATRIX_CLASSES // 2 else "matrix"
    return tag("div", tag("table", *rows, class_=size), class_="scroll whole", tabindex=0)


def mix_up_table(cells: np.ndarray, classes: Sequence[str]) -> Html:
    """Return the commonest pairs of a label's class and another that it was found as."""
    rows = [
        [clipped(classes[labelled]), clipped(classes[found]), f"{count:,}"]
        for labelled, found, count in _mix_ups(cells)[:_MOST_PAIRS].tolist()
    ]
    return table(["Label", "Found as", "Count"], rows, "pairs") if rows else Html()


def class_table(metrics: Metrics, cells: np.ndarray, classes: Sequence[str]) -> Html:
    """Return a row for each class that has labels, the weakest first."""
    right, found = np.zeros((2, len(classes) + 1), np.int64)
    np.add.at(found, cells[:, 1], cells[:, 2])
    diagonal = cells[cells[:, 0] == cells[:, 1]]
    right[diagonal[:, 0]] = diagonal[:, 2]
    taken_for = {  # In reverse, so that each class keeps its commonest.
        labelled: f"{clipped(classes[other])} ({count:,})"
        for labelled, other, count in _mix_ups(cells)[::-1].tolist()
    }
    labels = {name: label for label, name in enumerate(classes)}
    rows = []
    by_ap = sorted(metrics.per_class.items(), key=lambda item: item[1]["AP50"])
    for name, scores in by_ap[:_MOST_CLASSES]:
        label = labels[name]
        rows.append(
            [
                clipped(name),
                f"{scores['boxes']:,}",
                meter(scores["AP50"], f"{scores['AP50']:.3f}"),
                f"{scores['AP']:.3f}",
                f"{right[label] / found[label]:.3f}" if found[label] else "-",
                f"{right[label] / scores['boxes']:.3f}",
                taken_for.get(label, "-"),
            ]
        )
    first = "Class" if len(rows) == len(by_ap) else f"Weakest {len(rows):,} of {len(by_ap):,}"
    headers = [first, "Labels", "AP50", "AP", "Precision", "Recall", "Most often found as"]
    return table(headers, rows, "classes")


def _mix_ups(cells: np.ndarray) -> np.ndarray:
    """Return the cells of two different classes, the fullest first."""
    pairs = cells[(cells[:, 0] != cells[:, 1]) & (cells[:, :2] != NOTHING).all(axis=1)]
    return pairs[np.argsort(-pairs[:, 2], kind="stable")]
