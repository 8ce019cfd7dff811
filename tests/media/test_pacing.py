"""Looking at fewer frames than a source has."""

import threading

import numpy as np
import pytest
from media.clips import picture_of, scenes, write_clip

from edgedet.errors import EdgedetError
from edgedet.media.decoding import VideoDecoder
from edgedet.media.live import LiveFeed
from edgedet.media.pacing import Pacer
from edgedet.media.sources import open_source

X265 = "log-level=none:pools=none:keyint=5:bframes=0:scenecut=0:open-gop="


def read(source, fps=None):
    with open_source(source, fps=fps) as opened:
        frames = list(opened)
        assert opened.complete
        return frames, opened.frame_count


@pytest.mark.parametrize(("rate", "fps"), [(30, 10), (25, 10), (30000 / 1001, 5), (60, 0.5)])
def test_the_choice_is_even_and_does_not_drift_over_an_hour(rate, fps):
    pacer = Pacer(fps)
    times = np.round(np.arange(round(3600 * rate)) / rate, 3)
    taken = np.array([time for time in times.tolist() if pacer.take(time, 1 / rate)])
    assert len(taken) == 3600 * fps
    assert np.abs(taken - np.arange(len(taken)) / fps).max() < 0.6 / rate


def test_jitter_loses_no_frame_at_the_sources_own_rate_and_a_gap_brings_no_burst():
    pacer = Pacer(25)
    times = np.arange(500) / 25 + np.random.default_rng(0).uniform(-0.01, 0.01, 500)
    assert all(pacer.take(time, 0.04) for time in times)
    pacer = Pacer(1)
    assert [t for t in (0, 0.1, 9, 9.1, 9.2, 10) if pacer.take(t, 0.1)] == [0, 9, 10]


@pytest.mark.parametrize(
    ("name", "settings", "skips"),
    [
        ("b.mp4", {"options": {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}}, True),
        ("b.ts", {"options": {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}}, True),
        ("p.mkv", {"options": {"bf": "0"}}, False),
        ("gop.mp4", {"options": {"x264-params": "bframes=0:keyint=5:scenecut=0"}}, True),
        ("gop.ts", {"options": {"x264-params": "bframes=0:keyint=5:scenecut=0"}}, True),
        ("refresh.mp4", {"options": {"x264-params": "bframes=0:keyint=5:intra-refresh=1"}}, False),
        ("closed.mp4", {"codec": "libx265", "options": {"x265-params": X265 + "0"}}, True),
        ("open.mp4", {"codec": "libx265", "options": {"x265-params": X265 + "1"}}, False),
        ("intra.mov", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}, True),
        ("b.avi", {}, False),
    ],
)
def test_a_file_gives_the_same_frames_as_in_full(tmp_path, monkeypatch, name, settings, skips):
    path = write_clip(tmp_path / name, scenes(100), **settings)
    every, _ = read(path)
    decoded, picture = [], VideoDecoder._picture
    monkeypatch.setattr(VideoDecoder, "_picture", lambda *a: decoded.append(1) or picture(*a))
    frames, count = read(path, fps=5)
    assert [frame.index for frame in frames] == list(range(0, 100, 5))
    assert count == 20
    for frame in frames:
        assert (frame.time, frame.duration) == (every[frame.index].time, 0.2)
        assert np.array_equal(frame.image, every[frame.index].image)
    assert (len(decoded) < 80) == skips


def test_joined_recordings_keep_their_numbers(tmp_path):
    part = write_clip(tmp_path / "part.ts", scenes(48)).read_bytes()
    (tmp_path / "joined.ts").write_bytes(part * 2)
    frames, _ = read(tmp_path / "joined.ts", fps=5)
    assert [frame.index for frame in frames] == list(range(0, 96, 5))


def test_each_source_has_its_own_rate(tmp_path):
    paths = [write_clip(tmp_path / f"{name}.mp4", scenes(25)) for name in "abc"]
    frames, count = read(paths, fps=[1, None, 100])
    assert [sum(f.source == str(path) for f in frames) for path in paths] == [1, 25, 25]
    assert count == 51
    with pytest.raises(EdgedetError, match="2 rates for 3 sources"):
        open_source(paths, fps=[1, 2])


def test_a_cameras_skipped_frames_are_not_dropped_ones():
    feed, taken = LiveFeed("camera", lambda: None, threading.Condition(), fps=5), []
    for index, image in enumerate(scenes(20)):
        feed._offer(picture_of(image, 7 + index / 25, 0.04))
        taken += feed.take()
    assert [frame.index for frame in taken[1:]] == [0, 5, 10, 15]
    assert feed.dropped == 0


@pytest.mark.parametrize("fps", [0, -1, float("nan"), float("inf"), "5", True])
def test_a_bad_rate_is_refused(fps):
    with pytest.raises(EdgedetError, match="must be a number above 0"):
        open_source("a.mp4", fps=fps)
