import pytest

from edgedet import Detections, EdgedetError
from edgedet.box_filter import BoxFilter

CLASSES = ("person", "car", "traffic light")
FOUND = Detections([[0, 0, 1, 1]] * 4, [0.7, 0.6, 0.5, 0.4], [2, 1, 1, 0], CLASSES)


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({}, [2, 1, 1, 0]),
        ({"score_thr": "0.4,car=0.6"}, [2, 1, 0]),
        ({"score_thr": {"*": 0.4, "car": 0.6}}, [2, 1, 0]),
        ({"score_thr": " traffic light = .8, ", "default": 0.5}, [1, 1]),
        ({"classes": "person, traffic light", "score_thr": 0}, [2, 0]),
        ({"classes": ["car"], "score_thr": 0.6}, [1]),
    ],
)
def test_it_keeps_the_chosen_boxes(options, labels):
    assert BoxFilter(CLASSES, **options)(FOUND).labels.tolist() == labels


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": "Person"}, "Did you mean 'person'"),
        ({"classes": []}, "empty"),
        ({"score_thr": "zebra=0.5"}, "no class 'zebra'. It has person, car"),
        ({"score_thr": "0,4"}, "with a point"),
        ({"score_thr": "0.4,0.5"}, "two score thresholds"),
        ({"score_thr": "car:0.5"}, "must be 0 to 1"),
        ({"score_thr": "car=60"}, "of 'car' must be 0 to 1"),
        ({"score_thr": "nan"}, "must be 0 to 1"),
        ({"score_thr": "car=0.5", "classes": "person"}, "not among the chosen"),
    ],
)
def test_bad_choices_are_named(options, message):
    with pytest.raises(EdgedetError, match=message):
        BoxFilter(CLASSES, **options)
