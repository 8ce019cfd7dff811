"""edgedet serve"""

from __future__ import annotations

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgedet.errors import EdgedetError

if TYPE_CHECKING:
    from edgedet.serve.site import Site

_PACKAGES = ("aiohttp", "paho", "prometheus_client", "yaml")
_CAMERA_OPTIONS = ("fps", "classes", "score_thr", "anchor", "loop")
_OPTIONS = (*_CAMERA_OPTIONS, "line", "zone", "host", "port", "data", "device")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("site", metavar="SITE.yaml|MODEL", help="a site file, or a model followed by its sources")
    add("sources", metavar="SOURCE", nargs="*", help="a camera, a stream or a video file")
    add("--systemd", action="store_true", help="print a systemd unit for the site file, and exit")

    add = parser.add_argument_group("with MODEL SOURCE, in place of a site file").add_argument
    add("--host", help="listen here (default: 127.0.0.1); others need $EDGEDET_PASSWORD")
    add("--port", metavar="N", help="default: 8080")
    add("--data", metavar="DIR", help="keep events and drawn lines here (default: runs/serve)")
    add("--device", help="where the model runs: auto (the default), cpu, cuda or cuda:N")
    add("--fps", metavar="N", help="look at N frames a second")
    add("--classes", metavar="A,B", help="keep only these classes")
    add("--score-thr", metavar="T", help="the lowest score, also by class, as in 0.4,car=0.6")
    add("--line", metavar="NAME=X1,Y1,X2,Y2", action="append", help="count crossings")
    add("--zone", metavar="NAME=X1,Y1,X2,Y2,X3,Y3,...", action="append", help="count visits")
    add("--anchor", choices=("center", "bottom"), help="the point of a box that counts")
    add("--loop", action="store_const", const="true", help="play a video file over and over")


def run(args: argparse.Namespace) -> None:
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        raise EdgedetError(
            f"This needs {missing[0]}. In edgedet's folder, run: pip install '.[serve]'"
        )
    given = [name for name in _OPTIONS if getattr(args, name) is not None]
    if given and not args.sources:
        option = given[0].replace("_", "-")
        raise EdgedetError(
            f"--{option} goes with MODEL SOURCE. A site file has its own key for it."
        )
    if args.systemd:
        from edgedet.files import require_file
        from edgedet.serve.systemd import systemd_unit

        if args.sources:
            raise EdgedetError("--systemd needs a site file, so that the unit holds no secret.")
        print(systemd_unit(require_file(args.site, "site file")), end="")
        return

    from edgedet.serve.service import run_site
    from edgedet.serve.site import read_site

    site = _site_from_options(args) if args.sources else read_site(Path(args.site))

    def announce(address: str) -> None:
        print(f"Serving at {address} with events in {site.storage.folder}", file=sys.stderr)

    run_site(site, announce)


def _site_from_options(args: argparse.Namespace) -> Site:
    """Cameras are named after their sources, so that each finds its own counts and lines again."""
    from edgedet.media.addresses import redact
    from edgedet.serve.site import MAX_NAME, make_site
    from edgedet.tracking.geometry import Line, Zone, read_options

    shared = {name: getattr(args, name) for name in _CAMERA_OPTIONS}
    shared["lines"] = read_options(Line, args.line or [])
    shared["zones"] = read_options(Zone, args.zone or [])
    cameras: dict[str, Any] = {}
    for source in args.sources:
        name = first = " ".join(redact(source).split())[10 - MAX_NAME :]
        repeat = 1
        while name in cameras:
            repeat += 1
            name = f"{first}#{repeat}"
        cameras[name] = {"source": source.replace("${", "$${"), **shared}
    values = {"model": args.site, "device": args.device, "cameras": cameras}
    values |= {"web": {"host": args.host, "port": args.port}, "storage": {"folder": args.data}}
    return make_site(values, Path(), Path("runs/serve"))
