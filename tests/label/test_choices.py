"""Which frames, boxes and splits are chosen."""

from itertools import combinations

import numpy as np
import pytest

from edgedet import Detections, EdgedetError
from edgedet.label.classes import Judge, Labels, read_classes
from edgedet.label.journal import Pick
from edgedet.label.picker import Picker
from edgedet.label.split import GAP_IMAGES, GAP_S, split_by_time

KNOWN = ("car", "bus", "cell phone", "person", "cat")
CELLS = 48 * 48


@pytest.mark.parametrize(
    "classes",
    [
        "person,vehicle=car+cell phone",
        " person , vehicle = car + cell phone + car ,",
        ["person", "vehicle=car+cell phone"],
        {"person": "person", "vehicle": ["car", "cell phone"]},
    ],
)
def test_ways_to_write_classes(classes):
    assert read_classes(classes) == {"person": ["person"], "vehicle": ["car", "cell phone"]}


@pytest.mark.parametrize("classes", ["", "a=", "=b", "a=b+", "a,a", "a=c,b=c", {"a": []}])
def test_unusable_classes(classes):
    with pytest.raises(EdgedetError):
        read_classes(classes)


def judged(rows, score_thr=None):
    boxes, scores, names = zip(*rows, strict=True)
    found = Detections(boxes, scores, list(map(KNOWN.index, names)), KNOWN)
    judge = Judge(read_classes("car=car+bus+cell phone,person"), KNOWN, score_thr, 0.5)
    return judge(found, 100, 200)


def test_an_object_with_several_names_gets_one_label():
    labels = judged(
        [
            ([10, 10, 50, 50], 0.9, "bus"),
            ([11, 12, 50, 52], 0.8, "cell phone"),
            ([10, 10, 50, 50], 0.7, "person"),  # The same box, in another of the classes.
            ([15, 15, 25, 25], 0.4, "car"),  # A part of it.
            ([20, 0, 40, 40], 0.6, "person"),  # Its rider.
            ([60, 10, 90, 50], 0.9, "cat"),
        ]
    )
    assert list(labels.sure.names) == ["car", "person"]
    assert labels.sure.boxes.tolist() == [[10, 10, 50, 50], [20, 0, 40, 40]]
    assert not len(labels.doubtful)


def test_scores_make_labels_ignore_regions_or_nothing():
    rows = [
        ([0, 0, 20, 20], 0.7, "car"),
        ([30, 0, 50, 20], 0.39, "car"),
        ([190, 90, 220, 120], 0.7, "person"),
        ([60, 0, 80, 20], 0.26, "person"),
        ([210, 0, 230, 20], 0.9, "person"),
    ]
    labels = judged(rows, "car=0.8")
    assert labels.sure.boxes.tolist() == [[190, 90, 200, 100]]
    assert labels.doubtful.boxes[:, 0].tolist() == [0, 60]


def picked(looks, picker, start=0, kept=None):
    kept = dict(kept or {})
    for number, look in list(enumerate(looks))[start:]:
        if choice := picker.offer(number, look):
            kept[number] = choice.regular
            for old in choice.replaces:
                del kept[old]
    return kept


def test_short_events_win_over_a_long_one():
    rng = np.random.default_rng(0)
    looks = np.full((400, CELLS), 100, np.uint8)
    looks[:, :4] = rng.integers(60, 140, (400, 4))  # A tree that never stops moving.
    events = [33, 171, 172, 290, 399]
    for number in events:
        looks[number, 5 * number : 5 * number + 30] = 250
    kept = picked(looks, Picker(20, timed=True))
    assert set(events) <= set(kept)
    assert len(kept) <= 20


def test_a_still_scene_gives_few_frames_at_regular_times():
    rng = np.random.default_rng(0)
    exposure = np.arange(300)[:, None] // 5
    looks = (rng.integers(100, 104, (300, CELLS)) + exposure).astype(np.uint8)
    assert sorted(picked(looks, Picker(50, timed=True))) == [0, 80, 160, 240]
    assert sorted(picked(looks, Picker(50, timed=False))) == [0]


@pytest.mark.parametrize("seed", range(5))
def test_a_restored_picker_goes_on_as_the_first(seed):
    rng = np.random.default_rng(seed)
    looks = np.repeat(rng.integers(0, 4, (120, 6)) * 60, CELLS // 6, axis=1).astype(np.uint8)
    stop = int(rng.integers(20, 100))
    kept = picked(looks[:stop], Picker(20, timed=True))
    restored = Picker(20, timed=True)
    for number, regular in kept.items():
        restored.keep(number, looks[number], regular=regular)
    assert picked(looks, restored, stop, kept) == picked(looks, Picker(20, timed=True))


def split(rows):
    """Split (source, time, whether it has an object) rows."""
    nothing, one = Detections([], [], [], ["a"]), Detections([[0, 0, 5, 5]], [1], [0], ["a"])
    picks = [
        Pick(number=n, source=source, frame=n, time=time, live=False, height=9, width=9)
        for n, (source, time, _) in enumerate(rows)
    ]
    answers = {
        n: Labels(sure=one if full else nothing, doubtful=nothing)
        for n, (*_, full) in enumerate(rows)
    }
    return split_by_time(picks, answers)


@pytest.mark.parametrize("seed", range(10))
def test_each_long_video_gives_its_end_to_validation_after_a_gap(seed):
    rng = np.random.default_rng(seed)
    rows = [
        (source, time, rng.random() < 0.5 and time < 70)  # Both end with nobody in view.
        for source in "ab"
        for time in np.cumsum(rng.uniform(0.5, 1.5, 100))
    ]
    splits = split(rows)
    for source in "ab":
        train, val = ([p.time for p in s if p.source == source] for s in (splits.train, splits.val))
        assert min(val) - max(train) >= GAP_S
    for side in (splits.train, splits.val):
        assert 0.15 < np.mean([not rows[pick.number][2] for pick in side]) <= 0.25
    assert len(splits.train) + len(splits.val) + splits.in_gap + splits.spare_empty == len(rows)


def test_short_videos_stay_whole():
    splits = split([(source, time, True) for source in "abcde" for time in range(4)])
    assert [pick.source for pick in splits.val] == ["e"] * 4
    assert len(splits.train) == 16


def test_image_files_are_cut_in_their_order():
    splits = split([(f"{n}.jpg", None, True) for n in range(20)])
    assert splits.val[0].number - splits.train[-1].number == GAP_IMAGES + 1
    assert 3 <= len(splits.val) <= 5
    assert all(a.number < b.number for a, b in combinations(splits.train + splits.val, 2))
