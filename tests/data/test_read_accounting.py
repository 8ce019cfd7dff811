"""Every image and annotation in a dataset's folder is used, or reported with its reason."""

import json
import shutil

import numpy as np
import pytest
from support.datasets import (
    NAMES,
    coco_data,
    contents,
    expected,
    voc_text,
    write,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
)

pytest.importorskip("yaml")

from edgedet.data.classes import find_classes
from edgedet.data.read import is_dataset, load_dataset, load_split
from edgedet.data.summary import split_notes
from edgedet.errors import EdgedetError

TRAIN, VAL, MORE = range(8), range(8, 12), range(12, 16)
YAML_NAMES = "names: [cat, dog, traffic light]\n"
LIST_NAMES = "cat\ndog\ntraffic light\n"
YAML = "train: images/train\nval: images/val\n" + YAML_NAMES
WRITERS = {
    "COCO": lambda folder, indices: write_coco(folder / "result.json", folder, indices),
    "VOC": lambda folder, indices: write_voc(folder, folder, indices),
    "YOLO": lambda folder, indices: (
        write_yolo(folder / "labels", folder / "images", indices),
        write(folder / "classes.txt", LIST_NAMES),
    ),
}


def yolo(root, settings=YAML):
    write_yolo(root / "labels/train", root / "images/train", TRAIN)
    write_yolo(root / "labels/val", root / "images/val", VAL)
    return write(root / "data.yaml", settings)


def check(path, train=TRAIN, val=VAL):
    """Compare the boxes, and return all that the user is told."""
    dataset = load_dataset(path)
    assert (contents(dataset.train), contents(dataset.val)) == (expected(train), expected(val))
    assert contents(load_split(path)) == expected(val)
    return "\n".join(split_notes(dataset.train) + split_notes(dataset.val))


def check_unsplit(path, indices):
    split = load_split(path, "all")
    assert (len(split), contents(split)) == (len(indices), expected(indices))
    assert len(set(split.image_ids)) == len(split)
    return "\n".join(split_notes(split))


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    "folders",
    [
        ("bus", "train", "truck"),
        ("highway", "train_station", "yard"),
        ("highway", "train_station", "test_track"),
        ("expired", "fake", "valid"),
        ("a/b/c/d/e/f/g", "b", "c/testing_ground"),
    ],
)
def test_folders_of_classes_or_places_are_no_splits(tmp_path, kind, folders):
    for folder, indices in zip(folders, (TRAIN, VAL, MORE), strict=True):
        WRITERS[kind](tmp_path / folder, indices)
    check_unsplit(tmp_path, range(16))
    assert "held out" in load_dataset(tmp_path).notes[-1]


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    "folders",
    [
        ("train", "val", "batch2"),
        ("train/bus", "val/train", "train/test"),
        ("signs_train", "signs_val", "yard"),
        ("training/train", "training/valid", "extra"),
        ("day/train", "day/val", "night/train"),
        ("batch1", "val", "batch2"),
    ],
)
def test_further_folders_join_training(tmp_path, kind, folders):
    for folder, indices in zip(folders, (TRAIN, VAL, MORE), strict=True):
        WRITERS[kind](tmp_path / folder, indices)
    check(tmp_path, [*TRAIN, *MORE])


@pytest.mark.parametrize("kind", WRITERS)
def test_originals_beside_the_splits_that_were_copied_from_them(tmp_path, kind):
    WRITERS[kind](tmp_path / "all", range(17))
    for name, indices in (("train", TRAIN), ("val", VAL), ("test", MORE)):
        WRITERS[kind](tmp_path / name, indices)
        for file in (tmp_path / name).rglob("*.jpg"):
            shutil.copy(tmp_path / "all" / file.relative_to(tmp_path / name), file)
    told = check(tmp_path, [*TRAIN, 16])
    assert "test split has too: 12" in told and "same images: 4" in told
    assert load_dataset(tmp_path).test_images == 4


def test_a_coco_file_beside_the_splits_that_were_made_from_it(tmp_path):
    for name, indices in (("all", range(16)), ("train", TRAIN), ("val", VAL), ("test", MORE)):
        write_coco(tmp_path / f"annotations/{name}.json", tmp_path / "images", indices)
    check(tmp_path)


