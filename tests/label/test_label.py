"""`edgedet label` from end to end, with the toy teacher."""

import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.toy import toy_scene

from edgedet import Detections, EdgedetError, open_source, write_image
from edgedet.cli.main import main
from edgedet.data.read import load_split
from edgedet.label import api
from edgedet.label.classes import Judge
from edgedet.label.journal import Journal, open_journal

STORED = Path(__file__).parents[1] / "stored" / "label1"


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def coco(folder, split):
    return json.loads((folder / "annotations" / f"{split}.json").read_text())


@pytest.fixture
def copy(labelled, tmp_path):
    return shutil.copytree(labelled, tmp_path / "copy")


def test_the_dataset_holds_the_true_boxes_and_nothing_else(labelled, true_box):
    times = {}
    for name in ("train", "val"):
        split, data = load_split(labelled, name), coco(labelled, name)
        assert split.classes == ("vehicle",)
        assert not split.notes  # So the contact sheets are no leftovers.
        assert data["info"]["description"].startswith("Model-labelled by toy.onnx")
        assert (labelled / "sheets" / f"{name}-001.jpg").is_file()
        for sample, image in zip(split, data["images"], strict=True):
            box = true_box(image["frame"])
            np.testing.assert_allclose(sample.boxes, [box] if box else np.empty((0, 4)), atol=1.5)
        times[name] = [image["time"] for image in data["images"]]
    assert min(times["val"]) - max(times["train"]) >= 3
    assert any(not len(sample.boxes) for sample in load_split(labelled, "train"))


def test_the_teacher_sees_only_the_picked_frames(label, tmp_path, monkeypatch):
    seen, judge = [], Judge.__call__
    monkeypatch.setattr(Judge, "__call__", lambda *given: seen.append(1) or judge(*given))
    summary = label(tmp_path, images=12, seconds=25)
    assert (summary.looked_at, summary.picked, len(seen)) == (50, 12, 12)


def test_training_and_scoring_pass_over_doubtful_boxes(label, tmp_path):
    torch = pytest.importorskip("torch")
    from edgedet.analysis.metrics import evaluate_detections
    from edgedet.config.presets.base import SKIP_CROWDS
    from edgedet.models import assigners

    label(tmp_path, classes="car,bus", score_thr="bus=1")  # So every bus is in doubt.
    split = load_split(tmp_path, "train")
    assert split.ignore.any()
    assert (split.ignore == (split.labels == 1)).all()

    def precision(found):
        return evaluate_detections(split, list(map(found, split))).summary["AP50"]

    def with_doubts(sample):
        return Detections(sample.boxes, np.ones(len(sample.boxes)), sample.labels, split.classes)

    assert precision(with_doubts) == 1
    assert precision(lambda sample: with_doubts(sample)[~sample.ignore]) == 1

    sample = next(sample for sample in split if sample.ignore.any())
    region, crowd = torch.tensor(sample.boxes)[None], torch.tensor(sample.ignore)[None]
    targets = SimpleNamespace(boxes=region, crowd=crowd, real=~crowd)
    rules = assigners.MaxIouSettings(pos_iou_thr=0.5, neg_iou_thr=0.4, **SKIP_CROWDS)
    anchors = torch.cat([region, region + 40], dim=1)
    matched = assigners.assign_max_iou(rules, anchors, torch.ones(1, 2, dtype=torch.bool), targets)
    assert matched.tolist() == [[assigners.IGNORED, assigners.BACKGROUND]]


_KILLED = """
import os, pathlib, signal, sys
from edgedet.cli.main import main
from edgedet.label.journal import Journal

owner, name, calls = {}
original = getattr(owner, name)

def dying(*given, **named):
    global calls
    if name != "replace" or ".labelling" not in str(given[1]):
        calls -= 1
    if not calls:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*given, **named)

setattr(owner, name, dying)
try:
    main(sys.argv[1:])
finally:
    print(*sys.modules)
"""


@pytest.mark.exhaustive
def test_it_goes_on_after_each_kill_to_the_same_result(clip, teacher, labelled, tmp_path):
    words = ["label", clip, "--teacher", teacher, "--classes", "vehicle=car+bus", "--images", "30"]

    def run(place):
        command = [sys.executable, "-c", _KILLED.format(place), *words, "-o", tmp_path]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    for place in ("Journal, 'note', 35", "Journal, 'answer', 9", "pathlib.Path, 'replace', 5"):
        assert run(place).returncode == -signal.SIGKILL
    last = run("Journal, 'answer', 1")  # The teacher is not asked again.
    assert last.returncode == 0, last.stderr
    assert files(tmp_path) == files(labelled)
    assert not {"torch", "transformers", "yaml", "matplotlib", "cv2"} & set(last.stdout.split())


def test_an_interrupted_run_goes_on_to_the_same_result(label, labelled, tmp_path, monkeypatch):
    def interrupt(name, calls):
        original, count = getattr(Journal, name), iter(range(calls, -1, -1))

        def dying(*given, **named):
            original(*given, **named)
            if not next(count):
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Journal, name, dying)
            label(tmp_path)

    interrupt("add", 32)
    interrupt("answer", 20)
    seen, judge = [], Judge.__call__
    monkeypatch.setattr(Judge, "__call__", lambda *given: seen.append(1) or judge(*given))
    assert label(tmp_path).picked == 21 + len(seen)
    assert files(tmp_path) == files(labelled)


