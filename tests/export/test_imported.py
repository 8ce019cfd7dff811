"""Other tools' ONNX files give the boxes that their makers would read from them."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from PIL import Image
from support import foreign
from support.foreign import NAMES, SIZE, ULTRALYTICS, write

import edgedet
from edgedet.boxes import nms
from edgedet.cli.main import main
from edgedet.convert import convert, single_image_graph
from edgedet.errors import EdgedetError
from edgedet.formats.foreign import ImportOptions
from edgedet.formats.names import COCO, COCO_BY_ID, column_names
from edgedet.graph.edit import GraphIndex
from edgedet.graph.layouts.head import Head
from edgedet.graph.regions import is_fp32
from edgedet.onnx_setup import load_onnxruntime
from edgedet.runtime.parity.check import probe_image

IMAGE = probe_image(*SIZE, seed=5)
THRESHOLD = 0.05
MAKERS = {
    "yolov5": (foreign.yolov5, {}),
    "yolov8": (foreign.yolov8, {}),
    "end-to-end": (foreign.end_to_end, {}),
    "yolox": (foreign.yolox, {}),
    "yolox-decoded": (foreign.yolox, {"decoded": True}),
    "rt-detr": (foreign.rt_detr, {}),
    "rf-detr": (foreign.queries, {}),
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def theirs(tmp_path):
    return tmp_path / "theirs.onnx"


@pytest.fixture
def ours(tmp_path):
    return tmp_path / "ours.onnx"


def makers_rows(path, kind, image=IMAGE):
    """Return (K, 6) boxes, scores and labels, read from the file as its maker's demo reads them."""
    pixels = image[..., ::-1] / 255
    if kind.startswith("yolox"):
        pixels = image
    elif kind == "rf-detr":
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    feeds = {"input": pixels.transpose(2, 0, 1)[None].astype(np.float32)}
    if kind == "rt-detr":
        feeds["orig_target_sizes"] = np.array([SIZE[::-1]])
    outputs = [x[0] for x in load_onnxruntime().InferenceSession(path).run(None, feeds)]

    def corners(boxes):
        return np.c_[boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2]

    if kind == "end-to-end":
        rows = outputs[0]
    elif kind == "rt-detr":
        rows = np.c_[outputs[1], outputs[2], outputs[0]]
    elif kind == "rf-detr":
        query, label = np.indices(outputs[1].shape).reshape(2, -1)
        scores = 1 / (1 + np.exp(-outputs[1].ravel()))
        rows = np.c_[corners(outputs[0])[query] * (SIZE[::-1] * 2), scores, label]
    else:
        table = outputs[0].T if kind == "yolov8" else outputs[0]
        scores = table[:, 4:] if kind == "yolov8" else table[:, 5:] * table[:, 4:5]
        if kind == "yolox":
            grid, strides = foreign.cells()
            table = np.c_[table[:, :2] + grid, np.exp(table[:, 2:4])] * strides
        rows = np.c_[corners(table), scores.max(axis=1), scores.argmax(axis=1)]
        rows = rows[np.argsort(-rows[:, 4])]
        iou = {"yolov5": 0.45, "yolov8": 0.7}.get(kind, 0.65)
        rows = rows[nms(rows[:, :4].astype(np.float32), rows[:, 5].astype(np.int32), iou, 300)]
    rows[:, :4] = rows[:, :4].clip(0, SIZE[::-1] * 2)
    return rows[rows[:, 4] >= THRESHOLD]


def assert_same_boxes(found, rows, pixels=0.1, score=0.001):
    assert len(found) == len(rows) > 5
    table = np.c_[found.boxes, found.scores, found.labels]
    apart = (np.abs(table[:, None] - rows) / [*[pixels] * 4, score, 0.1]).max(axis=2)
    assert max(apart.min(axis=0).max(), apart.min(axis=1).max()) <= 1


def detect(path, image=IMAGE, threshold=THRESHOLD):
    with edgedet.Detector(path, score_thr=threshold) as detector:
        return detector(image)


@pytest.mark.parametrize("kind", MAKERS)
def test_each_layout_is_told_from_its_graph_and_gives_its_makers_boxes(kind, theirs, ours):
    make, options = MAKERS[kind]
    edgedet.export_model(write(theirs, make, **options), ours, names=NAMES)
    assert_same_boxes(detect(ours), makers_rows(theirs, kind))
    kinds = {node.op_type for node in onnx.load(ours).graph.node}
    assert not kinds & {"TopK", "NonMaxSuppression", "Shape"}


