"""Contact sheets: many labelled images on one page."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from PIL import Image

from edgedet.detections import Detections
from edgedet.label.classes import Labels
from edgedet.media.canvas import Canvas
from edgedet.media.draw import add_detections

COLUMNS, PER_SHEET = 5, 30
_TILE_HEIGHT, _TILE_WIDTH = 240, 384
_CAPTION_HEIGHT = 24
_MARGIN = 2
_GREY = (200, 200, 200)


def draw_tile(image: np.ndarray, labels: Labels, caption: str) -> np.ndarray:
    """Return a small copy of a BGR image with its labels in colour and its ignore regions grey."""
    picture = Image.fromarray(image)
    scale = min(_TILE_HEIGHT / picture.height, _TILE_WIDTH / picture.width)
    width, height = (max(round(side * scale), 1) for side in picture.size)
    canvas = Canvas(np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR)))
    for doubt in labels.doubtful:
        x1, y1, x2, y2 = (side * scale for side in doubt.box)
        canvas.polygon([(x1, y1), (x2, y1), (x2, y2), (x1, y2)], _GREY, opacity=0.35)
        canvas.box((x1, y1, x2, y2), _GREY)
        canvas.label(["?", f"{doubt.score:.2f}"], x1, y1, _GREY)
    sure = labels.sure
    add_detections(canvas, Detections(sure.boxes * scale, sure.scores, sure.labels, sure.classes))

    tile = np.zeros((_CAPTION_HEIGHT + _TILE_HEIGHT, _TILE_WIDTH, 3), np.uint8)
    tile[_CAPTION_HEIGHT : _CAPTION_HEIGHT + height, :width] = canvas.image
    captioned = Canvas(tile)
    captioned.panel([caption])
    return captioned.image


def join_tiles(tiles: Iterable[np.ndarray]) -> np.ndarray:
    """Return one BGR sheet of the results of `draw_tile`, in rows."""
    padded = [np.pad(tile, [(_MARGIN, _MARGIN)] * 2 + [(0, 0)]) for tile in tiles]
    padded += [np.zeros_like(padded[0])] * (-len(padded) % COLUMNS)
    return np.vstack(
        [np.hstack(padded[at : at + COLUMNS]) for at in range(0, len(padded), COLUMNS)]
    )
