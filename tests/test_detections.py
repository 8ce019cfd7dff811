import json

import numpy as np

from edgedet.detections import Detections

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
