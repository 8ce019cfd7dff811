"""Lines and zones, from a detector's boxes to the counts."""

import gc
import sys
from collections import Counter as Tally
from itertools import pairwise

import numpy as np
import pytest
from benchmarks.crowds import CLASSES, observe

from edgedet import Detections, EdgedetError, Tracker
from edgedet.box_filter import BoxFilter
from edgedet.media.frames import Frame
from edgedet.pipeline.protocols import FrameResult
from edgedet.pipeline.track import Track
from edgedet.tracking.counter import Counter
from edgedet.tracking.counts import Counts
from edgedet.tracking.geometry import Line, Zone, read_options

SIZE = (1000, 1000)
GATE = Line("gate", [500, 800, 500, 200])  # Facing up, so rightwards is "in".
U_SHAPE = Zone("u", "200,200, 400,200, 400,700, 600,700, 600,200, 800,200, 800,800, 200,800")
ROOM = Zone("room", [(300, 300), (700, 300), (700, 700), (300, 700)])


def box_at(x, y):
    return Detections([[x - 20, y - 40, x + 20, y + 40]], [0.9], [0], CLASSES)


NOTHING = box_at(0, 0)[:0]


def walk(*corners, step=10):
    """Return the frames of one object that goes from corner to corner."""
    frames = []
    for start, end in pairwise(corners):
        count = round(np.hypot(*np.subtract(end, start)) / step)
        frames += [box_at(*point) for point in np.linspace(start, end, count, endpoint=False)]
    return frames


def events_of(frames, *shapes, fps=10, **options):
    tracker, counter, events = Tracker(), Counter(shapes, source="a.mp4", **options), []
    for index, found in enumerate(frames):
        events += counter.update(tracker.step(found, index / fps), index, index / fps, SIZE)
    return events + counter.finish()


def kinds(events):
    return [event.get("direction", event["event"]) for event in events]


def test_a_crossing_has_the_frame_in_which_it_happened():
    assert events_of(walk((405, 500), (605, 500)), GATE) == [
        {"event": "cross", "name": "gate", "id": 1, "class": "person", "direction": "in"}
        | {"source": "a.mp4", "frame": 10, "time": 1.0, "format": 1}
    ]


@pytest.mark.parametrize(
    ("corners", "expected"),
    [
        ([(600, 500), (400, 500)], ["out"]),
        ([(400, 500), (600, 500), (400, 500)], ["in", "out"]),
        ([(400, 150), (600, 150)], []),
        ([(400, 500), (600, 500), (600, 900), (400, 900), (400, 500), (600, 500)], ["in", "in"]),
        ([(400, 500), (495, 500), (400, 500)], []),
    ],
)
def test_paths_at_a_line(corners, expected):
    assert kinds(events_of(walk(*corners, step=5), GATE)) == expected


def test_jitter_on_a_line_counts_once():
    jitter = [box_at(500 + (-1) ** index * 6, 500) for index in range(100)]
    frames = walk((400, 500), (500, 500), step=5) + jitter + walk((500, 500), (600, 500), step=5)
    assert kinds(events_of(frames, GATE)) == ["in"]
    assert events_of(jitter, GATE) == []


@pytest.mark.parametrize("start", [100, 450])  # From 450, it crosses before it has an id.
def test_a_fast_object_that_jumps_the_line_counts(start):
    frames = [NOTHING] * 2 + [box_at(x, 500) for x in range(start, 1000, 150)]
    assert kinds(events_of(frames, GATE, fps=5)) == ["in"]


def test_a_concave_zone_gives_two_timed_visits():
    events = events_of(walk((105, 400), (905, 400)), U_SHAPE)
    assert kinds(events) == ["enter", "exit", "enter", "exit"]
    assert [event["seconds"] for event in events[1::2]] == [2.0, 2.0]


@pytest.mark.parametrize("empty_frames", [0, 50])
def test_a_visit_closes_when_the_track_is_lost_or_the_run_ends(empty_frames):
    events = events_of(walk((205, 500), (515, 500)) + [NOTHING] * empty_frames, ROOM)
    assert kinds(events) == ["enter", "exit"]
    assert (events[1]["frame"], events[1]["seconds"]) == (30, 2.0)