def test_coco_files_that_reuse_file_names_keep_their_own_images(tmp_path):
    for name in ("a", "b"):
        write_coco(tmp_path / f"flat/{name}.json", tmp_path / "flat" / name, TRAIN)
        write_coco(tmp_path / f"deep/{name}/ann/x.json", tmp_path / f"deep/{name}/images", TRAIN)
    (tmp_path / "deep/a/images/im0.jpg").unlink()
    assert len(set(load_split(tmp_path / "flat", "all").paths)) == 16
    assert len(set(load_split(tmp_path / "deep", "all").paths)) == 15
    for name in ("train", "val"):
        write_images(tmp_path / "both/images" / name, TRAIN)
    with pytest.raises(EdgedetError, match=r"Both .*train and .*val have the images"):
        load_split(write(tmp_path / "both/truth.json", json.dumps(coco_data(TRAIN))), "all")


@pytest.mark.parametrize("settings", [YAML, YAML_NAMES])
def test_other_exports_are_reported_and_not_used(tmp_path, settings):
    yolo(tmp_path, settings)
    write_coco(tmp_path / "old/result.json", tmp_path / "old/images", MORE)
    write(tmp_path / "truth.json", json.dumps(coco_data(VAL)))
    write(tmp_path / "scores.json", '{"images": ["a.jpg"]}')
    write(tmp_path / "clip.mp4", "a video")
    told = check(tmp_path)
    for name in ("old/result.json", "truth.json", "clip.mp4"):
        assert str(tmp_path / name) in told
    assert f"4 in {tmp_path}/old/images" in told


def test_stated_splits_win_over_folders(tmp_path):
    yolo(tmp_path, "train: images/val\nval: images/train\n" + YAML_NAMES)
    write_yolo(tmp_path / "labels/new", tmp_path / "images/new", MORE)
    told = check(tmp_path, VAL, TRAIN)
    assert f"4 in {tmp_path}/images/new" in told and f"4 in {tmp_path}/labels/new" in told


@pytest.mark.parametrize("entry", ["images/night", "night/images/val", "../valid/images"])
def test_a_stated_split_that_is_missing_is_an_error(tmp_path, entry):
    yolo(tmp_path, YAML.replace("images/val", entry))
    for load in (load_dataset, load_split):
        with pytest.raises(EdgedetError, match=f"val: '{entry}', which is missing"):
            load(tmp_path)


def test_a_stated_split_needs_labels_but_test_does_not_stop_training(tmp_path):
    yolo(tmp_path, YAML + "test: images/gone")
    assert "'images/gone', which is missing" in check(tmp_path)
    shutil.rmtree(tmp_path / "labels/val")
    with pytest.raises(EdgedetError, match=r"No image in .*val has a label file"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "paths",
    [
        "train: Images/TRAIN\nval: .\\images\\Val",
        "train: datasets/pets/images/train\nval: datasets/pets/images/val",
        f"train: {[f'images/train/im{i}.jpg' for i in TRAIN]}\nval: images/val",
        "train: images\nval: images/val",
    ],
)
def test_stated_paths_as_people_write_them(tmp_path, paths):
    yolo(tmp_path, f"{paths}\n{YAML_NAMES}")
    check(tmp_path)


def test_a_stated_folder_of_backgrounds(tmp_path):
    yolo(tmp_path, YAML.replace("images/train", "[images/train, empty]"))
    write_images(tmp_path / "empty", [15])
    assert "no label file" in check(tmp_path, [*TRAIN, 15])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.yaml", "path: {0}\n" + YAML),
        ("data.yaml", "train: {0}/images/train\nval: {0}/images/val\n" + YAML_NAMES),
        ("train.txt", "{0}/images/train/im0.jpg"),
    ],
)
def test_a_copy_does_not_lead_to_its_original(tmp_path, name, text):
    yolo(tmp_path / "old")
    yolo(tmp_path / "new", YAML_NAMES)
    write(tmp_path / "new" / name, text.format(tmp_path / "old"))
    with pytest.raises(EdgedetError, match=r"old/images/train, but .*new/images/train"):
        load_dataset(tmp_path / "new")
    shutil.rmtree(tmp_path / "old")
    assert load_dataset(tmp_path / "new").train[0].path.is_relative_to(tmp_path / "new")


def test_exports_are_joined_by_class_name(tmp_path):
    yolo(tmp_path / "a")
    write_images(tmp_path / "b/images", [12])
    write(tmp_path / "b/labels/im12.txt", "0 0.5 0.5 0.2 0.5\n1 0.5 0.5 0.4 0.5")
    with pytest.raises(EdgedetError, match="b/labels have no class names"):
        write(tmp_path / "a/data.yaml", YAML_NAMES)
        load_dataset(tmp_path)
    write(tmp_path / "b/classes.txt", "Dog\nemu\n")
    for settings in (YAML_NAMES, YAML):
        write(tmp_path / "a/data.yaml", settings)
        dataset = load_dataset(tmp_path)
        assert (dataset.classes, dataset.train[-1].labels.tolist()) == ((*NAMES, "emu"), [1, 3])
    write(tmp_path / "b/classes.txt", "dog\ncat\n")
    write(tmp_path / "data.yaml", "train: [a/images, b/images]\n" + YAML_NAMES)
    with pytest.raises(EdgedetError, match="number the classes differently"):
        load_dataset(tmp_path)


