"""Makes the JPEGs of the live view and of events."""

from __future__ import annotations

import io
import json

import numpy as np
from PIL import Image

from edgedet.detections import NO_ID
from edgedet.media.canvas import Canvas
from edgedet.media.draw import add_detections
from edgedet.media.images import to_pillow
from edgedet.pipeline.protocols import Event, FrameResult
from edgedet.tracking.counter import iso_time

WIDTHS = (320, 640, 1280, 1920)  # Few, so that viewers share what was encoded.
_SNAPSHOT_WIDTH = 640
_QUALITY = 75
_SHAPE_COLOR = (0, 200, 255)  # BGR


def as_jpeg(image: np.ndarray, max_width: int) -> bytes:
    """Encode an (H, W, 3) uint8 BGR image, scaled down to `max_width` if it is wider."""
    picture = to_pillow(image)
    picture.thumbnail((max_width, picture.height), Image.Resampling.BILINEAR, reducing_gap=1.0)
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=_QUALITY)
    return encoded.getvalue()


def snapshot(result: FrameResult, event: Event) -> bytes:
    """Return the frame with the event's line or zone, and its track's box if it is still seen."""
    canvas, found = Canvas(result.frame.image), result.detections
    assert result.overlay and found.ids is not None
    is_line = event["event"] == "cross"
    for shape in result.overlay.lines if is_line else result.overlay.zones:
        if shape.name == event["name"]:
            canvas.polyline(shape.points, _SHAPE_COLOR, closed=not is_line)
    add_detections(canvas, found[found.ids == event["id"]])
    return as_jpeg(canvas.image, _SNAPSHOT_WIDTH)


def live_message(result: FrameResult, max_width: int) -> bytes:
    """Return a frame and its boxes as the WebSocket's binary message."""
    frame, found = result.frame, result.detections
    assert result.overlay and found.ids is not None and frame.utc is not None
    boxes = [
        {
            "box": [round(side, 1) for side in box],
            "class": name,
            "score": round(score, 3),
            "id": None if id_ == NO_ID else id_,
            "trail": [[round(x, 1), round(y, 1)] for x, y in result.overlay.trails.get(id_, ())],
        }
        for box, name, score, id_ in zip(
            found.boxes.tolist(),
            found.names,
            found.scores.tolist(),
            found.ids.tolist(),
            strict=True,
        )
    ]
    about = {"camera": frame.source, "frame": frame.index, "utc": iso_time(frame.utc)}
    size = {"width": frame.width, "height": frame.height}
    header = json.dumps({**about, **size, "boxes": boxes}).encode()
    return len(header).to_bytes(4, "big") + header + as_jpeg(frame.image, max_width)
