import gc
import time
import tracemalloc
import weakref

import numpy as np
from media.clips import scenes, write_clip

from edgedet.media import frames, recorded
from edgedet.media.images import write_image
from edgedet.media.infer import infer
from edgedet.media.sources import open_source
from edgedet.pipeline import json_lines


def test_memory_stays_flat(detector, monkeypatch):
    clip = write_clip("a.ts", scenes(48))
    clip.write_bytes(clip.read_bytes() * 25)
    held, json_line = [], json_lines.json_line

    def measured(frame, found, **options):
        if frame.index % 200 == 0:
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        return json_line(frame, found, **options)

    monkeypatch.setattr(json_lines, "json_line", measured)
    tracemalloc.start()
    try:
        assert infer(detector, clip, output="b.mp4", json_path="b.jsonl").frames == 1200
    finally:
        tracemalloc.stop()
    assert min(held[-2:]) - max(held[1:3]) < 50_000


def test_few_large_images_are_read_ahead(monkeypatch):
    for index in range(20):
        write_image(f"in/{index}.png", scenes(1)[0])
    made = []

    def read(_):
        image = np.zeros((10, 10, 3), np.uint8)
        made.append(weakref.ref(image))
        return image

    monkeypatch.setattr(recorded, "read_image", read)
    monkeypatch.setattr(frames, "_QUEUE_BYTES", 300)
    with open_source("in") as source:
        for _ in source:
            time.sleep(0.002)
            assert sum(image() is not None for image in made) <= 6
    assert len(made) == 20
