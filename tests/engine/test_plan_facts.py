"""What is decided about a plan from text: whether it fits this machine, and its layers."""

import json
from pathlib import Path

import pytest
from support.heads import dense_decode, head_spec

from edgedet.cuda.driver import Device
from edgedet.engine.inspector import int8_note, read_layers
from edgedet.engine.plan_backend import check_fit
from edgedet.errors import EdgedetError

ORIN = Device(ordinal=0, name="Orin", arch=87, integrated=True, multiprocessors=8)


class Library:
    package, version = "tensorrt", "10.3.0"

    def __str__(self):
        return "TensorRT 10.3.0"


def fit(**built_with):
    check_fit(Path("m.plan"), head_spec(dense_decode(), built_with=built_with), Library(), ORIN)


@pytest.mark.parametrize(
    ("version", "gpu"), [("10.16.1", "Orin (sm_87)"), ("10.3.0", "H100 (sm_90)")]
)
def test_a_plan_of_another_version_or_gpu_names_both_sides(version, gpu):
    fit(tensorrt="10.3.0", gpu="Orin Nano (sm_87)")
    with pytest.raises(EdgedetError) as caught:
        fit(tensorrt=version, gpu=gpu)
    assert str(caught.value).splitlines() == [
        f"m.plan was built by TensorRT {version} for {gpu}, and this is TensorRT 10.3.0 on {ORIN}.",
        "Rebuild it on this machine, with `edgedet build`.",
    ]


def layer(kind, precision, key="Format/Datatype"):
    tensors = {"Inputs": [{key: precision}], "Outputs": [{key: "Row major linear FP32"}]}
    return {"Name": f"{kind} layer", "LayerType": kind, **tensors}


def layers(*entries):
    return read_layers(json.dumps({"Layers": entries}))


def test_precisions_are_read_in_the_forms_of_tensorrt_10_and_11():
    found = layers(
        layer("CaskConvolution", "Thirty-two wide channel vectorized row major Int8 format"),
        layer("CaskGemmConvolution", "Channel major FP16 format where channel % 8 == 0"),
        layer("correlation", "Int8", "Datatype"),
        layer("kgen", "Half", "Datatype"),
        layer("Reformat", "Float"),
        layer("PluginV3", "UInt8"),
        {"Name": "wait", "Inputs": [], "Outputs": []},
    )
    assert [each.precision for each in found] == ["int8", "fp16", "int8", "fp16", "fp32", "", ""]
    assert int8_note(found) == "2 of 3 convolutions run in INT8."


def test_a_plan_that_gains_nothing_from_int8_is_reported():
    assert "gains nothing" in int8_note(layers(layer("kgen", "Int8"), layer("correlation", "Half")))
    for silent in (layers("conv1", "conv2"), read_layers(None), read_layers("{}")):
        assert "does not say" in int8_note(silent)


def test_a_plan_built_with_more_multiprocessors_is_refused():
    for count in ("4", "8"):
        fit(tensorrt="10.3.0", gpu="Orin (sm_87)", multiprocessors=count)
    with pytest.raises(EdgedetError, match=r"16 multiprocessors\. This GPU has 8.*\n.*power mode"):
        fit(tensorrt="10.3.0", gpu="Orin (sm_87)", multiprocessors="16")
