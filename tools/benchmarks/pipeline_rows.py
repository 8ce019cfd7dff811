"""Whole pipelines: from a 1080p frame in host memory to its boxes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import onnx
import torch

from benchmarks.bench import FRAME_SIZE, TORCHVISION, Bench
from benchmarks.measure import Row, agreement, compared
from benchmarks.peers import (
    BareRetinaNet,
    StockPipeline,
    load_network,
    onnx_network,
    torchvision_pipeline,
)
from edgedet import export_model, write_image
from edgedet.data.scenes import Scene
from edgedet.demo import CHECKPOINT
from edgedet.export.network import tracing
from edgedet.graph.half import to_float32
from edgedet.models.checkpoint import load_model
from edgedet.openvino_setup import load_openvino
from edgedet.resize import resize, resize_by_taps
from edgedet.runtime.letterbox import letterbox

_SCENE_SIZE = (256, 448)


def against_stock(bench: Bench, name: str) -> Iterator[Row]:
    plain = bench.file(name, plain=True)
    with bench.open(bench.file(name)) as ours:
        network = load_network(plain, bench.device, bench.threads)
        stock = StockPipeline(ours.spec, network, bench.device)
        ours_ms, peer_ms = bench.time(ours, stock)
        yield Row(
            name=f"{name}: frame to boxes / the stock pipeline, {ours.backend.name}",
            ours_ms=ours_ms,
            peer_ms=peer_ms,
            target=(">=", 2) if bench.on_gpu else None,
            **agreement(ours, stock, bench.frames, bench.precision),
        )


def against_torchvision(bench: Bench) -> Iterator[Row]:
    with bench.open(bench.file(TORCHVISION)) as ours:
        eager = torchvision_pipeline(bench.torchvision(), bench.device)
        ours_ms, peer_ms = bench.time(ours, eager)
        yield Row(
            name=f"R50 {bench.precision}: frame to boxes / torchvision's RetinaNet, eager",
            ours_ms=ours_ms,
            peer_ms=peer_ms,
            target=(">=", 5) if bench.on_gpu else None,
            **agreement(ours, eager, bench.frames[:1], bench.precision),
        )


def two_stage(bench: Bench, name: str) -> Iterator[Row]:
    """torchvision's model has the same layers and about as many RoIs and candidates. Its RoIAlign
    and anchors differ from MMDetection's, so our boxes are checked against our PyTorch model."""
    with bench.open(bench.file(name)) as ours:
        eager = torchvision_pipeline(bench.torchvision("fasterrcnn"), bench.device)
        ours_ms, peer_ms = bench.time(ours, eager)
        model, spec = load_model(*bench.source(name)).model, ours.spec
        expected = model.detect(bench.frames[0], spec.classes, spec.preprocess)
        yield Row(
            name=f"{name} R50 / torchvision's Faster R-CNN, eager; ours on {ours.backend.name}",
            ours_ms=ours_ms,
            peer_ms=peer_ms,
            target=(">=", 2) if bench.on_gpu else None,
            **compared([(expected, ours(bench.frames[0]))], ours, bench.precision),
        )


def against_bare_onnx(bench: Bench) -> Iterator[Row]:
    """The peer is given its input ready, and returns raw outputs."""
    with bench.open(bench.export(TORCHVISION, "onnx", "fp32")) as ours:
        preprocess, file = ours.spec.preprocess, bench.folder / "bare.onnx"
        images = torch.from_numpy(letterbox(bench.frames[0], preprocess))[None]
        if not file.exists():
            with tracing():
                bare = BareRetinaNet(bench.torchvision()).eval()
                torch.onnx.export(bare, (images,), str(file), dynamo=False)
        network = onnx_network(file, bench.threads)
        ours_ms, peer_ms = bench.time(ours, lambda _: network(images))
        decode = StockPipeline(ours.spec, network, bench.device).decode
        expected = decode(network(images), preprocess.geometry(*FRAME_SIZE))
        yield Row(
            name="R50 fp32: frame to boxes / a plain ONNX export of the bare network",
            ours_ms=ours_ms,
            peer_ms=peer_ms,
            target=(">=", 1 / 1.05),
            **compared([(expected, ours(bench.frames[0]))], ours, "fp32"),
        )


