import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support.mutations import json_mutations
from support.toy import toy_model, toy_scene

from edgedet.analysis.profile import split_source
from edgedet.analysis.profile_run import ProfileOptions, profile_model, summarise
from edgedet.analysis.profiling.report import Latency, ProfiledLayer, read_report, report_json
from edgedet.analysis.profiling.sensors import Monitor
from edgedet.cli.main import main


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy_model("a.onnx")
    (tmp_path / "frames").mkdir()
    for index in range(3):
        scene = toy_scene(48, 64, [(4, 4, 16, 16), (40, 24, 56, 40)])
        Image.fromarray(scene).save(f"frames/{index}.png")
    return tmp_path


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    path = toy_model(tmp_path_factory.mktemp("profile") / "toy.onnx", batch=2)
    return profile_model(path, ProfileOptions(frame_size=(60, 80), runs=5, threads=1))


def test_percentiles_are_measured_times():
    assert summarise(range(1000, 0, -1)) == Latency(p50=500, p90=900, p99=990, worst=1000)
    assert summarise([7.0]) == Latency(p50=7, p90=7, p99=7, worst=7)


def test_what_is_measured(measured):
    assert (measured.runs, measured.batch, measured.frame_size) == (5, 2, (60, 80))
    assert list(measured.stages_ms) == ["letterbox", "network", "decode", "nms"]
    assert 2000 / measured.latency_ms.worst <= measured.throughput_fps
    convolutions = [layer for layer in measured.layers if "(Conv)" in layer.name]
    assert [layer.precision for layer in convolutions] == ["fp32"] * 3
    assert measured.gpu_memory_mb is None and measured.conditions.device


def test_models_and_a_report_side_by_side_with_no_training_packages(folder, measured):
    toy_model("[bold]模型", nms="onnx")
    (folder / "saved.json").write_text(report_json([measured]))
    for name in ("torch", "matplotlib"):  # The folder comes first in `sys.path`.
        (folder / f"{name}.py").write_text("raise SystemExit('imported')")
    words = "a.onnx saved.json [bold]模型 frames --runs 4 --json r.json -o p.png --budget 1e6"
    command = [sys.executable, "-m", "edgedet", "profile", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    for text in ("[bold]模型", "toy.onnx", "Latency p99", "Stage: read", "Cold start", "(Conv)"):
        assert text in done.stdout
    first, saved, last = read_report("r.json")
    assert saved == measured
    assert (first.boxes_per_frame, first.source, last.runs) == (2, "frames", 4)
    assert list(last.stages_ms) == ["read", "letterbox", "network"]
    colours = {colour for _, colour in Image.open("p.png").getcolors(1 << 16)}
    assert colours >= {(0, 0x72, 0xB2), (0xE6, 0x9F, 0), (0, 0x9E, 0x73)}


@pytest.mark.parametrize(("budget", "status"), [("9", 0), ("8.9", 1)])
def test_the_budget_applies_to_p99_and_the_outputs_are_still_written(
    folder, measured, budget, status, capsys
):
    slow = replace(measured, latency_ms=Latency(p50=1.0, p90=2.0, p99=9.0, worst=50.0))
    slow = replace(slow, conditions=replace(slow.conditions, throttled=("power limit",)))
    (folder / "r.json").write_text(report_json([slow]))
    assert main(["profile", "r.json", "--budget", budget, "--json", "-", "-o", "p.PDF"]) == status
    printed = capsys.readouterr()
    assert json.loads(printed.out)["profiles"][0]["latency_ms"]["p99"] == 9
    assert ("over the budget" in printed.err) == bool(status)
    assert "throttled while toy.onnx was timed: power limit" in printed.err
    assert (folder / "p.PDF").read_bytes().startswith(b"%PDF")


def test_the_last_argument_may_be_a_source(folder):
    toy_model("unsuffixed")
    for source in ("frames", "frames/0.png", "0", "rtsp://camera/a", "x" * 5000, "missing.mp4"):
        assert split_source(["a.onnx", source]) == (["a.onnx"], source)
    for model in ("unsuffixed", "missing.plan", "r.json"):
        assert split_source(["a.onnx", model]) == (["a.onnx", model], None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.onnx missing.plan", "does not exist"),
        ("a.onnx missing.mp4", "does not exist"),
        ("a.onnx --json a.onnx", "also an input"),
        ("a.onnx frames -o frames/1.png", "also an input"),
        ("a.onnx --json p.png -o ./p.png", "two outputs"),
        ("a.onnx -o p.txt", ".png"),
        ("a.onnx --runs 0", "runs"),
        ("a.onnx --budget nan", "--budget"),
        ("a.onnx --frame-size 640", "--frame-size"),
        ("a.onnx --frame-size 0x9", "sides"),
        ("a.onnx --device cuda", "runs on the CPU"),
        ("rtsp://me:secret@camera/a a.onnx", "Give the source last"),
    ],
)
def test_mistakes_get_a_short_error_and_change_nothing(folder, words, message, capfd):
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    assert main(["profile", *words.split()]) == 1
    error = capfd.readouterr().err
    assert message in error and len(error.splitlines()) <= 3 and "secret" not in error
    assert before == {path: path.read_bytes() for path in folder.rglob("*.*")}


