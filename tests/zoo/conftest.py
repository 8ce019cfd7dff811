import pytest
from support.file_server import serve_files


@pytest.fixture
def server(monkeypatch):
    """A server on loopback, which also stands in for the makers'."""
    with serve_files() as running:
        monkeypatch.setenv("EDGEDET_MIRROR", running.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield running
