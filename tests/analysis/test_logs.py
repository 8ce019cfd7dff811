import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from support.text_mutations import mutations

pytest.importorskip("matplotlib")

from edgedet.analysis import figures
from edgedet.analysis.log_plot import plot_training
from edgedet.analysis.log_reader import read_log
from edgedet.analysis.logs.timing import train_time
from edgedet.cli.logs import main
from edgedet.errors import EdgedetError

STYLES = ["edgedet", "2.x", "3.x"]


def run(style, epochs, val=(), loss=1.0):
    """A log with rows at iterations 10 and 20 of each epoch, and an mAP of epoch / 100."""
    rows = {"edgedet": [{"format": 1, "edgedet": "1", "step": 0}], "2.x": [{"seed": 3}]}.get(
        style, []
    )
    for epoch in epochs:
        for at in (10, 20):
            step = 20 * (epoch - 1) + at
            row = {"epoch": epoch, "lr": 0.1, "loss_cls": loss / step, "loss_bbox": 0.5}
            row["time"] = 9.0 if at == 10 else epoch / 10
            row |= {} if style == "3.x" else {"mode": "train", "iter": at}
            rows.append(row | ({} if style == "2.x" else {"step": step}))
        if epoch in val:
            scores = {"bbox_mAP": epoch / 100, "bbox_mAP_s": -1}
            if style == "3.x":
                rows.append(
                    {f"coco/{k}": v for k, v in scores.items()} | {"time": 50, "step": epoch}
                )
            else:
                counter = {"iter": 2500, "lr": 0.1} if style == "2.x" else {"step": step}
                rows.append({"mode": "val", "epoch": epoch, **counter, **scores})
    return lines(rows)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MPLBACKEND", "agg")

    def write(text, name="log.json"):
        Path(name).write_text(text, encoding="utf-8")
        return name

    return write


@pytest.fixture
def plot(monkeypatch):
    """Run plot_curve, and return {label: (x, y)} as drawn."""

    def draw(*words):
        saved = []
        monkeypatch.setattr(figures, "save_figure", lambda figure, path: saved.append(figure))
        assert main(["plot_curve", *words, "--backend", "agg"]) == 0
        drawn = [line for axes in saved[0].axes for line in axes.lines]
        return {line.get_label(): tuple(map(list, line.get_data())) for line in drawn}

    return draw


@pytest.mark.parametrize("style", STYLES)
def test_evaluation_every_five_epochs(log, plot, style):
    path = log(run(style, range(1, 11), val=(5, 10)))
    assert plot(path) == {"log.json_bbox_mAP": ([5, 10], [0.05, 0.1])}
    found = read_log(path)
    assert found.curve("coco/bbox_mAP") == found.curve("bbox_mAP")
    assert found.curve("loss_reg") == found.curve("loss_bbox")
    assert found.curve("loss_cls").x == found.curve("time").x == list(range(10, 201, 10))
    assert all(map(math.isnan, found.curve("bbox_mAP_s").y))


@pytest.mark.parametrize("style", STYLES)
def test_a_run_resumed_at_epoch_7_and_stopped_before_its_last_evaluation(log, plot, style):
    path = log(run(style, range(7, 11), val=(7, 8, 9)))
    drawn = plot(path, "--keys", "bbox_mAP", "loss_cls", "--legend", "map", "loss")
    assert (drawn["map"][0], drawn["loss"][0]) == ([7, 8, 9], list(range(130, 201, 10)))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("joint", ["", '{"mode": "tr', '{"mode": "tr\n', "\0\0\0"])
def test_a_resumed_run_replaces_what_it_repeats(log, style, joint):
    text = run(style, range(1, 5), val=(2, 4)) + joint + run(style, [3, 4, 5], val=[5], loss=2)
    found = read_log(log(text + '{"mode": "train", "epoch": 6, "loss_cls": 0.'))
    curve = found.curve("loss_cls")
    assert curve.x == list(range(10, 101, 10))
    assert [round(x * y) for x, y in zip(curve.x, curve.y, strict=True)] == [1] * 4 + [2] * 6
    assert found.curve("bbox_mAP").x == [2, 5]
    assert "cut or damaged" in found.notes[0]


