"""Reads an ONNX file's metadata, inputs and outputs without loading its weights.

The onnx package can only parse a whole file. Walking the protobuf fields, and stepping over the
large ones, takes a few milliseconds at any size.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

Shapes = dict[str, tuple[int, ...]]
_Span = tuple[int, int]

# Field numbers from onnx.proto.
_GRAPH, _OPSET, _METADATA = 7, 8, 14  # ModelProto
_INITIALIZER, _INPUT, _OUTPUT = 5, 11, 12  # GraphProto
_EXTERNAL_DATA = 13  # TensorProto
_DIMS = (2, 1, 2, 1)  # ValueInfoProto.type.tensor_type.shape.dim
_NAME = _KEY = _SIZE = 1  # ValueInfoProto, StringStringEntryProto, Dimension
_VALUE = 2  # StringStringEntryProto
# Protobuf's wire types.
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


@dataclass(frozen=True)
class OnnxHeader:
    metadata: dict[bytes, bytes]
    inputs: Shapes  # A size that is not fixed is -1.
    outputs: Shapes


def read_header(path: Path) -> OnnxHeader:
    """Return an ONNX file's header. Raises ValueError if the file is not a whole ONNX model."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        model = (0, len(data))
        graph = next(_find(data, model, _GRAPH), None)
        if graph is None or not any(_find(data, model, _OPSET)):
            raise ValueError("it ends early")

        def text(message: _Span, number: int) -> bytes:
            return b"".join(data[start:end] for start, end in _find(data, message, number))

        def shapes(number: int) -> Shapes:
            return {
                text(value, _NAME).decode(): tuple(
                    next((_varint(data, size[0])[0] for size in _find(data, dim, _SIZE)), -1)
                    for dim in _find(data, value, *_DIMS)
                )
                for value in _find(data, graph, number)
            }

        metadata = {
            text(entry, _KEY): text(entry, _VALUE) for entry in _find(data, model, _METADATA)
        }
        return OnnxHeader(metadata, shapes(_INPUT), shapes(_OUTPUT))


def weight_locations(path: Path) -> list[str]:
    """Return the names of the files that hold a model's external data. Raises as `read_header`."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        entries = _find(data, (0, len(data)), _GRAPH, _INITIALIZER, _EXTERNAL_DATA)
        locations = {
            data[start:end].decode()
            for entry in entries
            if any(data[start:end] == b"location" for start, end in _find(data, entry, _KEY))
            for start, end in _find(data, entry, _VALUE)
        }
    return sorted(locations)


def _find(data: mmap.mmap, message: _Span, number: int, *deeper: int) -> Iterator[_Span]:
    """Yield where the values lie that a path of field numbers leads to."""
    position, end = message
    while position < end:
        tag, start = _varint(data, position)
        field, wire_type = divmod(tag, 8)
        if field == 0 or wire_type not in (_VARINT, _LENGTH_PREFIXED, *_FIXED_BYTES):
            raise ValueError(f"byte {position} is not valid")
        if wire_type == _VARINT:
            position = _varint(data, start)[1]
        elif wire_type == _LENGTH_PREFIXED:
            length, start = _varint(data, start)
            position = start + length
        else:
            position = start + _FIXED_BYTES[wire_type]
        if position > end:
            raise ValueError("it ends early")
        if field == number:
            yield from _find(data, (start, position), *deeper) if deeper else [(start, position)]


def _varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    """Return the number at `position`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("it ends early")
