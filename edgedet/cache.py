"""Results that are slow to make and safe to lose: compiled kernels and TensorRT's caches."""

from __future__ import annotations

from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from edgedet.files import atomic_write, cache_dir

_DIGEST_BYTES = 32  # An entry is the SHA-256 of its data, then the data.


def read_cache(folder: str, key: object) -> bytes:
    """Return what was stored under `key`, or no bytes if it is missing or damaged.

    Args:
        folder: The name of a folder in the user's cache, such as "kernels".
        key: All that the data depends on. Its `repr` must be the same in every process.
    """
    try:
        stored = _entry(folder, key).read_bytes()
    except OSError:
        return b""
    # The driver takes a cubin with no length, and would read past the end of a cut one.
    digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return data if sha256(data).digest() == digest else b""


def write_cache(folder: str, key: object, data: bytes) -> None:
    """Store `data`, unless the disk is full or read-only, as it is on many deployed devices."""
    with suppress(OSError), atomic_write(_entry(folder, key)) as temporary:
        temporary.write_bytes(sha256(data).digest() + data)


def _entry(folder: str, key: object) -> Path:
    return cache_dir(folder) / f"{sha256(repr(key).encode()).hexdigest()[:32]}.v1"
