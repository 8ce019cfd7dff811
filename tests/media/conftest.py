import pytest
from support.toy import toy_model

from edgedet.detector import Detector


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return toy_model(tmp_path_factory.mktemp("model") / "toy.onnx")


@pytest.fixture(scope="session")
def detector(model):
    with Detector(model, threads=1) as opened:
        yield opened


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
