"""Imports run one way, and the device side needs none of the training side's packages."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import edgedet

ROOT = Path(edgedet.__file__).parent
# Each imports only from those before it. docs/architecture.md shows the same order.
DEVICE_SIDE = [
    "formats",
    "graph",
    "cuda",
    "media",
    "runtime",
    "engine",
    "convert",
    "converted",
    "zoo",
    "resolve",
    "tiling",
    "detector",
    "tracking",
    "pipeline",
    "serve",
]
TRAINING_SIDE = ["config", "models", "data", "analysis", "quantize", "export", "train"]
ORDER = ["shared", *DEVICE_SIDE, "doctor", *TRAINING_SIDE, "api", "label"]
ORDER += ["demo", "cli", "__main__"]
# Its documented name puts it in `media`, but it is a user of the pipeline.
PLACED = {"edgedet.media.infer": "pipeline"}
TRAINING_PACKAGES = ["torch", "torchvision", "timm", "mmengine", "matplotlib", "onnxsim", "yaml"]


def layer(module):
    name = module.split(".")[1]
    assert name in ORDER or not (ROOT / name).is_dir(), f"{name} has no place in the order"
    return ORDER.index(PLACED.get(module, name if name in ORDER else "shared"))


def imports_by_module():
    """Return every module's imports of edgedet's own, also those inside functions or for typing."""
    files = {
        ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): file
        for file in ROOT.rglob("*.py")
    }
    del files["edgedet"]  # It only names the public API, which it loads on first use.
    found = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                found[module].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                for alias in node.names:
                    member = f"{node.module}.{alias.name}"
                    found[module].add(member if member in files else node.module)
    return {module: names & files.keys() for module, names in found.items()}


def test_each_layer_imports_only_from_those_before_it():
    backwards = [
        f"{module} imports {name}"
        for module, names in imports_by_module().items()
        for name in names
        if layer(name) > layer(module)
    ]
    assert not backwards


def test_no_modules_import_each_other():
    imports = imports_by_module()
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_the_device_side_loads_none_of_the_training_side():
    wanted = [
        module
        for module in imports_by_module()
        if ORDER[layer(module)] in (*DEVICE_SIDE, "cli")
        and "torch" not in module
        and module != "edgedet.cli.logs"  # A tool of its own, for training logs.
    ]
    program = f"import sys, {', '.join(wanted)}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "edgedet.engine.plan_backend" in loaded
    assert not loaded & {*TRAINING_PACKAGES, "cv2"}
    assert not loaded & {f"edgedet.{name}" for name in TRAINING_SIDE}
