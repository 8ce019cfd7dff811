"""Each tool's export of the same images gives the same boxes."""

import json
import shutil

import pytest
from support.datasets import (
    NAMES,
    coco_data,
    contents,
    expected,
    write,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
)

pytest.importorskip("yaml")

from edgedet.data.read import is_dataset, load_dataset, load_split
from edgedet.errors import EdgedetError

TRAIN, VAL, TEST = range(8), range(8, 12), range(12, 15)
YAML_NAMES = "names: [cat, dog, traffic light]\n"
LIST_NAMES = "cat\ndog\ntraffic light\n"


def build(root, writer, labels, images, val="val", **options):
    for name, indices in (("train", TRAIN), (val, VAL), ("test", TEST)):
        more = {key: value.format(name) for key, value in options.items()}
        writer(root / labels.format(name), root / images.format(name), indices, **more)


def check(path, kind):
    assert is_dataset(path)
    dataset = load_dataset(path)
    assert (dataset.format, dataset.classes) == (kind, NAMES)
    assert (contents(dataset.train), contents(dataset.val)) == (expected(TRAIN), expected(VAL))
    assert not (dataset.notes or dataset.train.skipped or dataset.val.skipped)
    assert contents(load_split(path)) == expected(VAL)
    assert contents(load_split(path, "test")) == expected(TEST)


@pytest.mark.parametrize(
    ("labels", "images", "prefix"),
    [
        ("annotations/{}.json", "{}", ""),
        ("annotations/instances_{}2017.json", "{}2017", ""),
        ("unzipped/annotations/instances_{}.json", "unzipped/images/{}", ""),
        ("{}/_annotations.coco.json", "{}", ""),
        ("{}/labels.json", "{}/data", ""),
        ("{}/result.json", "{}/images", "images/"),
        ("signs_{}.json", "images", ""),
        ("annotations/{}.json", "images/{}", "{}/"),
        ("annotations/{}.json", "train2017", ""),
        ("annotations/{}.json", "images", "../images/"),
        ("annotations/{}.json", "images/{}", "C:\\Users\\me\\data\\"),
        ("{}.json", "images", "/content/drive/images/"),
    ],
)
def test_coco(tmp_path, labels, images, prefix):
    root = tmp_path / "données [1]"
    build(root, write_coco, labels, images, prefix=prefix)
    write(root / "annotations/captions_train2017.json", '{"images": [], "annotations": []}')
    write(root / "__MACOSX/annotations/train.json", "junk")
    write(root / "results/val.json", '{"AP": 0.5}')
    check(root, "COCO")


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("{}", "{}"),
        ("{}/annotations", "{}/images"),
        ("annotations/{}", "images/{}"),
        ("{}/Annotations", "{}/JPEGImages"),
        ("{}/xmls", "{}"),
        ("{}_annots", "{}_images"),
    ],
)
def test_voc_by_folder(tmp_path, labels, images):
    build(tmp_path, write_voc, labels, images, "valid")
    check(tmp_path, "VOC")


@pytest.mark.parametrize(
    "line",
    [
        "im{}\n",
        " im{}.jpg \r\n\r\n",
        "D:\\voc\\im{}.jpg\n",
        "JPEGImages/im{0}.jpg Annotations/im{0}.xml\n",
    ],
)
def test_voc_devkit_with_two_years(tmp_path, line):
    for year in (0, 1):
        root = tmp_path / f"VOCdevkit/VOC200{7 + year}"
        write_voc(root / "Annotations", root / "JPEGImages", range(year, 15, 2))
        for name, indices in (
            ("train", TRAIN),
            ("val", VAL),
            ("test", TEST),
            ("trainval", range(12)),
        ):
            text = "".join(line.format(index) for index in indices[year::2])
            write(root / f"ImageSets/Main/{name}.txt", text)
        write(root / "ImageSets/Main/cat_train.txt", "im0 -1\n")
    check(tmp_path, "VOC")
    for file in tmp_path.glob("*/*/ImageSets/Main/train.txt"):
        file.unlink()
    assert contents(load_dataset(tmp_path).train) == expected(TRAIN)  # trainval, less val.


@pytest.mark.parametrize(
    ("labels", "images", "val", "settings"),
    [
        (
            "{}/labels",
            "{}/images",
            "valid",
            "train: ../train/images\nval: ../valid/images\nnc: 3\n",
        ),
        (
            "labels/{}",
            "images/{}",
            "val",
            "path: ../datasets/x\ntrain: images/train\nval: images/val\ntest:\n",
        ),
        (
            "labels/{}",
            "images/{}",
            "val",
            "train: [/content/x/images/train]\nval: C:\\x\\images\\val\\\n",
        ),
        ("labels/{}", "images/{}", "holdout", "train: images/train\nval: images/holdout\n"),
        ("{}/labels", "{}/images", "valid", "train: train\nval: valid\n"),
        ("labels/{}/a", "images/{}/a", "val", "train: images/train\nval: images/val\n"),
        ("{}", "{}", "val", ""),
    ],
)
def test_yolo(tmp_path, labels, images, val, settings):
    build(tmp_path, write_yolo, labels, images, val)
    file = write(tmp_path / "data.yaml", settings + YAML_NAMES)
    check(tmp_path, "YOLO")
    check(file, "YOLO")


def test_yolo_settings_outside_the_dataset(tmp_path):
    build(tmp_path / "set", write_yolo, "labels/{}", "images/{}")
    splits = "train: images/train\nval: images/val\ntest: images/test\n"
    check(write(tmp_path / "cfg/x.yaml", f"path: {tmp_path / 'set'}\n{splits}{YAML_NAMES}"), "YOLO")


