import os
import random
import shutil
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import ColorRange
from media.clips import scenes, shows, write_clip

from edgedet.errors import EdgedetError
from edgedet.media import video
from edgedet.media.images import write_image
from edgedet.media.sources import open_source, sample_frames


def read(source):
    with open_source(source) as opened:
        return list(opened), opened.problems


def noise(count):
    return list(np.random.default_rng(0).integers(0, 256, (count, 48, 64, 3), np.uint8))


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("12:30 [a] 映像.MP4", "libx264"),
        *((f"a.{end}", "libx264") for end in ("mov", "mkv", "avi", "ts", "flv", "h264")),
        ("a.webm", "libvpx"),
        ("a.avi", "mpeg4"),
        ("a.mpg", "mpeg2video"),
    ],
)
def test_every_frame_comes_in_order(name, codec):
    frames, problems = read(write_clip(name, scenes(20), codec=codec))
    assert not problems
    assert [frame.index for frame in frames] == list(range(20))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(20) / 25, abs=1e-3)
    assert all(shows(frame.image, frame.index) for frame in frames)


def test_a_sound_track_that_outlasts_the_video_is_no_cut():
    for name in ("a.mkv", "a.mp4"):
        with av.open(name, "w") as container:
            stream = container.add_stream("libx264", 25, width=128, height=96)
            sound = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 24000), "f"), "fltp", "mono")
            silence.rate, silence.pts = 8000, 0
            for image in scenes(10):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="bgr24")))
            container.mux(stream.encode(None) + sound.encode(silence) + sound.encode(None))
        frames, problems = read(name)
        assert (len(frames), problems) == (10, [])


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("tag", "kr", "kb"), [(6, 0.299, 0.114), (1, 0.2126, 0.0722)])
def test_colours_follow_the_matrix_and_range(tag, kr, kb, full, bits):
    blue, green, red = np.array([30, 180, 220]) / 255
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    chroma = np.array([(blue - luma) / (1 - kb), (red - luma) / (1 - kr)]) / 2
    values = (
        [luma * 255, *(128 + chroma * 255)] if full else [16 + luma * 219, *(128 + chroma * 224)]
    )
    form, dtype = ("yuv420p", np.uint8) if bits == 8 else ("yuv420p10le", np.uint16)
    frame = av.VideoFrame(64, 48, form)
    frame.colorspace, frame.color_range = tag, ColorRange.JPEG if full else ColorRange.MPEG
    for plane, value in zip(frame.planes, values, strict=True):
        np.frombuffer(plane, dtype)[:] = round(value * 2 ** (bits - 8))
    tags = {"colorspace": tag, "color_range": frame.color_range}
    [decoded], _ = read(write_clip("a.mp4", [frame], pix_fmt=form, options={"qp": "0"}, **tags))
    assert np.abs(decoded.image - np.array([30, 180, 220])).max() <= 3


@pytest.mark.parametrize("width", [129, 130, 134])
def test_odd_sizes_keep_their_last_columns(width):
    image = np.full((97, width, 3), 200, np.uint8)
    [frame], _ = read(write_clip("a.webm", [image], codec="libvpx"))
    assert frame.image.shape == image.shape and frame.image.min() > 190


