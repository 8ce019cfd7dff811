"""`edgedet doctor`, and what an install asks for on a Jetson."""

import configparser
import json
import os
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from edgedet import doctor
from edgedet.cli.main import main
from edgedet.cuda import driver
from edgedet.cuda.jetson import Jetson, read_jetson
from edgedet.engine import trt
from edgedet.errors import EdgedetError


def test_reports_this_machine(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_TRAINING", ("not_installed",))
    status = main(["doctor", "--json"])
    found = {each["name"]: each for each in json.loads(capsys.readouterr().out)}
    assert (found["GPU"]["status"] == "ok") == driver.gpu_available()
    assert found["NumPy"]["status"] == "ok" and "'.[train]'" in found["Training"]["fix"]
    assert all(each["fix"] for each in found.values() if each["status"] != "ok")
    assert status == any(each["status"] == "problem" for each in found.values())


def test_a_broken_package_is_a_problem_with_a_command(capsys, monkeypatch, tmp_path):
    (tmp_path / "broken_av.py").write_text("raise OSError('libavcodec.so: wrong ELF class')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(doctor, "_REQUIRED", {"broken_av": ("PyAV", "av")})
    monkeypatch.setattr(doctor, "_TRAINING", ("not_installed",))
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "wrong ELF class" in output and "pip install --force-reinstall --no-deps av" in output


def test_bindings_newer_than_the_driver_are_named(monkeypatch):
    monkeypatch.setattr(driver, "driver_version", lambda: (12, 6))
    monkeypatch.setattr(driver, "bindings_major", lambda: 13)
    assert (
        driver.gpu_problem.__wrapped__()
        == "cuda-bindings is for CUDA 13 and the driver for CUDA 12"
    )


def test_torchvision_with_no_kernels_for_a_device_is_named(monkeypatch):
    torchvision = pytest.importorskip("torchvision")
    from edgedet.cuda.torch_support import require_torch_kernels

    def nms(*_):
        raise RuntimeError("CUDA error: no kernel image is available\nMore advice")

    require_torch_kernels("cpu")
    monkeypatch.setattr(torchvision.ops, "nms", nms)
    with pytest.raises(EdgedetError, match=r"^torchvision \S+ cannot .* available\.\nInstall"):
        require_torch_kernels("cpu")


@pytest.mark.parametrize(("major", "revision", "jetpack"), [(36, "4.3", 6), (39, "2.0", 7)])
def test_recognises_jetpack(tmp_path, major, revision, jetpack):
    assert read_jetson(tmp_path) is None
    for name, text in {
        "etc/nv_tegra_release": f"# R{major} (release), REVISION: {revision}, GCID: 1",
        "sys/firmware/devicetree/base/model": "NVIDIA Jetson AGX Orin\0",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    wanted = f"NVIDIA Jetson AGX Orin, Jetson Linux {major}.{revision}, JetPack {jetpack}"
    assert str(read_jetson(tmp_path)) == wanted


def test_the_usual_jetson_mistakes(monkeypatch, tmp_path):
    (tmp_path / "nvpmodel").write_text("#!/bin/sh\necho 'NV Power Mode: 15W'; echo 0\n")
    (tmp_path / "nvpmodel").chmod(0o755)
    monkeypatch.setitem(os.environ, "PATH", str(tmp_path))
    monkeypatch.setattr(
        doctor, "installed_version", {"numpy": "2.2.0", "opencv-python": "4.12"}.get
    )
    found = {each.name: each for each in doctor.check_jetson(Jetson("Orin", (36, 3, 0)))}
    assert "JetPack 6.1" in found["Jetson"].fix and "numpy<2" in found["NumPy"].fix
    assert found["OpenCV"].fix == "Run: pip uninstall opencv-python"
    assert found["Power mode"].detail == "15W" and "nvpmodel -m" in found["Power mode"].fix
    assert found["Video decoder"].status == "missing"


def test_the_decoder_is_looked_for_as_infer_looks_for_it(monkeypatch):
    monkeypatch.setattr("edgedet.media.gstreamer.has_element", "nvv4l2decoder".__eq__)
    found = {each.name: each for each in doctor.check_jetson(Jetson("Orin", (36, 4, 3)))}
    assert found["Video decoder"].status == "ok"


def test_an_onnx_runtime_that_would_abort_is_a_problem(monkeypatch):
    def refuse():
        raise EdgedetError("It crashes.\nRun: pip install another")

    monkeypatch.setattr(doctor, "load_onnxruntime", refuse)
    wanted = doctor.Finding("ONNX Runtime", "problem", "It crashes.", "Run: pip install another")
    assert wanted in doctor._required()


def test_a_cuda_12_driver_is_sent_to_an_extra_with_only_cuda_12s_packages(monkeypatch):
    monkeypatch.setattr(trt, "driver_version", lambda: (12, 8))
    monkeypatch.setattr(trt, "read_jetson", lambda: None)
    assert trt.install_advice(trt.CLASSIC).endswith("pip install '.[tensorrt-cu12]'")
    wanted = requirements("5.15.0-119-generic", ["tensorrt-cu12"])
    assert {"tensorrt-cu12", "nvidia-cuda-nvrtc-cu12"} <= set(wanted)
    assert not {"tensorrt", "nvidia-cuda-nvrtc"} & set(wanted)
    assert list(wanted["cuda-bindings"].filter(["12.9", "13.1"])) == ["12.9"]


def requirements(kernel, extras=("tensorrt", "rtx")):
    """Return what pip asks for with these extras, under a Linux kernel of this name."""
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")
    lists = [setup["options"]["install_requires"]]
    lists += [setup["options.extras_require"][extra] for extra in extras]
    wanted = {}
    for each in map(Requirement, filter(None, "".join(lists).splitlines())):
        if not each.marker or each.marker.evaluate(
            {"platform_release": kernel, "sys_platform": "linux"}
        ):
            wanted[each.name] = each.specifier & wanted.get(each.name, "")
    return wanted


@pytest.mark.parametrize(
    ("kernel", "bindings"),
    [("5.15.148-tegra", "12.9"), ("5.15.148-rt-tegra", "12.9"), ("6.8.12-tegra", "13.1")],
)
def test_an_install_leaves_jetpacks_packages_alone(kernel, bindings):
    wanted = requirements(kernel)
    assert not [
        name for name in wanted if name.startswith(("opencv", "torch", "tensorrt", "nvidia"))
    ]
    assert list(wanted["numpy"].filter(["1.26.4", "2.2.0"])) == ["1.26.4"]
    assert list(wanted["cuda-bindings"].filter(["12.9", "13.1"])) == [bindings]


def test_a_desktop_gets_bindings_tensorrt_and_nvrtc():
    wanted = requirements("5.15.0-119-generic")
    assert {"cuda-bindings", "tensorrt", "nvidia-cuda-nvrtc"} <= set(wanted)
    assert "2.2.0" in wanted["numpy"] and "13.1" in wanted["cuda-bindings"]


def test_extras_are_reported_by_their_records(monkeypatch):
    monkeypatch.setattr(doctor, "installed_version", {"transformers": "5.27.0"}.get)
    hub, openvino, *_ = doctor._extras()
    assert (hub.status, hub.detail) == ("ok", "transformers 5.27.0")
    assert openvino.status == "missing"
    assert "'.[openvino]'" in openvino.fix
