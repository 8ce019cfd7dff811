"""Writes the systemd unit that keeps a site running."""

from __future__ import annotations

import getpass
import re
import sys
from pathlib import Path

from edgedet.errors import EdgedetError


def systemd_unit(site_file: Path) -> str:
    """Return a unit that runs `site_file` with this Python, as this user. It holds no secret."""
    site_file = site_file.absolute()
    if not str(site_file).isprintable():
        raise EdgedetError("systemd cannot run a site file whose path has a control character.")
    command = " ".join(map(_quoted, [sys.executable, "-m", "edgedet", "serve", str(site_file)]))
    folder = str(site_file.parent).replace("%", "%%")
    variables = re.sub(r"([*?[\\])", r"\\\1", str(site_file.with_suffix(".env"))).replace("%", "%%")
    return f"""\
[Unit]
Description=edgedet cameras
After=network-online.target
Wants=network-online.target
StartLimitIntervalSec=0

[Service]
User={getpass.getuser()}
WorkingDirectory={folder}
# Optional: NAME=value lines, for the site file's secrets.
EnvironmentFile=-{variables}
ExecStart={command}
Restart=always
RestartSec=5
# The service ends its own GStreamer processes, so that no camera seems to go down.
KillMode=mixed
TimeoutStopSec=30
NoNewPrivileges=yes

[Install]
WantedBy=multi-user.target
"""


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w/.-]+", word):
        return word
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("$", "$$")
    return f'"{escaped}"'
