"""Fetches a file once: whole or not at all, resuming after a cut, one process at a time."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from edgedet import __version__
from edgedet.errors import EdgedetError
from edgedet.files import WriteError
from edgedet.media.addresses import escape_login, is_url, redact, scrub
from edgedet.records import digest
from edgedet.terminal import console, transfer_bar
from edgedet.zoo.locks import making

MIRROR = "EDGEDET_MIRROR"
# A mirror stands in for these, and never for an address of the user's own.
_MAKERS = (
    "https://github.com/Megvii-BaseDetection/",
    "https://download.openmmlab.com/",
    "https://download.pytorch.org/",
)
_CHUNK_BYTES = 1 << 18
_SILENCE_S = 30  # A connection that is silent for so long counts as cut.
_FRUITLESS_TRIES = 3  # In a row. A try that gets further than any before it is not one.
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]")


class _DownloadError(Exception):
    """Why the file did not come, as a clause."""


class _CutError(_DownloadError):
    """The same, where asking again may help."""


def download(
    url: str,
    file: Path,
    what: str,
    *,
    sha256_start: str | None = None,
    check: Callable[[Path], object] | None = None,
) -> Path:
    """Return `file`, which is fetched from `url`, or from the user's mirror, if it is not there.

    Args:
        what: Names the file in messages, as in "the checkpoint".
        sha256_start: The first hexadecimal digits of its SHA-256, if they are known.
        check: Is given the complete download, and raises a ValueError if that is not the file.

    Raises:
        EdgedetError: It cannot be fetched or stored. What came before a cut is kept for next time.
    """
    _refuse_login(url, what)
    if file.exists():
        return file
    address = _mirrored(url)
    _refuse_login(address, what)
    try:
        with making(file):
            if not file.exists():
                console.print(f"Downloading {what} from {redact(address)}")
                partial = _Partial(file, address)
                _transfer_with_retries(address, partial)
                partial.finish(sha256_start, check)
    except _DownloadError as error:
        suspect = "the network" if address == url else MIRROR
        raise EdgedetError(
            f"Cannot download {what}: {scrub(str(error), address).rstrip('.')}.\n"
            f"Check {suspect}, or fetch {redact(url)} elsewhere and save it as {file}."
        ) from None
    except OSError as error:
        raise WriteError.of(file, error.strerror) from None
    return file


def file_sha256(file: Path) -> str:
    """Return a file's SHA-256, in hexadecimal."""
    sha256 = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            sha256.update(chunk)
    return sha256.hexdigest()


def _refuse_login(url: str, what: str) -> None:
    authority = re.split("[/?#]", escape_login(url).partition("://")[2])[0]
    if "@" in authority:  # urllib would send it to DNS, as a host's name.
        raise EdgedetError(
            f"Cannot download {what} with a login. Fetch {redact(url)} yourself, and give its file."
        )


def _mirrored(url: str) -> str:
    """Return where to ask for `url`. A mirror is an address or a folder, with no subfolders."""
    mirror = os.environ.get(MIRROR, "").strip()
    if not mirror or not url.startswith(_MAKERS):
        return url
    if not is_url(mirror):
        mirror = Path(mirror).expanduser().absolute().as_uri()
    folder, mark, query = mirror.partition("?")
    return f"{folder.rstrip('/')}/{url.rpartition('/')[2]}{mark}{query}"


class _Partial:
    """The bytes that have come, and beside them the server's name for that version of the file."""

    def __init__(self, file: Path, url: str) -> None:
        self.file = file
        self.data = file.with_name(f".{file.name}.part")
        self._note = file.with_name(f".{file.name}.version")
        self._origin = digest(url)  # Not the address itself, which may hold a token.

    def size(self) -> int:
        return self.data.stat().st_size if self.data.exists() else 0

    def validator(self) -> str:
        """Return the ETag or date of the bytes, or nothing if they cannot be continued."""
        if not (self.size() and self._note.exists()):
            return ""
        origin, _, validator = self._note.read_text("latin-1").partition(" ")
        return validator if origin == self._origin else ""

    def restart(self, validator: str) -> None:
        self.data.write_bytes(b"")  # First: old bytes must never get the new version's name.
        self._note.write_text(f"{self._origin} {validator}", "latin-1")

    def discard(self) -> None:
        self.data.unlink(missing_ok=True)
        self._note.unlink(missing_ok=True)

    def finish(self, sha256_start: str | None, check: Callable[[Path], object] | None) -> None:
        """Make the bytes the file, or discard them if they are something else."""
        try:
            with self.data.open("rb+") as stream:
                head = stream.read(1024)
                os.fsync(stream.fileno())
            if not head:
                raise _DownloadError("the server sent an empty file")
            if _WEB_PAGE.match(head):
                raise _DownloadError("a web page came in its place, as from a proxy or a sign-in")
            if sha256_start and not file_sha256(self.data).startswith(sha256_start):
                raise _DownloadError(f"its SHA-256 does not start with {sha256_start}")
            if check:
                check(self.data)
            self.data.replace(self.file)
        except ValueError as problem:
            raise _DownloadError(f"what came is damaged, or another file ({problem})") from None
        finally:
            self.discard()


