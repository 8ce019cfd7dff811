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
