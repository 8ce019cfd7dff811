import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

from edgedet import Detections, EdgedetError

BOXES = np.arange(12, dtype=np.float32).reshape(3, 4)
FOUND = Detections(BOXES, np.float32([0.9, 0.8, 0.7]), np.int32([1, 0, 1]), ("car", "person"))


def test_comparing_names_with_one_name_picks_its_boxes():
    assert FOUND.boxes[FOUND.names == "person"].tolist() == BOXES[[0, 2]].tolist()
    assert FOUND.boxes[FOUND.names != "person"].tolist() == BOXES[[1]].tolist()
    none = FOUND.above(1)
    assert none.boxes[none.names == "person"].shape == (0, 4)


def test_names_are_also_a_list():
    assert FOUND.names == ["person", "car", "person"] and FOUND.names != ["person"]
    assert FOUND.names.count("person") == 2
    assert json.dumps(FOUND.names) == str(FOUND.names).replace("'", '"')


TRACKED = Detections(BOXES, [0.9, 0.8, 0.7], [1, 0, 1], ["car", "person"], ids=[7, 8, 2**40])


def test_array_likes_become_arrays_of_the_documented_types():
    found = Detections([[1, 2, 3, 4]], [1], np.float64([1.0]), ["a", "b"], ids=(5,))
    arrays = (found.boxes, found.scores, found.labels, found.ids)
    assert [array.dtype for array in arrays] == ["f4", "f4", "i4", "i8"]
    assert found.classes == ("a", "b") and found.names == ["b"]
    assert Detections([], [], [], ["a"]).boxes.shape == (0, 4)
    assert FOUND.ids is None
    assert pickle.loads(pickle.dumps(TRACKED)).to_json() == TRACKED.to_json()
    assert replace(FOUND, ids=[1, 2, 3]).ids.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": BOXES.T}, r"\(N, 4\).*\(4, 3\)"),
        ({"boxes": [1, 2, 3, 4]}, r"\(N, 4\)"),
        ({"boxes": [[1, 2, 3, 4], [1], [2]]}, "numbers"),
        ({"labels": [0, np.nan, 1]}, "whole numbers.*nan"),
        ({"scores": [0.5, 0.5]}, r"scores must be \(3,\)"),
        ({"scores": None}, "numbers"),
        ({"labels": ["car"] * 3}, "numbers"),
        ({"labels": [0, 0.5, 1]}, "whole numbers.*0.5"),
        ({"labels": [0, 2**32, 1]}, "whole numbers"),
        ({"labels": [0, 2, 1]}, "label 2 has no name"),
        ({"labels": [0, -1, 1]}, "label -1 has no name"),
        ({"classes": "person"}, "list of names"),
        ({"classes": {"car", "person"}}, "list of names"),
        ({"classes": [0, 1]}, "list of names"),
        ({"ids": [1]}, r"ids must be \(3,\)"),
    ],
)
def test_wrong_arrays_are_refused(change, message):
    with pytest.raises(EdgedetError, match=message):
        replace(FOUND, **change)


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (TRACKED.names == "person", [0, 2]),
        ([False, True, False], [1]),
        (slice(1, None), [1, 2]),
        (slice(None, None, -1), [2, 1, 0]),
        (np.array([2, 0, 0]), [2, 0, 0]),
        ([-1], [2]),
        ([], []),
    ],
)
def test_indexing_copies_whole_rows(index, rows):
    picked = TRACKED[index]
    assert picked.to_json() == [TRACKED.to_json()[row] for row in rows]
    assert not np.shares_memory(picked.boxes, TRACKED.boxes)


@pytest.mark.parametrize("index", [3, [3], [True], "person", True, None, [[0]], 0.5])
def test_a_wrong_index_is_an_index_error(index):
    with pytest.raises(IndexError):
        TRACKED[index]


def test_an_integer_or_a_loop_gives_single_objects():
    car = TRACKED[np.int64(1)]
    assert (car.box, car.label, car.name, car.id) == ((4, 5, 6, 7), 0, "car", 8)
    assert car.score == pytest.approx(0.8)
    assert list(TRACKED) == [TRACKED[0], car, TRACKED[-1]]
    assert [each.id for each in FOUND] == [None] * 3
    assert TRACKED.above(0.75).ids.tolist() == [7, 8]


def test_joining_keeps_rows_and_matches_classes_by_name():
    assert (TRACKED[:1] + FOUND[:0] + TRACKED[1:]).to_json() == TRACKED.to_json()
    other = Detections(BOXES[:2], [1, 1], [0, 1], ["dog", "car"])
    both = Detections.join(iter([FOUND, other]))
    assert both.classes == ("car", "person", "dog")
    assert both.names == ["person", "car", "person", "dog", "car"] and both.ids is None
    assert len(Detections.join([])) == 0
    with pytest.raises(EdgedetError, match="ids"):
        FOUND + TRACKED


def test_json_has_short_numbers_and_ids_only_if_there_are_any():
    text = '{"box": [0.0, 1.0, 2.0, 3.0], "score": 0.9, "label": 1, "name": "person"'
    assert json.dumps(FOUND[:1].to_json()) == f"[{text}}}]"
    assert json.dumps(TRACKED[:1].to_json()) == f'[{text}, "id": 7}}]'
