"""Spares the decoder those frames of a file that a `Pacer` will pass over."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import av

from edgedet.media.decoding import VideoDecoder
from edgedet.media.frames import Picture, Timeline, Undecoded
from edgedet.media.pacing import Pacer

_REORDERING = 32  # Packets. H.264 stores a frame at most 16 places from where it is shown.


class SkippingDecoder:
    """Judges each packet by its timestamp, before it is decoded.

    Args:
        timeline, pacer: Those through which the pictures go afterwards. They are only read.
    """

    def __init__(self, decoder: VideoDecoder, timeline: Timeline, pacer: Pacer) -> None:
        self._decoder, self._timeline, self._pacer = decoder, timeline, pacer
        self._recent: deque[Undecoded] = deque(maxlen=_REORDERING)
        self._unwanted: list[Undecoded] = []  # Those whose place in the output has not yet come.
        self._last_dts: int | None = None
        self._steady = True  # Whether timestamps have all been there, and have never gone back.

    def decode(self, packet: av.Packet) -> list[Picture]:
        """Return the pictures that `packet` completes, of which unwanted ones may be missing."""
        decoder = self._decoder
        if packet.dts is not None:
            self._steady &= self._last_dts is None or packet.dts > self._last_dts
            self._last_dts = packet.dts
        self._steady &= packet.pts is not None
        if packet.pts is None or not self._steady or packet.is_discard:
            return decoder.decode(packet)
        duration = decoder.seconds(packet.duration or 0) or decoder.interval
        stored = Undecoded(decoder.seconds(packet.pts), duration)
        unwanted = decoder.can_skip and self._tick_is_served(stored)
        self._recent.append(stored)
        if not unwanted:
            return decoder.decode(packet)
        self._unwanted.append(stored)
        return decoder.decode_if_needed(packet)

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