def test_runs_counted_in_iterations(log):
    old = [{"mode": "train", "epoch": 1 + n // 250, "iter": n, "loss": 1} for n in (100, 200, 300)]
    old.append({"mode": "val", "epoch": 2, "iter": 9, "bbox_mAP": 0.3})
    new = [{"lr": 1, "loss": 1, "iter": n, "step": n} for n in (100, 200, 300)]
    new.append({"coco/bbox_mAP": 0.3, "step": 300})
    for rows in (old, new):
        found = read_log(log(lines(rows)))
        assert found.curve("loss").x == [100, 200, 300]
        assert (found.curve("bbox_mAP").x, found.val_axis) == ([300], "iter")


def test_scores_in_a_training_row_and_losses_in_a_validation_row(log):
    rows = [{"mode": "train", "epoch": 3, "iter": 50, "loss": 2, "bbox_mAP": 0.3}]
    found = read_log(log(lines([*rows, {"mode": "val", "epoch": 3, "iter": 9, "loss": 5}])))
    assert (found.curve("bbox_mAP").x, found.curve("bbox_mAP").axis) == ([3], "epoch")
    assert (found.curve("loss").y, found.curve("val/loss").y) == ([2], [5])


def test_labels_go_by_log_and_then_by_key(log, plot):
    paths = log(run("2.x", [1, 2]), "a.json"), log(run("3.x", [1, 2, 3]), "b.json")
    flags = ["--start-epoch", "2", "--eval-interval", "1", "--title", "t", "--style", "ticks"]
    drawn = plot(*paths, "--keys", "lr", "loss_reg", "--legend", *"wxyz", *flags)
    assert drawn["x"] == ([30, 40], [0.5] * 2) and drawn["y"] == ([30, 40, 50, 60], [0.1] * 4)


def test_one_row_plots_and_none_is_an_error(log):
    header, row, *_ = run("edgedet", [1]).splitlines(keepends=True)
    line = plot_training(log(header + row), "curves.png").axes[0].lines[0]
    assert (list(line.get_xdata()), line.get_marker()) == ([10], "o")
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(EdgedetError, match="no training or validation rows"):
        plot_training(log(header), "curves.png")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--keys acc", "Its keys are: lr, loss_cls, loss_bbox, time, bbox_mAP, bbox_mAP_s"),
        ("--legend a b", "2 labels for 1 curves"),
        ("--out log.json", "also an input"),
        ("--out a.doc", "in that format"),
        ("--style plaid", "no style"),
        ("--backend nonesuch", "back end"),
        ("--start-epoch 9", "ends before"),
    ],
)
def test_mistakes_are_explained(log, capsys, flags, message):
    text = run("edgedet", [1], val=[1])
    assert main(["plot_curve", log(text), *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert Path("log.json").read_text() == text


def test_a_newer_format_is_refused(log):
    with pytest.raises(EdgedetError, match="log format 2"):
        read_log(log(run("edgedet", [1]).replace('"format": 1', '"format": 2')))


def test_with_no_display_the_script_writes_a_new_file(log, monkeypatch):
    root = Path(__file__).parents[2]
    monkeypatch.setenv("PYTHONPATH", str(root))
    mine = log("mine", "curve.png")
    words = ["plot_curve", log(run("edgedet", [1])), "--keys", "loss_cls", "--legend", "$猫^$"]
    done = subprocess.run(
        [sys.executable, root / "tools/analyze_logs.py", *words], capture_output=True
    )
    assert (done.returncode, done.stdout.strip()) == (0, b"save curve to: curve-2.png")
    assert Path(mine).read_text() == "mine"
    assert main([*words, "--out", "new/losses.pdf"]) == 0
    assert Path("new/losses.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("style", STYLES)
def test_train_time(log, capsys, style):
    path = log(run(style, [7, 8, 9], val=[8]))
    assert main(["cal_train_time", path]) == 0
    assert capsys.readouterr().out.splitlines()[1:5] == [
        "slowest epoch 9, average time is 0.9000 s/iter",
        "fastest epoch 7, average time is 0.7000 s/iter",
        "time std over epochs is 0.0816",
        "average iter time: 0.8000 s/iter",
    ]
    assert main(["cal_train_time", path, "--include-outliers"]) == 0
    assert "average iter time: 4.9000" in capsys.readouterr().out


@pytest.mark.parametrize("style", STYLES)
def test_mutations(tmp_path, style):
    file, read = tmp_path / "log.json", 0
    for data in mutations(run(style, [1, 2], val=(1, 2)).encode(), 300):
        file.write_bytes(data)
        try:
            found = read_log(file)
            curves = [found.curve(key) for key in ("loss_cls", "bbox_mAP")]
            assert math.isfinite(train_time(found).mean)
        except EdgedetError as error:
            assert len(str(error).splitlines()) <= 3
        else:
            read += 1
            assert all(curve.x == sorted(set(curve.x)) for curve in curves)
    assert 100 < read < 300


def test_real_logs(test_data):
    old = read_log(test_data / "data/mmdet-logs/faster_rcnn_r50_2.x.log.json")
    assert old.curve("loss_reg").x == list(range(50, 12 * 29300 + 1, 50))
    assert (old.curve("bbox_mAP").x, old.curve("bbox_mAP").y[-1]) == (list(range(1, 13)), 0.376)
    new = read_log(test_data / "data/mmdet-logs/rtmdet_balloon_3.x.json")
    assert (new.curve("bbox_mAP").x, len(new.curve("time").x)) == ([10, 20, 30, 40], 40)
    assert len(train_time(new).by_epoch) == 40
