import json
from dataclasses import replace
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture
def benchmark(monkeypatch, tmp_path_factory):
    """Run one small group, and return the exit status and its row."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # Restored afterwards.
    from benchmarks.cli import main

    def run(*words):
        folder = tmp_path_factory.getbasetemp() / "benchmark"
        options = f"--scale 0.25 --rounds 1 --work-dir {folder} --json {folder}/rows.json"
        status = main(["stock-nano", *options.split(), *words])
        (row,) = json.loads((folder / "rows.json").read_text())["rows"]
        return status, row

    return run


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_we_and_the_stock_pipeline_find_the_same_boxes(benchmark, device, capsys):
    status, row = benchmark("--device", device)
    assert (status, row["problem"], row["checked"]) == (0, None, "300 boxes agree")
    assert row["value"] == row["peer_ms"] / row["ours_ms"]
    assert f"{row['value']:.2f}x" in capsys.readouterr().out


def test_a_peer_with_other_boxes_fails_the_run(benchmark, monkeypatch):
    from benchmarks.peers import StockPipeline

    original = StockPipeline.__call__

    def moved(self, frame):
        found = original(self, frame)
        return replace(found, boxes=found.boxes + 3)

    monkeypatch.setattr(StockPipeline, "__call__", moved)
    status, row = benchmark("--device", "cpu")
    assert status == 1 and "missing" in row["problem"]


def test_the_report_replaces_only_an_earlier_report(benchmark, tmp_path, monkeypatch, capsys):
    from benchmarks import cli

    ran = []
    monkeypatch.setitem(cli.GROUPS, "empty", ((), lambda bench: ran.append(bench) or ()))
    report = tmp_path / "rows.json"
    words = ["empty", "--device", "cpu", "--json", str(report)]
    assert cli.main(words) == cli.main([*words, "--scale", "0.5"]) == 0
    assert json.loads(report.read_text())["machine"]["scale"] == 0.5
    assert list(tmp_path.iterdir()) == [report]

    report.write_text('{"images": []}')
    with pytest.raises(SystemExit):
        cli.main(words)
    assert "not a benchmark report" in capsys.readouterr().err
    assert report.read_text() == '{"images": []}' and len(ran) == 2


def test_whole_runs_are_compared_frame_by_frame(benchmark, monkeypatch):
    from benchmarks import ultralytics_rows

    from edgedet.demo import EXPORTED

    def compare(found):
        return ultralytics_rows.compare_runs(run, found, EXPORTED, seeded=False)

    run = [[[10, 10, 50, 50, 0.9, 0], [60, 10, 90, 50, 0.8, 1]], []]
    assert compare(run) == {"checked": "2 boxes agree"}
    assert "1 frames against" in compare(run[:1])["problem"]
    assert "1 of 2 frames" in compare([run[0][:1], []])["problem"]

    int8 = replace(ultralytics_rows.read_spec(EXPORTED), precision="int8")
    monkeypatch.setattr(ultralytics_rows, "read_spec", lambda _: int8)
    assert compare(run) == {"checked": "100% of 4 boxes are on both sides"}
    assert compare([run[0][:1], []]) == {"problem": "67% of 3 boxes are on both sides"}


@pytest.mark.parametrize("changes", [{"boxes": 500, "track": True}, {"kind": "folder"}])
def test_a_workload_gives_every_frame_its_boxes(benchmark, tmp_path, changes):
    from benchmarks.bench import Bench
    from benchmarks.workload_rows import Workload, measure

    bench = Bench(tmp_path, device="cpu", backend="onnx", threads=1, rounds=1, scale=0.01)
    work = Workload(size="240p", annotate=True, **changes)
    row = measure(bench, work)
    assert (row.problem, row.checked) == (None, f"{2 * work.boxes} boxes in 2 frames")
