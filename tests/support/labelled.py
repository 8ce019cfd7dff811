"""Splits and detections made from arrays, for tests of what is done with them."""

import os

import numpy as np

from edgedet.data.dataset import Split
from edgedet.detections import Detections

SIDE = 200  # Of every image.


def make_split(images, classes, path="none.png"):
    """`images` holds, for each, rows of x1, y1, x2, y2, label and crowd. All share one file."""
    rows = np.concatenate([np.reshape(image, (-1, 6)) for image in images]).astype(float)
    sizes = rows[:, 2:4] - rows[:, :2]
    return Split(
        classes=tuple(classes),
        category_ids=tuple(range(len(classes))),
        paths=np.array([os.fsencode(path)] * len(images)),
        image_ids=np.arange(len(images)),
        sizes=np.full((len(images), 2), SIDE),
        offsets=np.cumsum([0, *map(len, images)]),
        boxes=rows[:, :4].astype(np.float32),
        labels=rows[:, 4].astype(np.int64),
        ignore=rows[:, 5] > 0,
        truth=np.column_stack([rows[:, :2], sizes, sizes.prod(axis=1), rows[:, 5]]),
    )


def make_detections(rows, classes):
    """`rows` are x1, y1, x2, y2, label and score."""
    rows = np.reshape(rows, (-1, 6))
    return Detections(rows[:, :4], rows[:, 5], rows[:, 4], classes)


def simulated(seed, count, classes, skill=0.9):
    """Return rows for `make_split`, 4 objects an image, and a model's detections of them."""
    rng, images, found = np.random.default_rng(seed), [], []
    corners = np.array([[10, 10], [110, 10], [10, 110], [110, 110]])
    for _ in range(count):
        boxes = np.hstack([corners, corners + rng.uniform(30, 60, (4, 2))])
        labels = rng.integers(len(classes), size=4)
        images.append(np.column_stack([boxes, labels, np.zeros(4)]))
        right = rng.random(4) < skill
        seen = np.where(right, labels, rng.integers(len(classes), size=4))
        scores = np.where(right, rng.uniform(0.5, 1, 4), rng.uniform(0.05, 0.6, 4))
        corner = rng.uniform(0, 160, (4, 2))
        junk = [corner, corner + 40, rng.integers(len(classes), size=4), rng.uniform(0.05, 0.4, 4)]
        good = [boxes + rng.normal(0, 1.5, (4, 4)), seen, scores]
        found.append(make_detections([np.column_stack(good), np.column_stack(junk)], classes))
    return images, found
