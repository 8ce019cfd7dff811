"""A sheet of validation images, with the true boxes and the model's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from edgedet.data.dataset import Split
from edgedet.detections import Detections
from edgedet.files import PathLike
from edgedet.media.draw import draw_detections
from edgedet.media.images import write_image

_TILE = 480  # Pixels, along an image's longer side.
_GAP = 4  # Pixels between tiles.
_COLUMNS = 4
_MOST_IMAGES = 12
_LEAST_SCORE = 0.3


def draw_predictions(split: Split, found: Sequence[Detections], path: PathLike) -> None:
    """Draw images from across the split. The true boxes are the thin white ones."""
    tiles = []
    for row in split.spread_indices(_MOST_IMAGES):
        sample = split[row]
        scale = _TILE / max(sample.height, sample.width)
        size = (max(round(sample.width * scale), 1), max(round(sample.height * scale), 1))
        tile = cv2.resize(sample.read(), size, interpolation=cv2.INTER_AREA)
        for box in (sample.boxes * scale).round().astype(int).tolist():
            cv2.rectangle(tile, box[:2], box[2:], (255, 255, 255))
        shown = found[row].above(_LEAST_SCORE)
        tiles.append(draw_detections(tile, replace(shown, boxes=shown.boxes * scale)))
    height, width = (max(tile.shape[axis] for tile in tiles) + _GAP for axis in (0, 1))
    rows = math.ceil(len(tiles) / _COLUMNS)
    sheet = np.zeros((rows * height, _COLUMNS * width, 3), np.uint8)
    for place, tile in enumerate(tiles):
        top, left = place // _COLUMNS * height, place % _COLUMNS * width
        sheet[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    write_image(path, sheet)