@pytest.mark.parametrize(
    "correct",
    [
        lambda folder: (folder / "annotations/train.json").write_text("{}"),
        lambda folder: next((folder / "train").iterdir()).unlink(),
        lambda folder: (folder / "train/mine.jpg").write_text("mine"),
        lambda folder: (folder / "label.json").write_text("{}"),
    ],
)
def test_corrections_are_never_lost(label, copy, correct):
    correct(copy)
    before = files(copy)
    with suppress(EdgedetError):
        label(copy)
    with pytest.raises(EdgedetError, match="Choose another folder"):
        label(copy, images=20)
    assert files(copy) == before


def test_a_correction_made_during_a_run_is_kept(label, copy, monkeypatch):
    ask = api.ask_teacher

    def correct_then_ask(*given):
        (copy / "annotations/val.json").write_text("mine")
        ask(*given)

    monkeypatch.setattr(api, "ask_teacher", correct_then_ask)
    with pytest.raises(EdgedetError, match=r"annotations/val\.json"):
        label(copy, images=20)
    assert (copy / "annotations/val.json").read_text() == "mine"


def test_an_unchanged_dataset_is_replaced_only_by_a_whole_one(label, labelled, copy, tmp_path):
    with pytest.raises(EdgedetError, match="found no cat"):
        label(copy, classes="cat", images=12)
    assert files(labelled).items() <= files(copy).items()
    label(copy, images=12)
    assert files(copy) == files(label(tmp_path / "fresh", images=12).folder)
    with pytest.raises(EdgedetError, match="holds an input"):
        label(copy, copy / "train")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": "Car"}, "Did you mean 'car'"),
        ({"teacher": "rtsp://me:secret@127.0.0.1/a"}, "teacher rtsp://127.0.0.1/a does not exist"),
        ({"images": 0}, "2 to 20,000"),
        ({"seconds": float("nan")}, "above 0"),
        ({"score_thr": "bus=0.5"}, "'bus'"),
    ],
)
def test_a_mistake_leaves_nothing(label, tmp_path, options, message):
    with pytest.raises(EdgedetError, match=message):
        label(tmp_path / "new", **options)
    assert not list(tmp_path.iterdir())


def test_two_runs_cannot_share_a_folder(label, tmp_path):
    (tmp_path / ".labelling").mkdir()
    with open_journal(tmp_path / ".labelling/journal.sqlite"):
        with pytest.raises(EdgedetError, match="Another `edgedet label`"):
            label(tmp_path)
        assert (tmp_path / ".labelling/journal.sqlite").exists()


def test_a_folder_with_a_damaged_video(clip, teacher, tmp_path, capsys):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.mp4").write_text("no video")
    with open_source(clip) as frames:
        for frame in frames:
            write_image(tmp_path / f"in/b{frame.index:02}.png", frame.image)
    words = ["label", tmp_path / "in", "--teacher", teacher, "--classes", "car,bus"]
    assert main([*map(str, words), "-o", str(tmp_path / "out")]) == 1
    assert "could not be read in full: 1" in capsys.readouterr().err
    assert len(load_split(tmp_path / "out", "val"))


@pytest.fixture
def camera(tmp_path, true_box):
    """The address of an endless MJPEG stream on this machine, with a login."""
    pictures = []
    for frame in range(14):
        write_image(tmp_path / "frame.jpg", toy_scene(96, 128, [true_box(frame)]))
        pictures.append((tmp_path / "frame.jpg").read_bytes())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=b")
            self.end_headers()
            with suppress(OSError):
                for picture in cycle(pictures):
                    head = f"--b\r\nContent-Type: image/jpeg\r\nContent-Length: {len(picture)}"
                    self.wfile.write(head.encode() + b"\r\n\r\n" + picture + b"\r\n")
                    time.sleep(0.02)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://admin:hunter2@127.0.0.1:{server.server_port}/live?token=hunter3"
        server.shutdown()


def test_a_camera_is_watched_until_ctrl_c(label, camera, tmp_path, monkeypatch):
    add = Journal.add

    def add_until_enough(journal, *given, **facts):
        add(journal, *given, **facts)
        if len(journal.picks()) == 10:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Journal, "add", add_until_enough)
    monkeypatch.setattr("edgedet.label.split.GAP_S", 0.01)
    output = tmp_path / "out"
    assert label(output, camera, fps=50).picked == 10
    assert "utc" in coco(output, "val")["images"][0]
    assert not [name for name, data in files(output).items() if b"hunter" in name.encode() + data]
    with pytest.raises(EdgedetError, match="cannot be made again"):
        label(output, camera, fps=50)


def test_a_version_1_dataset_opens_and_is_known_as_unchanged(label, tmp_path):
    folder = shutil.copytree(STORED / "dataset", tmp_path / "copy")
    split = load_split(folder, "train")
    assert (split.classes, split.notes, split.ignore.any()) == (("car", "bus"), (), True)
    label(folder)
    assert load_split(folder, "train").classes == ("vehicle",)


def test_a_version_1_journal_opens(tmp_path):
    with open_journal(shutil.copy(STORED / "journal.sqlite", tmp_path)) as journal:
        answers = journal.answers(("car", "bus"))
        assert [pick.number for pick in journal.picks()] == sorted(answers)
        assert journal.fact("position")["looked_at"] == 60
        for image in coco(STORED / "dataset", "train")["images"]:
            stored = STORED / "dataset/train" / image["file_name"]
            assert journal.jpeg(image["id"] - 1) == stored.read_bytes()
        assert sum(len(labels.sure) for labels in answers.values())
