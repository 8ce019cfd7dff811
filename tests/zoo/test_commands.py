"""A name in each command, from its download on, with a generated network in YOLOX's layout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.file_server import serve_files

import edgedet
from edgedet.cli.main import main
from edgedet.engine.builder import builder_available
from edgedet.formats.model_file import read_spec
from edgedet.runtime.parity.check import ParityError
from edgedet.zoo import catalog, export_process, store

SIDE, STRIDES, COLUMNS = 96, (8, 16, 32), 85
CAR = 2
# Neither the process nor its converter can import the training side's packages.
PLAIN_INSTALL = "import sys; sys.modules.update(dict.fromkeys(['torch', 'timm', 'transformers']))"


def bright_cell_finder():
    """Return a network that calls each white cell of 8 x 8 pixels a car."""
    nodes, weights = [], {"shape": np.array([1, COLUMNS, -1])}
    for stride in STRIDES:
        kernel, bias = np.zeros((COLUMNS, 3, 1, 1), "float32"), np.full(COLUMNS, -10, "float32")
        bias[:2], bias[2:4], bias[5 + CAR] = 0.5, np.log(8 / stride), 10
        kernel[4] = 15 / (3 * 255) if stride == 8 else 0
        weights |= {f"w{stride}": kernel, f"b{stride}": bias}
        window = {"kernel_shape": [stride] * 2, "strides": [stride] * 2}
        pooled, raw, box, logits, scores, level = (f"{letter}{stride}" for letter in "pcxlsv")
        nodes += [
            helper.make_node("AveragePool", ["images"], [pooled], **window),
            helper.make_node("Conv", [pooled, f"w{stride}", f"b{stride}"], [raw]),
            helper.make_node("Split", [raw], [box, logits], axis=1, split=[4, COLUMNS - 4]),
            helper.make_node("Sigmoid", [logits], [scores]),
            helper.make_node("Concat", [box, scores], [level], axis=1),
            helper.make_node("Reshape", [level, "shape"], [f"r{stride}"]),
        ]
    nodes += [
        helper.make_node("Concat", [f"r{stride}" for stride in STRIDES], ["columns"], axis=2),
        helper.make_node("Transpose", ["columns"], ["output"], perm=[0, 2, 1]),
    ]
    cells = sum((SIDE // stride) ** 2 for stride in STRIDES)
    graph = helper.make_graph(
        nodes,
        "yolox",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, SIDE, SIDE])],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, [1, cells, COLUMNS])],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6)
    return model.SerializeToString()


@pytest.fixture(scope="module")
def first_use(tmp_path_factory):
    """Start two `infer` at once on a plain install. Give their folder, messages and requests."""
    folder = tmp_path_factory.mktemp("names")
    image = np.zeros((SIDE, SIDE, 3), "uint8")
    image[16:24, 32:40] = 255
    edgedet.write_image(folder / "street.png", image)
    (folder / "sitecustomize.py").write_text(PLAIN_INSTALL)
    with serve_files() as server:
        server.files["yolox_nano.onnx"], server.cuts = bright_cell_finder(), [2000]
        environment = {
            **os.environ,
            "EDGEDET_MIRROR": server.url,
            "EDGEDET_MODELS": "models",
            "PYTHONPATH": os.pathsep.join([str(folder), str(Path(edgedet.__file__).parents[1])]),
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-m", "edgedet", "infer", "yolox-nano", "street.png"]
        runs = [
            subprocess.Popen(
                [*command, "--device", "cpu", "--json", output],
                cwd=folder,
                env=environment,
                stderr=subprocess.PIPE,
                text=True,
            )
            for output in ("a.jsonl", "b.jsonl")
        ]
        messages = "".join(run.communicate()[1] for run in runs)
    assert [run.returncode for run in runs] == [0, 0], messages
    return folder, messages, server.requests


@pytest.fixture
def offline(first_use, monkeypatch):
    monkeypatch.chdir(first_use[0])
    monkeypatch.setenv("EDGEDET_MODELS", "models")
    monkeypatch.setenv("EDGEDET_MIRROR", "nowhere")


def test_two_first_runs_download_and_convert_once(first_use):
    folder, messages, requests = first_use
    assert requests == [("yolox_nano.onnx", 0), ("yolox_nano.onnx", 2000)]
    assert messages.count("Converting yolox-nano") == 1
    assert '"car"' in (folder / "a.jsonl").read_text()
    assert (folder / "a.jsonl").read_text() == (folder / "b.jsonl").read_text()


def test_a_detector_takes_a_name(offline):
    with edgedet.Detector("yolox-nano", score_thr=0.5, device="cpu") as detector:
        found = detector("street.png")
    assert list(found.names) == ["car"]
    np.testing.assert_allclose(found.boxes, [[32, 16, 40, 24]], atol=1e-3)


def test_info_describes_the_cached_file(offline, capsys):
    assert main(["info", "yolox-nano", "--json"]) == 0
    model = json.loads(capsys.readouterr().out)
    assert (model["licence"], model["size"]) == ("Apache-2.0", [SIDE, SIDE])
    assert "Megvii" in model["origin"]


def test_export_takes_a_name_and_options(offline):
    assert main(["export", "yolox-nano", "-o", "cars.onnx", "--fp16", "--classes", "car"]) == 0
    spec = read_spec("cars.onnx")
    assert (spec.precision, spec.classes, spec.licence) == ("fp16", ("car",), "Apache-2.0")


def test_profile_takes_a_name(offline):
    assert main(["profile", "yolox-nano", "--runs", "2", "--device", "cpu"]) == 0


def test_eval_takes_a_name(offline):
    pytest.importorskip("faster_coco_eval")
    truth = {
        "images": [{"id": 1, "file_name": "street.png", "width": SIDE, "height": SIDE}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 3, "bbox": [32, 16, 8, 8]}],
        "categories": [{"id": 3, "name": "car"}],
    }
    for folder in ("data/val", "data/annotations"):
        Path(folder).mkdir(parents=True)
    Path("data/val/street.png").write_bytes(Path("street.png").read_bytes())
    Path("data/annotations/val.json").write_text(json.dumps(truth))
    words = ["eval", "yolox-nano", "--data", "data", "--device", "cpu", "--json", "ap.json"]
    assert main(words) == 0
    assert json.loads(Path("ap.json").read_text())["AP"] == pytest.approx(1)


@pytest.mark.exhaustive
@pytest.mark.skipif(not builder_available(), reason="needs TensorRT or TensorRT-RTX")
def test_build_takes_a_name(offline):
    assert main(["build", "yolox-nano", "--fp16"]) == 0
    assert read_spec("engines/yolox-nano-fp16.plan").precision == "fp16"


def test_the_converters_error_reaches_the_caller(offline):
    model = onnx.load_from_string(bright_cell_finder())
    model.graph.node[0].op_type = "NoSuchOperator"
    onnx.save(model, "models/yolox_tiny.onnx")
    with pytest.raises(edgedet.EdgedetError, match="NoSuchOperator"):
        edgedet.Detector("yolox-tiny", device="cpu")
    assert not store.cached(catalog.MODELS["yolox-tiny"])
    assert not list(Path("models").glob("*.work"))


def test_a_model_that_fails_its_check_in_fp16_stays_in_fp32(offline, monkeypatch, capsys):
    def refuse_fp16(reference, spec, run):
        if spec.precision == "fp16":
            raise ParityError("its scores are off")
        return "agrees."

    monkeypatch.setattr("edgedet.export.check.check_parity", refuse_fp16)
    export_process._main("yolox-nano", "gpu.onnx", "fp16")
    assert read_spec("gpu.onnx").precision == "fp32"
    assert "stays in FP32" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("export yolox-ss -o m.onnx", "Did you mean yolox-s or "),
        ("build yolox_s", "Did you mean yolox-s? "),
        ("infer yolox_s.onnx a.jpg", "Did you mean yolox-s? "),
        ("export rtmdet-tiny-cocoo -o m.onnx", "Did you mean rtmdet-tiny-coco or "),
        ("export retinanet-nanoo a.pth -o m.onnx", "Did you mean retinanet-nano or "),
        ("profile yolo11n", "exist.\n`edgedet models` lists"),
    ],
)
def test_a_misspelt_name_gets_the_near_ones(words, advice, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(words.split()) == 1
    assert advice in capsys.readouterr().err
