import os
import pickle
from importlib.util import find_spec
from pathlib import Path

import pytest

import edgedet  # noqa: F401 (It turns telemetry off, also for tests that import ONNX Runtime.)

# The same results with and without the extra. Tests of OpenVINO ask for it by name, and
# EDGEDET_BACKEND=auto runs the whole suite on it.
os.environ.setdefault("EDGEDET_BACKEND", "onnxruntime")

# The device side's tests also run in a plain install, which has no PyTorch.
if not find_spec("torch"):
    collect_ignore = ["config", "export", "models", "quantize", "train"]
elif find_spec("yapf"):  # Tests import MMEngine too, and workers would race for yapf's cache.
    from edgedet.config.mmengine_files import import_yapf

    import_yapf()

# These take the longest. They start first, so that no worker is left alone with one at the end.
SLOW_FILES = [
    "tests/models/test_mmdet_reference.py",
    "tests/train/test_runs.py",
    "tests/quantize/test_budget.py",
    "tests/quantize/test_int8.py",
    "tests/export/test_export.py",
    "tests/export/test_check.py",
    "tests/models/test_checkpoints.py",
    "tests/test_offline.py",
    "tests/test_demo.py",
    "tests/kernels/test_on_host.py",
]


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run tests with that marker")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        left_out = [item for item in items if item.get_closest_marker("exhaustive")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    if hasattr(config, "workerinput"):  # Under xdist.
        ranks = {config.rootpath / name: rank for rank, name in enumerate(SLOW_FILES)}
        items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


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


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    """A dataset and the `TrainResult` of a tiny retinanet-nano that finds some of its shapes.

    It is trained once for all of xdist's workers, so tests must not change its files.
    """
    from filelock import FileLock
    from support.training import SIZE, quick_train

    from edgedet.data.scenes import write_dataset

    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    stored = shared / "learned.pickle"
    with FileLock(shared / "learned.lock"):
        if not stored.exists():
            data = write_dataset(tmp_path_factory.mktemp("data"), train=64, val=16, size=SIZE)
            options = {"train_cfg.max_epochs": 12, "optim_wrapper.optimizer.lr": 0.006}
            options |= {"model.neck.out_channels": 32, "model.bbox_head.feat_channels": 32}
            result = quick_train(data, tmp_path_factory.mktemp("run"), options=options)
            stored.write_bytes(pickle.dumps((data, result)))
    return pickle.loads(stored.read_bytes())


@pytest.fixture
def brief_export_check(monkeypatch):
    """Export checks its file on the first image alone, as each takes seconds with a large model."""
    from edgedet.export import reference

    choose = reference.choose_images
    monkeypatch.setattr(reference, "choose_images", lambda *arguments: choose(*arguments)[:1])
    # This part compares the first image with the second, and the tiny models cover it.
    monkeypatch.setattr("edgedet.runtime.parity.check.check_colour_order", lambda *arguments: None)
