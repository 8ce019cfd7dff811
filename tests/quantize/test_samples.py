"""What calibration tells the user about its source."""

import numpy as np
import pytest
from support.datasets import write_images

pytest.importorskip("yaml")

from edgedet.data.scenes import write_dataset
from edgedet.errors import EdgedetError
from edgedet.media.frames import Frame
from edgedet.media.images import write_image
from edgedet.quantize import samples


def noise(path, seed):
    write_image(path, np.random.default_rng(seed).integers(0, 255, (32, 32, 3), np.uint8))


def test_an_address_is_shown_without_its_secrets(tmp_path, monkeypatch):
    blank = Frame(np.zeros((8, 8, 3), np.uint8), 0, 0.0, "camera")
    monkeypatch.setattr(samples, "sample_frames", lambda source, count: [blank])
    with pytest.raises(EdgedetError, match=r"127\.0\.0\.1.* has no image") as error:
        samples.choose_samples("rtsp://admin:hunter2@127.0.0.1/a?jwt=abc", 4, None, tmp_path)
    assert not any(secret in str(error.value) for secret in ("admin", "hunter2", "abc"))


def test_blank_images_and_subfolders_are_reported(tmp_path, caplog):
    write_images(tmp_path / "photos", [0])
    for seed, name in enumerate(("a.png", "b.png", "night/c.png")):
        noise(tmp_path / "photos" / name, seed)
    found = samples.choose_samples(tmp_path / "photos", 4, None, tmp_path)
    assert found.notes == (f"Skipped images that are blank: 1, first {tmp_path}/photos/im0.jpg.",)
    assert "night" in caplog.text


def test_a_dataset_reports_its_unlabelled_images(tmp_path):
    write_dataset(tmp_path / "set", train=4, val=2)
    noise(tmp_path / "set/train/new.png", 0)
    found = samples.choose_samples(tmp_path / "set", 4, None, tmp_path)
    assert len(found.notes) == 1 and "train/new.png" in found.notes[0]
