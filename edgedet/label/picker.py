"""Chooses varied frames from a stream of any length, by their look alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image

from edgedet.media.frames import Frame
from edgedet.yuv import YuvImage

_SIDE = 48  # Cells. Each averages enough pixels to hide noise, and a far person still changes one.
_CHANGE = 8  # Grey levels. Two frames in which no cell differs by more are the same picture.
# A frame must differ more from one that was picked just before: someone who sways is no new view.
_NEIGHBOUR_CHANGE, _NEIGHBOURS = 40, 10
_REGULAR_SHARE = 0.1
_FIRST_PERIOD = 10  # Frames looked at, between two regular ones.


def signature(frame: Frame) -> np.ndarray:
    """Return a frame's look: its brightness in a coarse grid, as flat uint8."""
    pixels = frame.pixels
    picture = Image.fromarray(
        pixels.planes[0] if isinstance(pixels, YuvImage) else pixels[..., ::-1]
    )
    return np.asarray(picture.resize((_SIDE, _SIDE), Image.Resampling.BOX).convert("L")).ravel()


@dataclass(frozen=True, kw_only=True)
class Choice:
    """That a frame is to be kept."""

    regular: bool  # Whether it was taken for its time, and not for its look.
    replaces: tuple[int, ...] = ()  # The numbers of frames that are no longer wanted.


class Picker:
    """Holds at most `limit` frames, as unlike each other as it can.

    Once it is full, a frame comes in only if it is further from all kept ones than the closest two
    are from each other, and the later of those two goes. That favours rare views. So a tenth of the
    places goes to frames at regular times, which show the usual scene, most often an empty one.

    Its state follows from the kept frames alone, so `keep` can restore it after a kill.

    Args:
        timed: False if all frames are image files, which have no usual scene.
    """

    def __init__(self, limit: int, *, timed: bool) -> None:
        self._timed = timed
        self._regular_limit = int(limit * _REGULAR_SHARE) if timed else 0
        self._regular: list[int] = []
        places = limit - self._regular_limit
        self._numbers = np.full(places, -1)  # Of the frame in each place. -1 is a free place.
        self._looks = np.zeros((places, _SIDE * _SIDE), np.int16)
        self._nearest = np.full(places, np.inf)  # The distance to the closest earlier frame.
        self._nearest_number = np.full(places, -1)

    def offer(self, number: int, look: np.ndarray) -> Choice | None:
        """Decide on a frame, and keep it if it is wanted.

        Args:
            number: Counts the frames that were offered, from 0.
            look: From `signature`.
        """
        choice = self._as_regular(number) or self._as_varied(number, look)
        if choice:
            for old in choice.replaces:
                self._drop(old)
            self.keep(number, look, regular=choice.regular)
        return choice

    def keep(self, number: int, look: np.ndarray, *, regular: bool) -> None:
        """Take a frame in, which must be later than all others."""
        if regular:
            self._regular.append(number)
            return
        place = int(self._numbers.argmin())
        self._numbers[place], self._looks[place] = number, _levelled(look)
        self._find_nearest(place)

    def _as_regular(self, number: int) -> Choice | None:
        """Take every so many frames, and thin them out by half whenever they are too many."""
        if not (self._regular_limit and number):  # The first frame is new by its look.
            return None
        period = _FIRST_PERIOD
        while number // period > self._regular_limit:
            period *= 2
        if number % period:
            return None
        return Choice(regular=True, replaces=tuple(n for n in self._regular if n % period))

    def _as_varied(self, number: int, look: np.ndarray) -> Choice | None:
        used = self._numbers >= 0
        if not used.any():
            return Choice(regular=False)
        differences = self._looks[used] - _levelled(look)
        distances = _squared_lengths(differences)
        is_neighbour = number - self._numbers[used] <= _NEIGHBOURS
        needed = np.where(is_neighbour & self._timed, _NEIGHBOUR_CHANGE, _CHANGE)
        if (np.abs(differences).max(axis=1) <= needed).any():
            return None
        if not used.all():
            return Choice(regular=False)
        crowded = np.lexsort((self._numbers, self._nearest))[0]
        if distances.min() <= self._nearest[crowded]:
            return None
        return Choice(regular=False, replaces=(int(self._numbers[crowded]),))

    def _drop(self, number: int) -> None:
        if number in self._regular:
            self._regular.remove(number)
            return
        self._numbers[self._numbers == number] = -1
        for place in np.flatnonzero((self._nearest_number == number) & (self._numbers >= 0)):
            self._find_nearest(int(place))

    def _find_nearest(self, place: int) -> None:
        earlier = np.flatnonzero((self._numbers >= 0) & (self._numbers < self._numbers[place]))
        self._nearest[place], self._nearest_number[place] = np.inf, -1
        if len(earlier):
            distances = _squared_lengths(self._looks[earlier] - self._looks[place])
            self._nearest[place] = distances.min()
            self._nearest_number[place] = self._numbers[earlier[distances.argmin()]]


def _levelled(look: np.ndarray) -> np.ndarray:
    """Take out the overall brightness, so that a camera's changing exposure is no new view."""
    return look.astype(np.int16) - np.int16(round(float(look.mean())))


def _squared_lengths(rows: np.ndarray) -> np.ndarray:
    """In whole numbers, so that a resumed run makes the very same choices."""
    return np.asarray(np.einsum("ij,ij->i", rows, rows, dtype=np.int32))