def test_two_exports_keep_their_own_splits(tmp_path):
    yolo(tmp_path / "a")
    write_yolo(tmp_path / "b/x/labels", tmp_path / "b/x/images", [12, 13])
    write_yolo(tmp_path / "b/y/labels", tmp_path / "b/y/images", [14, 15])
    write(tmp_path / "b/data.yaml", "train: ../x/images\nval: ../y/images\n" + YAML_NAMES)
    assert not check(tmp_path, [*TRAIN, 12, 13], [*VAL, 14, 15])


@pytest.mark.parametrize("writer", [write_yolo, write_voc])
@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("train_labels", "train_images"),
        ("annotations", "images"),
        ("LABELS", "Imgs"),
        ("labels", "photos"),
        ("labels/day", "day"),
        ("trainLabels/a", "trainImages/a"),
        ("Annotations", "."),
    ],
)
def test_labels_are_found_beside_their_images(tmp_path, writer, labels, images):
    writer(tmp_path / labels, tmp_path / images, TRAIN)
    write(tmp_path / "classes.txt", LIST_NAMES)
    assert not check_unsplit(tmp_path, TRAIN)


def test_lists_from_windows_and_a_wrapping_folder(tmp_path):
    root = tmp_path / "export"
    write_yolo(root / "obj_train_data", root / "obj_train_data", range(16))
    write(root / "obj.names", LIST_NAMES)
    for name, indices in (("Train", TRAIN), ("Valid", VAL)):
        lines = "".join(f"data\\OBJ_train_data\\IM{i}.JPG\r\n" for i in indices)
        write(root / f"{name}.txt", "\ufeff" + lines)
    assert f"4 in {root}/obj_train_data" in check(tmp_path)


@pytest.mark.parametrize("writer", [write_yolo, write_voc])
def test_images_that_no_list_names_are_training_data_if_there_is_no_list_of_that(tmp_path, writer):
    writer(tmp_path / "labels", tmp_path / "images", range(16))
    write(tmp_path / "classes.txt", LIST_NAMES)
    for name, indices in (("val", VAL), ("test", MORE)):
        write(tmp_path / f"{name}.txt", "".join(f"images/im{i}.jpg\n" for i in indices))
    check(tmp_path)


def test_voc_lists_of_nested_folders(tmp_path):
    for camera, split in (("cam1", "train"), ("cam2", "val")):
        write_voc(tmp_path / "Annotations" / camera, tmp_path / "JPEGImages" / camera, TRAIN)
        write(tmp_path / f"ImageSets/Main/{split}.txt", "\n".join(f"{camera}/im{i}" for i in TRAIN))
    assert not check(tmp_path, TRAIN, TRAIN)
    (tmp_path / "Annotations/cam2/im0.xml").unlink()
    assert {sample.path.parent.name for sample in load_dataset(tmp_path).val} == {"cam2"}
    write(tmp_path / "ImageSets/Main/val.txt", "im1")
    with pytest.raises(EdgedetError, match=r"could be .*cam1.* or .*cam2"):
        load_dataset(tmp_path)


def test_harmless_voc_entries_are_reported(tmp_path):
    write_voc(tmp_path, tmp_path, TRAIN)
    write(tmp_path / "gone.xml", voc_text(1).replace("im1.jpg", "im0.jpg"))
    write(tmp_path / "im1.xml", voc_text(1).replace("<width>100", "<width>99"))
    write(tmp_path / "im2.xml", voc_text(2).replace("</size>", "</size><object/>"))
    write(tmp_path / "project.xml", "<project/>")
    told = check_unsplit(tmp_path, TRAIN)
    assert all(name in told for name in ("gone.xml", "im1.jpg", "im2.xml", "project.xml"))


def test_other_tools_files_do_not_stop_a_dataset(tmp_path):
    write_coco(tmp_path / "a.json", tmp_path / "images", TRAIN)
    write(tmp_path / "meta.json", '{"images": ["im0.jpg"]}')
    write(tmp_path / "data.yaml", "root: x")
    write(tmp_path / "images/im0.txt", "a cat on a mat")
    check_unsplit(tmp_path, TRAIN)