def test_a_fast_object_that_jumps_a_zone_visits_it():
    strip = Zone("strip", [470, 0, 530, 0, 530, 1000, 470, 1000])
    events = events_of([box_at(x, 500) for x in range(120, 1000, 150)], strip)
    assert kinds(events) == ["enter", "exit"]
    assert events[1]["seconds"] == pytest.approx(60 / 1500, abs=0.005)


def test_jitter_on_a_border_is_one_visit():
    jitter = [box_at(300 + (-1) ** index * 6, 500) for index in range(100)]
    frames = walk((400, 500), (300, 500), step=5) + jitter + walk((300, 500), (400, 500), step=5)
    assert kinds(events_of(frames, ROOM)) == ["enter", "exit"]


@pytest.mark.parametrize("anchor", ["center", "bottom"])
def test_a_box_that_the_frame_cuts_counts_at_shapes_drawn_to_the_edge(anchor):
    shapes = Line("l", [500, 999, 500, 0]), Zone("z", [600, 0, 700, 0, 700, 999, 600, 999])
    events = events_of(walk((400, 1010), (800, 1010)), *shapes, anchor=anchor)
    assert kinds(events) == ["in", "enter", "exit"]


def test_the_anchor_decides_which_point_counts():
    frames = walk((400, 180), (600, 180))  # The centre passes above the line, the feet through it.
    assert kinds(events_of(frames, GATE)) == []
    assert kinds(events_of(frames, GATE, anchor="bottom")) == ["in"]


def traffic(seed, fps, jitter=0.04):
    """Return 20 s of objects in 7 lanes, with 20% of the boxes missing, and the true counts."""
    rng, truth, movers = np.random.default_rng(seed), Tally(), []
    for y in (100, 250, 375, 500, 625, 750, 900):
        for start in (rng.uniform(0, 2), rng.uniform(9, 11)):
            way, speed = rng.choice([1, -1]), rng.uniform(120, 400)
            size = rng.uniform((30, 50), (70, 90))
            movers.append((start, 500 - 450 * way, y, way * speed, *size))
            truth["in" if way > 0 else "out"] += 200 < y < 800
            truth["enter"] += 2 * (200 < y < 700) + (700 < y < 800)
    truth["exit"] = truth["enter"]
    start, x, y, velocity, width, height = np.array(movers).T
    frames = []
    for time in np.arange(0, 20, 1 / fps):
        centres = np.stack([x + velocity * (time - start), y], axis=1)
        shown = (time >= start) & (np.abs(centres[:, 0] - 500) <= 450)
        sizes = np.stack([width, height], axis=1)
        frames.append(observe(rng, centres[shown], sizes[shown], jitter=jitter))
    return frames, truth


@pytest.mark.parametrize("fps", [30, 10, 5])
@pytest.mark.parametrize("seed", range(3))
def test_counts_are_exact_with_missing_and_jittered_boxes(seed, fps):
    frames, truth = traffic(seed, fps)
    assert Tally(kinds(events_of(frames, GATE, U_SHAPE, fps=fps))) == truth


@pytest.mark.parametrize(("off_path", "expected"), [(0, ["in"]), (120, [])])
def test_a_track_begins_at_a_lone_earlier_box_on_its_path(off_path, expected):
    later = [box_at(x, 500) for x in (720, 780, 840, 900)]
    frames = [NOTHING, box_at(420, 500 + off_path), *[NOTHING] * 4, *later]
    assert kinds(events_of(frames, GATE, fps=5)) == expected


def test_at_a_low_frame_rate_a_weak_box_that_defies_the_filter_still_crosses():
    standing = Detections([[380, 300, 520, 700]], [0.9], [0], CLASSES)
    leaving = Detections([[420, 330, 640, 660]], [0.2], [0], CLASSES)
    assert kinds(events_of([standing] * 9 + [leaving], GATE, fps=3)) == ["in"]


