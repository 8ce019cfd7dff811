"""The kernels compile for real GPUs, once."""

import pytest

from edgedet.cache import read_cache, write_cache
from edgedet.cuda import nvrtc, versions
from edgedet.errors import EdgedetError


@pytest.fixture
def compiler():
    try:
        nvrtc.load_nvrtc()
    except EdgedetError:
        pytest.skip("needs NVRTC")


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.parametrize("arch", [87, 90])
def test_compiles_and_is_cached(compiler, monkeypatch, arch):
    cubin = nvrtc.compiled_kernels.__wrapped__(arch)
    assert cubin.startswith(b"\x7fELF") and b"suppress" in cubin
    monkeypatch.delattr(nvrtc, "compile_kernels")
    assert nvrtc.compiled_kernels.__wrapped__(arch) == cubin


@pytest.mark.parametrize("arch", [30, 990])
def test_a_gpu_that_nvrtc_does_not_know_is_named_with_the_fix(compiler, arch):
    with pytest.raises(EdgedetError, match=rf"NVRTC \d.* which is sm_{arch}\.\nRun: \w+ .*install"):
        nvrtc.compile_kernels(arch)


def test_a_damaged_or_unwritable_cache_is_only_empty(monkeypatch, tmp_path):
    write_cache("kernels", 1, b"code")
    assert (read_cache("kernels", 1), read_cache("kernels", 2)) == (b"code", b"")
    (entry,) = tmp_path.glob("edgedet/kernels/*")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert read_cache("kernels", 1) == b""
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))
    write_cache("kernels", 1, b"code")
    assert read_cache("kernels", 1) == b""


def test_an_nvrtc_newer_than_the_driver_is_named_with_a_fix_that_removes_it(compiler, monkeypatch):
    major = int(nvrtc.load_nvrtc()[1].partition(".")[0])
    monkeypatch.setattr(nvrtc, "read_jetson", lambda: None)
    monkeypatch.setattr(versions, "installed_version", {"nvidia-cuda-nvrtc": "13.0.88"}.get)
    monkeypatch.setattr(nvrtc, "driver_version", lambda: (major, 0))
    nvrtc.load_nvrtc()
    monkeypatch.setattr(nvrtc, "driver_version", lambda: (major - 1, 8))
    with pytest.raises(EdgedetError, match=f"NVRTC is for CUDA {major} and the driver") as caught:
        nvrtc.load_nvrtc()
    fix = "pip uninstall -y nvidia-cuda-nvrtc && pip install '.[tensorrt-cu12]'"
    assert str(caught.value).endswith(fix)


def test_nvrtc_is_of_the_bindings_cuda(compiler):
    """It has force where both of NVRTC's wheels are installed beside cuda-bindings 12."""
    assert nvrtc.load_nvrtc()[1].startswith(f"{versions.bindings_major()}.")