def test_two_voc_folders_for_the_same_images_are_refused(tmp_path):
    for name in ("Annotations", "A_old"):
        write_voc(tmp_path / name, tmp_path / "JPEGImages", TRAIN)
    with pytest.raises(EdgedetError, match=r"A_old and .*Annotations label the same images"):
        load_dataset(tmp_path)


def test_coco_entries_with_no_box_and_only_crowds(tmp_path):
    data = coco_data(TRAIN)
    data["annotations"].append({"id": 99, "image_id": 100, "category_id": 3, "bbox": []})
    write_images(tmp_path, TRAIN)
    assert "no box: 1" in check_unsplit(write(tmp_path / "a.json", json.dumps(data)), TRAIN)
    data["annotations"] = [entry | {"iscrowd": 1} for entry in data["annotations"]]
    with pytest.raises(EdgedetError, match="every box is marked iscrowd"):
        load_dataset(write(tmp_path / "a.json", json.dumps(data)))


@pytest.mark.parametrize(
    "rest", [" .3 .4 2", " .3 .4 2" * 2, " 0 0 0" * 2, " .3 .4 1.000" * 4, " .3 .4 2 0 0 0" * 9]
)
def test_keypoints_need_not_be_declared(tmp_path, rest):
    write_images(tmp_path, [0])
    write(tmp_path / "im0.txt", f"0 0.3 0.5 0.4 0.5{rest}\n0 .1 .25 .5 .5 .5 .75 1 .5 .2 1")
    assert load_split(tmp_path, "all").boxes.tolist() == [[10, 10, 50, 30], [10, 10, 100, 40]]


def test_copies_of_validation_images_are_not_trained_on(tmp_path):
    yolo(tmp_path)
    shutil.copy(tmp_path / "images/val/im8.jpg", tmp_path / "images/train/im0.jpg")
    assert "images/train/im0.jpg" in check(tmp_path, TRAIN[1:])


def test_a_validation_split_that_is_a_copy_of_training_is_not_scored(tmp_path):
    WRITERS["VOC"](tmp_path / "train", TRAIN)
    shutil.copytree(tmp_path / "train", tmp_path / "val")
    dataset = load_dataset(tmp_path)
    assert contents(load_split(tmp_path)) == contents(dataset.val)
    assert not contents(dataset.val).keys() & contents(dataset.train).keys()


def test_linked_folders_are_counted_once(tmp_path):
    yolo(tmp_path)
    (tmp_path / "images/train").rename(tmp_path / "store")
    (tmp_path / "images/train").symlink_to(tmp_path / "store")
    (tmp_path / "images/loop").symlink_to(tmp_path)
    assert not check(tmp_path)


def test_settings_in_another_encoding(tmp_path):
    yolo(tmp_path).write_bytes("# 形状\n".encode("gbk") + YAML.encode())
    with pytest.raises(EdgedetError, match="Save it as UTF-8"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("annotations.xml", "<annotations><version>1.1</version>", "CVAT's own XML.*\n.*COCO 1.0"),
        ("im0.json", '{"version": "5", "shapes": []}', "LabelMe's JSON.*\n.*COCO"),
        ("train.json", '[{"annotations": [{"completed_by": 1}]}]', "Label Studio.*\n.*COCO"),
        ("boxes.csv", "filename,class,xmin", "a table of boxes.*\n.*COCO"),
        ("set.zip", "PK", "an archive.*\nUnpack"),
    ],
)
def test_other_formats_are_named(tmp_path, name, text, message):
    write_images(tmp_path, [0])
    for path in (write(tmp_path / name, text), tmp_path):
        assert not is_dataset(path)
        with pytest.raises(EdgedetError, match=f"{name} is {message}"):
            load_dataset(path)


def test_an_image_never_changes_sides(tmp_path):
    write_voc(tmp_path / "day1", tmp_path / "day1", range(100))
    before = contents(load_split(tmp_path)).keys()
    assert 10 < len(before) < 30
    write_voc(tmp_path / "day2", tmp_path / "day2", range(100, 130))
    (tmp_path / "day1").rename(tmp_path / "monday")
    for index in range(10):
        (tmp_path / f"monday/im{index}.jpg").unlink()
    assert contents(load_split(tmp_path)).keys() - set(range(100, 130)) == before - set(range(10))


def test_the_first_rule_holds_out_what_stored_models_were_validated_on(tmp_path):
    write_voc(tmp_path, tmp_path, range(20))
    assert sorted(contents(load_split(tmp_path, holdout=1))) == [2, 9, 18, 19]
    assert np.array_equal(
        load_dataset(tmp_path, holdout=1).val.paths, load_split(tmp_path, holdout=1).paths
    )


