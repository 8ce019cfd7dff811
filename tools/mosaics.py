"""Packs a dataset's validation images, unscaled, into 4K frames, as a COCO dataset.

`edgedet eval MODEL --data OUT --tile` then shows how much of its accuracy tiling keeps.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from edgedet.data.read import load_split
from edgedet.media.images import write_image

HEIGHT, WIDTH = 2160, 3840
_GREY = 114


def places(sizes: list[list[int]]) -> Iterator[tuple[int, int, int, int]]:
    """Yield the index, mosaic, x and y of each (height, width), in rows, the tallest first."""
    mosaic = x = y = row_height = 0
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index][0]):
        height, width = sizes[index]
        if x + width > WIDTH:
            x, y, row_height = 0, y + row_height, 0
        if y + height > HEIGHT:
            mosaic, x, y, row_height = mosaic + 1, 0, 0, 0
        yield index, mosaic, x, y
        x, row_height = x + width, max(row_height, height)


def write_mosaics(data: Path, out: Path) -> None:
    """Write the mosaics of `data` to the new folder `out`."""
    split = load_split(data, "val")
    if (split.sizes > (HEIGHT, WIDTH)).any():
        raise SystemExit(f"{data} has images that do not fit in {WIDTH}x{HEIGHT}.")
    out.mkdir(parents=True)
    (out / "val").mkdir()
    placed = list(places(split.sizes.tolist()))
    images, annotations = [], []
    for number in range(placed[-1][1] + 1):
        frame = np.full((HEIGHT, WIDTH, 3), _GREY, np.uint8)
        for index, _, x, y in (place for place in placed if place[1] == number):
            sample = split[index]
            frame[y : y + sample.height, x : x + sample.width] = sample.read()
            rows = zip(sample.boxes.tolist(), sample.labels, sample.ignore, strict=True)
            annotations += [
                {
                    "image_id": number,
                    "category_id": int(label),
                    "bbox": [x + x1, y + y1, x2 - x1, y2 - y1],
                    "iscrowd": int(ignore),
                }
                for (x1, y1, x2, y2), label, ignore in rows
            ]
        write_image(out / "val" / f"{number}.png", frame)
        images.append(
            {"id": number, "file_name": f"{number}.png", "height": HEIGHT, "width": WIDTH}
        )
    labels = {
        "images": images,
        "annotations": [{"id": id_, **row} for id_, row in enumerate(annotations, 1)],
        "categories": [{"id": id_, "name": name} for id_, name in enumerate(split.classes)],
    }
    (out / "annotations").mkdir()
    (out / "annotations" / "val.json").write_text(json.dumps(labels), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="a COCO, VOC or YOLO dataset")
    parser.add_argument("out", type=Path, metavar="OUT", help="a folder that does not exist yet")
    args = parser.parse_args()
    write_mosaics(args.data, args.out)
