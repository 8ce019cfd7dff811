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
    release = re.search(r"R(\d+).*?REVISION: (\d+(?:\.\d+)*)", _text(root / "etc/nv_tegra_release"))
    if not release:
        return None
    board = _text(root / "sys/firmware/devicetree/base/model").strip("\0\n") or "Jetson"
    return Jetson(board, (int(release[1]), *map(int, release[2].split("."))))


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""
