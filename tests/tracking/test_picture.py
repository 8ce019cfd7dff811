"""What the annotated video shows of tracks, lines and zones."""

from dataclasses import replace

import numpy as np
import pytest
from support.yuv import yuv_noise

from edgedet import Detections
from edgedet.media.draw import class_color
from edgedet.media.frames import Frame
from edgedet.pipeline.annotated import draw_result
from edgedet.pipeline.picture import count_rows, draw_tracked
from edgedet.pipeline.protocols import FrameResult
from edgedet.tracking.counts import Counts
from edgedet.tracking.geometry import Line, Zone
from edgedet.tracking.overlay import Overlay

FOUND = Detections([[100, 150, 140, 200]], [0.9], [0], ["person"], [7])
OVERLAY = Overlay(
    trails={7: ((20, 175), (120, 175))},
    lines=(Line("door", [300, 230, 300, 10]),),
    zones=(Zone("till", [170, 100, 230, 100, 230, 220, 170, 220]),),
    counts=Counts({("door", "in", "a"): 1200, ("door", "in", "b"): 1}, {("till", "a"): 1}),
    occupancy={"till": 1},
)


def picture(**changes):
    frame = Frame(np.full((240, 426, 3), 90, np.uint8), 0, 0.0, "a")
    return draw_result(FrameResult(frame, FOUND, overlay=replace(OVERLAY, **changes)))


def test_trails_zones_and_counts_are_drawn():
    drawn = picture()
    assert tuple(drawn[175, 50]) == class_color(0)
    assert drawn[110, 200, 0] > picture(occupancy={})[110, 200, 0] > 90
    assert count_rows(OVERLAY) == ["door: 1,201 in, 0 out", "till: 1 inside, 1 visit"]
    assert (drawn != picture(counts=Counts()))[:50, :160].any()


def test_the_arrow_is_on_the_side_that_is_in():
    left, right = np.s_[110:130, 270:294], np.s_[110:130, 306:330]
    rightward, leftward = picture(), picture(lines=(Line("door", [300, 10, 300, 230]),))
    assert (rightward[left] == 90).all() and (rightward[right] != 90).any()
    assert (leftward[right] == 90).all() and (leftward[left] != 90).any()


@pytest.mark.parametrize("size", [(2, 2), (240, 426)])
def test_many_shapes_fit_on_yuv_planes_and_leave_the_frame_alone(size):
    image = yuv_noise(*size)
    before = image.to_bgr()
    lines = tuple(Line(f"門 {index}" * 20, [index, 0, 426, 240]) for index in range(12))
    drawn = draw_tracked(image, FOUND, replace(OVERLAY, lines=lines))
    assert (drawn.to_bgr() != before).any() and (image.to_bgr() == before).all()