@pytest.mark.parametrize(("kind", "mode"), [("yolox", "plugin"), ("end-to-end", "onnx")])
def test_fp16_with_nms_inside_decodes_boxes_in_fp32(kind, mode, theirs, ours):
    write(theirs, MAKERS[kind][0])
    result = edgedet.export_model(theirs, ours, names=NAMES, precision="fp16", nms=mode)
    assert (result.spec.precision, result.spec.nms) == ("fp16", mode)
    graph = onnx.load(ours).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    assert types["corners"] == TensorProto.FLOAT
    assert TensorProto.FLOAT16 in types.values()
    assert is_fp32(next(node for node in graph.node if "corners" in node.output))


def test_focus_becomes_one_convolution(theirs, ours):
    edgedet.export_model(write(theirs, foreign.yolox), ours, names=NAMES)
    readers = [node.op_type for node in onnx.load(ours).graph.node if "images" in node.input]
    assert readers == ["Conv"]


def test_a_file_that_describes_itself_is_converted_once_and_again_when_it_changes(theirs, capsys):
    write(theirs, foreign.yolov8, ULTRALYTICS)
    assert main(["info", str(theirs), "--json"]) == 0
    stated = json.loads(capsys.readouterr().out)
    assert not (theirs.parent / "cache").exists()
    with edgedet.Detector(theirs) as detector:
        copy, spec = detector.path, json.loads(detector.spec.to_json())
    del spec["decode"]["rows"], spec["decode"]["scores"]
    assert {key: stated[key] for key in spec} == spec
    assert (spec["licence"], tuple(spec["classes"])) == ("AGPL-3.0", NAMES)

    made = copy.stat().st_ino
    assert_same_boxes(detect(theirs), makers_rows(theirs, "yolov8"))
    assert copy.stat().st_ino == made
    copy.write_bytes(copy.read_bytes()[:100])
    assert_same_boxes(detect(theirs), makers_rows(theirs, "yolov8"))
    write(theirs, foreign.end_to_end, ULTRALYTICS)
    assert_same_boxes(detect(theirs), makers_rows(theirs, "end-to-end"))


def test_a_cache_that_cannot_be_written_is_done_without(theirs):
    (theirs.parent / "cache").write_text("a file")
    assert_same_boxes(
        detect(write(theirs, foreign.yolov8, ULTRALYTICS)), makers_rows(theirs, "yolov8")
    )


@pytest.mark.parametrize(
    ("make", "options", "layout"),
    [
        (foreign.yolov5, {"squared": False}, "yolov5"),
        (foreign.queries, {"names": ("pred_boxes", "pred_logits")}, "rf-detr"),
    ],
)
def test_a_file_that_could_be_two_things_needs_its_layout(make, options, layout, theirs, ours):
    write(theirs, make, **options)
    with pytest.raises(EdgedetError, match=f"edgedet export .*theirs.onnx -o .* --layout {layout}"):
        edgedet.export_model(theirs, ours, names=NAMES)
    result = edgedet.export_model(theirs, ours, layout=layout)
    assert result.spec.classes == ("class0", "class1", "class2")
    assert "numbered" in result.notes[0]
    assert_same_boxes(detect(ours), makers_rows(theirs, layout))


def test_a_last_axis_of_six_may_be_a_yolov5_of_one_class(theirs, ours):
    edgedet.export_model(write(theirs, foreign.yolov5, classes=1), ours, names=["cat"])
    assert_same_boxes(detect(ours), makers_rows(theirs, "yolov5"))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (foreign.yolov8, {"metadata": ULTRALYTICS | {"task": "segment"}}, "a segmentation model"),
        (foreign.yolov8, {"extra": 1}, r"\(OBB\) model"),
        (foreign.yolov8, {"extra": 51}, "a pose model"),
        (lambda op: foreign.yolov8(op) | {"p": op.conv("input", 3, 32, 4)}, {}, "segmentation"),
        (lambda op: {"y": op("Flatten", op.rows(3))}, {}, "a classification model"),
        (lambda op: {"y": op.rows(3)}, {}, r"no detector that edgedet knows.*y \[1, 3, 126\]"),
        (foreign.yolov8, {"metadata": ULTRALYTICS | {"names": "{0: 'a"}}, "metadata cannot"),
        (foreign.yolov8, {"shape": ("b", 3, "h", "w")}, "Give --size"),
        (foreign.yolox, {}, "export .* --layout yolox --names names.txt"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(make, options, message, theirs):
    with pytest.raises(EdgedetError, match=message):
        edgedet.Detector(write(theirs, make, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "yolox"}, "does not have the layout yolox"),
        ({"layout": "ssd"}, "must be one of"),
        ({"size": (128, 128)}, "fixed size of 64x96"),
        ({"batch": 2}, "fixed batch of 1"),
        ({"names": "coco"}, "80 names, and the model scores 3"),
        ({"classes": ["cow"]}, "no class 'cow'"),
    ],
)
def test_options_that_the_file_contradicts_are_refused(options, message, theirs, ours):
    with pytest.raises(EdgedetError, match=message):
        edgedet.export_model(write(theirs, foreign.yolov8, ULTRALYTICS), ours, **options)
    assert not ours.exists()


