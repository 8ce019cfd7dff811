"""The tracker's time for a frame, and its HOTA on MOT17 where that is at hand."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.crowds import crowd
from benchmarks.measure import Row
from benchmarks.mot import hota, read_sequence
from edgedet import Detections, Tracker

if TYPE_CHECKING:
    from benchmarks.bench import Bench

_FPS = 30
Clips = Sequence[Sequence[Detections]]


def tracking(bench: Bench) -> Iterator[Row]:
    """Each turn tracks whole clips, so births and losses are in the mean. Needs `trackers`."""
    frames = round(150 * bench.scale)
    yield _against_bytetrack(bench, "20 generated objects", [crowd(20, frames)])

    root = os.environ.get("EDGEDET_TEST_DATA")
    folders = sorted(Path(root, "data/mot17").glob("MOT17-*")) if root else []
    if folders and bench.scale == 1:
        sequences = [read_sequence(folder) for folder in folders]
        slow = [read_sequence(folder, fps=5) for folder in folders]
        checked = f"HOTA {hota(sequences)[-1]:.1f}, and {hota(slow)[-1]:.1f} at 5 fps"
        clips = [[frame.found for frame in sequence] for sequence in sequences]
        yield _against_bytetrack(bench, "MOT17", clips, checked)

    (total_ms,) = bench.time(_ours([crowd(500, frames)]), inputs=[None])
    yield Row(name="Tracking 500 generated objects", ours_ms=total_ms / frames, target=("<", 5))


def _against_bytetrack(bench: Bench, name: str, clips: Clips, checked: str = "-") -> Row:
    ours_ms, peer_ms = bench.time(_ours(clips), _bytetrack(clips), inputs=[None])
    frames = sum(map(len, clips))
    return Row(
        name=f"Tracking {name} / Roboflow's ByteTrack",
        ours_ms=ours_ms / frames,
        peer_ms=peer_ms / frames,
        target=(">=", 2),
        checked=checked,
    )


def _ours(clips: Clips) -> Callable[[object], None]:
    def run(_: object) -> None:
        for clip in clips:
            tracker = Tracker()
            for index, found in enumerate(clip):
                tracker.update(found, index / _FPS)

    return run


def _bytetrack(clips: Clips) -> Callable[[object], None]:
    import supervision
    from trackers import ByteTrackTracker

    converted = [
        [supervision.Detections(f.boxes, confidence=f.scores, class_id=f.labels) for f in clip]
        for clip in clips
    ]

    def run(_: object) -> None:
        for clip in converted:
            tracker = ByteTrackTracker()
            for found in clip:
                tracker.update(found)

    return run
