"""The spec inside a plan: written as text that TensorRT stores verbatim, and found by searching.

Reading needs neither TensorRT nor a GPU, and the file stays a plain plan.
"""

from __future__ import annotations

import base64
import mmap
import struct
import zlib

from edgedet.errors import EdgedetError
from edgedet.files import PathLike, require_file
from edgedet.spec import ModelSpec

MAX_NAME_BYTES = 4095  # A longer `network.name` is dropped by TensorRT.
SPEC_OUTPUT = "edgedet_spec"  # The constant output that holds a spec too long for the name.

_START, _END = b"edgedet.spec.v1:", b";"
_MAX_SPEC_BYTES = 64 << 20
# The magic tag, the length of the whole plan, and the tag again after the version.
_HEADER = struct.Struct("<4s12xQ4x4s")


def is_plan(head: bytes) -> bool:
    """Whether a file that starts with `head` (4 bytes or more) is a TensorRT plan."""
    return head[1:4] == b"trt"


def pack_spec(spec: ModelSpec) -> bytes:
    """Return the ASCII text that `read_plan_spec` looks for."""
    return _START + base64.b64encode(zlib.compress(spec.to_json().encode(), 9)) + _END


def read_plan_spec(path: PathLike) -> ModelSpec:
    """Return the spec of the plan at `path`, refusing a cut plan or one from another tool."""
    file = require_file(path, "plan")
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as plan:
        if not is_plan(plan[:4]):
            raise EdgedetError(f"{file} is not a TensorRT plan. Make one with `edgedet build`.")
        if len(plan) < _declared_length(plan[: _HEADER.size]):
            raise EdgedetError(
                f"The plan {file} is cut short: it ends after {len(plan):,} bytes.\n"
                "Copy or build it again."
            )
        start = plan.find(_START)
        if start < 0:
            raise EdgedetError(
                f"The plan {file} has no edgedet spec, so another tool built it.\n"
                "Build it with `edgedet build`."
            )
        packed = plan[start + len(_START) : plan.find(_END, start)]
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(packed), _MAX_SPEC_BYTES)
    except (ValueError, zlib.error):
        raise EdgedetError(f"The plan {file} is damaged. Copy or build it again.") from None
    return ModelSpec.from_json(text, file)


def _declared_length(header: bytes) -> int:
    if len(header) < _HEADER.size:
        return _HEADER.size
    tag, length, second_tag = _HEADER.unpack(header)
    # NVIDIA does not document the header. With another layout, TensorRT itself is the judge.
    return length if tag == second_tag else 0
