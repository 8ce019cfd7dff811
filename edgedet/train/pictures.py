"""A sheet of validation images, with the true boxes and the model's.

No text is drawn on a picture, where it would hide the objects. It goes in the caption below.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import cv2
import numpy as np

from edgedet.analysis.metrics import Metrics
from edgedet.analysis.scoring.matching import ERRORS, Matches, Outcome
from edgedet.files import PathLike
from edgedet.media.canvas import WHITE, Color
from edgedet.media.draw import class_color
from edgedet.media.fonts import render_text
from edgedet.media.images import write_image

_MOST_IMAGES = 12
_MOST_CLASSES = 6  # Named in one caption.
_MOST_NAME = 120  # Characters of a name.
# All in pixels.
_SHEET_WIDTH, _TILE_HEIGHT, _LEAST_TILE_WIDTH, _GAP = 1920, 490, 300, 12
_WIDEST_TILE = (_SHEET_WIDTH - _GAP) // 3 - _GAP
_TEXT, _LINE = 16, 22
_PAPER, _GREY = (30, 26, 24), (185, 180, 175)

Phrase = tuple[str, Color]


def draw_predictions(metrics: Metrics, path: PathLike) -> None:
    """Draw images from across the split, each above its file name and what was found in it."""
    matches, threshold = metrics.matches, metrics.shown_threshold
    rows: list[list[np.ndarray]] = [[]]
    for image in matches.split.spread_indices(_MOST_IMAGES):
        tile = _tile(matches, image, threshold)
        if sum(each.shape[1] + _GAP for each in [*rows[-1], tile]) + _GAP > _SHEET_WIDTH:
            rows.append([])
        rows[-1].append(tile)
    strips = [_arrange(row, axis=1) for row in rows]
    key = [
        ("Thin white boxes are labels.", WHITE),
        (f"Coloured boxes are the model's, at score {threshold:.2f} or more.", _GREY),
    ]
    heading = _caption(key, max(strip.shape[1] for strip in strips))
    sheet = _arrange([heading, *strips], axis=0)
    framed = cv2.copyMakeBorder(sheet, _GAP, _GAP, _GAP, _GAP, cv2.BORDER_CONSTANT, value=_PAPER)
    write_image(path, framed)


def _tile(matches: Matches, image: int, threshold: float) -> np.ndarray:
    sample = matches.split[image]
    scale = min(_TILE_HEIGHT / sample.height, _WIDEST_TILE / sample.width)
    size = (max(round(sample.width * scale), 1), max(round(sample.height * scale), 1))
    picture = cv2.resize(sample.read(), size, interpolation=cv2.INTER_AREA)
    labels, rows = matches.rows(image)
    shown = rows.start + np.flatnonzero(matches.scores[rows] >= threshold)
    for row in shown[::-1]:
        box = (matches.boxes[row] * scale).clip(0, size * 2).round().astype(int).tolist()
        cv2.rectangle(picture, box[:2], box[2:], class_color(int(matches.labels[row])), 2)
    for box in (sample.boxes * scale).round().astype(int).tolist():
        cv2.rectangle(picture, box[:2], box[2:], WHITE)

    right = np.count_nonzero(matches.outcomes[shown] == Outcome.RIGHT)
    wrong = np.count_nonzero(np.isin(matches.outcomes[shown], ERRORS))
    total = np.count_nonzero(matches.split.truth[labels, 5] == 0)
    found = [(f"Found {right} of {total}, {wrong} wrong.", _GREY)]
    classes = Counter(matches.labels[shown].tolist())
    for label, count in classes.most_common(_MOST_CLASSES):
        found.append((f"{matches.classes[label][:_MOST_NAME]} {count}", class_color(label)))
    if len(classes) > _MOST_CLASSES:
        found.append((f"and {len(classes) - _MOST_CLASSES} more", _GREY))
    width = max(size[0], _LEAST_TILE_WIDTH)
    captions = [_caption([(sample.path.name, WHITE)], width), _caption(found, width)]
    return _arrange([picture, *captions], axis=0, gap=2)


def _caption(phrases: Sequence[Phrase], width: int) -> np.ndarray:
    """Return the phrases in lines of `width` pixels. One that is wider is broken."""
    lines: list[np.ndarray] = []
    left = width
    for text, color in phrases:
        while text:
            length = len(text)
            while (ink := render_text(text[:length], _TEXT, _LINE)).shape[1] > width and length > 1:
                length = max(length * width // ink.shape[1], 1)
            text, ink = text[length:], ink[:, :width]
            if left + ink.shape[1] > width:
                lines.append(np.full((_LINE, width, 3), _PAPER, np.uint8))
                left = 0
            share = ink[..., None] / 255
            lines[-1][:, left : left + ink.shape[1]] = (1 - share) * _PAPER + share * color
            left = width if text else left + ink.shape[1] + _GAP
    return np.vstack(lines)


def _arrange(parts: Sequence[np.ndarray], *, axis: int, gap: int = _GAP) -> np.ndarray:
    """Return BGR pictures one below another (axis 0) or side by side (axis 1), on the paper."""
    shape = np.max([part.shape for part in parts], axis=0)
    shape[axis] = sum(part.shape[axis] + gap for part in parts) - gap
    sheet, corner = np.full(shape, _PAPER, np.uint8), [0, 0]
    for part in parts:
        sheet[corner[0] :, corner[1] :][: part.shape[0], : part.shape[1]] = part
        corner[axis] += part.shape[axis] + gap
    return sheet
