"""The kinds of file that edgedet writes, and how each is told from a user's own.

The proof is in the file, so it holds after a copy or a move, and in a new container. To add a
kind, add a line at the end: `marked` for a common format, or `starting` for one of edgedet's own.
"""

from __future__ import annotations

import gzip
import mmap
import os
import re
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_HEAD_BYTES = 8192  # Room for a video's header, or a JSON line's start with the longest path.
_TAIL_BYTES = 128
# JSON has no comments, and other tools read these files. So its mark is closing white space.
_JSON_MARK = b" \t \t\t \n"
_BOXED = (".mp4", ".m4v", ".mov", ".avif", ".jp2")  # Readers of these skip a "free" box.


class Kind(NamedTuple):
    """One kind of output. A new result may replace only an earlier one of its own kind."""

    name: str  # For messages, with its article.
    recognises: Callable[[Path], bool]  # Whether edgedet wrote this file, as this kind.
    add_mark: Callable[[Path], None] | None = None  # For formats that others write too.
    # Whether a recognised file is one that no new run can make again, and so must be kept.
    irreplaceable: Callable[[Path], bool] | None = None


def mark_text(name: str) -> str:
    """Return the words that a file of the kind called `name` holds."""
    return f"edgedet wrote this as {name}."


def marked(name: str) -> Kind:
    """Return a kind of picture, plot, page, MP4 or zip archive that ends in a comment.

    A program that edits such a file drops the comment, and the file then counts as the user's.
    """
    mark = mark_text(name).encode()
    return Kind(name, lambda file: mark in _tail(file), lambda file: _add_comment(file, mark))


def starting(name: str, pattern: bytes) -> Kind:
    """Return a kind whose first bytes match the regular expression `pattern`."""
    return Kind(name, _starts(pattern))


def _starts(pattern: bytes) -> Callable[[Path], bool]:
    def matches(file: Path) -> bool:
        with file.open("rb") as opened:
            return re.match(pattern, opened.read(_HEAD_BYTES), re.DOTALL) is not None

    return matches


def _tail(file: Path) -> bytes:
    with file.open("rb") as opened:
        opened.seek(max(file.stat().st_size - _TAIL_BYTES, 0))
        return opened.read()


def _model(name: str, magic: bytes, spec_key: bytes) -> Kind:
    """Every exported model holds its spec, under a key that other tools' files lack."""

    def recognises(file: Path) -> bool:
        with (
            file.open("rb") as opened,
            mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            return re.match(magic, content[:4]) is not None and content.rfind(spec_key) >= 0

    return Kind(name, recognises)


def _add_comment(file: Path, text: bytes) -> None:
    """Put `text` at the end of `file`, in a form that readers of its format pass over."""
    tail, suffix = _tail(file), file.suffix.lower()
    if tail[-8:-4] == b"IEND":  # PNG: a text chunk before the closing one.
        chunk = b"tEXtComment\0" + text
        length = struct.pack(">I", len(chunk) - len(b"tEXt"))
        checksum = struct.pack(">I", zlib.crc32(chunk))
        closing_chunk = tail[-12:]
        _replace_end(file, len(closing_chunk), length + chunk + checksum + closing_chunk)
    elif tail[-22:-18] == b"PK\x05\x06":  # Zip: the last field is the length of its comment.
        _replace_end(file, 2, struct.pack("<H", len(text)) + text)
    elif suffix in _BOXED:
        _replace_end(file, 0, struct.pack(">I", 8 + len(text)) + b"free" + text)
    elif suffix in (".svg", ".html"):
        _replace_end(file, 0, b"<!-- " + text + b" -->\n")
    elif suffix == ".svgz":  # A further gzip member, which at level 0 holds the text as it is.
        _replace_end(file, 0, gzip.compress(b"<!-- " + text + b" -->\n", 0, mtime=0))
    else:  # A comment in PDF and PostScript. JPEG and other pictures end before it.
        _replace_end(file, 0, b"\n% " + text + b"\n")


def _replace_end(file: Path, count: int, ending: bytes) -> None:
    """Write `ending` over the last `count` bytes of `file`, and on past them."""
    with file.open("rb+") as opened:
        opened.seek(-count, os.SEEK_END)
        opened.write(ending)


def _is_coco_results(file: Path) -> bool:
    return _tail(file).endswith(_JSON_MARK)


ONNX = _model("an exported ONNX model", rb"\x08", b"edgedet.spec")
TORCHSCRIPT = _model("an exported TorchScript model", rb"PK", b"/extra/edgedet")
PLAN = _model("a plan", rb"(?s).trt", b"edgedet.spec.")
FUSED_CHECKPOINT = marked("a fused checkpoint")
CALIBRATION_TABLE = starting("a calibration table", rb'\{\s*"edgedet_calibration"')

METRICS = starting("a metrics report", rb'\{"format": \d+, "A[PR]')
COCO_RESULTS = Kind(
    "a list of COCO results", _is_coco_results, lambda file: _replace_end(file, 0, _JSON_MARK)
)
PROFILE = starting("a profile report", rb'\{\s*"format": \d+,\s*"profiles"')
BENCHMARK = starting("a benchmark report", rb'\{\s*"format": \d+,\s*"machine"')
PLOT = marked("a plot")
REPORT_PAGE = marked("an evaluation report")
SUSPECTS_JSON = starting("a ranking of suspects", rb'\{"edgedet_suspects": \d+, "suspects": ')
SUSPECTS_CSV = starting("a table of suspects", rb"\xef\xbb\xbfrank,[\w,]+,edgedet_suspects\r\n")

DETECTIONS = Kind(
    "a list of detections",
    _starts(rb'\{"frame": \d+, "time": [^,]+, "source": "[^\n]*", "width": '),
    irreplaceable=_starts(rb'[^\n]*?"height": \d+, "live": true'),
)
EVENTS = Kind(
    "a list of events",
    _starts(rb'\{"event": "\w+", "name": "[^\n]*, "format": \d+[,}]'),
    irreplaceable=_starts(rb'[^\n]*, "format": \d+, "live": true'),
)
ANNOTATED_IMAGE = marked("an annotated image")
CONTACT_SHEET = marked("a contact sheet")
# A video may be cut off, so its mark is a tag in its header.
VIDEO_TAG, LIVE_VIDEO_TAG = mark_text("an annotated video"), mark_text("a live recording")
ANNOTATED_VIDEO = Kind(
    "an annotated video",
    _starts(f".*({VIDEO_TAG}|{LIVE_VIDEO_TAG})".encode()),
    irreplaceable=_starts(f".*{LIVE_VIDEO_TAG}".encode()),
)

DEMO_CHECKPOINT = marked("the demo's checkpoint")
DEMO_SCENES = marked("the demo's scenes")
