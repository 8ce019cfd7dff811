"""Generated scenes of circles, squares and triangles, for the demo and for tests."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from edgedet.files import PathLike, atomic_write
from edgedet.media.images import write_image
from edgedet.spec import Size

CLASSES = ("circle", "square", "triangle")
SIZE = (360, 640)
_CORNERS = (48, 4, 3)  # By class. A circle is drawn as a polygon too.


@dataclass(frozen=True)
class _Shape:
    label: int
    radius: float
    colour: list[int]
    start: np.ndarray  # x and y, as shares of the room that it has, and its angle in radians.
    speed: np.ndarray  # The change of `start` in a second.

    def outline(self, time: float, size: Size) -> np.ndarray:
        *place, angle = self.start + self.speed * time
        bounced = np.abs((np.array(place) + 1) % 2 - 1)  # A triangle wave from 0 to 1.
        centre = self.radius + bounced * (np.array(size[::-1]) - 2 * self.radius)
        turns = angle + np.linspace(0, 2 * math.pi, _CORNERS[self.label], endpoint=False)
        return centre + self.radius * np.stack([np.cos(turns), np.sin(turns)], 1)


class Scene:
    """Shapes that drift, spin and bounce on a mottled ground."""

    def __init__(self, seed: int, size: Size = SIZE, count: int | None = None) -> None:
        rng, self._size = np.random.default_rng(seed), size
        patches = Image.fromarray(rng.uniform(20, 110, (4, 6, 3)).astype(np.uint8))
        ground = np.asarray(patches.resize((size[1], size[0]), Image.Resampling.BICUBIC))
        ground = (ground + rng.normal(0, 3, ground.shape)).clip(0, 255).astype(np.uint8)
        self._ground = Image.fromarray(ground)
        shapes = [
            _Shape(
                label=(seed + number) % len(CLASSES),
                radius=min(size) * rng.uniform(0.07, 0.2),
                colour=rng.permutation(
                    [rng.integers(190, 256), *rng.integers(60, 256, 2)]
                ).tolist(),
                start=rng.random(3) * (1, 1, 2 * math.pi),
                speed=rng.uniform(-1, 1, 3) * (0.25, 0.4, 1.5),
            )
            for number in range(int(rng.integers(1, 8)) if count is None else count)
        ]
        self._shapes = sorted(shapes, key=lambda shape: -shape.radius)  # None is hidden whole.

    def frame(self, time: float = 0.0) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """Return the BGR image at `time` seconds, its (N, 4) boxes and their labels."""
        image, boxes = self._ground.copy(), []
        for shape in self._shapes:
            outline = shape.outline(time, self._size)
            mask = Image.new("L", (2 * image.width, 2 * image.height))  # For smooth edges.
            ImageDraw.Draw(mask).polygon((2 * outline).ravel().tolist(), 255)
            image.paste(tuple(shape.colour), mask=mask.reduce(2))
            boxes.append([*outline.min(0), *outline.max(0)])
        return np.array(image), np.reshape(boxes, (-1, 4)), [shape.label for shape in self._shapes]


def write_dataset(folder: PathLike, train: int, val: int, size: Size = SIZE) -> Path:
    """Write a COCO dataset with that many images in each split."""
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)]
    for split, seeds in (("train", range(train)), ("val", range(train, train + val))):
        images, annotations = [], list[dict[str, object]]()
        for seed in seeds:
            image, boxes, labels = Scene(seed, size).frame()
            write_image(Path(folder, split, f"{seed}.jpg"), image)
            images.append(
                {"id": seed, "file_name": f"{seed}.jpg", "height": size[0], "width": size[1]}
            )
            for (x1, y1, x2, y2), label in zip(boxes.tolist(), labels, strict=True):
                entry = {"id": len(annotations) + 1, "image_id": seed, "category_id": label + 1}
                annotations.append({**entry, "bbox": [x1, y1, x2 - x1, y2 - y1]})
        with atomic_write(Path(folder, "annotations", f"{split}.json")) as file:
            file.write_text(
                json.dumps({"images": images, "annotations": annotations, "categories": categories})
            )
    return Path(folder)
