"""Frames that stay YUV through the letterbox, drawing and encoding."""

import shutil
from dataclasses import replace

import av
import numpy as np
import pytest
from media.clips import difference, play, scenes, tag_rotation, write_clip
from support.yuv import yuv_noise

from edgedet import resize, yuv
from edgedet.detections import NO_ID, Detections
from edgedet.media.canvas import Canvas
from edgedet.media.draw import draw_detections
from edgedet.media.frames import make_pixels
from edgedet.media.sources import open_source
from edgedet.media.writer import VideoWriter
from edgedet.runtime import letterbox as module
from edgedet.spec import Preprocess
from edgedet.yuv import YuvImage, as_bgr

COLORS = [(yuv.BT601, False), (yuv.BT709, False), (yuv.BT601, True), (yuv.BT2020, True)]
ORANGE, GREY = (30, 140, 250), (90, 90, 90)


def read(source):
    with open_source(source) as opened:
        return [frame for [frame] in opened.batches(1, make_pixels)]


def filled(color, matrix=yuv.BT709, full_range=False, layout="yuv420p"):
    image = yuv_noise(120, 160, layout, matrix, full_range)
    for plane, level in zip(image.planes, image.from_bgr(color), strict=True):
        plane[:] = level
    return image


@pytest.mark.parametrize("with_opencv", [False, True])
@pytest.mark.parametrize("resample", ["opencv", "torch", "pillow"])
def test_the_letterbox_is_that_of_the_bgr_image(monkeypatch, with_opencv, resample):
    rng = np.random.default_rng(0)
    preprocess = Preprocess(size=(30, 48), canvas=(32, 48), resample=resample)
    sizes = [(30, 48), (60, 96), (90, 144), (240, 384), *(2 * rng.integers(8, 150, (12, 2)))]
    for index, size in enumerate(sizes):
        image = yuv_noise(*size, ("yuv420p", "nv12")[index % 2], *COLORS[index // 2 % 4])
        settings = replace(preprocess, keep_ratio=index % 3 > 0)
        expected = module.letterbox(image.to_bgr(), settings)
        with monkeypatch.context() as patch:
            if not with_opencv:
                patch.setattr(module, "resize", resize.resize_by_taps)
            actual = module.letterbox(image, settings)
        rounding = 1e-3 if resample == "torch" else 0
        np.testing.assert_allclose(actual, expected, atol=rounding, rtol=0, err_msg=str(size))


def test_only_frames_that_need_no_change_stay_yuv(tmp_path):
    images = scenes(2)
    plain = write_clip(tmp_path / "plain.mp4", images)
    others = [
        write_clip(tmp_path / "turned.mp4", images),
        write_clip(tmp_path / "deep.mkv", images, codec="ffv1", pix_fmt="yuv420p10le"),
        write_clip(tmp_path / "wide.mp4", images, sample_aspect_ratio=2),
        write_clip(tmp_path / "odd.mkv", scenes(2, 95, 127), codec="ffv1"),
        write_clip(tmp_path / "422.mkv", images, codec="ffv1", pix_fmt="yuv422p"),
    ]
    tag_rotation(others[0], 180)
    for frame in read(others):
        assert frame.pixels is frame.image
    frame = read(plain)[0]
    assert isinstance(frame.pixels, YuvImage)
    assert np.array_equal(as_bgr(frame.pixels), frame.image)
    assert frame.pixels is frame.image  # Its owner may have changed it by now.


def draw_all(image):
    canvas = Canvas(image)
    canvas.polygon([(-20, 60), (100, 60), (100, 300), (-20, 300)], ORANGE, opacity=0.5)
    canvas.polygon([(500, 500), (600, 500), (600, 600)], ORANGE)
    canvas.polyline([(110, -1e12), (110, 50), (150, 110)], ORANGE, width=8)
    canvas.box((20, 34, 80, 54), ORANGE)
    canvas.label(["cat", "0.50"], 150, 5, ORANGE)
    canvas.panel(["in 1", "out 22"], 0, 0)
    return as_bgr(canvas.image).astype(int)


@pytest.mark.parametrize("layout", ["yuv420p", "nv12"])
@pytest.mark.parametrize("colors", COLORS)
def test_a_drawing_is_the_same_on_either_kind_and_leaves_the_frame_alone(layout, colors):
    image = filled(GREY, *colors, layout)
    before = image.to_bgr()
    on_yuv, on_bgr = draw_all(image), draw_all(before)
    assert np.array_equal(image.to_bgr(), before)
    assert difference(on_yuv, on_bgr) < 8  # Edges differ by a pixel, and colour is coarser.
    half = (np.array(ORANGE) + GREY) / 2
    for drawn in (on_yuv, on_bgr):
        for (x, y), color in {(50, 90): half, (130, 80): ORANGE, (60, 53): ORANGE}.items():
            assert np.abs(drawn[y, x] - color).max() <= 4
        assert np.abs(drawn[44, 64] - GREY).max() <= 4
        assert (
            drawn[:18, :40].max() > 200 and drawn[0, 0].max() < 40
        )  # The panel's text and ground.


def test_shapes_anywhere_on_images_of_any_size_raise_nothing_and_show():
    rng = np.random.default_rng(1)
    for height, width in 2 * rng.integers(1, 40, (20, 2)):
        for image in (yuv_noise(height, width), np.zeros((height + 1, width + 1, 3), np.uint8)):
            canvas, points = Canvas(image), rng.uniform(-50, 130, (4, 2))
            canvas.polyline(points, ORANGE, closed=True)
            canvas.polygon(points, ORANGE, opacity=0.3)
            canvas.box(points[:2].ravel(), ORANGE)
            canvas.label(["a long name", "0.50"], *points[2], ORANGE)
            canvas.panel(["one", "two"], *points[3])
            assert not np.array_equal(as_bgr(canvas.image), as_bgr(image))


def test_a_label_shows_the_id():
    image, found = filled(GREY), Detections([[10, 40, 60, 90]], [0.5], [0], ("a",))
    drawn = [
        as_bgr(draw_detections(image, replace(found, ids=ids)))
        for ids in (None, [7], [8], [7], [NO_ID])
    ]
    assert [np.array_equal(other, drawn[1]) for other in drawn] == [False, True, False, True, False]
    assert np.array_equal(drawn[0], drawn[-1])


@pytest.mark.parametrize("colors", COLORS)
def test_a_video_keeps_its_colours_whatever_kind_each_frame_is(tmp_path, colors):
    first = filled(ORANGE, *colors)
    images = [first, first.to_bgr(), filled(ORANGE, yuv.SMPTE240M), first.copy(), first]
    with VideoWriter(tmp_path / "out.mp4") as video:
        for image in images:
            video.write(image)
    assert first.frame.pts is None  # It may be a decoder's.
    played, times, _ = play(tmp_path / "out.mp4")
    assert times == pytest.approx(np.arange(5) / 25)
    assert all(np.abs(image.astype(int) - ORANGE).max() <= 6 for image in played)
    with av.open(tmp_path / "out.mp4") as container:
        assert next(container.decode()).colorspace == colors[0]


@pytest.mark.skipif(not shutil.which("gst-launch-1.0"), reason="needs GStreamer")
@pytest.mark.parametrize(
    ("caps", "stays"),
    [
        ("format=NV12,width=64,height=48,colorimetry=bt709", True),
        ("format=NV12,width=64,height=600", True),
        ("format=I420,width=64,height=48,colorimetry=bt601", True),
        ("format=I420,width=64,height=48,colorimetry=1:4:0:0", True),
        ("format=NV12,width=66,height=47", False),
    ],
)
def test_a_pipeline_carries_yuv_with_its_matrix_and_range(caps, stays):
    color = "pattern=solid-color foreground-color=0xfffa8c1e num-buffers=1 ! video/x-raw,format=RGB"
    pipeline = f"videotestsrc {color} ! videoconvert ! video/x-raw,{caps}"
    [frame] = read(pipeline)
    assert isinstance(frame.pixels, YuvImage) == stays
    if stays:
        assert np.abs(frame.image.astype(int) - ORANGE).max() <= 4
    else:
        [converted] = read(f"{pipeline} ! videoconvert ! video/x-raw,format=BGRx")
        assert np.array_equal(frame.image, converted.image)
