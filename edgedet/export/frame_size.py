"""Reads what --frame-size gives."""

from __future__ import annotations

from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.spec import Size


def measure_frame(frame_size: Size | PathLike, force: bool) -> Size:
    """Return a camera's (height, width), given as such or by a video or image from it.

    Args:
        force: Accept a portrait size, which is more often a landscape one written width first.
    """
    if not isinstance(frame_size, (tuple, list)):
        from edgedet.media.sources import sample_frames  # Only here: it needs PyAV.

        for frame in sample_frames(frame_size, 1):
            return frame.image.shape[0], frame.image.shape[1]
        raise EdgedetError("--frame-size found no frame to measure.")
    height, width = frame_size
    if min(height, width) < 1:
        raise EdgedetError(f"A frame cannot be {height}x{width} pixels.")
    if height > width and not force:  # Cameras are sold as width x height.
        raise EdgedetError(
            f"Height comes first, so {height}x{width} is a portrait frame.\nFor a landscape "
            f"camera, give --frame-size {width}x{height}. If it is portrait, add --force-size."
        )
    return height, width