def test_a_mutated_report_gives_a_result_or_a_clear_error(folder, measured, capsys):
    small = replace(measured, layers=(ProfiledLayer("conv", "int8", 1.0),))
    statuses = set()
    for report, _ in json_mutations(json.loads(report_json([small, small])), 80):
        (folder / "r.json").write_text(json.dumps(report))
        statuses.add(main(["profile", "r.json", "-o", "p.jpg"]))
        assert len(capsys.readouterr().err.splitlines()) <= 3
    assert statuses == {0, 1}


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def rails(monitor, **milliamperes):
    files = {}
    for channel, (label, current) in enumerate(milliamperes.items(), 1):
        values = {f"in{channel}_label": label, f"in{channel}_input": 5000}
        for name, value in {**values, f"curr{channel}_input": current}.items():
            files[f"sys/class/hwmon/{monitor}/{name}"] = value
    return files


THOR = {"sys/class/hwmon/hwmon5/name": "ina238", "sys/class/hwmon/hwmon5/power1_input": 31_000_000}


@pytest.mark.parametrize(
    ("sensors", "watts"),
    [
        (rails("hwmon1", VDD_IN=1400, VDD_CPU_GPU_CV=500, VDD_SOC=300), 7),
        (
            rails("hwmon2", VDD_GPU_SOC=2000, VDD_CPU_CV=400, VIN_SYS_5V0=800)
            | rails("hwmon3", NC=0, VDDQ_VDD2_1V8AO=100),
            16,
        ),
        (rails("hwmon4", VDD_GPU=1000, VIN_SYS_5V0=800) | THOR, 31),
        ({}, None),
    ],
)
def test_a_jetsons_sysfs(tmp_path, sensors, watts):
    """The files are laid out as NVIDIA and the kernel document them. No Jetson wrote them."""
    gpu, thermal = "sys/class/devfreq/17000000.gpu/cur_freq", "sys/class/thermal"
    counter = "sys/class/hwmon/hwmon0/oc3_event_cnt"
    files = {
        "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3",
        "sys/devices/system/cpu/cpufreq/policy0/scaling_cur_freq": 1_728_000,
        f"{thermal}/thermal_zone0/temp": 51_500,
        f"{thermal}/thermal_zone1/temp/unreadable": "",
        f"{thermal}/cooling_device0/type": "pwm-fan",
        f"{thermal}/cooling_device0/cur_state": 2,
        f"{thermal}/cooling_device1/type": "gpu-throttle-alert",
        gpu: 1_000_000_000,
        counter: 40,
    }
    write_files(tmp_path, files | sensors)
    monitor = Monitor(on_gpu=True, root=tmp_path)
    monitor.sample()
    assert monitor.conditions().throttled == ()
    write_files(
        tmp_path, {gpu: 600_000_000, counter: 41, f"{thermal}/cooling_device1/cur_state": 1}
    )
    monitor.sample()
    found = monitor.conditions()
    assert "JetPack 6" in found.device and found.clocks_mhz == {"GPU": 800, "CPU": 1728}
    assert (found.power_w, found.temperature_c) == (watts, 51.5)
    assert found.throttled == ("over-current", "temperature")


@pytest.mark.gpu
@pytest.mark.builder
def test_a_plan(folder):
    from edgedet.engine.builder import build_plan

    found = profile_model(
        build_plan("a.onnx", "a.plan", progress=False).path, ProfileOptions(runs=50)
    )
    assert {"letterbox", "network", "download"} <= found.stages_ms.keys()
    assert found.layers and found.gpu_memory_mb is not None
    assert np.isfinite(list(found.conditions.clocks_mhz.values())).all()
