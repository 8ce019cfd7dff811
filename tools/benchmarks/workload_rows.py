"""All that surrounds the network, for small and large frames, and few and many sources and boxes.

The model has no layers and always gives the same boxes. The peer only decodes the same files, so a
row's gap to it is what edgedet adds.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Literal
from unittest.mock import patch

import numpy as np
import onnx
from onnx import TensorProto, helper

import edgedet
from benchmarks.bench import Bench
from benchmarks.command_rows import clip
from benchmarks.measure import Row, in_turn
from edgedet.boxes import grid_anchors
from edgedet.demo import EXPORTED
from edgedet.formats.model_file import ONNX_KEY, input_shapes, output_shapes, read_spec
from edgedet.graph.writer import GraphWriter
from edgedet.media.sources import sample_frames
from edgedet.resize import resize, resize_by_taps

_SIZES = {"240p": (240, 426), "4K": (2160, 3840)}
_FRAMES = {"240p": 160, "4K": 32}  # In a run, over all its sources.
_BOX_SIDE = 1.75  # In steps of the anchors' grid, so that neighbours survive NMS.
_PLAIN_COMMAND = "import sys, runpy; sys.modules['cv2'] = None; runpy.run_module('edgedet')"


@dataclass(frozen=True, kw_only=True)
class Workload:
    size: str  # A key of `_SIZES`.
    kind: Literal["video", "folder", "image"] = "video"
    sources: int = 1
    boxes: int = 5
    track: bool = False
    annotate: bool = False
    opencv: bool = False
    command: bool = False  # A new `edgedet infer` process, and not `infer` with an open Detector.

    def __str__(self) -> str:
        words = ["CLI" if self.command else "Python", self.size]
        words.append(f"{self.sources} videos" if self.sources > 1 else self.kind)
        words += [f"{self.boxes} boxes", "--json"]
        flags = {"--track": self.track, "-o": self.annotate, "OpenCV": self.opencv}
        return ", ".join(words + [flag for flag, given in flags.items() if given])


def _workloads(size: str) -> Iterator[Workload]:
    for sources, boxes in product((1, 16), (5, 500)):
        video = Workload(size=size, sources=sources, boxes=boxes)
        yield from (video, replace(video, track=True), replace(video, annotate=True))
    folder = Workload(size=size, kind="folder")
    yield from (folder, replace(folder, annotate=True))
    yield from (Workload(size=size, opencv=True), replace(folder, opencv=True))
    yield Workload(size=size, kind="image", annotate=True, command=True)
    yield Workload(size=size, command=True)
    yield Workload(size=size, sources=16, boxes=500, track=True, annotate=True, command=True)


def workloads(bench: Bench, size: str) -> Iterator[Row]:
    for workload in _workloads(size):
        yield measure(bench, workload)


def measure(bench: Bench, work: Workload) -> Row:
    """Time one workload, in milliseconds a frame, and check that every frame has all its boxes."""
    model, results = fixed_model(bench.folder, work.boxes), bench.folder / "workload"
    sources, frames = _sources(bench, work)
    lines, output = results / "boxes.jsonl", results / "annotated" if work.annotate else None

    def run(detector: edgedet.Detector) -> None:
        shutil.rmtree(results, ignore_errors=True)
        (output or results).mkdir(parents=True)
        if not work.command:
            edgedet.infer(
                detector, sources, json_path=lines, output=output, track=work.track, progress=False
            )
            return
        command = [sys.executable, "-c", _PLAIN_COMMAND, "infer", model, *sources, "--json", lines]
        command += ["--backend", "onnxruntime"]
        command += ["--track"] if work.track else []
        command += ["-o", output] if output else []
        subprocess.run(list(map(str, command)), check=True, capture_output=True)

    with (
        edgedet.Detector(model, threads=bench.threads, backend="onnxruntime") as detector,
        patch("edgedet.runtime.letterbox.resize", resize if work.opencv else resize_by_taps),
    ):
        contestants = [run, lambda _: _decode(sources)]
        ours_ms, peer_ms = in_turn(contestants, [detector], bench.rounds, turn_s=0)
    counts = [len(json.loads(line)["detections"]) for line in lines.read_bytes().splitlines()]
    found = f"{sum(counts)} boxes in {len(counts)} frames"
    return Row(
        name=f"{work}: a frame / decoding alone",
        ours_ms=ours_ms / frames,
        peer_ms=peer_ms / frames,
        checked=found,
        problem=None if counts == [work.boxes] * frames else found,
    )


def fixed_model(folder: Path, boxes: int) -> Path:
    """Return a model with the demo's input and anchors, which finds `boxes` boxes in any frame."""
    file = folder / f"fixed-{boxes}.onnx"
    spec = read_spec(EXPORTED)
    selection = replace(spec.decode.selection, max_per_img=2 * boxes)
    spec = replace(spec, decode=replace(spec.decode, selection=selection))
    assert spec.decode.coder is not None
    anchors, finest = grid_anchors(spec.decode.levels), spec.decode.levels[0]
    centres, sides = (anchors[:, :2] + anchors[:, 2:]) / 2, anchors[:, 2:] - anchors[:, :2]
    inside = (centres < spec.preprocess.resized(*_SIZES["4K"])[::-1]).all(axis=1)
    random = np.random.default_rng(0)
    rows = random.choice(np.flatnonzero(inside[: spec.decode.level_rows[0]]), boxes, replace=False)

    shapes = output_shapes(spec)
    logits, deltas = (np.zeros(shape, np.float32) for shape in shapes.values())
    logits -= 10
    logits[0, rows, rows % logits.shape[2]] = random.uniform(2, 5, boxes)
    deltas[0, :, 2:] = np.log(_BOX_SIDE * finest.stride[0] / sides) / spec.decode.coder.stds[2:]
    op = GraphWriter("")
    for name, values in zip(shapes, (logits, deltas), strict=True):
        op("Identity", op.constant(values), name=name)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, s) for name, s in group.items()]
        for group in (input_shapes(spec), shapes)
    )
    graph = helper.make_graph(op.nodes, "fixed", inputs, outputs, op.constants)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    helper.set_model_props(model, {ONNX_KEY: spec.to_json()})
    onnx.save(model, file)
    return file


def _sources(bench: Bench, work: Workload) -> tuple[list[Path], int]:
    """Return the workload's files or its folder, and how many frames they hold."""
    size, each = _SIZES[work.size], max(round(_FRAMES[work.size] * bench.scale / work.sources), 2)
    if work.kind == "video":
        first = clip(bench, size, each)
        copies = [first.with_stem(f"{first.stem}-{index}") for index in range(1, work.sources)]
        for copy in copies:
            shutil.copyfile(first, copy)
        return [first, *copies], each * work.sources
    folder = bench.folder / f"images-{work.size}-{each}"
    if not folder.exists():
        folder.mkdir()
        for index, frame in enumerate(sample_frames(clip(bench, size, each), each)):
            edgedet.write_image(folder / f"{index}.jpg", frame.image)
    return ([folder], each) if work.kind == "folder" else ([folder / "0.jpg"], 1)


def _decode(sources: list[Path]) -> None:
    """Decode videos on all cores, and images on one. Only images become BGR."""
    import av
    import simplejpeg

    for source in sources:
        if source.suffix == ".mp4":
            with av.open(str(source)) as container:
                container.streams.video[0].thread_type = "AUTO"
                for _ in container.decode(video=0):
                    pass
        else:
            for file in source.iterdir() if source.is_dir() else [source]:
                simplejpeg.decode_jpeg(file.read_bytes(), "BGR")
