"""The page's pictures: a JPEG inside an SVG, with the boxes drawn over it."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from edgedet.analysis.report.markup import Html, clipped, join, tag
from edgedet.analysis.report.ranking_files import Record
from edgedet.analysis.report.tables import outcome_chip
from edgedet.analysis.scoring.matching import ERRORS, Matches, Outcome

_IMAGE_SIDE, _CROP_SIDE = 720, 280  # Pixels, at most.
_QUALITY = 75
_CONTEXT, _LEAST_CROP = 1.8, 64  # A crop is this many boxes wide, and at least so many pixels.
_MOST_BOXES = 150  # Of an image's labels, and of its detections. Errors come first.


def image_card(matches: Matches, image: int, threshold: float, outcomes: np.ndarray) -> Html:
    """Return an image's labels and detections, side by side.

    Args:
        outcomes: (M,) from `matches.label_outcomes(threshold)`.
    """
    sample = matches.split[image]
    label_rows, rows = matches.rows(image)
    labels = np.arange(label_rows.start, label_rows.stop)
    found = rows.start + np.flatnonzero(matches.scores[rows] >= threshold)
    region = (0, 0, sample.width, sample.height)
    text_size = max(sample.width, sample.height * 0.75) / 28

    def name(label: int) -> str:
        return clipped(matches.classes[label])

    truth = [
        _outcome_box(matches.split.boxes[row], outcomes[row], name(matches.truth[row]), text_size)
        for row in _errors_last(labels, outcomes)
    ]
    predictions = [
        _outcome_box(
            matches.boxes[row],
            matches.outcomes[row],
            f"{name(matches.labels[row])} {matches.scores[row]:.2f}",
            text_size,
        )
        for row in _errors_last(found, matches.outcomes)
    ]
    key = f"image-{image}"  # The second picture refers to the first one's pixels.
    pixels = _photo(sample.read(), region, _IMAGE_SIDE, key)
    sides = [
        _side("Labels", len(labels), _svg(region, pixels, *truth)),
        _side("Predictions", len(found), _svg(region, tag("use", href=f"#{key}"), *predictions)),
    ]
    counts = np.bincount(matches.outcomes[found], minlength=len(Outcome))
    counts[Outcome.MISSED] = np.count_nonzero(outcomes[labels] == Outcome.MISSED)
    chips = [outcome_chip(kind, counts[kind]) for kind in (*ERRORS, Outcome.RIGHT) if counts[kind]]
    caption = tag("figcaption", _file_name(sample.path), tag("div", *chips, class_="chips"))
    return tag("figure", caption, tag("div", *sides, class_="sides"), class_="card")


def suspect_card(record: Record, pixels: np.ndarray) -> Html:
    """Return a crop of one suspect, from its image's (H, W, 3) BGR pixels."""
    boxes = {key: record[key] for key in ("box", "suggested_box") if record[key]}
    region = _crop_region(np.array(list(boxes.values())), *pixels.shape[:2])
    shapes = [_rectangle(box, key) for key, box in boxes.items()]
    picture = _svg(region, _photo(pixels, region, _CROP_SIDE), *shapes)
    given = tag("b", clipped(record["class"] or ""))
    suggested = tag("b", clipped(record["suggested_class"]))
    title, words = {
        "wrong_class": ("Wrong class", ["Labelled ", given, ", looks like ", suggested]),
        "missing_label": ("Missing label", ["No label, looks like ", suggested]),
        "bad_box": ("Bad box", ["The box of this ", given, " seems off"]),
    }[record["kind"]]
    chance = tag("span", f"#{record['rank']} · {record['suspicion']:.0%}", title="Rank · suspicion")
    head = tag("div", tag("span", title, class_=f"chip {record['kind']}"), chance, class_="head")
    caption = tag("figcaption", head, tag("p", *words), _file_name(Path(record["image"])))
    return tag("figure", picture, caption, class_=f"card is-{record['kind']}")


def _errors_last(rows: np.ndarray, outcomes: np.ndarray) -> list[int]:
    """Return the rows to draw, in an order that leaves the errors on top."""
    order = np.argsort(~np.isin(outcomes[rows], ERRORS), kind="stable")
    return rows[order[:_MOST_BOXES][::-1]].tolist()


def _side(title: str, count: int, picture: Html) -> Html:
    number = f"{count:,}" if count <= _MOST_BOXES else f"{_MOST_BOXES} of {count:,}"
    return tag("div", tag("small", f"{title} · {number}"), picture)


def _file_name(path: Path) -> Html:
    return tag("code", clipped(path.name), title=clipped(str(path)))


def _crop_region(boxes: np.ndarray, height: int, width: int) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of a square around `boxes`, cut to the image."""
    limits = np.array([width, height])
    low, high = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)
    size = np.minimum(max((high - low).max() * _CONTEXT, _LEAST_CROP), limits).astype(int)
    left, top = ((low + high - size) / 2).clip(0, limits - size).astype(int).tolist()
    return left, top, int(size[0]), int(size[1])


def _photo(pixels: np.ndarray, region: Sequence[int], side: int, key: str | None = None) -> Html:
    left, top, width, height = region
    picture = Image.fromarray(pixels[top : top + height, left : left + width, ::-1])
    picture.thumbnail((side, side))
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=_QUALITY)
    address = "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
    return tag("image", id=key, x=left, y=top, width=width, height=height, href=address)


def _svg(region: Sequence[int], *shapes: Html) -> Html:
    return tag("svg", *shapes, viewBox=" ".join(map(str, region)))


def _outcome_box(box: np.ndarray, outcome: int, text: str, text_size: float) -> Html:
    kind = Outcome(outcome).name.lower()
    x, y = round(float(box[0])), round(max(float(box[1]) - text_size / 3, text_size))
    words = tag("text", text, x=x, y=y, font_size=f"{text_size:.1f}")
    title = tag("title", f"{text}: {kind.replace('_', ' ')}")
    return tag("g", title, _rectangle(box.tolist()), words, class_=kind, tabindex=-1)


def _rectangle(box: Sequence[float], class_: str | None = None) -> Html:
    """Return an xyxy box, on a dark line that shows it against any picture."""
    x1, y1, x2, y2 = box
    path = f"M{x1:.1f} {y1:.1f}H{x2:.1f}V{y2:.1f}H{x1:.1f}z"
    return join([tag("path", d=path, class_="halo"), tag("path", d=path, class_=class_)])
