"""Draws what is known about a frame: boxes and, if it is tracked, trails, shapes and counts."""

from __future__ import annotations

import numpy as np

from edgedet.detections import Detections
from edgedet.media.canvas import BLACK, Canvas, Color, ImageKind
from edgedet.media.draw import add_detections, class_color
from edgedet.tracking.geometry import Line, Zone
from edgedet.tracking.overlay import Overlay

_LINE_COLOR: Color = (60, 205, 255)  # Amber.
_ZONE_COLOR: Color = (255, 190, 110)  # Sky blue.
_EMPTY_OPACITY, _OCCUPIED_OPACITY = 0.08, 0.2
_MAX_NAME = 24  # Characters drawn of a line's or zone's name.
_ARROW = 2.0  # Its length, in text sizes.
_ROW = 1.4  # The height of a row of text, in text sizes.
_PANEL_SHARE = 0.5  # The most of the frame's height that the counts may cover.


def draw_tracked(image: ImageKind, detections: Detections, overlay: Overlay) -> ImageKind:
    """Return a copy of a BGR array or `YuvImage`, with the boxes and the overlay on it."""
    canvas = Canvas(image)
    for zone in overlay.zones:
        _add_zone(canvas, zone, occupied=bool(overlay.occupancy.get(zone.name)))
    for line in overlay.lines:
        _add_line(canvas, line)
    _add_trails(canvas, detections, overlay)
    add_detections(canvas, detections)
    margin = canvas.text_size // 2
    canvas.panel(_fitted(canvas, count_rows(overlay)), margin, margin)
    return canvas.image


def count_rows(overlay: Overlay) -> list[str]:
    """Return the running counts as text, one row for each line and zone."""
    rows = []
    for line in overlay.lines:
        inward, outward = (
            sum(overlay.counts.crossed(line.name, way).values()) for way in ("in", "out")
        )
        rows.append(f"{line.name[:_MAX_NAME]}: {inward:,} in, {outward:,} out")
    for zone in overlay.zones:
        visits = sum(overlay.counts.visited(zone.name).values())
        now = overlay.occupancy.get(zone.name, 0)
        noun = "visit" if visits == 1 else "visits"
        rows.append(f"{zone.name[:_MAX_NAME]}: {now:,} inside, {visits:,} {noun}")
    return rows


def _fitted(canvas: Canvas[ImageKind], rows: list[str]) -> list[str]:
    room = max(int(canvas.height * _PANEL_SHARE / (canvas.text_size * _ROW)), 2)
    if len(rows) <= room:
        return rows
    return [*rows[: room - 1], f"and {len(rows) - room + 1} more"]


def _add_zone(canvas: Canvas[ImageKind], zone: Zone, *, occupied: bool) -> None:
    opacity = _OCCUPIED_OPACITY if occupied else _EMPTY_OPACITY
    canvas.polygon(zone.points, _ZONE_COLOR, opacity=opacity)
    canvas.polyline(zone.points, _ZONE_COLOR, closed=True)
    # At the bottom left, as boxes have their names at the top, and so have the counts.
    x, y = min(zone.points, key=lambda point: point[0] - 2 * point[1])
    canvas.label([zone.name[:_MAX_NAME]], x, y, _ZONE_COLOR)


def _add_line(canvas: Canvas[ImageKind], line: Line) -> None:
    """Draw a line, and from its middle an arrow that points "in", and says so."""
    first, second = np.array(line.points)
    middle, length = (first + second) / 2, _ARROW * canvas.text_size
    across = line.inward * length
    along = np.array([-across[1], across[0]])
    tip = middle + across
    head = [tip, tip - 0.5 * across + 0.28 * along, tip - 0.5 * across - 0.28 * along]
    shaft = [middle, tip - 0.45 * across]
    stroke = canvas.line_width * 3 // 2
    rim = max(canvas.line_width // 3, 1)  # A dark rim shows the line on a bright scene too.
    canvas.polyline(head, BLACK, width=2 * rim + 1, closed=True)
    for color, width in ((BLACK, stroke + 2 * rim), (_LINE_COLOR, stroke)):
        canvas.polyline(line.points, color, width=width)
        canvas.polyline(shaft, color, width=width)
    canvas.polygon(head, _LINE_COLOR)

    x, y = tip + line.inward * canvas.text_size
    half = _ROW * canvas.text_size / 2  # The tag is about square, and this centres it.
    canvas.label(["in"], x - 0.8 * half, y + half, _LINE_COLOR)
    # At the lower end, which is further from the counts.
    x, y = max(line.points, key=lambda point: (point[1], point[0]))
    canvas.label([line.name[:_MAX_NAME]], x, y, _LINE_COLOR)


def _add_trails(canvas: Canvas[ImageKind], detections: Detections, overlay: Overlay) -> None:
    """Draw each track's recent path, which ends in a dot on the point that counts."""
    if detections.ids is None:
        return
    for id_, label in zip(detections.ids.tolist(), detections.labels.tolist(), strict=True):
        if trail := overlay.trails.get(id_):
            canvas.polyline(trail, class_color(label))
            canvas.polyline(trail[-1:], class_color(label), width=4 * canvas.line_width)