def small_int8(bench: Bench) -> Iterator[Row]:
    """retinanet-nano in INT8, against itself in FP32 and against OpenVINO's bare network.

    It has the demo's trained weights: INT8 would not keep the boxes of seeded ones.
    """
    (scenes := bench.folder / "scenes").mkdir(exist_ok=True)
    frames = [
        cv2.resize(Scene(seed, size=_SCENE_SIZE).frame()[0], FRAME_SIZE[::-1]) for seed in range(8)
    ]
    for index, frame in enumerate(frames):
        write_image(scenes / f"{index}.jpg", frame)
    files = [bench.folder / f"demo-{precision}.onnx" for precision in ("int8", "fp32")]
    if not files[1].exists():
        options: dict[str, Any] = {"size": _SCENE_SIZE, "force_size": True}
        options |= {"options": {"model.test_cfg.score_thr": 0.3}}
        export_model(
            CHECKPOINT,
            files[0],
            precision="int8",
            calib=scenes,
            table=bench.folder / "demo.json",
            **options,
        )
        export_model(CHECKPOINT, files[1], **options)
    for library, target in (("onnxruntime", 1.0), ("openvino", 1.8)):
        with bench.open(files[0], library) as int8, bench.open(files[1], library) as fp32:
            ours_ms, peer_ms = bench.time(int8, fp32, inputs=frames)
            yield Row(
                name=f"nano: frame to boxes, INT8 / FP32, {int8.backend.name}",
                ours_ms=ours_ms,
                peer_ms=peer_ms,
                target=(">=", target),
                **agreement(int8, fp32, frames, "int8"),
            )

    core = load_openvino().Core()
    graph = core.read_model(to_float32(onnx.load(files[0])).SerializeToString())
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": bench.threads}
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    with bench.open(files[0], "openvino") as ours:
        preprocess = ours.spec.preprocess
        letterbox(frames[0], preprocess, request.get_tensor("images").data[0])
        outputs = [torch.from_numpy(output) for output in request.infer().to_tuple()]
        decode = StockPipeline(ours.spec, lambda _: outputs, bench.device).decode
        expected = decode(outputs, preprocess.geometry(*FRAME_SIZE))
        for install, resizer in (("with", resize), ("without", resize_by_taps)):
            with patch("edgedet.runtime.letterbox.resize", resizer):
                ours_ms, peer_ms = bench.time(
                    ours, lambda _: request.infer(share_outputs=True), inputs=frames
                )
            yield Row(
                name=f"nano INT8: frame to boxes, {install} OpenCV / OpenVINO's bare network",
                ours_ms=ours_ms,
                peer_ms=peer_ms,
                target=(">=", 1 / 1.25),
                **compared([(expected, ours(frames[0]))], ours, "int8"),
            )


def int8_against_torchvision(bench: Bench) -> Iterator[Row]:
    cpu = Path("/proc/cpuinfo")
    vnni = cpu.exists() and bool(re.search(r"\bavx(512)?_vnni\b", cpu.read_text()))
    with bench.open(bench.export(TORCHVISION, "onnx", "int8")) as ours:
        eager = torchvision_pipeline(bench.torchvision())
        ours_ms, peer_ms = bench.time(ours, eager)
        yield Row(
            name=f"R50 int8, {'with' if vnni else 'no'} VNNI: frame to boxes / torchvision, eager",
            ours_ms=ours_ms,
            peer_ms=peer_ms,
            target=(">=", 3 if vnni else 2.4),
            **agreement(ours, eager, bench.frames[:1], "int8"),
        )
