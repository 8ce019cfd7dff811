"""Draws boxes with their class names and scores."""

from __future__ import annotations

import colorsys
import math
from functools import lru_cache

import numpy as np

from edgedet.detections import Detections
from edgedet.media.fonts import render_text

_MAX_NAME = 60  # Characters drawn of a class name.
# Lines and text grow with the image: this many of them, stacked, are as high as a square one.
_LINES_ACROSS, _TEXTS_ACROSS = 400, 55
_MIN_LINE, _MIN_TEXT = 2, 14  # Pixels.


def draw_detections(image: np.ndarray, detections: Detections) -> np.ndarray:
    """Return a copy of the (H, W, 3) uint8 BGR `image` with the detections on it."""
    canvas = np.array(image, order="C")
    height, width = canvas.shape[:2]
    scale = math.sqrt(height * width)
    line = max(round(scale / _LINES_ACROSS), _MIN_LINE)
    # Even, so that mixed image sizes share cached tags.
    size = max(2 * round(scale / _TEXTS_ACROSS / 2), _MIN_TEXT)
    boxes = np.rint(detections.boxes).clip(0, [width, height, width, height]).astype(int).tolist()
    rows = list(zip(boxes, detections.scores.tolist(), detections.labels.tolist(), strict=True))
    rows.reverse()  # The best box ends up on top.
    for (x1, y1, x2, y2), _, label in rows:
        half = line // 2  # Keeps a line at the image's edge in view.
        x1, y1, x2, y2 = max(x1 - half, 0), max(y1 - half, 0), x2 + half, y2 + half
        box = canvas[y1:y2, x1:x2]
        # A whole row of the colour, as NumPy would spread a single pixel three bytes at a time.
        row = np.tile(np.array(class_color(label), np.uint8), (box.shape[1], 1))
        box[:line] = box[-line:] = row
        box[:, :line] = box[:, -line:] = row[:line]
    for (x1, y1, _, _), score, label in rows:  # After the boxes, so that no line crosses a name.
        name = detections.classes[label][:_MAX_NAME]
        tag = np.hstack([_tag(name, label, size), _tag(f"{score:.2f}", label, size)])
        tag = tag[:height, :width]
        left = min(max(x1 - line // 2, 0), width - tag.shape[1])
        top = y1 - len(tag) if y1 >= len(tag) else min(y1, height - len(tag))
        canvas[top : top + len(tag), left : left + tag.shape[1]] = tag
    return canvas


@lru_cache(maxsize=4096)
def class_color(label: int) -> tuple[int, int, int]:
    """Return a light BGR colour. Steps of the golden ratio keep nearby labels' hues apart."""
    red, green, blue = colorsys.hls_to_rgb((0.4 + label * 0.618034) % 1, 0.72, 0.95)
    return round(blue * 255), round(green * 255), round(red * 255)


@lru_cache(maxsize=2048)
def _tag(text: str, label: int, size: int) -> np.ndarray:
    """Return black text on the class's colour, as a BGR image."""
    ink = np.pad(_ink(text, size), ((0, 0), (size // 5, size // 5)))
    return ((1 - ink[..., None] / 255) * class_color(label)).astype(np.uint8)


@lru_cache(maxsize=2048)
def _ink(text: str, size: int) -> np.ndarray:
    return render_text(text, size, height=round(size * 1.4))
