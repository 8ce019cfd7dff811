"""One small dataset, written in each annotation format."""

import json
from xml.sax.saxutils import escape

from PIL import Image

NAMES = ("cat", "dog", "traffic light")
CATEGORY_IDS = (3, 7, 90)
HEIGHT, WIDTH = 40, 100


def objects(index):
    """Return image `index`'s (name, xyxy box) pairs. Every fourth image has none."""
    if index % 4 == 3:
        return []
    boxes = [(10 + index % 10, 4, 50, 30), (60, 10, 90, 38)]
    return [(NAMES[(index + k) % 3], box) for k, box in enumerate(boxes)]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_images(folder, indices, **options):
    folder.mkdir(parents=True, exist_ok=True)
    for index in indices:
        image = Image.new("RGB", (WIDTH, HEIGHT), (index, 0, 0))
        image.save(folder / f"im{index}.jpg", comment=f"{index} {folder}", **options)


def coco_data(indices, prefix=""):
    ids = dict(zip(NAMES, CATEGORY_IDS, strict=True))
    found = [(index, name, box) for index in indices for name, box in objects(index)]
    return {
        "images": [
            {"id": 100 + i, "file_name": f"{prefix}im{i}.jpg", "height": HEIGHT, "width": WIDTH}
            for i in indices
        ],
        "annotations": [
            {"id": k, "image_id": 100 + i, "category_id": ids[name], "bbox": [x, y, r - x, b - y]}
            for k, (i, name, (x, y, r, b)) in enumerate(found)
        ],
        "categories": [{"id": ids[name], "name": name} for name in NAMES],
    }


def write_coco(file, images, indices, prefix=""):
    write_images(images, indices)
    return write(file, json.dumps(coco_data(indices, prefix), indent=1))


def voc_text(index):
    items = "".join(
        f"<object>\n<name>{escape(name)}</name>\n<difficult>0</difficult>\n<bndbox>"
        f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{r}</xmax><ymax>{b}</ymax></bndbox>\n</object>\n"
        for name, (x, y, r, b) in objects(index)
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation>\n<filename>im{index}.jpg</filename>\n{size}\n{items}</annotation>\n"


def write_voc(labels, images, indices):
    write_images(images, indices)
    for index in indices:
        write(labels / f"im{index}.xml", voc_text(index))


def yolo_text(index):
    return "".join(
        f"{NAMES.index(name)} {(x + r) / 2 / WIDTH} {(y + b) / 2 / HEIGHT} "
        f"{(r - x) / WIDTH} {(b - y) / HEIGHT}\n"
        for name, (x, y, r, b) in objects(index)
    )


def write_yolo(labels, images, indices):
    write_images(images, indices)
    for index in indices:
        write(labels / f"im{index}.txt", yolo_text(index))


def contents(split):
    """Return {image index: its objects}, to compare with `expected`."""
    return {
        int(sample.path.stem[2:]): [
            (split.classes[label], tuple(round(value, 3) for value in box))
            for label, box in zip(sample.labels.tolist(), sample.boxes.tolist(), strict=True)
        ]
        for sample in split
    }


def expected(indices):
    return {index: objects(index) for index in indices}
