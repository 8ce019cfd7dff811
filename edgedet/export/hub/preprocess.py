"""Turns an image processor's settings into a `Preprocess` of one fixed size."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from PIL import Image

from edgedet.errors import EdgedetError
from edgedet.export.hub.load import HubModel
from edgedet.runtime.letterbox import letterbox
from edgedet.runtime.parity.check import probe_image
from edgedet.spec import Preprocess, Size, Triple

_LEVELS_APART = 2.01  # Of 255. Resizing rounds after each axis, and libraries round differently.


def describe_preprocess(
    model: HubModel, size: Size | None = None, frame: Size | None = None
) -> Preprocess:
    """Return the processor's preprocessing, once it is seen to give the processor's pixels.

    Args:
        size: The network's input. By default, the processor's, or the largest landscape one.
        frame: In place of `size`: the size of the frames that the input should suit.
    """
    processor = model.processor
    if processor.resample != Image.Resampling.BILINEAR:
        raise EdgedetError(
            f"The image processor resizes with {Image.Resampling(processor.resample).name}, and "
            "edgedet has only BILINEAR.\nTo accept that, set resample to 2 in its config."
        )
    step = _size_step(model)
    if size and (size[0] % step or size[1] % step):
        raise EdgedetError(
            f"This {model.family.name}'s sides must be multiples of {step}. "
            "Try --size {}x{}.".format(*_round_up(size, step))
        )
    scale = processor.rescale_factor if processor.do_rescale else 1.0
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    room = size or _usual_size(model, frame)
    canvas = size or _round_up(_padded_size(model) or room, step)
    preprocess = Preprocess(
        size=room,
        canvas=canvas,
        keep_ratio=not processor.size.height,
        # RF-DETR's processor alone resizes floats, and does not antialias.
        resample="torch" if type(processor).__name__.startswith("RfDetr") else "pillow",
        rounding="down" if processor.size.max_height else "half_up",
        mean=_in_levels(mean, scale),
        std=_in_levels(std, scale),
    )
    _require_same_pixels(model, preprocess)
    if not is_masked(model, preprocess):
        return preprocess
    # No pixel is this dark, so the graph can tell where the padding is.
    darkest = [-mean / std for mean, std in zip(preprocess.mean, preprocess.std, strict=True)]
    return replace(preprocess, pad=(math.floor(min(darkest)) - 1.0,) * 3)


def is_masked(model: HubModel, preprocess: Preprocess) -> bool:
    """Whether the input can hold padding that the network must be told of."""
    padded = preprocess.keep_ratio or preprocess.size != preprocess.canvas
    return padded and model.family.masks_padding


def boxes_span_canvas(model: HubModel, preprocess: Preprocess) -> bool:
    """Whether the network's boxes are shares of its whole input, and not of the image in it.

    A processor that pads to a fixed size scales the boxes that it trains on to that size.
    """
    return not is_masked(model, preprocess) or _padded_size(model) is not None


def _usual_size(model: HubModel, frame: Size | None) -> Size:
    """Return the size that the processor resizes such frames, or landscape ones, into."""
    size = model.processor.size
    if size.height and size.width:
        return size.height, size.width
    if size.max_height and size.max_width:
        room = size.max_height, size.max_width
    elif size.shortest_edge and size.longest_edge:
        room = min(size.shortest_edge, size.longest_edge), size.longest_edge
        if frame and frame[0] > frame[1]:
            room = room[::-1]
    else:
        raise EdgedetError("The image processor names no size that edgedet knows. Give --size.")
    return Preprocess(size=room, canvas=room).resized(*frame) if frame else room


def _padded_size(model: HubModel) -> Size | None:
    size = model.processor.pad_size
    return (size.height, size.width) if size and model.processor.do_pad else None


def _size_step(model: HubModel) -> int:
    """Return what the input's sides must be multiples of."""
    config = model.network.config
    if config.model_type == "detr":
        return 1
    if hasattr(config, "feat_strides"):
        return max(config.feat_strides)
    backbone = config.backbone_config  # A ViT, which attends within windows of whole patches.
    windows = getattr(backbone, "num_windows_side", backbone.num_windows)
    return int(np.max(backbone.patch_size)) * windows


def _round_up(size: Size, step: int) -> Size:
    return math.ceil(size[0] / step) * step, math.ceil(size[1] / step) * step


def _in_levels(values: float | list[float], scale: float) -> Triple:
    red, green, blue = (np.broadcast_to(values, 3) / scale).round(6).tolist()
    return red, green, blue


def _require_same_pixels(model: HubModel, preprocess: Preprocess) -> None:
    """Catch any setting or step of the processor that `describe_preprocess` does not know."""
    image = probe_image(preprocess.size[0] * 3 // 2 + 8, preprocess.size[1] * 3 // 2 + 8)
    height, width = preprocess.resized(*image.shape[:2])
    theirs = model.processor(
        images=Image.fromarray(image[..., ::-1]),
        do_resize=True,
        size={"height": height, "width": width},
        do_pad=False,
        return_tensors="np",
    )["pixel_values"][0]
    ours = letterbox(image, preprocess)[:, :height, :width]
    levels = (np.abs(ours - theirs).max(axis=(1, 2)) * preprocess.std).max()
    if not levels <= _LEVELS_APART:
        raise EdgedetError(
            f"edgedet's preprocessing differs from {type(model.processor).__name__}'s by "
            f"{levels:.0f} levels of 255.\nPlease report this, with preprocessor_config.json."
        )
