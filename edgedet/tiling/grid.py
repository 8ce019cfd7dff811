"""Chooses the tiles' size from the model's scale, and lays them over a frame."""

from __future__ import annotations

import math
from numbers import Integral
from typing import TypeAlias

import numpy as np

from edgedet.errors import EdgedetError
from edgedet.spec import ModelSpec, Size

# True for tiles at the model's scale, or their side, or their height and width, in source pixels.
Tile: TypeAlias = bool | int | Size

OVERLAP = 0.25  # Neighbours share at least this much of a tile's side.
# A model that does not say what it was trained on is taken to know images of this long side,
# as those of COCO are.
_USUAL_IMAGE_SIDE = 640
# Tiles are shrunk by at most this. A model that was trained on far larger images gets that scale
# from the whole frame, and tiles are there to show it more.
_MAX_SHRINK = 3.0
_FAR_LARGER = 2.0  # Objects look this many times smaller than in training, and are often missed.
_NEARLY_WHOLE = 1.5  # The whole frame stands in for larger tiles that are within this of its size.
_MIN_SIDE = 32
_MAX_TILES = 4096  # A 200-megapixel photo has about 1,500 of 360x640.


def trained_shrink(input_size: Size, trained_size: Size | None, image_size: Size | None) -> float:
    """Return how many source pixels became one pixel of the input, in training.

    Args:
        input_size, trained_size: The network's input now, and in training if that is known.
        image_size: That of a typical training image, if it is known.
    """
    height, width = trained_size or input_size
    if image_size is None:
        return max(_USUAL_IMAGE_SIDE / max(height, width), 1.0)
    # Long side to long side, as training sets mix upright and lying images.
    return max(max(image_size) / max(height, width), min(image_size) / min(height, width))


def read_tile(tile: object) -> bool | Size:
    """Return `tile` as a bool or as a height and width, or raise an `EdgedetError`."""
    if isinstance(tile, bool):
        return tile
    sides = tile if isinstance(tile, (tuple, list)) else (tile, tile)
    if len(sides) != 2 or not all(isinstance(s, Integral) and int(s) >= _MIN_SIDE for s in sides):
        raise EdgedetError(
            f"A tile's height and width must be whole pixels from {_MIN_SIDE} up, not {tile!r}."
        )
    return int(sides[0]), int(sides[1])


def tile_size(
    tile: Tile, input_size: Size, trained_size: Size | None, image_size: Size | None
) -> Size | None:
    """Return the tiles' height and width in source pixels, or None if `tile` is False.

    Unless it is stated, a tile has the input's shape, and is shrunk as the training images were.
    The other arguments are those of `trained_shrink`.
    """
    wanted = read_tile(tile)
    if wanted is False:
        return None
    if wanted is True:
        shrink = min(max(trained_shrink(input_size, trained_size, image_size), 1), _MAX_SHRINK)
        wanted = round(input_size[0] * shrink), round(input_size[1] * shrink)
    height, width = wanted
    return height + height % 2, width + width % 2  # In YUV, two pixels share their colour.


def is_far_larger(spec: ModelSpec, height: int, width: int) -> bool:
    """Return whether a whole frame is shrunk far more than the model's training images were."""
    size = spec.preprocess.size
    shrink = max(height / size[0], width / size[1])
    trained = trained_shrink(size, spec.trained_size, spec.trained_image_size)
    return shrink > _FAR_LARGER * max(trained, 1)


def windows(height: int, width: int, tile: Size) -> np.ndarray:
    """Return the parts of a frame to detect in.

    First come its tiles, row by row. Tiles of twice the size follow, and so on, and last the whole
    frame. So an object that is too large for one size is not yet too small for the next.

    Returns:
        (N, 4) int64 x1, y1, x2, y2. A frame that fits in one tile has only itself. If the sides of
        the frame and the tile are even, so are all of these.

    Raises:
        EdgedetError: If there would be an absurd number of tiles.
    """
    tiles = _tiles(height, width, tile)
    larger = (2 * tile[0], 2 * tile[1])
    while max(height / larger[0], width / larger[1]) > _NEARLY_WHOLE:
        tiles += _tiles(height, width, larger)
        larger = (2 * larger[0], 2 * larger[1])
    return np.array([*tiles, (0, 0, width, height)] if len(tiles) > 1 else tiles, np.int64)


def most_in_one_tile(boxes: np.ndarray, height: int, width: int, tile: Size) -> int:
    """Return the largest number of a frame's (N, 4) boxes whose centres lie in one tile."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return max(
        int(((centres >= part[:2]) & (centres <= part[2:])).all(axis=1).sum())
        for part in _tiles(height, width, tile)
    )


def _tiles(height: int, width: int, tile: Size) -> list[tuple[int, int, int, int]]:
    rows, columns = _spans(height, tile[0]), _spans(width, tile[1])
    if (count := len(rows) * len(columns)) > _MAX_TILES:
        raise EdgedetError(
            f"A {width}x{height} frame would need {count:,} tiles, and the limit is "
            f"{_MAX_TILES:,}. Choose a larger tile size."
        )
    return [(x1, y1, x2, y2) for y1, y2 in rows for x1, x2 in columns]


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    """Spread the fewest tiles evenly from one end of `length` to the other."""
    if length <= side:
        return [(0, length)]
    room = length - side
    steps = math.ceil(room / (side * (1 - OVERLAP)))
    starts = [room * step // steps // 2 * 2 for step in range(steps)] + [room]
    return [(start, start + side) for start in starts]
