"""The short names of `import edgedet`, and the commands on a checkpoint with no config."""

import ast
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from PIL import Image
from support.toy import toy_model, toy_scene

import edgedet
from edgedet.cli.main import main

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
SCENE = toy_scene(96, 128, [(10, 10, 30, 40), (60, 50, 100, 90)])


def python(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True)


def test_type_checkers_and_dir_see_the_names_that_load():
    tree = ast.parse(Path(edgedet.__file__).read_bytes())
    declared = {
        alias.name: node.module
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("edgedet.")
        for alias in node.names
    }
    assert sorted([*declared, "__version__"]) == dir(edgedet)
    assert {name: getattr(edgedet, name).__module__ for name in declared} == declared


def test_help_lists_the_presets_and_loads_nothing_heavy():
    printed = python(
        "import atexit, sys; from edgedet.cli.main import main\n"
        "atexit.register(lambda: print(*sys.modules)); main(['train', '--help'])"
    ).split()
    assert {"retinanet-nano", "cascade-rcnn-nano"} <= set(printed)
    assert not {"numpy", "torch", "mmengine", "rich"} & set(printed)


def test_a_detector_takes_paths(tmp_path):
    path = tmp_path / "scène.png"
    edgedet.write_image(path, SCENE)
    pages = [Image.fromarray(SCENE), Image.fromarray(SCENE[::-1])]
    pages[0].save(tmp_path / "two.tiff", save_all=True, append_images=pages[1:])
    with edgedet.VideoWriter(tmp_path / "clip.mp4", fps=10) as video:
        video.write(SCENE)
    with edgedet.Detector(toy_model(tmp_path / "m.onnx", batch=2)) as detector:
        expected = detector(SCENE).to_json()
        results = [detector(path), *detector.batch([str(path), SCENE, path])]
        assert len(expected) == 2 and [found.to_json() for found in results] == [expected] * 4
        for wrong in ("two.tiff", "clip.mp4", "absent.jpg", "."):
            with pytest.raises(edgedet.EdgedetError, match=r"Detector\.stream"):
                detector(tmp_path / wrong)
        with pytest.raises(edgedet.EdgedetError, match="a list"):
            detector.batch(str(path))


def test_build_plan_refuses_to_change_an_onnx_file(tmp_path):
    with pytest.raises(edgedet.EdgedetError, match="is FP32, 96x128, batch 1"):
        edgedet.build_plan(toy_model(tmp_path / "m.onnx"), tmp_path / "m.plan", precision="fp16")


def test_build_says_that_the_plans_name_needs_its_option(capsys):
    assert main(["build", "m.onnx", "m.plan"]) == 1
    assert "-o m.plan" in capsys.readouterr().err


@needs_torch
@pytest.mark.parametrize("origin", ["preset", pytest.param("file", marks=pytest.mark.exhaustive)])
def test_a_trained_checkpoint_needs_no_config(origin, scenes, tmp_path, monkeypatch, capsys):
    from support.training import QUICK

    from edgedet.config.load import load_settings
    from edgedet.config.settings import with_options

    monkeypatch.chdir(tmp_path)
    config, data = "retinanet-nano", ["--data", str(scenes)]
    if origin == "file":
        settings = with_options(load_settings(config), QUICK)
        config = "mine.py"
        Path(config).write_text("".join(f"{k} = {value!r}\n" for k, value in settings.items()))
    options = ["--cfg-options", *(f"{key}={value}" for key, value in QUICK.items())]
    assert main(["train", config, *data, "--work-dir", "my run", "--epochs", "1", *options]) == 0
    *_, score, advice = capsys.readouterr().err.splitlines()
    Path("mine.py").unlink(missing_ok=True)

    summary = edgedet.evaluate("my run/best.pth", data=scenes).summary
    assert f"AP {summary['AP']:.3f}, AP50 {summary['AP50']:.3f}" in score
    assert main(["fuse", "my run/best.pth", "-o", "fused.pth"]) == 0
    assert main(["eval", "fused.pth", *data]) == 0
    assert main(shlex.split(advice.removeprefix("Next: edgedet "))) == 0
    assert edgedet.Detector("my run/model.onnx").spec.precision == "fp16"


@needs_torch
@pytest.mark.exhaustive
@pytest.mark.builder
def test_the_manuals_examples(scenes, tmp_path, monkeypatch):
    from support.training import QUICK

    monkeypatch.chdir(tmp_path)
    Path("my-data").symlink_to(scenes)
    edgedet.write_image("street.jpg", SCENE)
    with edgedet.VideoWriter("street.mp4", fps=10) as video:
        video.write(SCENE)
    page = (Path(__file__).parents[1] / "docs/python-api.md").read_text("utf-8")
    detecting, training = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(training.replace("epochs=40", "epochs=1, options=QUICK"), {"QUICK": QUICK})
    exec(detecting, {})
    assert Path("people.mp4").exists() and Path("model.plan").exists()
    assert edgedet.build_plan("runs/mine/best.pth", precision="fp16").spec.precision == "fp16"