def test_unsplit_data_has_no_test_split(tmp_path):
    write_voc(tmp_path, tmp_path, TRAIN)
    with pytest.raises(EdgedetError, match="has no test split"):
        load_split(tmp_path, "test")


def test_class_names_match_loosely_unless_that_joins_two():
    assert find_classes(["Cat", "hot_dog", "emu"], ["hot dog", "cat"]) == {"Cat": 1, "hot_dog": 0}
    assert find_classes(["K", "k"], ["k"]) == {"k": 0}
    assert find_classes(["Ab"], ["AB", "ab"]) == {}


def random_lines(kind, rng):
    """Return a label line of that kind, and its box in pixels of a 100x40 image."""
    centre, size = rng.uniform(0.2, 0.8, 2), rng.uniform(0.05, 0.4, 2)
    if kind == "keypoints":
        points = centre + size * rng.uniform(-0.5, 0.5, (4, 2))
        values, corners = [centre, size, *points], [centre - size / 2, centre + size / 2]
    else:
        count = {"rotated": 4, "hexagons": 6}.get(kind) or rng.integers(3, 12)
        angles = rng.uniform(0, 7) + np.linspace(0, 2 * np.pi, count, endpoint=False)
        values = centre + size / 2 * np.column_stack([np.cos(angles), np.sin(angles)])
        corners = [values.min(0), values.max(0)]
    return "0 " + " ".join(map(str, np.ravel(values))), np.ravel(corners) * [100, 40, 100, 40]


@pytest.mark.parametrize("kind", ["keypoints", "polygons", "hexagons", "rotated"])
def test_keypoints_with_no_visibility_are_told_from_polygons(tmp_path, kind):
    write_images(tmp_path, [0])
    for seed in range(20):
        rng = np.random.default_rng(seed)
        lines, boxes = zip(*(random_lines(kind, rng) for _ in range(30)), strict=True)
        write(tmp_path / "im0.txt", "\n".join(lines))
        np.testing.assert_allclose(load_split(tmp_path, "all").boxes, boxes, atol=1e-3)


def test_a_line_that_reads_both_ways_needs_its_task(tmp_path):
    write_images(tmp_path, [0])
    write(tmp_path / "im0.txt", "0 .5 .5 .4 .5 .6 .7")
    with pytest.raises(EdgedetError, match=r"im0\.txt, line 1 could be a polygon"):
        load_split(tmp_path, "all")
    for task, box in (("pose", [30, 10, 70, 30]), ("segment", [40, 20, 60, 28])):
        write(tmp_path / "data.yaml", f"names: [cat]\ntask: {task}")
        np.testing.assert_allclose(load_split(tmp_path, "all").boxes, [box], atol=1e-3)


@pytest.mark.parametrize("home", ["data", "cfg"])
@pytest.mark.parametrize("start", ["data/", "C:\\darknet\\data\\", "build/x64/data/"])
def test_darknet_data_file_states_the_lists(tmp_path, home, start):
    write_yolo(tmp_path / "data/obj", tmp_path / "data/obj", range(16))
    write(tmp_path / "data/pets.names", LIST_NAMES)
    for name, indices in (("day", TRAIN), ("test", VAL)):
        write(tmp_path / f"data/{name}.txt", "".join(f"data/obj/im{i}.jpg\n" for i in indices))
    text = (
        f"\ufeffclasses= 3\r\ntrain  = {start}day.txt\r\n#valid = old.txt\r\n"
        f"valid={start}test.txt # night\r\nnames = {start}pets.names\r\nbackup = backup/"
    )
    file = write(tmp_path / home / "obj.data", text)
    assert "Not used" in check(tmp_path)
    check(file)
    for old, new, message in (("day", "gone", "gone.txt.*missing"), ("= 3", "= 2", "3 names")):
        write(file, text.replace(old, new))
        with pytest.raises(EdgedetError, match=message):
            load_dataset(tmp_path)


@pytest.mark.parametrize("kind", WRITERS)
def test_the_first_rule_refuses_images_that_its_reader_passed_over(tmp_path, kind):
    WRITERS[kind](tmp_path / "train_station", TRAIN)
    WRITERS[kind](tmp_path / "highway", VAL)
    with pytest.raises(EdgedetError, match=r"read .*train_station.* but not .*highway"):
        load_split(tmp_path, holdout=1)
    assert "these same 8" in load_split(tmp_path / "train_station", holdout=1).notes[-1]
    assert "format 1" not in load_split(tmp_path).notes[-1]
