import os
from pathlib import Path

import pytest
from jetson import emulator

# `make test-jetson` installs the emulator, and names its folder.
INSTALLED = os.environ.get("EDGEDET_JETSON")
collect_ignore_glob = [] if INSTALLED else ["test_*.py"]


@pytest.fixture
def boot(tmp_path_factory):
    """Makes a board. By default it is an AGX Orin in the 30 W mode that it comes in."""
    installed = Path(INSTALLED).resolve()

    def start(online=8, cores=12, *, pinned=True):
        paths = [Path(__file__).parent, *([] if pinned else [installed / emulator.UNPINNED])]
        folder = tmp_path_factory.mktemp("board")
        return emulator.boot(installed, folder, online=online, cores=cores, paths=paths)

    return start
