"""Draws boxes with their class names, ids and scores."""

from __future__ import annotations

import colorsys
from functools import lru_cache

import numpy as np

from edgedet.detections import NO_ID, Detections
from edgedet.media.canvas import Canvas, Color, ImageKind

_MAX_NAME = 60  # Characters drawn of a class name.


def draw_detections(image: ImageKind, detections: Detections) -> ImageKind:
    """Return a copy of an (H, W, 3) uint8 BGR array or a `YuvImage`, with the detections on it."""
    canvas = Canvas(image)
    add_detections(canvas, detections)
    return canvas.image


def add_detections(canvas: Canvas[ImageKind], detections: Detections) -> None:
    """Draw each box in its class's colour, labelled as "person 0.87" or "person #12 0.87"."""
    boxes = np.rint(detections.boxes).clip(0, [canvas.width, canvas.height] * 2).tolist()
    scores, labels = detections.scores.tolist(), detections.labels.tolist()
    worst_first = range(len(boxes))[::-1]  # The best box ends up on top.
    for row in worst_first:
        canvas.box(boxes[row], class_color(labels[row]))
    for row in worst_first:  # After the boxes, so that no line crosses a name.
        words = [detections.classes[labels[row]][:_MAX_NAME], f"{scores[row]:.2f}"]
        if detections.ids is not None and detections.ids[row] != NO_ID:
            words.insert(1, f"#{detections.ids[row]}")
        canvas.label(words, boxes[row][0], boxes[row][1], class_color(labels[row]))


@lru_cache(maxsize=4096)
def class_color(label: int) -> Color:
    """Return a light BGR colour. Steps of the golden ratio keep nearby labels' hues apart."""
    red, green, blue = colorsys.hls_to_rgb((0.4 + label * 0.618034) % 1, 0.72, 0.95)
    return round(blue * 255), round(green * 255), round(red * 255)
