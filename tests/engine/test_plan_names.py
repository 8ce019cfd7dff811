"""With no -o, a build replaces only its own earlier plan."""

from pathlib import Path

import pytest
from support.toy import toy_model

from edgedet.cli.main import main
from edgedet.engine.builder import builder_available
from edgedet.engine.plan_names import default_plan_path
from edgedet.formats.plan_file import read_plan_spec


def build(source, name):
    Path(source).parent.mkdir(parents=True, exist_ok=True)
    toy_model(Path(source), classes=(name,))
    assert main(["build", source]) == 0
    return {plan.name: read_plan_spec(plan).classes[0] for plan in Path("engines").iterdir()}


def test_files_of_one_name_keep_a_plan_each(monkeypatch, tmp_path):
    if not builder_available():
        pytest.skip("needs a TensorRT builder")
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    build("cars/model.onnx", "car")
    both = {"model.plan": "car", "people-model.plan": "person"}
    assert build("people/model.onnx", "person") == both
    assert sorted(build("old/people/model.onnx", "child").values()) == ["car", "child", "person"]

    monkeypatch.chdir(tmp_path)
    monkeypatch.chdir(Path("project").rename("moved"))
    rebuilt = build(str(Path("cars/model.onnx").absolute()), "van")
    assert len(rebuilt) == 3 and rebuilt["model.plan"] == "van"
    Path("engines/model.plan").unlink()
    assert default_plan_path("model", "people/model.onnx").name == "people-model.plan"


def test_a_file_of_unknown_origin_keeps_its_name(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert default_plan_path("m", "cars/m.onnx") == Path("engines/m.plan")
    Path("engines").mkdir()
    Path("engines/m.plan").write_bytes(b"ftrt from another tool")
    assert default_plan_path("m", "cars/m.onnx") == Path("engines/cars-m.plan")
