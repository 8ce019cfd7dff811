"""Decides which labelled frames go to training and to validation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from edgedet.label.classes import Labels
from edgedet.label.journal import Pick
from edgedet.media.video import spread

GAP_S = 3.0  # Between a source's last training frame and its first validation frame.
GAP_IMAGES = 2  # The same for image files, which have no times but may be frames of a video.
_VAL_SHARES = (0.15, 0.25)  # Of the frames with objects. The cut goes at the longest pause between.
_MIN_TO_CUT = 10  # A video with fewer frames of objects stays whole, as the gap would eat it.
_EMPTY_PER_FULL = 1 / 3  # So at most a quarter of a split is empty.


@dataclass
class Splits:
    train: list[Pick] = field(default_factory=list)
    val: list[Pick] = field(default_factory=list)
    in_gap: int = 0
    spare_empty: int = 0


def split_by_time(picks: Sequence[Pick], answers: Mapping[int, Labels]) -> Splits:
    """Give the end of each source to validation, and leave out a gap and the spare empty frames.

    Short videos form one row, which is cut between two of them. Image files form another.

    Args:
        picks: In the order in which they were read.
        answers: By each pick's number.
    """
    full = {number for number, labels in answers.items() if len(labels.sure)}
    by_source = defaultdict(list)
    for pick in picks:
        by_source[None if pick.time is None else pick.source].append(pick)
    stills = by_source.pop(None, [])

    splits, short = Splits(), []
    for row in by_source.values():
        if sum(pick.number in full for pick in row) >= _MIN_TO_CUT:
            _cut(row, [pick.time or 0.0 for pick in row], GAP_S, full, splits)
        else:
            short.append(row)
    _cut(stills, [pick.number for pick in stills], GAP_IMAGES + 1, full, splits)
    if len(short) == 1 and not splits.val:
        _cut(short[0], [pick.time or 0.0 for pick in short[0]], GAP_S, full, splits)
    else:
        places = [place for place, row in enumerate(short) for _ in row]
        _cut([pick for row in short for pick in row], places, 1, full, splits)

    for side in (splits.train, splits.val):
        spare = _spare_empty([pick for pick in side if pick.number not in full], len(side))
        side[:] = sorted((pick for pick in side if pick not in spare), key=lambda p: p.number)
        splits.spare_empty += len(spare)
    return splits


def _cut(
    row: Sequence[Pick], times: Sequence[float], gap: float, full: set[int], splits: Splits
) -> None:
    """Add `row` to `splits`. It all goes to training if no cut leaves objects on both sides."""
    seen = [time for pick, time in zip(row, times, strict=True) if pick.number in full]
    possible = [at for at in range(1, len(seen)) if seen[at] - seen[0] >= gap]
    possible = [at for at in possible if seen[at] > seen[at - 1]]
    if not possible:
        splits.train += row
        return
    least, most = _VAL_SHARES

    def rank(at: int) -> tuple[float, float]:
        share = 1 - at / len(seen)
        off_target = max(least - share, share - most, 0)
        return off_target, seen[at - 1] - seen[at]

    start = seen[min(possible, key=rank)]
    for pick, time in zip(row, times, strict=True):
        if time >= start:
            splits.val.append(pick)
        elif time <= start - gap:
            splits.train.append(pick)
        else:
            splits.in_gap += 1


def _spare_empty(empty: Sequence[Pick], total: int) -> set[Pick]:
    """Return the `empty` frames that a split of `total` can do without. The rest are spread out."""
    allowed = max(int((total - len(empty)) * _EMPTY_PER_FULL), 1)
    if len(empty) <= allowed:
        return set()
    return set(empty) - {empty[at] for at in spread(len(empty), allowed)}
