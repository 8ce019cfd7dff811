"""Reads what --frame-size gives."""

from __future__ import annotations

from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.spec import Size


def require_one_size(size: Size | None, frame_size: Size | PathLike | None) -> None:
    """Refuse an input size together with a frame's, which would choose another."""
    if size and frame_size:
        raise EdgedetError("Give --size or --frame-size, not both.")


def measure_frame(frame_size: Size | PathLike, force: bool) -> Size:
    """Return a camera's (height, width), given as such or by a video or image from it.

    Args:
        force: Accept a portrait size, which is more often a landscape one written width first.
    """
    if not isinstance(frame_size, (tuple, list)):
        return _first_frame_size(frame_size)
    height, width = frame_size
    if min(height, width) < 1:
        raise EdgedetError(f"A frame cannot be {height}x{width} pixels.")
    if height > width and not force:  # Cameras are sold as width x height.
        raise EdgedetError(
            f"Height comes first, so {height}x{width} is a portrait frame.\nFor a landscape "
            f"camera, give --frame-size {width}x{height}. If it is portrait, add --force-size."
        )
    return height, width


def _first_frame_size(source: PathLike) -> Size:
    from edgedet.media.sources import open_source  # Only here: it needs PyAV.

    with open_source(source) as frames:
        for frame in frames:
            return frame.height, frame.width
        raise EdgedetError("\n".join([*frames.problems, "--frame-size found no frame to measure."]))