def test_a_fixed_batch_is_undone_for_calibration_or_refused(theirs):
    def fixed(op):
        return {"y": op("Concat", *(op("Reshape", x, [2, -1, 126]) for x in parts(op)), axis=1)}

    def mixed(op):
        boxes, scores = parts(op)
        return {"y": op("Concat", op("Add", boxes, np.zeros((2, 1, 1))), scores, axis=1)}

    parts = foreign.yolov8_parts
    made = convert(write(theirs, fixed, ULTRALYTICS, shape=(2, 3, *SIZE)), ImportOptions())
    single = GraphIndex(single_image_graph(made, theirs))
    assert single.shape("corners") == [1, 126, 4]
    assert single.makers.keys() == GraphIndex(made.graph).makers.keys()
    made = convert(write(theirs, mixed, ULTRALYTICS, shape=(2, 3, *SIZE)), ImportOptions())
    with pytest.raises(EdgedetError, match="one image at a time"):
        single_image_graph(made, theirs)


def test_int8_on_the_plain_install_names_its_extra(theirs, ours, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(EdgedetError, match=r"pip install '\.\[train\]'"):
        edgedet.export_model(write(theirs, foreign.yolov8, ULTRALYTICS), ours, precision="int8")


def test_rt_detr_is_resized_as_its_maker_does(theirs, ours):
    edgedet.export_model(write(theirs, foreign.rt_detr), ours, names=NAMES)
    large = probe_image(SIZE[0] * 3, SIZE[1] * 3)
    small = np.asarray(Image.fromarray(large).resize(SIZE[::-1], Image.Resampling.BILINEAR))
    rows = makers_rows(theirs, "rt-detr", small) * [3, 3, 3, 3, 1, 1]
    assert_same_boxes(detect(ours, large), rows)

    def ultralytics(op):
        boxes, logits = foreign.queries(op).values()
        return {"output0": op("Concat", boxes, op("Sigmoid", logits), axis=2)}

    spec = edgedet.export_model(write(theirs, ultralytics), ours, names=NAMES).spec
    assert (spec.family, spec.preprocess.resample) == ("RT-DETR", "opencv")


def test_renamed_boxes_scores_and_labels_are_told_by_their_types(theirs, ours):
    write(theirs, lambda op: dict(zip("abc", foreign.rt_detr(op).values(), strict=True)))
    edgedet.export_model(theirs, ours, names=NAMES)
    assert_same_boxes(detect(ours), makers_rows(theirs, "rt-detr"))


def test_frame_size_fits_free_axes_and_is_refused_by_fixed_ones(theirs, ours):
    write(theirs, foreign.queries, ULTRALYTICS, shape=("b", 3, "h", "w"))
    assert edgedet.export_model(theirs, ours, frame_size=(90, 320)).spec.preprocess.size == (32, 96)
    with pytest.raises(EdgedetError, match=r"fixed size of 64x96\. Leave out --frame-size"):
        edgedet.export_model(write(theirs, foreign.yolox), ours, names=NAMES, frame_size=(90, 320))


def test_free_axes_take_a_size_and_a_batch_and_coco_ids_lose_their_gaps(theirs, ours):
    write(theirs, foreign.queries, shape=("b", 3, "h", "w"), classes=91)
    spec = edgedet.export_model(theirs, ours, names="coco", size=(32, 48), batch=3).spec
    assert (spec.batch, spec.preprocess.size, spec.rows, spec.classes) == (3, (32, 48), 6, COCO)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("rf-detr", "runtime"), ("yolov8", "runtime"), ("yolov5", "plugin"), ("yolox", "onnx")],
)
def test_chosen_classes_give_the_full_models_boxes(kind, mode, theirs, ours):
    write(theirs, MAKERS[kind][0])
    edgedet.export_model(theirs, ours, names=NAMES, classes=["no", "cat"], nms=mode)
    rows = makers_rows(theirs, kind)
    rows = rows[rows[:, 5] != 1]
    rows[:, 5] = rows[:, 5] == 0
    assert_same_boxes(detect(ours), rows)


def test_external_data_is_read_and_is_part_of_what_the_cache_knows(theirs):
    rows = makers_rows(write(theirs, foreign.yolov8, ULTRALYTICS), "yolov8")
    onnx.save(onnx.load(theirs), theirs, save_as_external_data=True, location="w.bin")
    assert_same_boxes(detect(theirs), rows)
    weights = theirs.with_name("w.bin")
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(EdgedetError, match=r"theirs\.onnx"):
        detect(theirs)
    weights.unlink()
    with pytest.raises(EdgedetError, match=r"w\.bin, which is missing"):
        detect(theirs)


