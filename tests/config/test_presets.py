from pathlib import Path

import pytest
import torch
from torchvision.models import detection

from edgedet.config.load import published_weights_url
from edgedet.config.presets import PRESETS
from edgedet.config.presets.base import Converted, Converter, Preset
from edgedet.errors import EdgedetError
from edgedet.models.checkpoint import load_model

STORED = Path(__file__).parents[1] / "stored" / "version1.pth"


def test_the_published_weights_are_torchvisions():
    assert [published_weights_url(f"retinanet-r50-coco{end}") for end in ("", "-v2")] == [
        detection.RetinaNet_ResNet50_FPN_Weights.COCO_V1.url,
        detection.RetinaNet_ResNet50_FPN_V2_Weights.COCO_V1.url,
    ]


def test_a_checkpoint_needs_no_config_and_a_preset_fetches_and_converts(tmp_path, monkeypatch):
    own = load_model(STORED).checkpoint
    assert own.preset == "retinanet-nano"
    bare, theirs = tmp_path / "bare.pth", tmp_path / "theirs.pth"
    torch.save(own.weights, bare)
    torch.save({f"their.{key}": value for key, value in own.weights.items()}, theirs)

    def convert(weights, name):
        renamed = {key.removeprefix("their."): value for key, value in weights.items()}
        return Converted(weights=renamed, settings=own.settings, classes=own.classes)

    converter = Converter(
        origin="theirs", recognises=lambda w: next(iter(w)).startswith("their."), convert=convert
    )
    preset = Preset(lambda: own.settings, f"https://download.pytorch.org/{theirs.name}", converter)
    monkeypatch.setitem(PRESETS, "mine", preset)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("EDGEDET_MIRROR", str(theirs.parent))
    torch.testing.assert_close(load_model("mine").checkpoint.weights, own.weights)
    for given, cause in [
        (theirs, "is theirs. Give mine"),
        (bare, "does not hold its config"),
        ("retinanet-nanno", "The presets are"),
        (STORED.with_suffix(".onnx"), "is an exported model"),
    ]:
        with pytest.raises(EdgedetError, match=cause):
            load_model(given)
