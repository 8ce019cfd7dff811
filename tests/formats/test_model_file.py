"""Reading model files, whole and damaged, and `edgedet info`."""

import json
import random
import zipfile

import numpy as np
import onnx
import pytest
from PIL import Image
from support.mutations import json_mutations
from support.toy import toy_model, toy_scene

from edgedet import Detector, EdgedetError
from edgedet.cli.main import main
from edgedet.formats.model_file import read_spec
from edgedet.runtime.model_info import describe_model, format_description
from edgedet.spec import ONNX_KEY

SCENE = toy_scene(96, 128, [(10, 10, 30, 40)])


@pytest.fixture
def model(tmp_path):
    return toy_model(
        tmp_path / "m.onnx", classes=("[red]car", "人\x1b[2J"), size=(90, 128), batch=2
    )


def set_spec(path, text):
    graph = onnx.load(path)
    onnx.helper.set_model_props(graph, {} if text is None else {ONNX_KEY: text})
    onnx.save(graph, path)


def outcome(path):
    """Return "result" or "error". Anything but a finite result or a short error fails."""
    try:
        format_description(describe_model(path)).encode()
        with Detector(path, threads=1) as detector:
            found = detector(SCENE)
        assert np.isfinite(found.boxes).all() and len(found.names) == len(found)
    except EdgedetError as error:
        assert 1 <= len(str(error).splitlines()) <= 3
        return "error"
    return "result"


def test_info(model, capsys):
    assert main(["info", str(model)]) == 0
    text = capsys.readouterr().out
    assert "2: [red]car, 人\\x1b[2J" in text and "90x128" in text and "96x128" in text
    assert main(["info", "--json", str(model)]) == 0
    described = json.loads(capsys.readouterr().out)
    assert described["classes"] == ["[red]car", "人\x1b[2J"]
    assert [described[key] for key in ("kind", "size", "batch")] == ["onnx", [90, 128], 2]


def archive(path, *names):
    with zipfile.ZipFile(path, "w") as opened:
        for name in names:
            opened.writestr(name, "x")


MISTAKES = {
    "does not exist": lambda path: path.unlink(),
    "is a folder": lambda path: (path.unlink(), path.mkdir()),
    "is empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "no edgedet spec": lambda path: set_spec(path, None),
    "Upgrade edgedet": lambda path: set_spec(path, '{"format": 99}'),
    "spec in .* is damaged": lambda path: set_spec(path, "[" * 100_000),
    "does not match its spec": lambda path: set_spec(
        path, read_spec(path).to_json().replace('"batch":2', '"batch":1')
    ),
    "is an image": lambda path: Image.new("RGB", (9, 9)).save(path, "PNG"),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "is a PyTorch checkpoint": lambda path: archive(path, "best/data.pkl"),
    "TorchScript file with no": lambda path: archive(path, "m/data.pkl", "m/constants.pkl"),
    "is a zip archive": lambda path: archive(path, "notes.txt"),
    "not a model file": lambda path: path.write_text("model = dict()"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_file_is_named_for_what_it_is(model, message, capsys):
    MISTAKES[message](model)
    with pytest.raises(EdgedetError, match=message):
        Detector(model)
    assert main(["info", str(model)]) == 1
    printed = capsys.readouterr()
    assert not printed.out and str(model) in printed.err and len(printed.err.splitlines()) <= 3


def test_a_file_cut_anywhere_is_an_error(model):
    whole = model.read_bytes()
    for length in [*range(1, 40), *range(40, len(whole), 997), *range(-900, 0, 7)]:
        model.write_bytes(whole[:length])
        assert outcome(model) == "error"


def test_changed_bytes_give_a_result_or_a_clear_error(model):
    whole, rng, outcomes = model.read_bytes(), random.Random(0), set()
    for _ in range(200):
        changed = bytearray(whole)
        changed[rng.randrange(-3000, 3000)] = rng.randrange(256)  # The weights lie between.
        model.write_bytes(changed)
        outcomes.add(outcome(model))
    assert outcomes == {"result", "error"}


@pytest.mark.parametrize("nms", ["runtime", "plugin"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_mutated_spec_gives_a_result_or_a_clear_error(tmp_path, nms):
    path, outcomes = toy_model(tmp_path / "m.onnx", nms=nms), set()
    for spec, _ in json_mutations(json.loads(read_spec(path).to_json()), 300):
        set_spec(path, json.dumps(spec))
        outcomes.add(outcome(path))
    assert outcomes == {"result", "error"}
