"""Spares the decoder those frames of a file that a `Pacer` will pass over."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator

import av

from edgedet.media.decoding import VideoDecoder
from edgedet.media.frames import Picture, Timeline, Undecoded
from edgedet.media.pacing import Pacer

_REORDERING = 32  # Packets. H.264 stores a frame at most 16 places from where it is shown.
_MAX_HELD = 600  # Packets. Cameras put at most some hundreds between keyframes.


class SkippingDecoder:
    """Judges each packet by its timestamp, before it is decoded.

    Args:
        timeline, pacer: Those through which the pictures go afterwards. They are only read.
    """

    def __init__(self, decoder: VideoDecoder, timeline: Timeline, pacer: Pacer) -> None:
        self._decoder, self._timeline, self._pacer = decoder, timeline, pacer
        self._recent: deque[Undecoded] = deque(maxlen=_REORDERING)
        self._unwanted: list[Undecoded] = []  # Those whose place in the output has not yet come.
        self._held: list[av.Packet] = []  # Unwanted, and decoded only if a later one needs them.
        self._last_dts: int | None = None
        self._steady = True  # Whether timestamps have all been there, and have never gone back.

    def decode(self, packet: av.Packet) -> Iterator[Picture]:
        """Yield the pictures that `packet` completes, of which unwanted ones may be missing."""
        decoder, unwanted = self._decoder, self._is_unwanted(packet)
        if unwanted and not packet.is_keyframe and len(self._held) < _MAX_HELD:
            self._held.append(packet)
            return
        held, self._held = self._held, []
        if held and not _starts_afresh(packet):
            for earlier in held:
                yield from decoder.decode_if_needed(earlier)
        yield from decoder.decode_if_needed(packet) if unwanted else decoder.decode(packet)

    def _is_unwanted(self, packet: av.Packet) -> bool:
        """Whether the pacer will pass over the packet's picture. If so, keep its place."""
        decoder = self._decoder
        if packet.dts is not None:
            self._steady &= self._last_dts is None or packet.dts > self._last_dts
            self._last_dts = packet.dts
        self._steady &= packet.pts is not None
        if packet.pts is None or not self._steady or packet.is_discard:
            return False
        duration = decoder.seconds(packet.duration or 0) or decoder.interval
        stored = Undecoded(decoder.seconds(packet.pts), duration)
        unwanted = decoder.can_skip and self._tick_is_served(stored)
        self._recent.append(stored)
        if unwanted:
            self._unwanted.append(stored)
        return unwanted

    def fill_gaps(self, pictures: Iterator[Picture]) -> Iterator[Picture | Undecoded]:
        """Yield what `decode` gave, with a stand-in wherever it left a picture out."""
        previous = None
        for picture in pictures:
            if picture.time is not None:
                restarted = previous is not None and picture.time <= previous
                previous = picture.time
                self._unwanted.sort(key=lambda stored: stored.time)
                while self._unwanted and (restarted or self._unwanted[0].time <= picture.time):
                    stored = self._unwanted.pop(0)
                    if restarted or stored.time < picture.time:
                        yield stored
            yield picture

    def _tick_is_served(self, stored: Undecoded) -> bool:
        """Whether an earlier frame is known that falls on the same tick."""
        offset = self._timeline.offset
        if offset is None:
            return False
        tick = self._pacer.tick(stored.time + offset, stored.duration)
        return any(
            0 <= other.time + offset < stored.time + offset
            and self._pacer.tick(other.time + offset, other.duration) >= tick
            for other in reversed(self._recent)
        )


def _starts_afresh(packet: av.Packet) -> bool:
    """Whether it holds an IDR picture of H.264 or H.265, past which nothing refers back.

    Other keyframes may be followed by frames that are built on earlier ones.
    """
    if not packet.is_keyframe:
        return False
    codec = packet.stream.codec_context
    is_h264, setup, data = codec.name == "h264", codec.extradata or b"", bytes(packet)
    if setup[:1] == b"\x01" and len(setup) > 22:  # As in MP4: each unit follows its length.
        length_bytes = (setup[4 if is_h264 else 21] & 3) + 1
        headers, start = [], 0
        while start + length_bytes < len(data):
            headers.append(data[start + length_bytes])
            start += length_bytes + int.from_bytes(data[start : start + length_bytes], "big")
    else:
        headers = [unit[0] for unit in re.findall(rb"\x00\x00\x01(.)", data, re.DOTALL)]
    if is_h264:
        return any(header & 0x1F == 5 for header in headers)
    return any(header >> 1 & 0x3F in (19, 20) for header in headers)
