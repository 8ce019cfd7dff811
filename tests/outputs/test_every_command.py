"""Each output of each command follows the one rule. A new output needs a row in `OUTPUTS`."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from PIL import Image
from support.folders import contents
from support.toy import toy_model

from edgedet import output_kinds
from edgedet.cli import logs as log_cli
from edgedet.cli import main as cli
from edgedet.media.writer import VideoWriter

torch = pytest.importorskip("torch")
training = pytest.importorskip("support.training")


class Output(NamedTuple):
    command: str  # With {in} for the folder of inputs.
    file: str
    work: str  # The function that starts the command's work, which a refusal must not reach.
    twice: bool = True  # False where another row, or another file's test, pays for the two runs.


INFER = "infer {in}/toy.onnx {in}/data/val/16.jpg"
EVAL = "eval {in}/toy.onnx --data {in}/data --json a.json --results b.json --plot a.svg"
REPORT = "eval {in}/toy.onnx --data {in}/data --report r"
PROFILE = "profile {in}/report.json --json a.json -o a.png"
CHECKPOINT = "retinanet-nano {in}/run/best.pth"
DETECTOR, LOAD = "edgedet.detector.Detector.__init__", "edgedet.export.api.load_model"
EVALUATE = "edgedet.analysis.evaluate.evaluate"
DEMO_FILES = ("demo.onnx", "demo.torchscript", "demo.plan", "scenes.mp4", "annotated.mp4")
DEMO_FILES += ("annotated.jpg", "boxes.jsonl", "demo.pth")
OUTPUTS = [
    Output(f"{INFER} --json a.json", "a.json", DETECTOR),
    Output(f"{INFER} -o a.mp4", "a.mp4", DETECTOR),
    Output(f"{INFER} -o a.png", "a.png", DETECTOR),
    Output(f"{INFER} -o out/", "out/16.jpg", DETECTOR),
    Output(f"fuse {CHECKPOINT} -o a.pth", "a.pth", LOAD),
    Output(f"export {CHECKPOINT} -o a.onnx", "a.onnx", LOAD),
    Output(f"export {CHECKPOINT} -o a.torchscript", "a.torchscript", LOAD),
    Output(
        f"export {CHECKPOINT} --int8 --calib {{in}}/data --table a.json -o b.onnx",
        "a.json",
        "edgedet.export.api.trace_onnx",
        twice=False,
    ),
    pytest.param(
        Output("build {in}/toy.onnx -o a.plan", "a.plan", "edgedet.engine.builder._build"),
        marks=pytest.mark.builder,
    ),
    pytest.param(
        Output(f"build {CHECKPOINT} -o a.plan", "a.plan", LOAD, twice=False),
        marks=pytest.mark.builder,
    ),
    Output(
        "label {in}/data/train --teacher {in}/toy.onnx --classes circle -o .",
        "label.json",
        DETECTOR,
        twice=False,
    ),
    Output(EVAL, "a.json", EVALUATE),
    Output(EVAL, "b.json", EVALUATE, twice=False),
    Output(EVAL, "a.svg", EVALUATE, twice=False),
    Output(REPORT, "r/index.html", EVALUATE),
    Output(REPORT, "r/suspects.json", EVALUATE, twice=False),
    Output(REPORT, "r/suspects.csv", EVALUATE, twice=False),
    Output(PROFILE, "a.json", "edgedet.analysis.profile.report_json"),
    Output(PROFILE, "a.png", "edgedet.analysis.profile.report_json", twice=False),
    Output(
        "plot_curve {in}/run/log.json --keys lr --out a.pdf",
        "a.pdf",
        "edgedet.cli.logs.read_log",
    ),
    *(
        Output(
            "train retinanet-nano --data {in}/data --work-dir .",
            name,
            "edgedet.train.api.load_dataset",
            twice=False,
        )
        for name in ("best.pth", "last.pth", "log.json", "curves.png", "predictions.jpg")
    ),
    *(
        Output("demo --train -o .", name, "edgedet.demo.train_checkpoint", twice=False)
        for name in DEMO_FILES
    ),
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, scenes):
    folder = tmp_path_factory.mktemp("inputs")
    shutil.copytree(scenes, folder / "data")
    training.quick_train(scenes, folder / "run", options={"train_cfg.max_epochs": 1})
    classes = json.loads((scenes / "annotations/val.json").read_text())["categories"]
    model = toy_model(folder / "toy.onnx", classes=[each["name"] for each in classes])
    report = ["--runs", "1", "--layers", "0", "--frame-size", "96x128", "--json"]
    assert cli.main(["profile", str(model), *report, str(folder / "report.json")]) == 0
    return folder


@pytest.fixture(scope="module")
def users_files(tmp_path_factory, inputs):
    """What users have, in the very formats that edgedet writes."""
    folder = tmp_path_factory.mktemp("mine")
    pixels = np.zeros((32, 32, 3), np.uint8)
    for suffix in ("png", "jpg", "pdf"):
        Image.fromarray(pixels).save(folder / f"photo.{suffix}")
    with VideoWriter(folder / "video.mp4") as video:
        video.write(pixels)
    shutil.copy(inputs / "data/annotations/val.json", folder)
    shutil.copy(inputs / "run/best.pth", folder)
    result = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9], "score": 0.5}
    (folder / "results.json").write_text(json.dumps([result]) + "\n")
    graph = onnx.load(inputs / "toy.onnx")
    del graph.metadata_props[:]
    onnx.save(graph, folder / "other.onnx")
    torch.save(torch.nn.Linear(2, 2).state_dict(), folder / "other.pth")
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(folder / "other.torchscript")
    (folder / "other.plan").write_bytes(b"ftrt" + bytes(500))
    return list(folder.iterdir())


def run(command, inputs):
    words = [word.replace("{in}", str(inputs)) for word in command.split()]
    return (log_cli if words[0] == "plot_curve" else cli).main(words)


@pytest.mark.parametrize("output", OUTPUTS, ids=lambda o: f"{o.command.split()[0]}-{o.file}")
def test_an_output_replaces_only_its_own_kind(output, inputs, users_files, monkeypatch, capfd):
    target = Path(output.file)
    target.parent.mkdir(exist_ok=True)
    with monkeypatch.context() as patch:
        patch.setattr(output.work, lambda *_, **__: pytest.fail("The work began."))
        for file in users_files:
            shutil.copy(file, target)
            assert run(output.command, inputs) == 1, file
            message = capfd.readouterr().err
            assert target.name in message and len(message.splitlines()) <= 3
            assert contents() == {output.file: file.read_bytes()}
    target.unlink()
    if not output.twice:
        return
    assert run(output.command, inputs) == 0
    names, first = set(contents()), target.stat().st_ino
    assert run(output.command, inputs) == 0
    assert set(contents()) == names and target.stat().st_ino != first
    kinds = [kind for kind in vars(output_kinds).values() if isinstance(kind, output_kinds.Kind)]
    for name in names:
        assert sum(kind.recognises(Path(name)) for kind in kinds) == 1


def test_every_command_that_writes_has_a_row():
    rows = [row if isinstance(row, Output) else row.values[0] for row in OUTPUTS]
    for name in cli.COMMANDS:
        parser = cli.discreet_parser([])()
        import_module(f"edgedet.cli.{name}").add_arguments(parser)
        if any(option in parser.format_help() for option in ("--output", "--json F", "--work-dir")):
            assert any(row.command.startswith(f"{name} ") for row in rows), name


@contextmanager
def room_for(size):
    """No file may grow past `size` bytes. Python ignores SIGXFSZ, so the write fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "command",
    [
        f"fuse {CHECKPOINT} -o a.pth",
        f"export {CHECKPOINT} -o a.torchscript",
        f"{INFER} -o a.bmp",
        "plot_curve {in}/run/log.json --keys lr --out a.png",
        "train",
    ],
)
def test_a_full_disk_gets_a_short_error_and_leaves_no_litter(command, inputs, capsys):
    if command == "train":
        command = " ".join(training.command("{in}/data", "run")[2:])
    with room_for(10_000):
        status = run(command, inputs)
    assert status == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("error: Cannot write ")
    assert not any(contents().values())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_in_the_middle_of_a_write_leaves_no_litter(number):
    program = f"""
import signal
from edgedet.cli.main import run_guarded
from edgedet.files import atomic_write

def command():
    with atomic_write("a.onnx") as temporary:
        temporary.write_text("half")
        signal.raise_signal({number})

signal.signal({number}, signal.SIG_DFL)
run_guarded(command)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr, os.listdir()) == (-number, "Interrupted.\n", [])


@pytest.mark.parametrize(
    "command",
    [
        "URL",
        "info URL",
        "info {in}/toy.onnx URL",
        "infer URL {in}/toy.onnx",
        f"{INFER} -o URL",
        f"{INFER} --json=URL",
        f"{INFER} --score-thr URL",
        f"{INFER} --device=URL",
        f"fuse {CHECKPOINT} -o URL",
        f"export {CHECKPOINT} -o URL",
        f"export {CHECKPOINT} -o a.onnx --int8 --table URL",
        "build URL",
        "eval {in}/toy.onnx --data URL",
        "profile URL {in}/toy.onnx",
        "profile {in}/report.json -o URL",
        "train retinanet-nano --data {in}/data --work-dir URL",
        "demo -o URL",
        "plot_curve URL",
        "plot_curve {in}/run/log.json --start-epoch URL",
    ],
)
def test_a_misplaced_address_gives_away_no_secret(command, inputs, capfd):
    try:
        status = run(command.replace("URL", "x-test://me:hunter2@127.0.0.1/a?u=hunter2"), inputs)
    except SystemExit as ended:
        status = ended.code
    assert status in (1, 2)
    assert "hunter2" not in "".join(capfd.readouterr()) and not os.listdir()
