"""The plugins against each real TensorRT binding at hand. None of this needs a GPU."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest
from support.toy import toy_model

from edgedet.engine.plugins import describe_nodes
from edgedet.formats.model_file import read_spec
from edgedet.spec import ModelSpec

HERE = Path(__file__).parent
# Two releases cannot share an environment, so further ones go in folders of their own.
FOLDERS = sorted(
    Path(os.environ.get("EDGEDET_TEST_TENSORRT") or sys.prefix).glob("tensorrt-lean-*")
)
BINDINGS = [(module, "") for module in ("tensorrt", "tensorrt_lean_bindings") if find_spec(module)]
BINDINGS += [pytest.param("tensorrt_lean_bindings", str(path), id=path.name) for path in FOLDERS]


@pytest.mark.parametrize(("module", "folder"), BINDINGS)
def test_plugins_register_clone_and_serialize(module, folder):
    paths = [folder, str(HERE.parent), str(HERE.parent.parent), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, HERE / "plugin_protocol.py", module]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "TensorRT 1" in done.stdout, done.stderr
    assert "[ERROR]" not in done.stderr


def test_only_our_nodes_get_the_spec(tmp_path):
    path = toy_model(tmp_path / "m.onnx", classes=("é",), nms="plugin")
    model, spec = onnx.load(path), read_spec(path)
    describe_nodes(model, spec)
    texts = {n.op_type: a.s for n in model.graph.node for a in n.attribute if a.name == "spec"}
    assert list(texts) == ["EdgedetNMS"]
    assert ModelSpec.from_json(texts["EdgedetNMS"], path) == spec
