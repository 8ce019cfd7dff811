"""edgedet info: what is in a model file."""

from __future__ import annotations

import argparse
import json

from edgedet.runtime.model_info import describe_model, format_description
from edgedet.zoo import catalog, store
from edgedet.zoo.listing import describe_entry, format_entry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a plan, ONNX or TorchScript file, or a name from `edgedet models`"
    parser.add_argument("model", metavar="MODEL", help=text)
    parser.add_argument("--json", action="store_true", help="print JSON, with the whole spec")


def run(args: argparse.Namespace) -> None:
    entry = catalog.find(args.model)
    if not entry:
        catalog.refuse_mistyped(args.model)
    files = store.cached(entry) if entry else [args.model]
    if entry and not files:  # Describing a model is no reason to download it.
        description, as_table = describe_entry(entry), format_entry
    else:
        description, as_table = describe_model(files[0]), format_description
    print(json.dumps(description) if args.json else as_table(description))
