"""Video that ends: every frame is read, and what is missing or damaged is reported."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from edgedet.errors import EdgedetError
from edgedet.media import gstreamer
from edgedet.media.addresses import is_url
from edgedet.media.decoding import VideoDecoder, open_container
from edgedet.media.frames import DEFAULT_FPS, Frame, Picture, Timeline, Undecoded
from edgedet.media.images import JPEG_START, count_pages, orient, read_pages, upright_size
from edgedet.media.pacing import Pacer
from edgedet.media.skipping import SkippingDecoder

_SPARSE = 500  # With more frames than this between samples, only keyframes are decoded.
# The mean difference between two decoders. Rounding gives up to 3 levels, and a wrong range more.
_MAX_LEVELS_APART = 4
_TS_PACKET_SIZES = (188, 192, 204)  # Plain, with a timestamp (M2TS), and with error correction.


def count_frames(address: str, name: str, fps: float | None = None) -> int | None:
    """Return the number of frames that the header states or implies. Refuses what is no video.

    Args:
        fps: Count only those that are looked at, at this rate.
    """
    with open_container(address, name, header_only=True) as container:
        decoder = VideoDecoder(container, name)
        implied = round((container.duration or 0) / av.time_base / decoder.interval)
        frames = decoder.stream.frames or implied
        if frames and fps:
            last_time = (frames - 1) * decoder.interval
            frames = min(frames, Pacer(fps).tick(last_time, decoder.interval) + 1)
        return frames or None


def is_motion_jpeg(path: str) -> bool:
    """Whether a file that starts as a JPEG goes on with another."""
    with suppress(EdgedetError, av.FFmpegError), open_container(path, path) as container:
        starts = [bytes(packet)[:2] for packet in islice(container.demux(), 2)]
        return starts == [JPEG_START, JPEG_START]
    return False


def read_animation(
    path: str, name: str, count: int | None = None, fps: float | None = None
) -> Iterator[Frame]:
    """Yield the frames of an animated image or the pages of a TIFF: all, or `count` of them."""
    wanted = set(spread(count_pages(path), count)) if count else None
    time, pacer = 0.0, Pacer(fps)
    for index, (image, seconds) in enumerate(read_pages(path)):
        duration = seconds or 1 / DEFAULT_FPS
        if (wanted is None or index in wanted) and pacer.take(time, duration):
            yield Frame(image, index, time, name, pacer.shown_for(duration))
        time += duration


def read_video(address: str, name: str, fps: float | None = None) -> Iterator[Frame]:
    """Yield every frame, or `fps` a second. If the video is cut or damaged, raise at its end."""
    timeline, pacer = Timeline(), Pacer(fps)
    return _frames(_pictures(address, name, timeline, pacer), name, timeline, pacer)


def to_frames(
    pictures: Generator[Picture, None, None], name: str, fps: float | None = None
) -> Iterator[Frame]:
    """Number and time the pictures of the source `name`. With none, raise `EdgedetError`."""
    return _frames(pictures, name, Timeline(), Pacer(fps))


def _frames(
    pictures: Generator[Picture | Undecoded, None, None],
    name: str,
    timeline: Timeline,
    pacer: Pacer,
) -> Iterator[Frame]:
    index = -1
    with closing(pictures):
        for index, picture in enumerate(pictures):
            time = timeline.place(picture)
            if isinstance(picture, Picture) and pacer.take(time, picture.duration):
                yield Frame(picture, index, time, name, pacer.shown_for(picture.duration))
    if index < 0:
        raise EdgedetError(f"{name} has no frames. Check that it plays.")


def sample_video(address: str, name: str, count: int) -> Iterator[Frame]:
    """Yield `count` frames spread over the video, or all of them if it has fewer."""
    total, keyframes = 0, [0]
    # This pass only counts. The next one reports any damage.
    with open_container(address, name) as container, suppress(EdgedetError):
        for packet in _packets(container, VideoDecoder(container, name), name):
            if packet.is_keyframe:
                keyframes.append(total)
            if not packet.is_discard:
                total += 1
    wanted = set(spread(total, count))
    nearest = {keyframes[bisect_right(keyframes, index) - 1] for index in wanted}
    with open_container(address, name) as container:
        decoder, timeline = VideoDecoder(container, name), Timeline()
        packets = _packets(container, decoder, name)
        if total > count * _SPARSE and len(nearest) == count:
            wanted = nearest
            pictures: Iterable[tuple[int, Picture]] = (
                (index, picture)
                for index, packet in enumerate(p for p in packets if not p.is_discard)
                if index == 0 or index in wanted  # The first one starts the timeline.
                for picture in decoder.decode_alone(packet)
            )
        else:
            pictures = enumerate(_decode(decoder, packets, name))
        for index, picture in pictures:
            time = timeline.place(picture)
            if index in wanted:
                yield Frame(picture, index, time, name, picture.duration)


def spread(total: int, count: int) -> list[int]:
    """Return the middles of `count` equal parts of range(total), or all of it if it is shorter."""
    count = min(count, total)
    return [(2 * part + 1) * total // (2 * count) for part in range(count)]


def _pictures(
    address: str, name: str, timeline: Timeline, pacer: Pacer
) -> Generator[Picture | Undecoded, None, None]:
    done = 0
    url = Path(address).absolute().as_uri()
    if os.path.isfile(address) and (pipeline := gstreamer.hardware_pipeline(url)):
        with suppress(EdgedetError):  # Then the CPU takes over, and reports what is wrong.
            for picture in _on_hardware(address, name, pipeline):
                yield picture
                done += 1
            with open_container(address, name) as container:
                packets = _packets(container, VideoDecoder(container, name), name)
                if done == sum(not packet.is_discard for packet in packets):
                    return
    with open_container(address, name) as container:
        decoder = VideoDecoder(container, name)
        packets = _packets(container, decoder, name)
        if pacer.fps and not done:
            skipper = SkippingDecoder(decoder, timeline, pacer)
            yield from skipper.fill_gaps(_decode(decoder, packets, name, skipper.decode))
        else:
            decoder.leave_core_to_model()
            yield from islice(_decode(decoder, packets, name), done, None)


def _on_hardware(address: str, name: str, pipeline: str) -> Iterator[Picture]:
    """Yield a Jetson decoder's pictures, but only if its first is the one that the CPU decodes."""
    with open_container(address, name) as container:
        decoder = VideoDecoder(container, name)
        first = next(_decode(decoder, _packets(container, decoder, name), name), None)
        if first is None or decoder.stream.codec_context.name not in ("h264", "hevc"):
            return
        expected, turn = first.render(), decoder.orientation
    with closing(gstreamer.read_pipeline(pipeline)) as pictures:
        shift = None
        for stored in pictures:
            if stored.time is None:
                return
            if shift is None:
                if not _look_alike(_render_upright(stored, turn), expected):
                    return
                shift = (first.time or 0) - stored.time
            height, width = upright_size(stored.height, stored.width, turn)
            yield replace(
                stored,
                time=stored.time + shift,
                height=height,
                width=width,
                render=partial(_render_upright, stored, turn),
                orientation=turn,
            )