def _transfer_with_retries(url: str, partial: _Partial) -> None:
    furthest, fruitless = partial.size(), 0
    while True:
        try:
            return _transfer(url, partial)
        except _CutError:
            fruitless = 0 if partial.size() > furthest else fruitless + 1
            furthest = max(furthest, partial.size())
            if fruitless == _FRUITLESS_TRIES:
                raise
        except OSError:
            with suppress(OSError):
                partial.discard()  # Do not leave the disk full.
            raise


def _transfer(url: str, partial: _Partial) -> None:
    """Ask once for what `partial` lacks. An OSError from here is the disk's, not the network's."""
    with _request(url, partial) as response:
        total = _continue_or_restart(response, partial)
        with partial.data.open("ab") as stream, transfer_bar() as bar:
            task = bar.add_task(partial.file.name, total=total, completed=stream.tell())
            while chunk := _read(response):
                stream.write(chunk)
                bar.advance(task, len(chunk))
    if total is not None and partial.size() != total:
        raise _CutError(f"the connection ended after {partial.size():,} of {total:,} bytes")


class _NoDowngrade(HTTPRedirectHandler):
    def redirect_request(
        self, request: Request, response: Any, code: int, reason: str, headers: Any, url: str
    ) -> Request | None:
        if urlsplit(url).scheme not in ("https", request.type):
            raise URLError(f"it was redirected to {redact(url)}, which is not encrypted")
        # Python 3.10 does not know 308, which for a GET is the same as 307.
        return super().redirect_request(request, response, min(code, 307), reason, headers, url)

    http_error_308 = HTTPRedirectHandler.http_error_307


@contextmanager
def _request(url: str, partial: _Partial) -> Iterator[Any]:
    headers = {"User-Agent": f"edgedet/{__version__}"}
    if validator := partial.validator():
        headers |= {"Range": f"bytes={partial.size()}-", "If-Range": validator}
    try:
        request = Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers=headers)
        response = build_opener(_NoDowngrade).open(request, timeout=_SILENCE_S)
    except HTTPError as error:
        error.close()
        reason = f"the server answered {error.code} {str(error.reason).partition(chr(10))[0]}"
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            partial.discard()
            raise _CutError(reason) from None
        raise _DownloadError(reason) from None
    except ConnectionError as error:  # After connecting. urllib wraps earlier ones in a URLError.
        raise _CutError(str(error)) from None
    except (OSError, HTTPException, ValueError) as error:
        raise _DownloadError(str(getattr(error, "reason", error))) from None
    with response:
        yield response


def _continue_or_restart(response: Any, partial: _Partial) -> int | None:
    """Make `partial` end where the response begins. Return the whole file's size, if it is told."""
    etag = response.headers.get("ETag", "")
    # A weak ETag does not promise the same bytes.
    strong = etag and not etag.startswith("W/")
    validator = etag if strong else response.headers.get("Last-Modified", "")
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        partial.restart(validator)
        length = response.headers.get("Content-Length", "")
        return int(length) if length.isdecimal() else None
    span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    # Some servers heed Range and not If-Range, and so send the end of a newer file.
    if not span or int(span[1]) != partial.size() or validator not in ("", partial.validator()):
        partial.discard()
        raise _CutError("the server sent the wrong part of it")
    return int(span[2])


def _read(response: Any) -> bytes:
    try:
        return response.read1(_CHUNK_BYTES)
    except IncompleteRead:
        raise _CutError("the connection ended early") from None
    except (OSError, HTTPException) as error:
        raise _CutError(f"the connection broke ({error})") from None