def test_darknet_lists(tmp_path):
    write_yolo(tmp_path / "obj", tmp_path / "obj", range(15))
    write(tmp_path / "obj.names", LIST_NAMES)
    for name, indices in (("train", TRAIN), ("valid", VAL), ("test", TEST)):
        write(tmp_path / f"{name}.txt", "".join(f"data/obj/im{i}.jpg\n" for i in indices))
    check(tmp_path, "YOLO")


def test_labelimg_lists_of_names_in_each_split(tmp_path):
    build(tmp_path, write_yolo, "{}", "{}")
    write(tmp_path / "train/classes.txt", LIST_NAMES)
    write(tmp_path / "val/classes.txt", LIST_NAMES)
    check(tmp_path, "YOLO")
    write(tmp_path / "val/classes.txt", "Dog\ncat\ntraffic_light\n")
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, dataset.val[0].labels.tolist()) == (NAMES, [0, 2])


def test_one_split_given_directly(tmp_path):
    build(tmp_path / "y", write_yolo, "{}/labels", "{}/images")
    write(tmp_path / "y/data.yaml", "train: train/images\nval: val/images\n" + YAML_NAMES)
    build(tmp_path / "c", write_coco, "labels/{}.json", "images/{}")
    for path in (tmp_path / "y/test", tmp_path / "c/labels/test.json"):
        assert contents(load_split(path)) == expected(TEST)
        assert contents(load_split(path, "all")) == expected(TEST)
        with pytest.raises(EdgedetError, match="no training split, only test"):
            load_dataset(path)


def test_splits_that_reuse_file_names_keep_their_own_images(tmp_path):
    for name in ("train", "val"):
        write_coco(tmp_path / f"annotations/{name}.json", tmp_path / name / "images", TRAIN)
        write_images(tmp_path / name / "gt", TRAIN)
    (tmp_path / "val/images/im0.jpg").unlink()
    shutil.rmtree(tmp_path / "val/gt")
    dataset = load_dataset(tmp_path)
    assert {sample.path.parent for sample in dataset.train} == {tmp_path / "train/images"}
    assert {sample.path.parent for sample in dataset.val} == {tmp_path / "val/images"}
    assert dataset.val.skipped == {"images that are missing": ["im0.jpg"]}


def pool(root, kind):
    if kind == "COCO":
        write_coco(root / "annotations/instances_default.json", root / "images", range(20))
    elif kind == "VOC":
        write_voc(root, root, range(20))
    else:
        write_yolo(root / "train/labels", root / "train/images", range(20))
        val = {"none": "", "same": "train/images", "empty": "val"}[kind]
        (root / "val").mkdir()
        write(root / "data.yaml", f"train: train/images\nval: {val}\n{YAML_NAMES}")
    return root


@pytest.mark.parametrize("kind", ["COCO", "VOC", "none", "same", "empty"])
def test_a_missing_validation_split_is_made_and_announced(tmp_path, kind):
    root = pool(tmp_path / "a", kind)
    dataset = load_dataset(root)
    train, val = contents(dataset.train), contents(dataset.val)
    assert (len(train) + len(val), train | val) == (20, expected(range(20)))
    assert any(val.values()) and len(val) < len(train)
    assert f"{len(val)} of its 20 images are held out" in dataset.notes[-1]
    moved = shutil.move(root, tmp_path / "elsewhere")
    assert contents(load_split(moved, classes=["x", *NAMES[::-1]])) == val
    assert contents(load_split(moved, classes=["dog"])).keys() == val.keys()
    assert contents(load_split(moved, "train")) == train
    assert contents(load_split(moved, "all")) == train | val
    assert contents(load_dataset(moved, seed=1).val) != val


def test_augmented_copies_stay_on_one_side(tmp_path):
    data = coco_data(range(30))
    write_images(tmp_path, range(30))
    for index, image in enumerate(data["images"]):
        name = f"p{index // 3}_jpg.rf.{index:032x}.jpg"
        (tmp_path / image["file_name"]).rename(tmp_path / name)
        image["file_name"] = name
    dataset = load_dataset(write(tmp_path / "labels.json", json.dumps(data)))
    train, val = ({s.path.name[:2] for s in split} for split in (dataset.train, dataset.val))
    assert val and (len(train | val), train & val) == (10, set())


def test_what_is_not_one_dataset(tmp_path):
    write_images(tmp_path / "photos", TRAIN)
    for path in (tmp_path / "photos", write(tmp_path / "a.mp4", "x"), tmp_path / "nothing"):
        assert not is_dataset(path)
        with pytest.raises(EdgedetError, match=r"Found no COCO, VOC or YOLO|does not exist"):
            load_dataset(path)
    for name in "ab":
        write_coco(tmp_path / f"twice/{name}.json", tmp_path / "twice/images", TRAIN)
    with pytest.raises(EdgedetError, match=r"a\.json and .*b\.json label the same images"):
        load_dataset(tmp_path / "twice")


@pytest.mark.parametrize(
    ("name", "kind", "counts"),
    [
        ("people", "COCO", (1, 175, 132, 92, 75)),
        ("bccd", "VOC", (3, 205, 2804, 87, 1137)),
        ("aquarium", "YOLO", (7, 448, 3324, 127, 909)),
    ],
)
def test_real_datasets(test_data, name, kind, counts):
    found = load_dataset(test_data / "data" / name)
    parts = (found.classes, found.train, found.train.boxes, found.val, found.val.boxes)
    assert (found.format, tuple(map(len, parts))) == (kind, counts)
