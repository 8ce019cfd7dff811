"""Shapes and text, drawn in the same way on BGR images and on YUV planes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Generic, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from edgedet.media.fonts import render_text
from edgedet.yuv import Pixels, YuvImage

Color: TypeAlias = tuple[int, int, int]  # Blue, green and red, each from 0 to 255.
_Corners: TypeAlias = tuple[tuple[int, int], ...]
BLACK, WHITE = (0, 0, 0), (255, 255, 255)

# Lines and text grow with the image: this many of them, stacked, are as high as a square one.
_LINES_ACROSS, _TEXTS_ACROSS = 400, 55
_MIN_LINE, _MIN_TEXT = 2, 14  # Pixels.
_FAR = 1 << 24  # Pixels. Points are kept within this, as Pillow draws with 32-bit integers.
_SPARSE = 0.1  # A shape that covers less of its bounding box is painted pixel by pixel.

ImageKind = TypeVar("ImageKind", bound=Pixels)


class _Plane(NamedTuple):
    pixels: np.ndarray  # uint8: (H, W, 3) for BGR, or else (H, W).
    step: int  # Image pixels to one of its own, on each axis.
    channels: slice  # Its part of a colour.


class Canvas(Generic[ImageKind]):
    """A copy of a BGR array or `YuvImage`, to draw on. What lies outside of it is cut off.

        canvas = Canvas(frame.pixels)
        canvas.polygon([(10, 10), (200, 40), (90, 160)], (0, 200, 255), opacity=0.25)
        canvas.panel(["in 12", "out 9"])
        video.write(canvas.image)

    Coordinates are (x, y) in the image's pixels. Colours are BGR on either kind of image.

    Attributes:
        image: The drawing so far, of the kind that was given.
        line_width, text_size: In pixels, to suit the image's size.
    """

    def __init__(self, image: ImageKind) -> None:
        self.image = cast("ImageKind", image.copy())
        self.height, self.width = image.shape[:2]
        if isinstance(self.image, YuvImage):
            self._planes = [
                _Plane(plane, 2 if index else 1, slice(index, index + 1))
                for index, plane in enumerate(self.image.planes)
            ]
        else:
            self._planes = [_Plane(np.asarray(self.image), 1, slice(0, 3))]
        # Straight edges lie on this grid, so that their colour does not bleed.
        self._grid = self._planes[-1].step
        self._levels: dict[Color, Color] = {}
        self._is_yuv = isinstance(image, YuvImage)
        scale = math.sqrt(self.height * self.width)
        self.line_width = max(round(scale / _LINES_ACROSS), _MIN_LINE)
        # Even, so that mixed image sizes share cached text.
        self.text_size = max(2 * round(scale / _TEXTS_ACROSS / 2), _MIN_TEXT)

    def box(self, box: Sequence[float], color: Color) -> None:
        """Draw the outline of an (x1, y1, x2, y2) box. A line at the image's edge stays in view."""
        line = max(self.line_width // self._grid, 1) * self._grid
        half, snap = line // 2, self._snap
        x1, y1, x2, y2 = map(round, box)
        left, right = snap(x1 - half, self.width), snap(x2 + half, self.width)
        top, bottom = snap(y1 - half, self.height), snap(y2 + half, self.height)
        levels = self._in_planes(color)
        for pixels, step, channels in self._planes:
            area = pixels[top // step : bottom // step, left // step : right // step]
            thickness = line // step
            across: int | np.ndarray
            down: int | np.ndarray
            if self._is_yuv:
                across = down = levels[channels.start]
            else:  # A whole row of the colour, as NumPy would spread a pixel three bytes at a time.
                across = _row(levels, self.width)[: area.shape[1]]
                down = across[:thickness]
            area[:thickness] = area[-thickness:] = across
            area[:, :thickness] = area[:, -thickness:] = down

    def label(self, words: Sequence[str], x: float, y: float, color: Color) -> None:
        """Write black words on `color`, above and right of a point, or as near as they fit.

        Each word is rendered once and kept, so give apart those that change apart.
        """
        paper, ink = self._in_planes(color), self._in_planes(BLACK)
        tags = [_tag(word, self.text_size, paper, ink, self._grid) for word in words]
        height, width = len(tags[0][0]), sum([tag[0].shape[1] for tag in tags])
        left = self._snap(min(round(x) - self.line_width // 2, self.width - width), self.width)
        top = round(y) - height if y >= height else round(y)
        top = self._snap(min(top, self.height - height), self.height)
        fits = height <= self.height and width <= self.width
        for index, (pixels, step, _) in enumerate(self._planes):
            rows, start = pixels[top // step : (top + height) // step], left // step
            for tag in tags:
                part = tag[index]
                if not fits:
                    part = part[: len(rows), : rows.shape[1] - start]
                end = start + part.shape[1]
                rows[:, start:end] = part
                start = end

    def polyline(
        self, points: ArrayLike, color: Color, *, width: int | None = None, closed: bool = False
    ) -> None:
        """Join (N, 2) points by a line with round corners, `line_width` thick by default."""
        corners, line = _whole_points(points), width or self.line_width
        if not corners:
            return
        if self._stamp_dot(corners, line, color):
            return
        corners += corners[:1] if closed else ()
        # Trails change with each frame, and would push lines and zones out of the cache.
        make = _kept_shape if closed or len(corners) == 2 else _shape
        self._paint(make(corners, line, self.height, self.width, self._grid), color, 1.0)

    def polygon(self, points: ArrayLike, color: Color, *, opacity: float = 1.0) -> None:
        """Fill the area inside (N, 2) points. Below an `opacity` of 1, the image shows through."""
        corners = _whole_points(points)
        if len(corners) > 2:
            self._paint(
                _kept_shape(corners, 0, self.height, self.width, self._grid), color, opacity
            )

    def panel(
        self, lines: Sequence[str], x: float = 0, y: float = 0, *, color: Color = WHITE
    ) -> None:
        """Write lines of text on a dark, translucent box, whose top left corner is at (x, y)."""
        if not lines:
            return
        inks = [_ink(line, self.text_size) for line in lines]
        height, width = sum(map(len, inks)), max(ink.shape[1] for ink in inks)
        left = self._snap(min(round(x), self.width - width), self.width)
        top = self._snap(min(round(y), self.height - height), self.height)
        text = np.vstack([np.pad(ink, ((0, 0), (0, width - ink.shape[1]))) for ink in inks])
        text = text[: self.height - top, : self.width - left]
        self._paint(_stencils(np.full_like(text, 255), top, left, self._grid), BLACK, 0.65)
        self._paint(_stencils(text, top, left, self._grid), color, 1.0)

    def _snap(self, position: int, limit: int) -> int:
        inside = 0 if position < 0 else limit if position > limit else position
        return inside - inside % self._grid

    def _in_planes(self, color: Color) -> Color:
        if not isinstance(self.image, YuvImage):
            return color
        if color not in self._levels:
            self._levels[color] = self.image.from_bgr(color)
        return self._levels[color]

    def _stamp_dot(self, corners: _Corners, line: int, color: Color) -> bool:
        """Paint a line of no length from a kept dot, unless it is at an edge. Say if it did."""
        (x, y), grid = corners[0], self._grid
        left, top = (x - line) // grid * grid, (y - line) // grid * grid
        side = (2 * line // grid + 3) * grid
        inside = 0 <= left <= self.width - side and 0 <= top <= self.height - side
        if not inside or len(set(corners)) > 1:
            return False
        dot = _kept_shape(((x - left, y - top),), line, side, side, grid)
        self._paint(dot, color, 1.0, top=top, left=left)
        return True

    def _paint(
        self,
        stencils: dict[int, _Stencil],
        color: Color,
        opacity: float,
        *,
        top: int = 0,
        left: int = 0,
    ) -> None:
        """Blend `color` into each plane through its stencil, moved by `top` and `left`."""
        if not stencils:  # The shape lies outside the image.
            return
        levels = list(self._in_planes(color))
        weights = _weights(round(min(max(opacity, 0), 1) * 256))
        for pixels, step, channels in self._planes:
            where, cover = stencils[step]
            weight, moved = weights.take(cover), pixels[top // step :, left // step :]
            for channel, level in enumerate(levels[channels]):
                plane = moved if self._is_yuv else moved[..., channel]
                plane[where] = (plane[where] * (256 - weight) + weight * level + 128) >> 8


@lru_cache(maxsize=16)
def _weights(strength: int) -> np.ndarray:
    """Return, for each cover from 0 to 255, a colour's weight from 0 to `strength`."""
    return (np.arange(256) * strength // 255).astype(np.uint16)


class _Stencil(NamedTuple):
    """How much a shape covers the pixels of one plane."""

    where: tuple[slice, slice] | tuple[np.ndarray, np.ndarray]  # Rows and columns.
    cover: np.ndarray  # uint8, from 0 to 255, shaped as `plane[where]`.


def _stencils(mask: np.ndarray, top: int, left: int, grid: int) -> dict[int, _Stencil]:
    """Return a mask's stencil for each plane's step. Its place and size must lie on the grid."""
    stencils = {}
    for step in {1, grid}:
        cover, row, column = _shrunk(mask, step), top // step, left // step
        if np.count_nonzero(cover) < _SPARSE * cover.size:
            rows, columns = np.divmod(np.flatnonzero(cover > 0), cover.shape[1])
            stencils[step] = _Stencil((rows + row, columns + column), cover[rows, columns])
        else:
            area = np.s_[row : row + len(cover), column : column + cover.shape[1]]
            stencils[step] = _Stencil(area, cover)
    return stencils


def _shrunk(mask: np.ndarray, step: int) -> np.ndarray:
    """Return the rounded mean of each square of `step` pixels, which is 1 or 2."""
    if step == 1:
        return mask
    rows = np.add(mask[0::2], mask[1::2], dtype=np.uint16)
    return ((rows[:, 0::2] + rows[:, 1::2] + 2) >> 2).astype(np.uint8)


def _whole_points(points: ArrayLike) -> _Corners:
    whole = np.rint(np.asarray(points, float).reshape(-1, 2)).clip(-_FAR, _FAR).astype(int)
    return tuple(map(tuple, whole.tolist()))


def _shape(corners: _Corners, line: int, height: int, width: int, grid: int) -> dict[int, _Stencil]:
    """Return the stencils of a line that is `line` thick or, with 0, of the area inside it."""
    (left, right), (top, bottom) = (
        [min(max(end, 0), limit) // grid * grid for end in (min(at) - line, max(at) + line + grid)]
        for at, limit in zip(zip(*corners, strict=True), (width, height), strict=True)
    )
    if left == right or top == bottom:
        return {}
    mask = Image.new("L", (right - left, bottom - top))
    pen, moved = ImageDraw.Draw(mask), [(x - left, y - top) for x, y in corners]
    if line:
        pen.line(moved, fill=255, width=line)
        radius = (line - 1) / 2
        for x, y in set(moved):
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=255)
    else:
        pen.polygon(moved, fill=255)
    return _stencils(np.asarray(mask), top, left, grid)


_kept_shape = lru_cache(maxsize=64)(_shape)


@lru_cache(maxsize=1024)
def _row(levels: tuple[int, ...], length: int) -> np.ndarray:
    return np.tile(np.array(levels, np.uint8), (length, 1))


@lru_cache(maxsize=2048)
def _tag(text: str, size: int, paper: Color, ink: Color, grid: int) -> list[np.ndarray]:
    """Return text on a plain ground, shaped for each of a canvas's planes."""
    mask = _ink(text, size)

    def blend(step: int, channels: slice) -> np.ndarray:
        share = _shrunk(mask, step)[..., None] / 255
        return np.rint((1 - share) * paper[channels] + share * ink[channels]).astype(np.uint8)

    if grid == 1:
        return [blend(1, slice(0, 3))]
    return [blend(step, slice(i, i + 1))[..., 0] for i, step in enumerate((1, grid, grid))]


@lru_cache(maxsize=2048)
def _ink(text: str, size: int) -> np.ndarray:
    """Return the text's mask with a margin, and with even sides."""
    ink, margin = render_text(text, size, height=2 * round(size * 0.7)), size // 5
    return np.pad(ink, ((0, 0), (margin, margin + ink.shape[1] % 2)))
