"""The examples of the released manual, run word for word on tiny inputs.

Training gets a few more options, to be short and to download nothing. Where a command only reads a
plan, an ONNX file has the plan's name: that proves the command's form, and nothing about TensorRT.
"""

import re
import shlex
import shutil
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from pathlib import Path

import pytest

import edgedet
from edgedet.cli.main import main, parse_command

torch = pytest.importorskip("torch")

from support.training import QUICK, SIZE, quick_train  # noqa: E402

from edgedet.data.scenes import Scene  # noqa: E402
from edgedet.models.heads import HEADS  # noqa: E402
from edgedet.models.weights_file import read_checkpoint  # noqa: E402

MANUAL = Path(__file__).with_name("examples-0.1.0.txt").read_text("utf-8")
PAGES = dict(page.split("\n", 1) for page in MANUAL.split("\n## ")[1:])
SHORT = {**QUICK, "train_cfg.max_epochs": 1}
SHORT_WORDS = ["--cfg-options", *(f"{key}={value}" for key, value in SHORT.items())]
NEEDS_A_NETWORK_OR_DEVICE = re.compile("rtsp://|nvargus|retinanet-r50-coco|torchrun")
SLOW = re.compile("build|--int8|--qat|profile|configs/|doctor")


def blocks(language, text=MANUAL):
    return re.findall(f"```{language}\n(.*?)```", text, re.S)


def command_lines():
    lines = "".join(blocks("sh")).replace("\\\n", "").splitlines()
    found = [" ".join(line.partition(" #")[0].split()) for line in lines]
    return [line for line in dict.fromkeys(found) if re.match("edgedet |torchrun ", line)]


def words_of(line):
    return shlex.split(line.partition("edgedet ")[2].partition(" | ")[0])


def runnable(line):
    marks = [pytest.mark.exhaustive] if SLOW.search(line) else []
    if " build " in line:
        marks.append(pytest.mark.builder)
    return pytest.param(line, marks=marks, id=line)


@pytest.fixture(scope="module")
def users_files(tmp_path_factory, scenes):
    folder = tmp_path_factory.mktemp("manual")
    data = shutil.copytree(scenes, folder / "my-data")
    shutil.copytree(data / "val", data / "test")
    shutil.copy(data / "annotations/val.json", data / "annotations/test.json")
    shutil.copytree(data / "val", folder / "photos")
    best = quick_train(data, folder / "runs/mine", options=SHORT).best
    shutil.copy(best.with_name("log.json"), folder)
    edgedet.export_model(best, folder / "model.onnx", config="retinanet-nano")
    scene = Scene(0, SIZE)
    edgedet.write_image(folder / "street.jpg", scene.frame()[0])
    for name in ("video.mp4", "clip.mp4", "street.mp4"):
        with edgedet.VideoWriter(folder / name, fps=10) as video:
            for frame in range(3):
                video.write(scene.frame(frame / 10)[0])

    # The same model as MMDetection would have left it: a config, and weights with no settings.
    trained = read_checkpoint(best)
    config = folder / "configs/retinanet/retinanet_r50_fpn_1x_coco.py"
    config.parent.mkdir(parents=True)
    config.write_text("".join(f"{key} = {value!r}\n" for key, value in trained.settings.items()))
    meta = {"dataset_meta": {"classes": trained.classes}}
    torch.save({"state_dict": trained.weights, "meta": meta}, folder / "epoch_12.pth")
    return folder


@pytest.fixture
def in_users_folder(users_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(users_files, tmp_path / "project"))


def prepare(words):
    """Make what the manual's earlier steps would have left, and return the words to run."""
    if words[0] == "train":
        shutil.rmtree(words[words.index("--work-dir") + 1], ignore_errors=True)
        return [*words, *SHORT_WORDS]
    if "runs/mine-qat/best.pth" in words:
        quick_train("my-data", "runs/mine-qat", options=SHORT, init="runs/mine/best.pth", qat=True)
    if "--table" in words:
        table = words[words.index("--table") + 1]
        edgedet.export_model(
            "runs/mine/best.pth", "first.onnx", precision="int8", calib="my-data", table=table
        )
    if "desktop.json" in words:
        for report in ("orin.json", "desktop.json"):
            assert main(["profile", "model.onnx", "--runs", "2", "--json", report]) == 0
    if words[0] != "build":
        for plan in (word for word in words if word.endswith(".plan")):
            shutil.copy("model.onnx", plan)
    return words


