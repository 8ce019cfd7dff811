import os
from importlib.util import find_spec
from pathlib import Path

import pytest

import edgedet  # noqa: F401 (It turns telemetry off, also for tests that import ONNX Runtime.)

# The device side's tests also run in a plain install, which has no PyTorch.
if not find_spec("torch"):
    collect_ignore = ["config", "export", "models", "quantize", "train"]
elif find_spec("yapf"):  # Tests import MMEngine too, and workers would race for yapf's cache.
    from edgedet.config.mmengine_files import import_yapf

    import_yapf()


def _has_gpu():
    try:
        from cuda.bindings import driver

        return driver.cuInit(0)[0] == driver.CUresult.CUDA_SUCCESS
    except (ImportError, RuntimeError):
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("builder") and not any(map(find_spec, ("tensorrt", "tensorrt_rtx"))):
        pytest.skip("needs a TensorRT builder")


@pytest.fixture(scope="session")
def test_data():
    """The folder of real datasets, videos and logs."""
    folder = os.environ.get("EDGEDET_TEST_DATA")
    if not folder:
        pytest.skip("EDGEDET_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def stock_configs():
    """The configs in MMDetection's wheel, which is installed without its dependencies."""
    package = find_spec("mmdet")
    if package is None:
        pytest.skip("needs MMDetection's configs: pip install --no-deps mmdet==3.3.0")
    return Path(package.origin).parent / ".mim" / "configs"


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small generated COCO dataset."""
    from edgedet.data.scenes import write_dataset

    return write_dataset(tmp_path_factory.mktemp("scenes"), train=16, val=6, size=(96, 128))