def test_shapes_change_while_it_runs_and_counts_are_restored():
    earlier = Counts().plus(events_of(walk((400, 500), (600, 500)), GATE))
    stage = Track("a", BoxFilter(CLASSES, default=0.5), [GATE, ROOM], counts=earlier, first_id=9)
    image, results = np.zeros((1000, 1000, 3), np.uint8), []
    for index, found in enumerate(walk((405, 500), (655, 500))):
        if index == 10:  # In the middle of a crossing.
            with pytest.raises(EdgedetError, match="outside the 1000x1000 frame"):
                stage.set_shapes([Line("far", [0, 0, 1001, 5])])
            stage.set_shapes([Line("gate", GATE.points), Line("new", [600, 800, 600, 200])])
        frame = Frame(image, index, index / 10, "a", utc=86400 + index / 10)
        results.append(stage.process(FrameResult(frame, found)))
    events = [event for result in results for event in result.events]
    assert kinds(events) == ["enter", "exit", "in", "in"]
    assert events[0]["utc"] == "1970-01-02T00:00:00.000+00:00"
    assert stage.counts.crossings == {("gate", "in", "person"): 2, ("new", "in", "person"): 1}
    assert results[5].overlay.occupancy == {"room": 1}
    assert results[5].overlay.counts.crossed("gate", "in") == {"person": 1}
    assert len(results[5].overlay.trails[9]) == 6
    assert len(results[-1].overlay.trails[9]) <= 21


def held_bytes(root):
    seen, waiting, total = set(), [root], 0
    while waiting:
        item = waiting.pop()
        if id(item) not in seen and not isinstance(item, type):
            seen.add(id(item))
            total += sys.getsizeof(item)
            waiting += gc.get_referents(item)
    return total


def test_memory_is_flat_and_counts_hold_over_a_month():
    stage = Track("a", BoxFilter(CLASSES, default=0.5), [GATE, ROOM])
    image, sizes = np.zeros((1000, 1000, 3), np.uint8), []
    passage = walk((440, 500), (560, 500), step=20)
    passage[3] = Detections(passage[3].boxes, [0.9], [1], CLASSES)
    for visitor in range(240):  # One in three hours.
        for index, found in enumerate(passage):
            stage.process(FrameResult(Frame(image, index, visitor * 10800 + index / 5, "a"), found))
        if visitor in (20, 239):
            sizes.append(held_bytes(stage))
    assert stage.counts.crossed("gate", "in") == {"person": 240}
    assert sizes[1] - sizes[0] < 500


@pytest.mark.parametrize(
    ("kind", "points", "message"),
    [
        (Line, "1,2,3", "has 3 numbers"),
        (Line, "5,5,5,5", "no length"),
        (Line, "1,2,3,4,5,6", "needs 2 points"),
        (Line, "1,2,3,nan", "must be numbers"),
        (Line, "1;2;3;4", "must be numbers"),
        (Line, None, "must be numbers"),
        (Line, [(1, 2), (3,)], "must be numbers"),
        (Line, "-1,2,3,4", "outside the frame"),
        (Line, "0.5,0,0.5,1", "not fractions"),
        (Zone, "0,0,9,9", "at least 3"),
        (Zone, "0,0,9,9,0,0", "at least 3"),
        (Zone, "0,0,5,5,9,9", "no area"),
        (Zone, "0,0,9,0,0,9,9,9", "edges that cross"),
    ],
)
def test_bad_geometry(kind, points, message):
    with pytest.raises(EdgedetError, match=message):
        kind("a", points)


def test_options_need_names_of_their_own():
    assert read_options(Line, ["a=b = 1,2,3,4"]) == {"a=b": "1,2,3,4"}
    for options in (["1,2,3,4"], ["a=1,2,3,4", "a=5,6,7,8"]):
        with pytest.raises(EdgedetError, match="name"):
            read_options(Line, options)


def test_a_zone_holds_the_points_around_which_its_border_winds():
    rng = np.random.default_rng(0)
    for _ in range(30):
        angles = (np.arange(9) + rng.random(9)) * 2 * np.pi / 9
        corners = 500 + 500j + rng.uniform(50, 400, 9) * np.exp(1j * angles)
        corners = corners[:: rng.choice([1, -1])]
        points = rng.uniform(0, 1000, (200, 2))
        rays = corners - (points @ [1, 1j])[:, None]
        winds = np.abs(np.angle(np.roll(rays, 1, axis=1) / rays).sum(axis=1)) > np.pi
        zone = Zone("z", np.stack([corners.real, corners.imag], axis=1))
        assert ((zone.depth(points, SIZE) > 0) == winds).all()
