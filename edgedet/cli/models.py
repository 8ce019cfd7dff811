"""edgedet models: the pretrained models that can be named in place of a file."""

from __future__ import annotations

import argparse
import json
import os

from edgedet.errors import EdgedetError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "download and convert these now, for a CPU and for a GPU"
    add("--fetch", metavar="NAME", nargs="+", action="extend", help=text)
    text = "fetch into this folder, for a machine with no network: there, set EDGEDET_MODELS to it"
    add("--to", metavar="DIR", help=text)
    add("--json", action="store_true", help="print the list as JSON")


def run(args: argparse.Namespace) -> None:
    from edgedet.zoo import catalog, store
    from edgedet.zoo.listing import describe_entry, format_table

    if args.to is not None:
        if not (args.fetch and args.to):
            raise EdgedetError("Write it as: edgedet models --fetch NAME --to DIR")
        from edgedet.files import require_folder

        os.environ[store.FOLDER] = str(require_folder(args.to))  # The converter inherits it.
    entries = [catalog.require(name) for name in args.fetch or catalog.MODELS]
    if args.fetch:
        for entry in entries:
            store.onnx_file(entry, "cpu")
            store.onnx_file(entry, "gpu")
    models = [describe_entry(entry) for entry in entries]
    if args.json:
        print(json.dumps(models))
        return
    print(format_table(models))
    print(f"\nAP is as the makers give it. Files are kept in {store.folder()}.")
    print(f"Try: edgedet infer {entries[0].name} VIDEO -o out.mp4")