def test_size_and_clock_change_in_mid_stream():
    parts = write_clip("1.ts", scenes(10)), write_clip("2.ts", scenes(10, 120, 160))
    Path("joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames, problems = read("joined.ts")
    assert not problems
    assert [frame.image.shape[:2] for frame in frames] == [(96, 128)] * 10 + [(120, 160)] * 10
    assert [frame.time for frame in frames] == pytest.approx(np.arange(20) / 25)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_a_cut_video_gives_its_frames_and_says_so(suffix):
    muxer = {"movflags": "faststart"} if suffix == "mp4" else {}
    clip = write_clip(f"whole.{suffix}", noise(50), muxer=muxer, options={"bf": "0"})
    whole, _ = read(clip)
    Path(f"a.{suffix}").write_bytes(clip.read_bytes()[: clip.stat().st_size * 6 // 10 | 1])
    frames, [problem] = read(f"a.{suffix}")
    assert 20 < len(frames) < 40 and f"a.{suffix} is cut" in problem
    assert all(np.array_equal(frame.image, whole[frame.index].image) for frame in frames[:-1])


def test_an_mp4_cut_before_its_index_says_so():
    clip = write_clip("a.mp4", noise(10))
    clip.write_bytes(clip.read_bytes()[:4000])
    with pytest.raises(EdgedetError, match="cut before its index"):
        read(clip)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_damaged_videos_give_frames_or_an_error(suffix):
    chance, clean = random.Random(0), write_clip(f"a.{suffix}", scenes(5)).read_bytes()
    for _ in range(25):
        data = bytearray(clean)
        for _ in range(12):
            data[chance.randrange(len(data))] = chance.randrange(256)
        Path(f"b.{suffix}").write_bytes(data)
        try:
            assert read(f"b.{suffix}")[0]
        except EdgedetError as error:
            assert f"b.{suffix}" in str(error)


def test_a_video_through_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, write_clip("a.ts", scenes(10)).read_bytes())
    os.close(writer)
    frames, problems = read(f"/dev/fd/{reader}")
    os.close(reader)
    assert [shows(frame.image, frame.index) for frame in frames] == [True] * 10 and not problems


def test_an_animated_gif_is_a_video():
    frames, _ = read(write_clip("a.gif", scenes(4), rate=10, codec="gif", pix_fmt="rgb8"))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.1, 0.2, 0.3])


def test_ntsc_times_are_exact():
    frames, _ = read(write_clip("a.mp4", scenes(30), rate=Fraction(30000, 1001)))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(30) * 1.001 / 30, abs=1e-9)


def test_samples_are_spread_over_videos_and_images():
    clip = write_clip("a.mp4", scenes(20))
    picked = list(sample_frames(clip, 4))
    assert [frame.index for frame in picked] == [2, 7, 12, 17]
    assert all(shows(frame.image, frame.index) for frame in picked)
    assert len(list(sample_frames(clip, 100))) == 20
    for index, image in enumerate(scenes(6)):
        write_image(f"in/{index}.png", image)
    assert [frame.source for frame in sample_frames("in", 2)] == ["in/1.png", "in/4.png"]
    shutil.copy(clip, "in")
    assert len(list(sample_frames("in", 13))) == 13


def test_a_long_video_is_sampled_at_keyframes(monkeypatch):
    monkeypatch.setattr(video, "_SPARSE", 10)
    clip = write_clip("a.mp4", scenes(48), options={"g": "10", "sc_threshold": "0"})
    picked = list(sample_frames(clip, 2))
    assert [(frame.index, round(frame.time, 3)) for frame in picked] == [(10, 0.4), (30, 1.2)]
    assert all(shows(frame.image, frame.index) for frame in picked)


def test_real_videos_come_out_whole(test_data):
    with open_source(test_data / "data" / "videos" / "car-detection.mp4") as source:
        times = [frame.time for frame in source]
    assert times == pytest.approx(np.arange(377) / 12.5)
    assert source.frame_count == 377 and not source.problems


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize("width", [64, 256])
def test_pixels_that_are_not_square_give_the_true_shape(suffix, width):
    stored = [cv2.resize(image, (width, 96), interpolation=cv2.INTER_AREA) for image in scenes(9)]
    frames, _ = read(write_clip(f"a.{suffix}", stored, sample_aspect_ratio=Fraction(128, width)))
    assert [frame.image.shape for frame in frames] == [(96, 128, 3)] * 9
    assert all(shows(frame.image, frame.index) for frame in frames)


def test_a_thermal_video_is_not_black():
    clean = np.arange(256, dtype=np.uint16).reshape(16, 16)
    frame = av.VideoFrame.from_ndarray(7000 + 4 * clean, format="gray16le")
    [decoded], _ = read(write_clip("a.mkv", [frame], codec="ffv1", pix_fmt="gray16le"))
    assert np.array_equal(decoded.image[..., 0], clean)
