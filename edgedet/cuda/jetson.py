"""Recognises a Jetson, and its JetPack release."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

INSTALL_JETPACK = "sudo apt install nvidia-jetpack"

_JETPACKS = {32: 4, 34: 5, 35: 5, 36: 6, 38: 7, 39: 7}  # By Jetson Linux's major release.


@dataclass(frozen=True)
class Jetson:
    board: str
    linux: tuple[int, ...]  # The Jetson Linux release, such as (36, 4, 3).

    @property
    def jetpack(self) -> int | None:
        return _JETPACKS.get(self.linux[0])

    def __str__(self) -> str:
        jetpack = f", JetPack {self.jetpack}" if self.jetpack else ""
        return f"{self.board}, Jetson Linux {'.'.join(map(str, self.linux))}{jetpack}"


def read_jetson(root: Path = Path("/")) -> Jetson | None:
    """Describe this Jetson, or return None on another machine."""
    release = re.search(
        r"R(\d+).*?REVISION: (\d+(?:\.\d+)*)", read_system_file(root / "etc/nv_tegra_release")
    )
    if not release:
        return None
    board = read_system_file(root / "sys/firmware/devicetree/base/model").strip("\0\n") or "Jetson"
    return Jetson(board, (int(release[1]), *map(int, release[2].split("."))))


def read_system_file(path: Path) -> str:
    """Return the text of a file in /sys, /proc or /etc, or "" if it is absent or switched off."""
    try:
        # A sensor that is off can answer "try again", which an unbuffered read gives as None.
        with path.open("rb", buffering=0) as file:
            return (file.read() or b"").decode(errors="replace")
    except OSError:
        return ""
