"""Reads a list of files in order. A bad one is reported, and the others are still read."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import count, groupby
from typing import NamedTuple

import numpy as np

from edgedet.errors import EdgedetError
from edgedet.files import require_file
from edgedet.media.addresses import is_url
from edgedet.media.frames import Frame, Prepare, SourceChange, make_image, queue_depth
from edgedet.media.gstreamer import read_pipeline
from edgedet.media.images import has_more_frames, read_image
from edgedet.media.inputs import Input
from edgedet.media.video import read_animation, read_video, sample_video, to_frames

log = logging.getLogger(__name__)

IMAGE_THREADS = min(os.cpu_count() or 1, 8)


def read_files(
    files: Sequence[Input],
    problems: list[str],
    *,
    shares: dict[Input, int] | None = None,
    has_others: bool = False,
    prepare: Prepare = make_image,
) -> Generator[Frame | SourceChange, None, None]:
    """Yield each file's frames and then its end. Log each bad file.

    Args:
        problems: Receives the message for each file that could not be read in full.
        shares: How many frames to sample from each video. By default, all are read.
        has_others: Whether other sources run. If not, and no file can be read, that is an error.
        prepare: Called with each frame before it is yielded.
    """
    readable = has_others
    unlogged = ""  # A problem is logged a step late, so that it is not both logged and raised.
    with closing(_read(files, shares or {}, prepare)) as items:
        for item in items:
            if unlogged:
                log.warning("%s", unlogged)
                unlogged = ""
            if isinstance(item, Frame):
                readable = True
            elif item.reason:
                unlogged = item.reason
                problems.append(item.reason)
            yield item
    if unlogged and not readable:
        raise EdgedetError(unlogged)
    if unlogged:
        log.warning("%s", unlogged)


def _read(
    files: Sequence[Input], shares: dict[Input, int], prepare: Prepare
) -> Generator[Frame | SourceChange, None, None]:
    for item, frames in _readers(files, shares):
        reason = ""
        try:
            for frame in frames:
                prepare(frame)
                yield frame
        except (EdgedetError, OSError) as error:
            reason = str(error)
        yield SourceChange(item.name, "ended", reason)


def _readers(
    files: Sequence[Input], shares: dict[Input, int]
) -> Iterator[tuple[Input, Iterator[Frame]]]:
    """Pair each file with its frames, whose iterator raises what is wrong with the file."""
    image_numbers = count()
    for are_images, group in groupby(files, key=lambda item: item.kind == "image"):
        if are_images:
            for item, loading in _load_ahead(group):
                yield item, _image_frames(item, loading, image_numbers)
        else:
            for item in group:
                yield item, _video_frames(item, shares.get(item))


def _video_frames(item: Input, share: int | None) -> Iterator[Frame]:
    if item.kind == "video" and not is_url(item.address):
        require_file(item.address, "video")
    if item.kind == "pipeline":
        yield from to_frames(read_pipeline(item.address), item.name, item.fps)
    elif item.kind == "animation":
        yield from read_animation(item.address, item.name, share, item.fps)
    elif share:
        yield from sample_video(item.address, item.name, share)
    else:
        yield from read_video(item.address, item.name, item.fps)


class _LoadedImage(NamedTuple):
    image: np.ndarray
    has_more_frames: bool


def _image_frames(
    item: Input, loading: Future[_LoadedImage], numbers: Iterator[int]
) -> Iterator[Frame]:
    loaded = loading.result()
    yield Frame(loaded.image, next(numbers), 0.0, item.name)
    if loaded.has_more_frames:
        raise EdgedetError(
            f"{item.name} holds Motion JPEG, and only its first frame was read. "
            "End its name with .mjpeg to read it as a video."
        )


def _load(path: str) -> _LoadedImage:
    return _LoadedImage(read_image(path), has_more_frames(path))


def _load_ahead(images: Iterator[Input]) -> Iterator[tuple[Input, Future[_LoadedImage]]]:
    depth = 1  # Until the images' size is known.
    with ThreadPoolExecutor(IMAGE_THREADS, "edgedet-images") as pool:
        pending: deque[tuple[Input, Future[_LoadedImage]]] = deque()
        for item in images:
            pending.append((item, pool.submit(_load, item.address)))
            while len(pending) > depth:
                oldest = pending[0][1]
                if oldest.exception() is None:
                    height, width, _ = oldest.result().image.shape
                    depth = queue_depth(height, width, IMAGE_THREADS)
                yield pending.popleft()
        yield from pending