def _render_upright(picture: Picture, orientation: int) -> np.ndarray:
    return orient(picture.render(), orientation)


def _look_alike(image: np.ndarray, expected: np.ndarray) -> bool:
    if image.shape != expected.shape:
        return False
    return bool(np.abs(image.astype(np.int16) - expected).mean() <= _MAX_LEVELS_APART)


def _decode(
    decoder: VideoDecoder,
    packets: Iterator[av.Packet],
    name: str,
    decode: Callable[[av.Packet], Iterable[Picture]] | None = None,
) -> Iterator[Picture]:
    try:
        yield from chain.from_iterable(map(decode or decoder.decode, packets))
    except EdgedetError:
        yield from decoder.decode(None)
        raise
    yield from decoder.decode(None)
    if decoder.damaged:
        raise EdgedetError(f"{name} is cut or damaged, so frames may be missing. Copy it again.")


def _packets(container: InputContainer, decoder: VideoDecoder, name: str) -> Iterator[av.Packet]:
    """Yield the video's packets, then raise if they end before the file says that they do."""
    stream, kind = decoder.stream, container.format.name.split(",")[0]
    # Other formats state no length, or FFmpeg only estimates it. Matroska's covers all streams.
    stated = {
        "mov": decoder.seconds(stream.duration or 0),
        "avi": decoder.seconds(stream.frames),
        "matroska": (container.duration or 0) / av.time_base,
    }.get(kind, 0.0)
    end, step, cut = 0.0, decoder.interval, False
    try:
        for packet in container.demux() if kind == "matroska" else container.demux(stream):
            ticks = packet.dts if packet.pts is None else packet.pts
            ours = packet.stream is stream
            if ticks is not None and packet.time_base:
                time = (ticks + (packet.duration or 0)) * float(packet.time_base)
                step = max(step, min(time - end, 1.0)) if ours else step
                end = max(end, time)
            if ours and packet.size:
                cut = packet.is_corrupt and kind != "mpegts"  # There it also marks a clean join.
                if not cut:
                    yield packet
    except av.FFmpegError:
        cut = True
    if kind == "mpegts" and os.path.isfile(path := container.name.removeprefix("file:")):
        cut |= all(os.path.getsize(path) % size for size in _TS_PACKET_SIZES)
    if cut or end < stated - 1.5 * step:
        if kind == "mov" and is_url(container.name):  # Its index may come after its frames.
            raise EdgedetError(
                f"{name} stops at {end:.1f} s of {stated:.1f} s: the server cannot seek, as an MP4 "
                "may need, or it sent only a part. Download the file first."
            )
        length = f" at {end:.1f} s of {stated:.1f} s" if stated > end else ""
        raise EdgedetError(f"{name} is cut{length}. Copy it again to get the rest.")
    if decoder.tracks > 1 and kind not in ("hls", "dash"):  # Theirs are sizes of one video.
        raise EdgedetError(
            f"{name} has {decoder.tracks} video tracks, and only stream {stream.index} was read. "
            "Copy each into a file of its own: ffmpeg -i FILE -map 0:v:1 -c copy second.mkv"
        )