def test_an_fp16_file_with_its_nodes_out_of_order_is_widened(theirs, ours):
    model = onnx.load(write(theirs, foreign.yolov8, ULTRALYTICS))

    def retype(kind):
        for tensor in model.graph.initializer:
            if (values := numpy_helper.to_array(tensor)).dtype.kind == "f":
                tensor.CopyFrom(numpy_helper.from_array(values.astype(kind), tensor.name))

    retype(np.float16), retype(np.float32)
    onnx.save(model, theirs)
    rows = makers_rows(theirs, "yolov8")
    retype(np.float16)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    model.graph.node.reverse()
    onnx.save(model, theirs)
    assert_same_boxes(detect(theirs), rows)


def test_the_check_fails_if_the_boxes_or_the_files_own_choice_are_misread(
    theirs, ours, monkeypatch
):
    read = Head.read
    monkeypatch.setattr(Head, "read", lambda *args: (read(*args)[0], read(*args)[1] + 1))
    with pytest.raises(EdgedetError, match=r"disagrees with theirs\.onnx"):
        edgedet.export_model(write(theirs, foreign.yolov8, ULTRALYTICS), ours)
    with pytest.raises(EdgedetError, match="disagrees with"):
        detect(theirs)
    with pytest.raises(EdgedetError, match="chooses its boxes in a way"):
        edgedet.export_model(write(theirs, foreign.end_to_end, ULTRALYTICS), ours)
    assert not ours.exists()


def test_fp16_needs_only_the_plain_install(theirs, ours):
    blocked = "torch torchvision onnxsim yaml mmengine timm cv2 matplotlib faster_coco_eval scipy"
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked.split()})); "
        "from edgedet.cli.main import main; import edgedet; edgedet.Detector(sys.argv[2]); "
        "sys.exit(main(sys.argv[1:]))"
    )
    write(theirs, foreign.yolov8, ULTRALYTICS)
    command = [sys.executable, "-c", program, "export", theirs, "-o", ours, "--fp16"]
    Image.fromarray(IMAGE).save(picture := theirs.with_name("a.png"))
    subprocess.run([*command, "--check-on", picture], check=True)
    assert edgedet.Detector(ours).spec.licence == "AGPL-3.0"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "\ufeffcat \r\ndog\r\nno\r\n\r\n"),
        ("names.json", '["cat", "dog", "no"]'),
        ("data.yaml", "path: x\nnames:\n  1: dog\n  0: cat\n  2: no\n"),
    ],
)
def test_names_are_read_as_users_save_them(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert column_names(tmp_path / name, 3) == NAMES


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"a\n\nb", "name 2 is blank"), (b"a\nb\na", "'a' twice"), (b"\xff\xfea\0", "not UTF-8")],
)
def test_unclear_names_are_refused(data, message, tmp_path):
    (tmp_path / "names.txt").write_bytes(data)
    with pytest.raises(EdgedetError, match=message):
        column_names(tmp_path / "names.txt", 3)


def test_coco_names_are_torchvisions():
    from torchvision.models.detection import RetinaNet_ResNet50_FPN_Weights as Weights

    assert list(COCO_BY_ID[1:]) == Weights.COCO_V1.meta["categories"][1:]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("yolo11n", (192, 320), {}),
        ("yolo11n", (256, 256), {"nms": True, "conf": 0.1, "iou": 0.5}),
        ("yolo11n", (256, 256), {"dynamic": True, "opset": 12}),
        ("yolo26n", (256, 256), {}),
        ("yolo26n", (192, 320), {"nms": False}),
    ],
)
def test_ultralytics_predicts_the_same_boxes(name, size, options, theirs):
    from importlib.util import find_spec

    if not find_spec("ultralytics"):
        pytest.skip("It needs ultralytics.")
    from support.yolo import export_yolo, import_ultralytics

    images = [probe_image(*shape, seed) for seed, shape in enumerate([(333, 500), (501, 375)])]
    peer = import_ultralytics().YOLO(export_yolo(name, theirs, images, size, **options), "detect")
    for image in images:
        (result,) = peer.predict(image, conf=0.25, imgsz=size, rect=False, device="cpu")
        assert_same_boxes(detect(theirs, image, 0.25), result.boxes.data.numpy())


@pytest.mark.exhaustive
def test_yolox_nano_keeps_its_accuracy(test_data, ours):
    edgedet.export_model(test_data / "models/yolox_nano.onnx", ours, names="coco")
    assert edgedet.evaluate(ours, data=test_data / "data/coco").summary["AP"] >= 0.30
