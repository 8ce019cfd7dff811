"""Checks lines and zones against the sources' sizes, before a run starts."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from edgedet.errors import EdgedetError
from edgedet.media.images import image_size
from edgedet.media.inputs import Input
from edgedet.media.video import read_video
from edgedet.tracking.geometry import Line, Shape


def require_shapes_fit(shapes: Sequence[Shape], inputs: Sequence[Input]) -> None:
    """Raise an `EdgedetError` if a shape cannot count in one of the files among `inputs`.

    Cameras and pipes can be read only once. `Counter` checks them at their first frame.
    """
    if not shapes:
        return
    stills = all(item.kind == "image" for item in inputs)
    if stills and any(isinstance(shape, Line) for shape in shapes):
        raise EdgedetError(
            "Nothing can cross a line in still images: each is a source of its own. "
            "Give a video or a camera."
        )
    for item in inputs:
        if size := _size(item):
            height, width = size
            for shape in shapes:
                shape.require_inside(width, height, item.name)


def _size(item: Input) -> tuple[int, int] | None:
    """Return a file's height and width. One that cannot be read is left for the run to report."""
    with suppress(EdgedetError):
        if item.kind in ("image", "animation"):
            return image_size(item.address)
        if item.kind == "video" and not item.live:
            for frame in read_video(item.address, item.name):
                return frame.height, frame.width
    return None
