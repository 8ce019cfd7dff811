from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import edgedet
from edgedet.analysis.evaluate import evaluate
from edgedet.cli.main import main
from edgedet.config.load import load_settings
from edgedet.config.model import InputRules
from edgedet.data.scenes import write_dataset
from edgedet.errors import EdgedetError
from edgedet.media.images import write_image
from edgedet.models.input_size import choose_size
from edgedet.models.read_model import read_model
from edgedet.models.weights_file import read_checkpoint

DEMO = ("retinanet-nano", str(Path(edgedet.__file__).parent / "assets" / "demo.pth"))
WIDE, SQUARE = (256, 448), (448, 448)


def config(size, **rules):
    rules = InputRules(size=size, **{"fixed": True, **rules})
    return replace(read_model(load_settings("retinanet-nano")), input=rules)


@pytest.mark.parametrize(
    ("trained", "frame", "size"),
    [
        (WIDE, (1080, 1920), WIDE),
        (WIDE, (480, 640), (256, 352)),
        (WIDE, (1920, 1080), (448, 256)),
        (SQUARE, (1080, 1920), WIDE),
        (SQUARE, (90, 160), WIDE),
    ],
)
def test_a_frame_size_gives_its_shape(trained, frame, size):
    assert choose_size(config(trained), trained, frame_size=frame, force=True) == size


def test_a_frame_size_keeps_the_scale_and_its_size_is_accepted():
    rng = np.random.default_rng(0)
    for _ in range(30):
        trained = tuple(sorted((32 * rng.integers(4, 21, 2)).tolist()))
        frame, model = tuple(sorted(rng.integers(200, 4000, 2).tolist())), config(trained)
        size = choose_size(model, trained, frame_size=frame)
        scale = model.preprocess().geometry(*frame)[2:]
        assert model.preprocess(size).geometry(*frame)[2:] == pytest.approx(scale, rel=0.01)
        assert choose_size(model, trained, size=size) == size


def test_a_source_gives_its_own_shape(tmp_path):
    write_image(tmp_path / "tall.png", np.zeros((160, 90, 3), np.uint8))
    assert choose_size(config(WIDE), WIDE, frame_size=tmp_path / "tall.png") == (448, 256)


@pytest.mark.parametrize(
    ("trained", "size", "message"),
    [
        (WIDE, (1080, 1920), "(?s)4.3 times.*fits is 256x448: give --frame-size 1080x1920"),
        (WIDE, (432, 768), "1.7 times"),
        (WIDE, (128, 224), "0.5 times"),
        (SQUARE, (576, 1024), "2.3 times"),
        (WIDE, (1920, 1080), "(?s)Height comes first.*--frame-size 1080x1920"),
        (WIDE, (448, 256), "portrait"),
    ],
)
def test_a_size_far_from_the_trained_one_needs_force(trained, size, message):
    with pytest.raises(EdgedetError, match=message):
        choose_size(config(trained), trained, size=size)
    with pytest.raises(EdgedetError, match=message):  # As --cfg-options input_size=... gives.
        choose_size(config(size), trained)
    assert choose_size(config(trained), trained, size=size, force=True) == size
    assert choose_size(config(trained), None, size=size) == size


@pytest.mark.parametrize("size", [(288, 512), (224, 384), (448, 448), (256, 256)])
def test_a_size_near_the_trained_one_is_accepted(size):
    assert choose_size(config(WIDE), WIDE, size=size) == size


def test_a_frame_size_with_the_width_first_is_refused():
    with pytest.raises(EdgedetError, match="give --frame-size 1080x1920"):
        choose_size(config(WIDE), WIDE, frame_size=(1920, 1080))


def test_a_config_that_was_trained_on_tall_images_stays_tall():
    assert choose_size(config(WIDE, fixed=False), (448, 256)) == (448, 256)


def test_the_demo_checkpoint_keeps_its_scale(tmp_path, capsys):
    data = write_dataset(tmp_path / "data", train=1, val=4)
    for words in (["export", "-o", str(tmp_path / "m.onnx")], ["eval", "--data", str(data)]):
        assert main([words[0], *DEMO, *words[1:], "--size", "1080x1920"]) == 1
        assert "--force-size" in capsys.readouterr().err
    assert not (tmp_path / "m.onnx").exists()
    assert evaluate(*DEMO, data=data, frame_size=(1080, 1920)).summary["AP"] > 0.8
    assert evaluate(*DEMO, data=data, size=(36, 64), force_size=True).summary["AP"] < 0.5
    assert read_checkpoint(DEMO[1]).trained_size
