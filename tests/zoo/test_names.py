"""Which text is a name, and what is made and kept for one."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from edgedet.cli.main import main
from edgedet.cuda import driver
from edgedet.demo import EXPORTED
from edgedet.engine import builder, trt
from edgedet.errors import EdgedetError
from edgedet.resolve import resolve_model
from edgedet.zoo import catalog, export_process, store
from edgedet.zoo.listing import describe_entry, format_table

NANO = catalog.MODELS["yolox-nano"]
ORIN = driver.Device(ordinal=0, name="Orin", arch=87, integrated=True, multiprocessors=8)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, server):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("EDGEDET_MODELS", "")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    server.files["yolox_nano.onnx"] = EXPORTED.read_bytes()


@pytest.fixture
def exports(monkeypatch):
    """Put the demo's model in place of each conversion, and list their precisions."""
    made = []

    def export(entry, output, precision):
        made.append(precision)
        shutil.copy(EXPORTED, output)

    monkeypatch.setattr(export_process, "export_in_child", export)
    return made


@pytest.fixture
def machine(monkeypatch, exports):
    """A stand-in for a GPU and its builder. It shows which file is chosen, and nothing of plans."""
    state = SimpleNamespace(gpu=ORIN, library="TensorRT 10.3.0", builds=0)

    def build(onnx, output):
        state.builds += 1
        shutil.copy(onnx, output)
        return SimpleNamespace(notes=())

    monkeypatch.setattr(driver, "gpu_problem", lambda: None)
    monkeypatch.setattr(driver, "current_device", lambda: state.gpu)
    monkeypatch.setattr(trt, "builder_package", lambda: state.library)
    monkeypatch.setattr(builder, "load_builder", lambda: state.library)
    monkeypatch.setattr(builder, "build_plan", build)
    return state


def test_a_local_file_or_model_folder_wins_and_a_folder_of_results_does_not():
    assert catalog.find("yolox-nano") is catalog.find("YOLOX-Nano") is NANO
    assert catalog.find(Path("yolox-nano")) is catalog.find("./yolox-nano") is None
    Path("yolox-nano").mkdir()
    assert catalog.find("yolox-nano") is NANO
    Path("yolox-nano", "config.json").touch()
    assert catalog.find("yolox-nano") is None
    shutil.copy(EXPORTED, "yolox-s")
    assert resolve_model("yolox-s") == Path("yolox-s")


def test_listing_and_describing_fetch_and_write_nothing(server, capsys):
    assert main(["models", "--json"]) == 0
    assert [model["name"] for model in json.loads(capsys.readouterr().out)] == list(catalog.MODELS)
    for name in catalog.MODELS:
        assert main(["info", name]) == 0
        assert "Apache-2.0" in capsys.readouterr().out
    assert not server.requests
    assert not list(Path().iterdir())


def test_the_manual_has_the_lists_figures():
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    table = format_table([describe_entry(entry) for entry in catalog.MODELS.values()])
    for name, ap, size, parameters, _, _, extra, *_ in map(str.split, table.splitlines()[1:]):
        assert f"| `{name}` | {ap} | {size} | {parameters} M | {extra} |" in manual


@pytest.mark.parametrize("command", ["models --fetch", "info", "profile"])
def test_a_mistyped_name_gets_the_nearest(capsys, command):
    assert main([*command.split(), "yolox_s"]) == 1
    assert "Did you mean yolox-s?" in capsys.readouterr().err


def test_a_cut_file_is_made_again_with_no_new_download(server, exports):
    file = resolve_model("yolox-nano")
    assert resolve_model("yolox-nano") == file
    file.write_bytes(file.read_bytes()[:5000])
    assert not store.cached(NANO)
    assert resolve_model("yolox-nano").read_bytes() == EXPORTED.read_bytes()
    assert (exports, len(server.requests)) == (["fp32", "fp32"], 1)


def test_a_cut_that_the_server_hides_is_found(server, exports):
    server.lengths, server.cuts = False, [5000]
    with pytest.raises(EdgedetError, match="damaged"):
        resolve_model("yolox-nano")
    assert resolve_model("yolox-nano").exists()


def test_a_folder_that_cannot_be_written_is_named(server, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("EDGEDET_MODELS", "file/models")
    with pytest.raises(EdgedetError, match="Set EDGEDET_MODELS"):
        resolve_model("yolox-nano")
    assert not server.requests


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setattr(catalog, "find_spec", lambda module: module != "transformers")
    with pytest.raises(EdgedetError, match=re.escape("pip install '.[hub]'")):
        resolve_model("detr-resnet-50")
    main(["models"])
    assert "hub (missing)" in capsys.readouterr().out


def test_a_fetched_folder_serves_a_device_with_no_extra_or_right_to_write(
    server, machine, exports, monkeypatch
):
    monkeypatch.setattr(catalog, "find_spec", lambda _: True)
    assert main(["models", "--fetch", "yolox-nano", "rtmdet-s", "--to", "here"]) == 0
    Path("here").rename("there")
    monkeypatch.setenv("EDGEDET_MODELS", "there")
    monkeypatch.setattr(catalog, "find_spec", lambda _: None)
    monkeypatch.setattr(store.os, "access", lambda path, _: Path(path).name != "there")
    before = sorted(Path("there").iterdir())
    for name in ("yolox-nano", "rtmdet-s"):
        assert resolve_model(name, device="cpu").parent == Path("there")
        assert resolve_model(name, device="auto").is_relative_to(Path("cache").absolute())
    assert sorted(Path("there").iterdir()) == before
    assert (len(exports), len(server.requests)) == (4, 1)


def test_each_gpu_and_release_gets_one_plan(machine, exports):
    plans = {resolve_model("yolox-nano", device=device) for device in ("auto", "cuda")}
    for gpu in (replace(ORIN, name="Other"), replace(ORIN, multiprocessors=4), ORIN):
        machine.gpu = gpu
        plans.add(resolve_model("yolox-nano", device="auto"))
    machine.library = "TensorRT 10.7.0"
    plans.add(resolve_model("yolox-nano", device="auto"))
    assert len(plans) == machine.builds == 4
    assert exports == ["fp16"]


def test_the_cpu_or_a_gpu_with_no_tensorrt_gets_the_onnx_file(machine, caplog):
    file = resolve_model("yolox-nano", device="cpu")
    machine.library = None
    assert resolve_model("yolox-nano", device="auto") == file == store.onnx_path(NANO, "cpu")
    assert "needs TensorRT" in caplog.text
    assert not machine.builds


def test_asking_for_a_gpu_that_is_not_there_downloads_nothing(server, monkeypatch):
    monkeypatch.setattr(driver, "gpu_problem", lambda: "there is no driver")
    with pytest.raises(EdgedetError, match="there is no driver"):
        resolve_model("yolox-nano", device="cuda")
    assert not server.requests
