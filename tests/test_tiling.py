"""Tiles: their size and places, the merging of their boxes, and the commands that use them."""

import json

import numpy as np
import pytest
from PIL import Image
from support.toy import toy_model, toy_scene

from edgedet import Detections, Detector, EdgedetError, infer
from edgedet.boxes import pairwise_iou
from edgedet.cli.main import main
from edgedet.media.writer import VideoWriter
from edgedet.spec import Selection
from edgedet.tiling.grid import OVERLAP, tile_size, windows
from edgedet.tiling.merge import merge

TILE = (96, 128)
SMALL = [(x, y, x + 16, y + 16) for x in (20, 120, 245, 390) for y in (10, 88, 200)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return toy_model(tmp_path_factory.mktemp("tiling") / "toy.onnx", batch=3, max_per_img=10)


def seen_in(parts, boxes, score=0.9, least_side=0):
    """Return what a perfect detector finds in each window: the part of each box that is in it."""
    found = []
    for x1, y1, x2, y2 in parts:
        own = (np.array(boxes) - [x1, y1] * 2).clip(0, [x2 - x1, y2 - y1] * 2)
        own = own[(own[:, 2:] - own[:, :2]).min(axis=1) > least_side * (x2 - x1)]
        found.append(Detections(own, [score] * len(own), [0] * len(own), ["a", "b"]))
    return found


def assert_finds(boxes, expected, iou=0.8):
    assert len(boxes) == len(expected)
    assert pairwise_iou(np.float32(expected), np.float32(boxes)).max(axis=1).min() > iou


@pytest.mark.parametrize(
    ("size", "trained", "image", "expected"),
    [
        ((256, 448), (256, 448), (432, 768), (440, 768)),  # Shrunk as in training.
        ((256, 448), (256, 448), (768, 432), (440, 768)),
        ((512, 896), (256, 448), (432, 768), (878, 1536)),  # A larger input holds more.
        ((256, 448), (256, 448), (2160, 3840), (768, 1344)),
        ((256, 448), (256, 448), (100, 100), (256, 448)),  # Never enlarged.
        ((416, 416), None, None, (640, 640)),
        ((800, 1344), None, None, (800, 1344)),
    ],
)
def test_the_size_follows_the_trained_scale(size, trained, image, expected):
    assert tile_size(True, size, trained, image) == expected
    assert tile_size(301, size, trained, image) == (302, 302)
    assert tile_size(False, size, trained, image) is None


@pytest.mark.parametrize("tile", [1, -64, 64.5, "64", (64,), (64, 8), None])
def test_a_bad_size_is_refused(model, tile):
    with pytest.raises(EdgedetError, match="whole pixels from 32 up"):
        Detector(model, tile=tile)


def test_too_many_tiles_are_refused():
    with pytest.raises(EdgedetError, match="Choose a larger tile size"):
        windows(2160, 3840, (32, 32))


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_frame_and_overlap(seed):
    height, width = (np.random.default_rng(seed).integers(20, 400, 2) * 2).tolist()
    parts = windows(height, width, TILE)
    assert parts[-1].tolist() == [0, 0, width, height]
    assert (parts >= 0).all() and (parts[:, 2:] <= [width, height]).all() and not (parts % 2).any()
    tiles = parts[(parts[:, 2:] - parts[:, :2] <= TILE[::-1]).all(axis=1)]
    for axis, side, length in ((0, TILE[1], width), (1, TILE[0], height)):
        starts = np.unique(tiles[:, axis])
        assert starts[0] == 0 and tiles[:, axis + 2].max() == length
        assert (np.diff(starts) <= side * (1 - OVERLAP)).all()


@pytest.mark.parametrize("seed", range(20))
def test_objects_of_any_size_come_out_whole_and_once(seed):
    rng = np.random.default_rng(seed)
    cells = np.array([(x, y) for x in range(0, 900, 300) for y in range(0, 600, 300)])
    sides = np.exp(rng.uniform(np.log(8), np.log(280), (len(cells), 2)))
    corners = cells + rng.uniform(0, 1, sides.shape) * (295 - sides)
    boxes, parts = np.hstack([corners, corners + sides]), windows(600, 900, TILE)
    found = seen_in(parts, boxes, least_side=0.05)
    assert_finds(merge(found, parts, Selection()).boxes, boxes, iou=0.95)


def test_pieces_are_joined_where_no_window_found_the_whole_object():
    parts, long = windows(96, 500, TILE), [(30, 20, 470, 60)]
    found = [one[one.boxes[:, 2] - one.boxes[:, 0] <= 128] for one in seen_in(parts, long)]
    assert_finds(merge(found, parts, Selection()).boxes, long, iou=0.999)


def test_neighbours_and_an_object_inside_another_stay_apart():
    boxes = [(90, 10, 118, 80), (112, 12, 140, 82), (200, 5, 330, 90), (250, 30, 270, 50)]
    parts = windows(96, 400, TILE)
    assert_finds(merge(seen_in(parts, boxes), parts, Selection()).boxes, boxes, iou=0.999)


def test_a_piece_too_weak_to_shape_a_box_changes_nothing():
    parts = windows(96, 224, TILE)
    found = seen_in(parts[:1], [(60, 20, 200, 60)]) + seen_in(parts[1:], [(60, 20, 200, 60)], 0.1)
    assert merge(found, parts, Selection()).boxes.tolist() == [[60, 20, 128, 60]]


def test_every_way_of_calling_a_detector_finds_small_objects(model):
    image = toy_scene(240, 420, SMALL)
    with Detector(model, tile=TILE, score_thr=0.3) as detector:
        found = detector(image)
        assert_finds(found.boxes, SMALL)
        assert (np.diff(found.scores) <= 0).all()
        images = [image, image[:90, :100], image[:, :200], image * 0]
        for results in (detector.batch(images), detector.batch(iter(images))):
            assert results[0].to_json() == found.to_json()
            assert [len(one) for one in results[2:]] == [6, 0]
    with Detector(model, score_thr=0.3) as plain:
        assert plain(images[1]).to_json() == results[1].to_json()


def test_infer_tracks_through_tiles(model, tmp_path, capsys):
    video = VideoWriter(tmp_path / "in.mp4")
    for index, x in enumerate(range(70, 190, 8)):
        video.write(toy_scene(120, 320, [(x, 50, x + 20, 70)]), index / 10)
    video.close()
    options = ["--tile-size", "96x128", "--line", "gate=128,120,128,0", "-o", tmp_path / "out.mp4"]
    assert main(list(map(str, ["infer", model, tmp_path / "in.mp4", *options]))) == 0
    shown = " ".join(capsys.readouterr().err.split())
    assert "in tiles of 96x128" in shown and "1 track Line gate: 1 in" in shown


def test_a_large_frame_with_nothing_found_gets_a_hint(model, tmp_path):
    for name, image in {"large": toy_scene(900, 1400), "small": toy_scene(480, 640)}.items():
        Image.fromarray(image).save(tmp_path / f"{name}.png")
    Image.fromarray(toy_scene(900, 1400, [(200, 200, 400, 400)])).save(tmp_path / "found.png")
    assert "in 1 source far larger" in str(infer(model, tmp_path, progress=False))
    assert "--tile" not in str(infer(model, tmp_path, progress=False, tile=True))


def test_the_limit_on_boxes_holds_for_each_tile(model, tmp_path):
    Image.fromarray(toy_scene(240, 420, SMALL)).save(tmp_path / "a.png")
    summary = infer(model, tmp_path / "a.png", tile=TILE, progress=False)
    assert (summary.detections.total(), summary.capped) == (12, 0)


def test_eval_scores_tiles(model, tmp_path):
    for folder in ("annotations", "val"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    Image.fromarray(toy_scene(240, 420, SMALL)).save(tmp_path / "data/val/a.png")
    labels = {
        "images": [{"id": 1, "file_name": "a.png", "height": 240, "width": 420}],
        "categories": [{"id": 1, "name": "square"}],
        "annotations": [
            {"id": index, "image_id": 1, "category_id": 1, "bbox": [x, y, 16, 16]}
            for index, (x, y, _, _) in enumerate(SMALL, 1)
        ],
    }
    (tmp_path / "data/annotations/val.json").write_text(json.dumps(labels))
    command = ["eval", model, "--data", tmp_path / "data", "--results", tmp_path / "found.json"]
    assert main(list(map(str, [*command, "--tile-size", "96x128"]))) == 0
    found = [row["bbox"] for row in json.loads((tmp_path / "found.json").read_text())]
    assert_finds([(x, y, x + w, y + h) for x, y, w, h in found], SMALL)
