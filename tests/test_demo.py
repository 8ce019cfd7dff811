import json
import re
import sys
from functools import partial

import numpy as np
import pytest

from edgedet import demo
from edgedet.boxes import pairwise_iou
from edgedet.cli.main import main
from edgedet.cuda.driver import gpu_available
from edgedet.data.scenes import Scene


@pytest.mark.parametrize("plain_install", [False, True])
def test_the_demo_finds_the_shapes(tmp_path, capsys, monkeypatch, plain_install):
    monkeypatch.setattr(demo, "ProfileOptions", partial(demo.ProfileOptions, runs=10))
    if plain_install:
        monkeypatch.setattr(demo, "_FPS", 10)  # The same scene, in a third of the frames.
        monkeypatch.setattr(demo, "find_spec", lambda name: None)
    assert main(["demo", "-o", str(tmp_path)]) == 0
    table = capsys.readouterr().out
    assert "Latency p99" in table
    if sys.platform == "linux" and not gpu_available():  # With PyTorch, it is over 700 MB.
        assert float(re.search(r"Host memory\D+([\d,.]+)", table)[1].replace(",", "")) < 400
    assert (tmp_path / "annotated.mp4").stat().st_size and (
        tmp_path / "annotated.jpg"
    ).stat().st_size
    scene, found = Scene(demo._SEED, count=demo._SHAPES), []
    for line in map(json.loads, (tmp_path / "boxes.jsonl").read_text().splitlines()):
        _, boxes, labels = scene.frame(line["time"])
        overlaps = pairwise_iou(boxes, np.array([box["box"] for box in line["detections"]]))
        same = np.equal.outer(labels, [box["label"] for box in line["detections"]])
        found.extend((overlaps * same).max(1) > 0.5)
    assert len(found) == (40 if plain_install else 120) * 6 and np.mean(found) > 0.93


def test_the_shipped_checkpoint_is_small():
    assert demo.CHECKPOINT.stat().st_size <= 3_000_000
