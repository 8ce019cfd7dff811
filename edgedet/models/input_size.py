"""Chooses a model's input size, so that it sees objects at the scale that it learned them at."""

from __future__ import annotations

from edgedet.config.model import ModelConfig
from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.media.frame_size import measure_frame, require_one_size
from edgedet.spec import Size

# How much smaller and larger than in training objects may look. The presets zoom from 0.75
# to 1.33, but a model trained on one fixed camera loses a tenth of its AP well before the top.
_SCALE_RANGE = (0.74, 1.2)


def choose_size(
    config: ModelConfig,
    trained: Size | None,
    *,
    size: Size | None = None,
    frame_size: Size | PathLike | None = None,
    force: bool = False,
) -> Size:
    """Return the height and width to resize images into.

    Args:
        trained: The size that the weights were trained at. None accepts any size.
        size: The input's own size. By default, the config's.
        frame_size: In place of `size`: a camera's height and width, or a source to read them from.
        force: Accept a size that is far from the trained scale, or that looks like width x height.
    """
    require_one_size(size, frame_size)
    usual = config.input.size
    if trained and not config.input.fixed and trained == usual[::-1]:
        usual = trained  # Such a config turns its size with the image, and these were tall.

    if frame_size is None:
        chosen = size or usual
    else:
        frame = measure_frame(frame_size, force=True)  # The trained shape tells more here.
        if isinstance(frame_size, (tuple, list)) and not force:
            _require_height_first(frame, usual)
        chosen = _fit_frame(config, usual, frame)

    config.preprocess(chosen)  # Refuses an impossible size.
    if trained and not force:
        _require_trained_scale(config, trained, usual if frame_size else chosen)
    return chosen


def _fit_frame(config: ModelConfig, usual: Size, frame: Size) -> Size:
    """Return the least input that holds the frame as large as `usual` does, turned to suit it."""
    if not config.input.keep_ratio:
        return usual
    short, long = sorted(usual)
    room = (long, short) if _is_tall(frame) else (short, long)
    height, width = config.preprocessor.padded(*config.preprocess(room).resized(*frame))
    return min(height, room[0]), min(width, room[1])


def _require_height_first(frame: Size, usual: Size) -> None:
    """Cameras are sold as width x height, so an unexpected shape is most likely a swap."""
    if frame[0] != frame[1] and _is_tall(frame) != _is_tall(usual):
        raise EdgedetError(
            f"Height comes first, so {_text(frame)} is a {_shape(frame)} frame, and this model's "
            f"input is {_text(usual)}.\nFor a {_shape(frame[::-1])} camera, give --frame-size "
            f"{_text(frame[::-1])}. If it is {_shape(frame)}, add --force-size."
        )


def _require_trained_scale(config: ModelConfig, trained: Size, size: Size) -> None:
    def near(ratio: float) -> bool:
        return _SCALE_RANGE[0] <= ratio <= _SCALE_RANGE[1]

    ratios = (size[0] / trained[0], size[1] / trained[1])
    if config.input.keep_ratio:
        # The size suits frames of its own shape, or trained frames with padding on the short side.
        ratio = max(ratios)
        fits = near(ratio) or near(max(size) / max(trained))
    else:
        ratio = min(ratios) if near(max(ratios)) else max(ratios)
        fits = near(ratio)
    swapped = size[0] != size[1] and _is_tall(size) != _is_tall(trained)
    if swapped:
        problem = f"Height comes first, so {_text(size)} is a {_shape(size)} input"
    elif not fits:
        problem = f"At {_text(size)}, objects would look {ratio:.2g} times their trained size"
    else:
        return
    frame = size[::-1] if swapped else size
    raise EdgedetError(
        f"{problem}. This model was trained at {_text(trained)}.\n"
        f"For {_text(frame)} frames the size that fits is "
        f"{_text(_fit_frame(config, trained, frame))}: give --frame-size {_text(frame)} instead. "
        "To insist, add --force-size."
    )


def _is_tall(size: Size) -> bool:
    return size[0] > size[1]


def _shape(size: Size) -> str:
    return "portrait" if _is_tall(size) else "landscape"


def _text(size: Size) -> str:
    return f"{size[0]}x{size[1]}"
