"""Works out what each source that the user names is, before any frame is read."""

from __future__ import annotations

import logging
import mimetypes
import os
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias
from urllib.parse import urlsplit
from urllib.request import url2pathname

from PIL import Image

from edgedet.errors import EdgedetError
from edgedet.files import require_file
from edgedet.media import gstreamer
from edgedet.media.addresses import is_pipeline, is_url, redact
from edgedet.media.decoding import is_recording, open_container
from edgedet.media.images import IMAGE_SUFFIXES, count_pages, list_folder
from edgedet.media.pacing import check_fps
from edgedet.media.video import count_frames, is_motion_jpeg

log = logging.getLogger(__name__)

_NAMES_SHOWN = 10  # Of the files that a folder leaves out for one reason.
_PROBE_S = 3  # The longest that a web server which does not answer delays the other sources.
# Suffixes count only where the content cannot be read: these are then reported as damaged.
_FILE_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".3gp", ".mxf", ".vob")
_STREAM_SUFFIXES = (".ts", ".mts", ".m2ts", ".flv", ".asf", ".dav", ".mjpg", ".mjpeg", ".y4m")
_RAW_SUFFIXES = (".h264", ".264", ".h265", ".265", ".hevc", ".m2v", ".ogv")
_MEDIA_SUFFIXES = {*IMAGE_SUFFIXES, *_FILE_SUFFIXES, *_STREAM_SUFFIXES, *_RAW_SUFFIXES}
_PLAYLISTS = (".m3u", ".m3u8", ".mpd", ".ffconcat", ".sdp")

SourceLike: TypeAlias = "str | os.PathLike[str] | int"
Sources: TypeAlias = "SourceLike | Sequence[SourceLike]"
Rates: TypeAlias = "float | Sequence[float | None] | None"


@dataclass(frozen=True, repr=False)
class Input:
    """One file, camera or stream that is to be read."""

    kind: Literal["image", "animation", "video", "pipe", "stream", "pipeline"]
    address: str  # May hold a password.
    name: str  # Safe to show. No two videos or streams share one.
    live: bool = False
    frames: int | None = None  # As its header states, if it does.
    fps: float | None = None  # How many frames a second to look at. None is all.


def find_inputs(sources: Sources, fps: Rates = None) -> list[Input]:
    """Return the files and streams that `sources` stand for. Subfolders are not searched.

    Args:
        fps: As in `open_source`.
    """
    named = [sources] if isinstance(sources, (str, os.PathLike, int)) else list(sources)
    if not named:
        raise EdgedetError("No source was given. Name a video, image, folder, camera or stream.")
    given = fps if isinstance(fps, (list, tuple)) else [fps] * len(named)
    if len(given) != len(named):
        raise EdgedetError(f"Got {len(given)} rates for {len(named)} sources. Give one for each.")
    paced = zip(named, list(map(check_fps, given)), strict=True)
    inputs, seen = [], Counter[str]()
    for item in (_at_rate(item, rate) for source, rate in paced for item in _identify(source)):
        if item.kind != "image":
            seen[item.name] += 1
        # Told apart by their order, since even a hash of a login would give a weak password away.
        repeat = seen[item.name]
        inputs.append(replace(item, name=f"{item.name}#{repeat}") if repeat > 1 else item)
    return _find_recordings(inputs)


def _at_rate(item: Input, fps: float | None) -> Input:
    """Return `item` as read at `fps`. Image files have no times, so all of them are looked at."""
    if fps is None or item.kind == "image":
        return item
    frames = None
    if item.kind == "video" and item.frames:
        frames = count_frames(item.address, item.name, fps)
    return replace(item, fps=fps, frames=frames)


def input_files(inputs: Sequence[Input]) -> list[str]:
    """Return the paths and addresses that `inputs` read, also those inside pipelines."""
    files = []
    for item in inputs:
        if item.kind == "pipeline":
            files += gstreamer.pipeline_files(item.address)
        else:
            files.append(item.address)
    return files


def _find_recordings(inputs: list[Input]) -> list[Input]:
    """Ask the web servers, all at once, which addresses are files rather than cameras."""
    answers: dict[Input, bool] = {}

    def ask(item: Input) -> None:
        with open_container(item.address, item.name, live=True) as container:
            answers[item] = is_recording(container)

    def ask_quietly(item: Input) -> None:
        with suppress(EdgedetError):  # It is reported when it is read.
            ask(item)

    web = [item for item in inputs if item.kind == "stream" and re.match("http|ftp", item.address)]
    if web and len(inputs) == 1:
        ask(web[0])
    else:
        threads = [threading.Thread(target=ask_quietly, args=[item], daemon=True) for item in web]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + _PROBE_S
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
    files = {
        item
        for item in web
        if answers.get(item, redact(item.address).lower().endswith(_FILE_SUFFIXES))
    }
    return [replace(item, kind="video", live=False) if item in files else item for item in inputs]


