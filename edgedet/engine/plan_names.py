"""Names a plan when the user does not, so that it replaces only its own earlier build."""

from __future__ import annotations

import logging
import os
from hashlib import sha256
from pathlib import Path

from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.formats.plan_file import read_plan_spec

SOURCE_KEY = "source"  # In a plan's `built_with`.

log = logging.getLogger(__name__)


def source_id(source: PathLike, plan: PathLike) -> str:
    """Identify the file that `plan` is built from.

    The path is taken from the plan's folder, so that a whole project can be moved. It is hashed,
    because plans are passed on and paths can be private.
    """
    try:
        path = os.path.relpath(os.path.realpath(source), os.path.realpath(Path(plan).parent))
    except ValueError:  # On Windows, two drives have no path between them.
        path = os.path.realpath(source)
    return sha256(os.fsencode(path)).hexdigest()[:12]


def default_plan_path(name: str, source: PathLike) -> Path:
    """Return engines/`name`.plan or, if another file's plan has that name, a longer one.

    Args:
        source: The ONNX file or checkpoint that the plan is built from.
    """
    plain = Path("engines", f"{name}.plan")
    folder = Path(os.path.abspath(source)).parent.name
    own_id = source_id(source, plain)
    longer = [plain.with_name(f"{prefix}-{plain.name}") for prefix in (folder, own_id) if prefix]
    paths = [plain, *longer]
    earlier = [path for path in paths if _recorded_source(path) == own_id]
    free = [path for path in paths if not path.exists()]
    if earlier:
        chosen = earlier[0]
    elif free:
        chosen = free[0]
    else:
        chosen = paths[-1]
    if chosen != plain and plain.exists():
        log.warning("%s is not known to come from %s, so it is kept.", plain, source)
    return chosen


def _recorded_source(plan: Path) -> str | None:
    try:
        return read_plan_spec(plan).built_with.get(SOURCE_KEY)
    except (EdgedetError, OSError):
        return None
