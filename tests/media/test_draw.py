import numpy as np
import pytest

from edgedet.detections import Detections
from edgedet.media.draw import class_color, draw_detections
from edgedet.media.fonts import render_text


def found(boxes, name="car"):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return Detections(boxes, np.full(len(boxes), 0.5, "f"), np.zeros(len(boxes), "i"), (name,))


def test_the_box_is_drawn_on_a_copy():
    image = np.zeros((200, 200, 3), np.uint8)
    drawn = draw_detections(image, found([50, 60, 150, 160]))
    for row, column in ((100, 50), (100, 149), (60, 140), (159, 100)):
        assert tuple(drawn[row, column]) == class_color(0)
    assert drawn[45:60, 50:90].any()
    assert not (image.any() or drawn[63:157, 53:147].any() or drawn[163:].any())
    assert not draw_detections(image, found([])).any()


@pytest.mark.parametrize("name", ["", "two\nlines", "x" * 5000, "\udcff", "a\0é", "-é:a=b"])
def test_any_name_and_box_fit_any_image(name):
    random = np.random.default_rng(0)
    for height, width in ((1, 1), (3, 500), (500, 3), (97, 61)):
        corners = np.sort(random.uniform(-50, 600, (20, 2, 2)), axis=1)
        drawn = draw_detections(np.zeros((height, width, 3), np.uint8), found(corners, name))
        assert drawn.shape == (height, width, 3) and drawn.any()


@pytest.mark.parametrize("letters", ["车人", "자동", "жя", "سر", "कम", "รถ", "éñ", "ሀለ"])
@pytest.mark.parametrize("system_fonts", [True, False])
def test_each_script_has_its_own_glyphs(letters, system_fonts, monkeypatch):
    if not system_fonts:
        monkeypatch.setenv("PATH", "")
    # A missing glyph is the same box for every letter. Results are cached by text.
    first, second = (render_text(letter * (1 + system_fonts), 16, 22) for letter in letters)
    assert first.any() and second.any() and not np.array_equal(first, second)


@pytest.mark.parametrize("yuv", [False, True])
def test_a_kept_dot_is_the_one_that_would_be_drawn_in_place(yuv, monkeypatch):
    import av

    from edgedet.media.canvas import Canvas
    from edgedet.yuv import YuvImage, as_bgr

    image = np.full((60, 80, 3), 90, np.uint8)
    if yuv:
        image = YuvImage(av.VideoFrame.from_ndarray(image, "bgr24").reformat(format="yuv420p"))

    def dots():
        canvas, random = Canvas(image), np.random.default_rng(0)
        for x, y, width in random.integers((-3, -3, 1), (83, 63, 10), (60, 3)).tolist():
            canvas.polyline([(x, y)], (250, 20 * width, 0), width=width)
        return as_bgr(canvas.image)

    kept = dots()
    monkeypatch.setattr(Canvas, "_stamp_dot", lambda *_: False)
    assert (kept == dots()).all() and (kept != as_bgr(image)).any()
