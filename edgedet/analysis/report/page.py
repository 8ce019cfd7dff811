"""The report's page: one file, with no script and nothing to fetch."""

from __future__ import annotations

from collections import defaultdict
from importlib.resources import files
from itertools import islice

import numpy as np

from edgedet import __version__
from edgedet.analysis.metrics import UNDEFINED, Metrics
from edgedet.analysis.report import errors, tables
from edgedet.analysis.report.cards import image_card, suspect_card
from edgedet.analysis.report.markup import Html, clipped, join, tag
from edgedet.analysis.report.ranking_files import suspect_records
from edgedet.analysis.report.suspects import KINDS, Suspects
from edgedet.analysis.scoring.matching import ERRORS, Matches, Outcome
from edgedet.data.summary import split_notes

JSON_NAME, CSV_NAME = "suspects.json", "suspects.csv"
_MOST_IMAGES, _MOST_SUSPECTS = 24, 96
_LEAST_SUSPICION = 0.05  # Of a suspect that is worth a look.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def render_page(metrics: Metrics, suspects: Suspects, *, model: str, data: str) -> str:
    """Return the page's HTML. `model` and `data` are the names to show."""
    matches, threshold = metrics.matches, metrics.shown_threshold
    cells = errors.confusion(matches, threshold)
    matrix = tables.confusion_matrix(cells, matches.classes)
    sections = {
        "Errors": [
            _lead(
                f"Counted at score {threshold:.3f} and IoU 0.5. The gains are those of mending "
                "one kind alone, so they do not add up. AP50 takes in boxes of every score, so "
                "there an object with only a faint box is not missed."
            ),
            tables.cost_table(errors.error_costs(matches, threshold)),
        ],
        "Confusion": [
            _lead("Each row is a class's labels, and its colours are shares of that row."),
            tag("div", matrix, tables.mix_up_table(cells, matches.classes), class_="beside"),
        ],
        "Classes": [
            _lead("The weakest first."),
            tables.class_table(metrics, cells, matches.classes),
        ],
        "Suspects": _suspects(matches, suspects),
        "Worst images": _worst_images(matches, threshold),
    }
    anchors = {title: title.lower().replace(" ", "-") for title in sections}
    links = (tag("a", title, href=f"#{anchor}") for title, anchor in anchors.items())
    body = tag(
        "body",
        tag("nav", tag("div", tag("strong", "edgedet"), *links)),
        tag(
            "main",
            _header(metrics, clipped(model), clipped(data)),
            *(
                tag("section", tag("h2", title), *parts, id=anchors[title])
                for title, parts in sections.items()
            ),
            tag("footer", f"Written by edgedet {__version__}. The pictures are inside this file."),
        ),
    )
    style = files("edgedet").joinpath("assets/report.css").read_text(encoding="utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{clipped(model)} on {clipped(data)} · edgedet"),
        tag("style", Html(style)),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _header(metrics: Metrics, model: str, data: str) -> Html:
    split, best = metrics.split, metrics.best_f1
    sizes = {"images": len(split), "labels": np.count_nonzero(~split.crowd)}
    sizes["classes"] = len(metrics.per_class)
    if split.crowd.any():
        sizes["crowd or ignore regions"] = np.count_nonzero(split.crowd)
    facts = " · ".join([data, *(f"{name}: {count:,}" for name, count in sizes.items())])
    others = dict(metrics.summary)
    headline = {
        "AP50": (others.pop("AP50"), "at IoU 0.5"),
        "AP": (others.pop("AP"), "at IoU 0.5 to 0.95"),
        "Precision": (best.precision if best else UNDEFINED, "of the boxes are right"),
        "Recall": (best.recall if best else UNDEFINED, "of the labels are found"),
        "F1": (best.f1 if best else UNDEFINED, "at the best threshold"),
        "Threshold": (metrics.shown_threshold, "with the best F1" if best else "no box is right"),
    }
    tiles = (
        tag("div", tag("span", name), tag("b", _number(value)), tag("small", words), class_="card")
        for name, (value, words) in headline.items()
    )
    rest = (tag("span", f"{name} ", tag("b", _number(value))) for name, value in others.items())
    return tag(
        "header",
        tag("h1", model),
        _lead(facts),
        tag("div", *tiles, class_="tiles"),
        tag("p", *rest, class_="rest"),
        *(tag("p", clipped(note), class_="note") for note in split_notes(split)),
    )


def _suspects(matches: Matches, suspects: Suspects) -> list[Html]:
    likely = int(np.count_nonzero(suspects.chances >= _LEAST_SUSPICION))
    records = list(islice(suspect_records(matches, suspects), min(likely, _MOST_SUSPECTS)))
    words = (
        f"The likeliest {len(records)} of the {likely:,} with a suspicion of "
        f"{_LEAST_SUSPICION:.0%} or more. A solid box is the label, and a dashed one the model's. "
        "Look before you mend: the model may be the one that is wrong."
        if records
        else f"No label has a suspicion of {_LEAST_SUSPICION:.0%} or more."
    )
    links = [tag("a", name, href=name) for name in (CSV_NAME, JSON_NAME)]
    lead = _lead(words, " The whole ranking is in ", links[0], " and ", links[1], ".")
    if not records:
        return [lead]
    by_image = defaultdict(list)
    for place in range(len(records)):
        by_image[int(suspects.images[place])].append(place)
    cards: dict[int, Html] = {}
    for image, places in by_image.items():
        pixels = matches.split[image].read()
        cards |= {place: suspect_card(records[place], pixels) for place in places}
    filters = [_switch("all", f"All {len(records)}", type="radio", name="kind", checked="")]
    for kind in KINDS:
        if count := sum(record["kind"] == kind for record in records):
            text = f"{kind.replace('_', ' ').capitalize()} {count}"
            filters.append(_switch(f"only-{kind}", text, type="radio", name="kind"))
    return [lead, *filters, tag("div", *map(cards.get, sorted(cards)), class_="crops")]


def _worst_images(matches: Matches, threshold: float) -> list[Html]:
    counts = errors.errors_by_image(matches, threshold)
    images = errors.worst_images(counts, _MOST_IMAGES)
    if not images:
        return [_lead("No image has an error.")]
    outcomes = matches.label_outcomes(threshold)
    cards = (image_card(matches, image, threshold, outcomes) for image in images)
    faulty = np.count_nonzero(counts[:, list(ERRORS)].any(axis=1))
    legend = [tables.outcome_chip(kind) for kind in Outcome]
    return [
        _lead(
            f"The worst {len(images)} of the {faulty:,} with errors. "
            "Point at a box, or tap it, for its class and score."
        ),
        _switch("names", "Show all names", type="checkbox"),
        _switch("errors-only", "Errors only", type="checkbox"),
        tag("div", *legend, class_="chips legend"),
        tag("div", *cards, class_="images"),
    ]


def _switch(key: str, text: str, **attributes: str) -> Html:
    """Return a button whose state the style sheet reads, in place of a script."""
    return join([tag("input", id=key, **attributes), tag("label", text, for_=key)])


def _lead(*parts: str) -> Html:
    return tag("p", *parts, class_="lead")


def _number(value: float) -> str:
    return "-" if value == UNDEFINED else f"{value:.3f}"
