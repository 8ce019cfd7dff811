"""No cache that processes share can break a command."""

import os
import subprocess
import sys

READ = """
import sys
from edgedet.config.settings import parse_options, read_settings
assert parse_options(["a.b=[1,2]"]) == {"a.b": [1, 2]}
assert read_settings(sys.argv[1]) == {"a": 1}
"""


def test_yapfs_cache_is_neither_read_nor_written(tmp_path):
    home = tmp_path / "home"
    environment = {**os.environ, "HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")}

    def python(*words):
        return subprocess.run([sys.executable, "-c", *words], env=environment, capture_output=True)

    assert python("import yapf").returncode == 0
    pickles = list(home.rglob("*.pickle"))
    for file in pickles:  # As a second process finds them while the first one writes.
        file.write_bytes(b"")
    assert b"EOFError" in python("import yapf").stderr
    (tmp_path / "config.py").write_text("a = 1")
    result = python(READ, tmp_path / "config.py")
    assert result.returncode == 0, result.stderr.decode()
    assert {file: file.stat().st_size for file in home.rglob("*.pickle")} == dict.fromkeys(
        pickles, 0
    )
