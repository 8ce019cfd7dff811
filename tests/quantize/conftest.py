import pytest


@pytest.fixture(scope="session")
def data(learned):
    return learned[0]


@pytest.fixture(scope="session")
def trained(learned):
    """The preset and the checkpoint of a tiny detector that finds some of the shapes."""
    return "retinanet-nano", learned[1].best


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
