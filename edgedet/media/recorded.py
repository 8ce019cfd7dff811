"""Reads a list of files in order. A bad one is reported, and the others are still read."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import groupby

import numpy as np

from edgedet.errors import EdgedetError
from edgedet.files import require_file
from edgedet.media.addresses import is_url
from edgedet.media.frames import Frame, queue_depth
from edgedet.media.gstreamer import read_pipeline
from edgedet.media.images import read_image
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
) -> Generator[Frame, None, None]:
    """Yield the files' frames. Log each bad file, and add its message to `problems`.

    Args:
        shares: How many frames to sample from each video. By default, all are read.
        has_others: Whether other sources run. If not, and no file can be read, that is an error.
    """
    readable, held = has_others, None
    with closing(_read(files, shares)) as results:
        for result in results:
            if held:  # Logged a step late, so that it is not both logged and raised.
                log.warning("%s", held)
            if isinstance(result, Frame):
                readable, held = True, None
                yield result
            else:
                held = str(result)
                problems.append(held)
    if held and not readable:
        raise EdgedetError(held)
    if held:
        log.warning("%s", held)


def _read(
    files: Sequence[Input], shares: dict[Input, int] | None
) -> Generator[Frame | Exception, None, None]:
    """Yield the files' frames in order, and the error of each that is bad in its place."""
    index = 0
    for still, group in groupby(files, key=lambda item: item.kind == "image"):
        if still:
            for item, future in _read_images(group):
                try:
                    yield Frame(future.result(), index, 0.0, item.name)
                    index += 1
                except (EdgedetError, OSError) as error:
                    yield error
            continue
        for item in group:
            try:
                if item.kind == "pipeline":
                    yield from to_frames(read_pipeline(item.address), item.name)
                    continue
                if item.kind == "video" and not is_url(item.address):
                    require_file(item.address, "video")
                if item.kind == "animation":
                    yield from read_animation(item.address, item.name, (shares or {}).get(item))
                elif shares:
                    yield from sample_video(item.address, item.name, shares[item])
                else:
                    yield from read_video(item.address, item.name)
            except (EdgedetError, OSError) as error:
                yield error


def _read_images(images: Iterator[Input]) -> Iterator[tuple[Input, Future[np.ndarray]]]:
    depth = 1  # Until the images' size is known.
    with ThreadPoolExecutor(IMAGE_THREADS, "edgedet-images") as pool:
        pending: deque[tuple[Input, Future[np.ndarray]]] = deque()
        for item in images:
            pending.append((item, pool.submit(read_image, item.address)))
            while len(pending) > depth:
                _, oldest = pending[0]
                if oldest.exception() is None:
                    depth = queue_depth(oldest.result(), IMAGE_THREADS)
                yield pending.popleft()
        yield from pending