def _identify(source: SourceLike) -> list[Input]:
    if not isinstance(source, (str, os.PathLike, int)):
        raise EdgedetError(f"A source is a path, address or camera number, not {type(source)}.")
    text = f"/dev/video{source}" if isinstance(source, int) else os.fspath(source)
    if text == "-":
        if os.name != "posix":
            return [Input("pipe", text, "stdin")]
        text = "/dev/stdin"
    if text.startswith("file://"):
        text = url2pathname(urlsplit(text).path)
    if re.fullmatch(r"[0-9]+", text) and not os.path.exists(text):
        text = f"/dev/video{text}"
    if text.startswith(("/dev/video", "/dev/v4l/")):
        return [Input("stream", text, text, live=True)]
    if os.path.isdir(text):
        return _folder(text)
    if os.path.lexists(text):
        if Path(text).is_fifo():  # It can be read only once.
            return [Input("pipe", text, text)]
        return [_by_content(text) or _by_suffix(text)]
    name = redact(text)
    if sensor := re.fullmatch(r"csi://([0-9]+)", text):
        return [Input("pipeline", gstreamer.csi_pipeline(int(sensor[1])), text, live=True)]
    if is_url(text):
        scheme, rest = text.split(":", 1)
        url = f"{scheme.lower()}:{rest}"
        return [Input("stream", url, redact(url), live=True)]
    if is_pipeline(text):
        return [Input("pipeline", text, name, live=not gstreamer.is_finite(text))]
    raise EdgedetError(f"The source {name} does not exist. Check the path or address.")


def _folder(folder: str) -> list[Input]:
    """Return the folder's images and videos, also the damaged ones, and log what is left out."""
    inputs, left_out = [], defaultdict[str, list[str]](list)
    for entry in list_folder(folder):
        path, suffix = os.path.join(folder, entry.name), entry.suffix.lower()
        if entry.name.startswith("."):
            left_out["hidden"].append(entry.name)
        elif entry.is_dir():
            left_out["subfolders are not searched"].append(entry.name)
        elif suffix in _PLAYLISTS:  # Its parts are here too, and would be read twice.
            left_out["playlists are read only when named"].append(entry.name)
        elif item := _by_content(path):
            inputs.append(item)
        elif suffix in _MEDIA_SUFFIXES or re.match(
            "image|video", mimetypes.guess_type(path)[0] or ""
        ):
            inputs.append(_by_suffix(path))
        else:
            left_out["not an image or a video"].append(entry.name)
    for reason, names in left_out.items():
        shown = ", ".join(names[:_NAMES_SHOWN])
        if len(names) > _NAMES_SHOWN:
            shown += f" and {len(names) - _NAMES_SHOWN:,} more"
        log.warning("Left out of %s (%s): %s", folder, reason, shown)
    if not inputs:
        deeper = left_out["subfolders are not searched"]
        step = (
            f"Name a subfolder, such as {Path(folder, deeper[0])}." if deeper else "Check the path."
        )
        raise EdgedetError(f"The folder {folder} holds no images or videos. {step}")
    return inputs


def _by_content(path: str) -> Input | None:
    """Return the file as the image or video that it holds, or None if it holds neither."""
    if not os.path.isfile(path):
        return None
    named_as_image = Path(path).suffix.lower() in IMAGE_SUFFIXES
    try:
        with Image.open(path) as image:
            kind = image.format
        if kind == "JPEG":  # A photo is searched for more frames only when it is read.
            if named_as_image or not is_motion_jpeg(path):
                return Input("image", path, path, frames=1)
        elif kind != "MPEG":  # Pillow knows MPEG video, but cannot read it.
            pages = count_pages(path)
            return Input("animation" if pages > 1 else "image", path, path, frames=pages)
    except Image.DecompressionBombError:  # FFmpeg would decode it to find its size.
        return Input("image", path, path, frames=1)
    except Exception:  # Pillow raises many types on what it cannot read.
        pass
    with suppress(EdgedetError):
        frames = count_frames(str(require_file(path, "video")), path)
        # FFmpeg also opens a damaged image, and one tile of a HEIC.
        if not (named_as_image and frames == 1):
            return Input("video", path, path, frames=frames)
    return None


def _by_suffix(path: str) -> Input:
    """A bad file is not refused here, but reported in its turn, so that the others still run."""
    if Path(path).suffix.lower() in IMAGE_SUFFIXES:
        return Input("image", path, path, frames=1)
    return Input("video", path, path)
