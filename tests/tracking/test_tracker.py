import json
import os
from pathlib import Path

import numpy as np
import pytest
from benchmarks.crowds import CLASSES, crowd
from benchmarks.mot import hota, read_sequence

from edgedet import Detections, EdgedetError, Tracker


def one(x, score=0.9, label=0):
    return Detections([[x, 100, x + 40, 180]], [score], [label], CLASSES)


NOTHING = one(0)[:0]


def ids_of(frames, times=None, **options):
    tracker = Tracker(**options)
    times = times or [index / 10 for index in range(len(frames))]
    return [tracker.update(*pair).ids.tolist() for pair in zip(frames, times, strict=True)]


def test_a_track_is_confirmed_by_its_second_box():
    assert ids_of([NOTHING, one(0), one(2), one(4)]) == [[], [], [1], [1]]


def test_weak_boxes_continue_a_track_and_start_none():
    assert ids_of([one(0), one(2), one(4, 0.15), one(6, 0.15)]) == [[1]] * 4
    assert ids_of([one(0, 0.4)] * 3) == [[]] * 3
    assert ids_of([one(0, 0.4)] * 3, score_thr="0.6,person=0.3") == [[1]] * 3


def test_a_model_with_low_scores_is_tracked_as_well():
    frames = [one(5 * index, 0.12 if index < 3 else 0.07) for index in range(10)]
    assert ids_of(frames, score_thr=0.1) == [[1]] * 10


def test_it_predicts_by_time_and_not_by_frames():
    times = [0, 0.1, 0.2, 0.3, 0.4, 1.4, 1.45, 2.2]
    assert ids_of([one(200 * time) for time in times], times) == [[1]] * 8


def test_a_long_pause_ends_tracks_but_a_slow_source_does_not():
    assert ids_of([one(0)] * 5, [0, 0.1, 0.2, 60, 60.1]) == [[1], [1], [1], [], [2]]
    assert ids_of([one(0)] * 4, [0, 5, 10, 15]) == [[1]] * 4


def test_a_flickering_class_keeps_its_id_and_takes_the_majority():
    tracker, labels = Tracker(), [1, 0, 0, 1, 0, 0, 1, 0]
    tracked = [tracker.update(one(i, label=label), i / 10) for i, label in enumerate(labels)]
    assert [found[0].id for found in tracked] == [1] * 8
    assert [found[0].name for found in tracked[2:]] == ["person"] * 6


def test_two_classes_on_one_object_are_one_track():
    assert ids_of([one(0) + one(1, 0.8, label=1)] * 4) == [[1]] * 4


def test_a_weak_box_on_a_part_of_an_object_starts_no_track():
    legs = Detections([[0, 145, 40, 185]], [0.55], [0], CLASSES)
    assert ids_of([one(0) + legs] * 4) == [[1]] * 4


def test_a_weak_box_that_stays_behind_does_not_split_a_track():
    assert ids_of([one(0)] * 5 + [one(0, 0.4) + one(18)] * 2 + [one(18)] * 2) == [[1]] * 9


def test_objects_that_pass_each_other_keep_their_ids():
    frames = [one(10 * index) + one(305 - 10 * index) for index in range(30)]
    assert ids_of(frames) == [[1, 2]] * 30


def test_a_hidden_object_is_found_again_after_the_camera_has_turned():
    def view(turn, objects):
        return Detections.join(one(300 * index + turn) for index in range(objects))

    frames = [view(0, 5)] * 8 + [view(turn, 4) for turn in (10, 20, 30, 40, 50, 60, 70)]
    assert ids_of([*frames, view(70, 5)])[-1] == [1, 2, 3, 4, 5]


def test_a_crowd_of_500_gets_about_500_ids():
    tracker = Tracker()
    for index, found in enumerate(crowd(500, 20)):
        ids = tracker.update(found, index / 30).ids
        assert len(set(ids.tolist())) == len(ids)
    assert 480 <= tracker.next_id - 1 <= 505


def test_unusable_boxes_are_passed_over():
    boxes = [[0, 0, 0, 9], [9, 9, 0, 0], [np.nan, 0, 9, 9], [0, 0, np.inf, 9]]
    assert ids_of([Detections(boxes, [0.9] * 4, [0] * 4, CLASSES) + one(50)] * 3) == [[1]] * 3


def test_classes_are_matched_by_name():
    tracker = Tracker()
    tracker.update(one(0), 0)
    tracker.update(Detections([], [], [], ()), 0.1)
    found = tracker.update(Detections(one(0).boxes, [0.9], [1], ["bus", "person"]), 0.2)
    assert (found[0].id, found[0].name) == (1, "person")


@pytest.mark.parametrize("time", [0.5, float("nan"), None])
def test_bad_times_are_refused(time):
    tracker = Tracker()
    tracker.update(one(0), 1)
    with pytest.raises(EdgedetError, match="time"):
        tracker.update(one(0), time)


def test_a_box_with_no_id_has_none_in_json():
    found = Detections([[0, 0, 1, 1]] * 2, [1, 1], [0, 0], CLASSES, [-1, 4])
    assert [box.get("id") for box in json.loads(json.dumps(found.to_json()))] == [None, 4]
    assert [box.id for box in found] == [None, 4]


@pytest.mark.parametrize(("fps", "target"), [(None, 55), (5, 54)])
def test_hota_on_mot17(fps, target):
    folders = sorted(Path(os.environ.get("EDGEDET_TEST_DATA", "-"), "data/mot17").glob("MOT17-*"))
    if not folders:
        pytest.skip("EDGEDET_TEST_DATA has no MOT17")
    pytest.importorskip("trackeval")
    assert hota([read_sequence(folder, fps) for folder in folders])[-1] >= target
