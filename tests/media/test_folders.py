"""What a file is, by its content, and what becomes of each file in a folder."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import av
import numpy as np
import pytest
from media.clips import scenes, shows, write_clip
from PIL import Image

from edgedet.media.images import write_image
from edgedet.media.sources import open_source, sample_frames


@pytest.fixture(autouse=True)
def folder(in_empty_folder):
    Path("in").mkdir()


def read(source):
    with open_source(source) as opened:
        return list(opened), opened.problems


def save_pages(path, images, **settings):
    first, *others = (Image.fromarray(image[..., ::-1].copy()) for image in images)
    first.save(path, save_all=True, append_images=others, **settings)


@pytest.mark.parametrize(
    ("made_as", "name", "codec"),
    [
        ("a.asf", "a.asf", "mpeg4"),
        ("a.hevc", "a.265", "libx265"),
        ("a.h264", "a.dav", "libx264"),
        ("a.vob", "a.vob", "mpeg2video"),
        ("a.m2v", "a.m2v", "mpeg2video"),
        ("a.mjpeg", "a.mjpg", "mjpeg"),
        *(("a.mp4", name, "libx264") for name in ("a", "a.txt", "a.jpg")),
    ],
)
def test_a_video_is_read_whatever_its_suffix(made_as, name, codec):
    pixels = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    options = {"x265-params": "log-level=none"}
    write_clip(made_as, scenes(12), codec=codec, pix_fmt=pixels, options=options).rename(
        f"in/{name}"
    )
    frames, problems = read("in")
    assert [shows(frame.image, frame.index) for frame in frames] == [True] * 12 and not problems


@pytest.mark.parametrize("suffix", ["png", "webp", "gif", "tif"])
def test_every_frame_of_an_animation_and_page_of_a_tiff_is_read(suffix):
    save_pages(f"in/a.{suffix}", scenes(6), duration=100, lossless=True)
    frames, problems = read("in")
    assert [shows(frame.image, frame.index) for frame in frames] == [True] * 6 and not problems
    assert frames[5].time == pytest.approx(0.2 if suffix == "tif" else 0.5)
    assert [frame.index for frame in sample_frames("in", 2)] == [1, 4]


def test_a_photo_with_a_preview_is_one_image():
    save_pages("in/a.mpo", scenes(2))
    save_pages("in/b.tif", scenes(2), tiffinfo={254: 1})
    Image.fromarray(scenes(1)[0]).save("in/c.dat", "JPEG")
    with open_source("in") as source:
        assert [item.kind for item in source.inputs] == ["image"] * 3


def test_each_file_is_used_or_reported(caplog):
    write_image("in/a.png", scenes(1)[0])
    write_image("in/day2/a.png", scenes(1)[0])
    write_clip("in/b.ts", scenes(10))
    Path("in/b.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nb.ts\n")
    for name in ("notes.txt", "boxes.json", ".hidden.png"):
        Path("in", name).write_text("0 0.5 0.5 0.1 0.1\n" * 300)
    for name in ("weights.bin", "bad.dav", "bad.jpg"):
        Path("in", name).write_bytes(np.random.default_rng(0).bytes(4000))
    frames, problems = read("in")
    assert Counter(frame.source for frame in frames) == {"in/a.png": 1, "in/b.ts": 10}
    assert len(problems) == 2 and "bad.dav" in problems[0] and "bad.jpg" in problems[1]
    assert "(not an image or a video): boxes.json, notes.txt, weights.bin" in caplog.text
    assert all(name in caplog.text for name in ("day2", "b.m3u8", ".hidden.png"))


def test_a_second_video_track_is_reported():
    with av.open("a.mkv", "w") as container:
        streams = [container.add_stream("mpeg4", 25, width=128, height=96) for _ in range(2)]
        for image in [*scenes(5), None]:
            for stream in streams:
                frame = None if image is None else av.VideoFrame.from_ndarray(image, format="bgr24")
                container.mux(stream.encode(frame))
    frames, [problem] = read("a.mkv")
    assert len(frames) == 5 and "2 video tracks" in problem


def test_files_need_nothing_that_only_posix_has():
    write_clip("in/a.mp4", scenes(3))
    write_image("in/b.png", scenes(1)[0])
    script = """
import os, select, signal, sys
sys.modules["fcntl"] = None
del os.readv, select.poll, signal.SIGHUP
from edgedet.media.sources import open_source
with open_source("in") as source:
    assert len(list(source)) == 4
"""
    subprocess.run([sys.executable, "-c", script], check=True)
