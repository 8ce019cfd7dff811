"""Finds a hub model's files and its licence. Importing this module loads nothing heavy."""

from __future__ import annotations

import os
import re
from pathlib import Path

from edgedet.errors import EdgedetError
from edgedet.files import PathLike

_PREFIX = "hf:"  # Marks an id that would otherwise be read as a path.
_ID = re.compile(r"[A-Za-z0-9][\w-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")
# Neither code nor pickles: nothing else is downloaded.
_FILES = [
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    # A zero-shot teacher's tokenizer.
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "model*.safetensors",
    "model.safetensors.index.json",
    "README.md",
]


def is_hub_model(model: PathLike) -> bool:
    """Whether `model` is a folder in transformers' format, or a hub id. It asks no server."""
    return os.path.isfile(Path(model, "config.json")) or hub_id(model) is not None


def hub_id(model: PathLike) -> str | None:
    """Return the id, OWNER/NAME, that `model` is. Anything that may be a path is none.

    A mistyped path must not be sent to a server. So a `Path` is never an id, nor is a name with
    a file's suffix, nor one whose OWNER is a folder here. "hf:OWNER/NAME" always is.
    """
    if not isinstance(model, str):
        return None
    name = model.removeprefix(_PREFIX)
    if not _ID.fullmatch(name):
        return None
    may_be_path = _FILE_SUFFIX.search(name) or os.path.lexists(name.partition("/")[0])
    return None if may_be_path and name == model else name


def find_folder(model: PathLike) -> Path:
    """Return the folder of a model's files. An id's are downloaded once, into the hub's cache."""
    name = hub_id(model)
    if name is None:
        return Path(model)
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # Its HTTP client's errors share no base with its own.
        cause = str(error).strip().partition("\n")[0][:200]
        raise EdgedetError(
            f"{name} is no folder here, and Hugging Face did not give it: {cause}\n"
            "Check the name and the connection. A private model needs `hf auth login`."
        ) from None


def read_licence(folder: Path) -> str | None:
    """Return the licence that the model's card names, if it has one."""
    import yaml

    card = folder / "README.md"
    if not card.is_file():
        return None
    text = card.read_text(encoding="utf-8-sig", errors="replace")
    header = re.match(r"\s*---[ \t]*\n(.*?)\n---", text, re.DOTALL)
    try:
        facts = yaml.safe_load(header[1]) if header else None
    except yaml.YAMLError:
        raise EdgedetError(
            f"The header of {card}, which names the licence, is not valid YAML. Mend it."
        ) from None
    if not isinstance(facts, dict):
        return None
    licence = facts.get("license_name") or facts.get("license")  # The first explains "other".
    if isinstance(licence, list):
        return ", ".join(map(str, licence))
    return str(licence) if licence else None
