"""The downloader, against a server on loopback."""

import hashlib
import random
import socket
import subprocess
import sys
import threading
from urllib.error import URLError
from urllib.request import Request

import pytest

from edgedet.errors import EdgedetError
from edgedet.zoo.download import _NoDowngrade, download

DATA = b"\x08" + random.Random(0).randbytes(99_999)
NEWER = b"\x08" + random.Random(1).randbytes(99_999)
GIVES_UP = [30_000, 0, 0, 0]
MAKERS_URL = "https://download.openmmlab.com/some/folder/m.bin"
IN_A_CHILD = """
import sys
from pathlib import Path
from edgedet.cli.main import run_guarded
from edgedet.zoo.download import download
{}
sys.exit(run_guarded(lambda: download(sys.argv[1], Path(sys.argv[2]), "it") and 0))
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "cache" / "m.bin"


@pytest.fixture
def fetch(server, file):
    server.files["m.bin"] = DATA
    return lambda name="m.bin", **options: download(f"{server.url}/{name}", file, "it", **options)


def starts(server):
    return [start for _, start in server.requests]


def left(file):
    return [path.name for path in file.parent.iterdir() if path.suffix != ".lock"]


def child(server, file, setup=""):
    command = [sys.executable, "-c", IN_A_CHILD.format(setup), f"{server.url}/m.bin", file]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_a_file_is_fetched_once(server, fetch, file):
    assert fetch().read_bytes() == fetch().read_bytes() == DATA
    assert starts(server) == [0]
    assert left(file) == ["m.bin"]


@pytest.mark.parametrize("validator", ["etag", "date"])
def test_a_cut_download_goes_on_for_as_long_as_it_gains(server, fetch, validator):
    server.validator, server.cuts = validator, [15_000] * 6
    assert fetch().read_bytes() == DATA
    assert starts(server) == list(range(0, 100_000, 15_000))


def test_the_next_run_resumes(server, fetch, file):
    server.cuts = list(GIVES_UP)
    with pytest.raises(EdgedetError, match="ended after 30,000 of 100,000 bytes"):
        fetch()
    assert not file.exists()
    assert fetch().read_bytes() == DATA
    assert starts(server)[-1] == 30_000


@pytest.mark.parametrize("heeds_if_range", [True, False])
@pytest.mark.parametrize("newer", [NEWER, NEWER[:500]], ids=["as long", "shorter"])
def test_two_versions_are_never_joined(server, fetch, heeds_if_range, newer):
    server.cuts, server.if_range = list(GIVES_UP), heeds_if_range
    with pytest.raises(EdgedetError):
        fetch()
    server.files["m.bin"] = newer
    assert fetch().read_bytes() == newer


def test_bytes_from_another_address_are_not_continued(server, fetch):
    server.cuts, server.validator = list(GIVES_UP), "date"
    with pytest.raises(EdgedetError):
        fetch()
    server.files["other.bin"] = NEWER
    assert fetch("other.bin").read_bytes() == NEWER


@pytest.mark.parametrize("validator", ["weak", None])
def test_with_no_strong_validator_it_starts_again(server, fetch, validator):
    server.validator, server.cuts = validator, [30_000]
    assert fetch().read_bytes() == DATA
    assert starts(server) == [0, 0]


def test_a_server_that_ignores_range(server, fetch):
    server.ranges, server.cuts = False, [30_000]
    assert fetch().read_bytes() == DATA
    assert starts(server) == [0, 30_000]


def test_a_server_that_always_cuts_is_given_up(server, fetch):
    server.ranges, server.cuts = False, [30_000] * 50
    with pytest.raises(EdgedetError, match="the connection ended"):
        fetch()
    assert len(server.requests) == 4


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_download_resumes_through_a_redirect(server, fetch, status):
    server.redirects["release"], server.cuts = (status, "/m.bin?signature=1"), [30_000]
    assert fetch("release").read_bytes() == DATA
    assert server.requests[2:] == [("release", 30_000), ("m.bin", 30_000)]


def test_a_redirect_cannot_loop_or_drop_encryption(server, fetch):
    server.redirects["loop"] = (302, "/loop")
    with pytest.raises(EdgedetError, match="302") as error:
        fetch("loop")
    assert len(str(error.value).splitlines()) == 2
    secure = Request(server.url.replace("http", "https"))
    with pytest.raises(URLError, match="not encrypted"):
        _NoDowngrade().redirect_request(secure, None, 302, "Found", {}, server.url)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (b"\xef\xbb\xbf\r\n<HTML>", "a web page"),
        (b"", "an empty file"),
        (NEWER, "SHA-256"),
    ],
    ids=["page", "page with a mark", "empty", "other bytes"],
)
def test_something_else_is_not_kept(server, fetch, file, sent, cause):
    start = hashlib.sha256(DATA).hexdigest()[:8]
    server.files["m.bin"] = sent
    with pytest.raises(EdgedetError, match=cause):
        fetch(sha256_start=start)
    assert not left(file)
    server.files["m.bin"] = DATA
    assert fetch(sha256_start=start).read_bytes() == DATA


def test_a_missing_file_and_no_server_say_what_to_do(fetch, file):
    with pytest.raises(EdgedetError, match="answered 404") as error:
        fetch("absent.bin?token=s3cret")
    assert "s3cret" not in str(error.value)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(EdgedetError, match="refused") as error:
            download(f"http://127.0.0.1:{deaf.getsockname()[1]}/m.bin", file, "it")
    assert f"save it as {file}" in str(error.value)


def test_a_silent_server_counts_as_a_cut(server, fetch, monkeypatch):
    monkeypatch.setattr("edgedet.zoo.download._read", _silent_once())
    assert fetch().read_bytes() == DATA
    assert len(server.requests) == 2


def _silent_once():
    from edgedet.zoo.download import _read

    class Silent:
        def read1(self, _):
            raise TimeoutError("timed out")

    first = [Silent()]
    return lambda response: _read(first.pop() if first else response)


def test_a_mirror_stands_in_for_the_makers_alone(server, fetch, file, tmp_path, monkeypatch):
    assert download(MAKERS_URL, tmp_path / "served", "it").read_bytes() == DATA
    folder = tmp_path / "usb stick é #1"
    folder.mkdir()
    (folder / "m.bin").write_bytes(NEWER)
    monkeypatch.setenv("EDGEDET_MIRROR", str(folder))
    assert download(MAKERS_URL, tmp_path / "copied", "it").read_bytes() == NEWER
    assert fetch().read_bytes() == DATA
    with pytest.raises(EdgedetError, match="Check EDGEDET_MIRROR"):
        download(f"{MAKERS_URL}2", tmp_path / "absent", "it")


def test_a_mirrors_login_goes_nowhere(server, file, monkeypatch):
    monkeypatch.setenv("EDGEDET_MIRROR", server.url.replace("//", "//me:s3cret@"))
    with pytest.raises(EdgedetError, match="with a login") as error:
        download(MAKERS_URL, file, "it")
    assert "s3cret" not in str(error.value)
    assert not server.requests


def test_a_full_disk_is_named_and_not_left_full(server, fetch, file):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    assert f"error: Cannot write {file}" in child(server, file, limit).communicate()[1]
    assert not left(file)


def test_two_processes_share_one_download(server, fetch, file):
    asked, release = threading.Event(), threading.Event()
    server.before_body = lambda: (asked.set(), release.wait(120))
    with child(server, file) as first:
        assert asked.wait(120)
        with child(server, file) as second:
            said = second.stderr.readline()
            release.set()
    assert "Waiting for another process" in said
    assert (first.returncode, second.returncode) == (0, 0)
    assert file.read_bytes() == DATA
    assert starts(server) == [0]


def test_a_killed_process_holds_nobody_up(server, fetch, file):
    asked, release = threading.Event(), threading.Event()
    server.before_body = lambda: (asked.set(), release.wait(120))
    with child(server, file) as killed:
        assert asked.wait(120)
        killed.kill()
    release.set()
    assert fetch().read_bytes() == DATA