@pytest.mark.parametrize("line", command_lines())
def test_every_command_line_is_understood(line):
    words = words_of(line)
    assert parse_command(words).run.__module__ == f"edgedet.cli.{words[0]}"


@pytest.mark.parametrize(
    "line",
    [runnable(line) for line in command_lines() if not NEEDS_A_NETWORK_OR_DEVICE.search(line)],
)
def test_a_command_line_runs_and_writes_its_files(line, in_users_folder, capsys):
    words = prepare(words_of(line))
    options = ("-o", "--json", "--plot", "--work-dir")
    outputs = [Path(words[words.index(option) + 1]) for option in options if option in words]
    for output in filter(Path.is_file, outputs):
        output.unlink()
    status = main(words)
    printed = capsys.readouterr()
    if status and words[0] == "doctor":  # Its status judges the machine, as that of --budget does.
        assert "problem" in printed.out.lower()
    elif status and "--budget" in words:
        assert "over the budget" in printed.err
    else:
        assert status == 0, printed.err
    assert all(output.exists() for output in outputs)


@pytest.mark.parametrize(
    "page",
    [
        *("README", "datasets", "infer", "logs", "python-api"),
        pytest.param("profiling", marks=pytest.mark.exhaustive),
    ],
)
def test_a_python_example_runs(page, in_users_folder, capsys):
    (example,) = blocks("python", PAGES[page])
    exec(example, {"__name__": "__main__"})
    assert capsys.readouterr().out


def test_the_plugin_example_runs_as_far_as_tensorrt_is_installed():
    (example,) = blocks("python", PAGES["platforms"])
    if find_spec("tensorrt"):
        exec(example, {})
    else:
        with pytest.raises(edgedet.EdgedetError, match="TensorRT"):
            exec(example, {})


def test_the_new_head_trains(scenes, tmp_path, monkeypatch):
    (example,) = blocks("python", PAGES["architecture"])
    names = {}
    exec(example, names)
    monkeypatch.setitem(HEADS, "SingleTowerHead", names["SingleTowerHead"])
    options = {"model.bbox_head.type": "SingleTowerHead", "model.bbox_head.norm_cfg": None}
    best = quick_train(scenes, tmp_path, options=SHORT | options).best
    assert "bbox_head.scores.weight" in read_checkpoint(best).weights


@pytest.mark.parametrize(
    ("name", "arguments", "keywords"),
    [
        ("train.api.train", "cfg data work_dir", ""),
        ("analysis.evaluate.evaluate", "model", "data"),
        ("export.api.fuse_checkpoint", "cfg ckpt output", ""),
        ("export.api.export_model", "cfg ckpt output", ""),
        ("engine.builder.build_plan", "onnx_path output", ""),
        ("export.plan.build_from_checkpoint", "cfg ckpt", ""),
        ("media.infer.infer", "model source", ""),
        ("media.draw.draw_detections", "image detections", ""),
        ("media.writer.VideoWriter", "path", "fps"),
        ("analysis.profile.profile", "paths", ""),
        ("runtime.model_info.describe_model", "path", ""),
        ("doctor.diagnose", "", ""),
        ("demo.run_demo", "", ""),
    ],
)
def test_the_functions_named_in_the_text_take_the_same_arguments(name, arguments, keywords):
    module, _, function = f"edgedet.{name}".rpartition(".")
    accepted = signature(getattr(import_module(module), function))
    bound = accepted.bind(*arguments.split(), **{word: word for word in keywords.split()})
    assert all(parameter == word for parameter, word in bound.arguments.items())
