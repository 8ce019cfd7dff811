"""What a folder holds, to show that a command left it as it was."""

from pathlib import Path


def contents(folder="."):
    """Return the bytes of every file under `folder`, hidden ones too, by relative path."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
