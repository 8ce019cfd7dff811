"""INT8 keeps the default budget, with a detector that is good enough for a loss to show.

The scores are on images that neither calibration nor the guard has seen. On fewer than 200 of
them, chance alone moves AP by as much as the budget.
"""

from dataclasses import replace

import pytest

from edgedet.analysis.evaluate import evaluate
from edgedet.data.scenes import write_dataset
from edgedet.demo import CHECKPOINT, PRESET
from edgedet.export.api import export_model
from edgedet.quantize.options import Int8Options
from edgedet.quantize.table import read_table, write_table
from edgedet.train.api import train

BUDGET = 0.3  # In AP points, of 100.


@pytest.fixture(scope="module")
def demo_data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("demo"), train=64, val=200)


@pytest.fixture(scope="module")
def fp32_points(demo_data):
    points = 100 * evaluate(PRESET, CHECKPOINT, data=demo_data).summary["AP"]
    assert points > 85
    return points


@pytest.fixture(scope="module")
def default_table(demo_data, tmp_path_factory):
    table = tmp_path_factory.mktemp("budget") / "table.json"
    options = Int8Options(calib=demo_data, table=table)
    export_model(PRESET, CHECKPOINT, table.with_name("m.onnx"), precision="int8", int8=options)
    return table


def points_of(model, data):
    return 100 * evaluate(model, data=data).summary["AP"]


def test_int8_keeps_the_budget(demo_data, fp32_points, default_table):
    table = read_table(default_table)
    assert table.max_drop == BUDGET and table.accuracy.score_shift < 0.01
    assert len(table.recipe.fp16_layers) < len(table.recipe.ranges) / 4
    assert fp32_points - points_of(default_table.with_name("m.onnx"), demo_data) <= BUDGET


def test_ranges_that_are_too_narrow_break_the_budget(
    demo_data, fp32_points, default_table, monkeypatch
):
    table = read_table(default_table)
    ranges = {name: 0.6 * limit for name, limit in table.recipe.ranges.items()}
    write_table("narrow.json", replace(table, recipe=replace(table.recipe, ranges=ranges)))
    options = Int8Options(table="narrow.json")
    # The export's own check would refuse this file before its AP could be measured.
    monkeypatch.setattr("edgedet.export.from_graph.check_file", lambda *arguments: "Not checked.")
    export_model(PRESET, CHECKPOINT, "m.onnx", precision="int8", int8=options)
    assert fp32_points - points_of("m.onnx", demo_data) > BUDGET


def test_qat_reports_the_score_of_its_export(demo_data, fp32_points):
    options = {"train_cfg.max_epochs": 1}
    result = train(PRESET, demo_data, "qat", init=CHECKPOINT, qat=True, options=options)
    export_model(PRESET, result.best, "m.onnx", precision="int8")
    exported = points_of("m.onnx", demo_data)
    assert fp32_points - exported <= BUDGET
    assert exported == pytest.approx(100 * result.metrics["AP"], abs=BUDGET)
