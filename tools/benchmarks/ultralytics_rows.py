"""Whole runs over a video, against Ultralytics with the same YOLO26n."""

from __future__ import annotations

import json
import runpy
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import video_run
from benchmarks.bench import Bench
from benchmarks.command_rows import clip
from benchmarks.measure import Row, in_turn
from benchmarks.video_run import SCORE_THR, YOLO_SIZE, Contestant
from edgedet import Detections, Detector, build_plan, export_model, read_image, write_image
from edgedet.boxes import pairwise_iou
from edgedet.formats.model_file import read_spec
from edgedet.media.sources import sample_frames
from edgedet.runtime.parity.check import choose_images, compare_detections
from edgedet.spec import Precision, Preprocess

_SEEDED_YOLO = Path(__file__).parents[2] / "tests" / "support" / "yolo.py"
_BOXES_PER_IMAGE = 15  # Of seeded weights: as in a street scene.
_SAME_PLACE = 0.5  # IoU.
# The share of boxes that INT8 must keep. Seeded weights score nearly all theirs at the threshold.
_LEAST_TRAINED, _LEAST_SEEDED = 0.85, 0.5


class Runners:
    """Each contestant's process, which starts on first use and ends with `stack`."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._processes: dict[Contestant, subprocess.Popen[str]] = {}

    def time(self, *contestants: Contestant, rounds: int) -> list[float]:
        """Return each one's milliseconds for a whole run, loaded and warm."""
        runs = [lambda _, one=one: self._ask(one, "run") for one in contestants]
        return in_turn(runs, [None], rounds, turn_s=0)

    def boxes(self, contestant: Contestant) -> list[Any]:
        """Return each frame's rows of box, score and label, from its last run or a first one."""
        if contestant not in self._processes:
            self._ask(contestant, "run")
        return self._ask(contestant, "boxes")

    def _ask(self, contestant: Contestant, request: str) -> Any:
        if contestant not in self._processes:
            command = [sys.executable, video_run.__file__, json.dumps(asdict(contestant))]
            self._processes[contestant] = self._stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
        process = self._processes[contestant]
        assert process.stdin and process.stdout
        print(request, file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            raise RuntimeError(f"{contestant.tool} failed on {contestant.model}")
        return json.loads(answer)


class Contest:
    """The video, each side's files and the running contestants. Files are made once."""

    def __init__(self, bench: Bench, stack: ExitStack) -> None:
        self._bench, self._runners = bench, Runners(stack)
        self._seeded = runpy.run_path(str(_SEEDED_YOLO))
        self._yolo = self._seeded["import_ultralytics"]().YOLO  # Offline, also in the children.
        self.video = bench.video or clip(bench)
        self.folder = bench.folder / (bench.yolo.stem if bench.yolo else "seeded-yolo26n")
        self.folder.mkdir(exist_ok=True)

    @cached_property
    def samples(self) -> Path:
        """A folder of the images that seeded weights are fitted to, and calibrated on.

        Such weights go wild on anything else, so it also has the images that export checks on.
        """
        (folder := self.folder / "samples").mkdir(exist_ok=True)
        generated = choose_images(Preprocess(size=YOLO_SIZE, canvas=YOLO_SIZE), None)[:2]
        frames = [frame.image for frame in sample_frames(self.video, 4)]
        for index, image in enumerate(generated * 2 + frames):
            write_image(folder / f"{index}.bmp", image)
        return folder

    @cached_property
    def weights(self) -> Path:
        """Ultralytics' checkpoint, in our folder, since it writes its exports beside it."""
        file = self.folder / "yolo.pt"
        if self._bench.yolo:
            file.write_bytes(self._bench.yolo.read_bytes())
        elif not file.exists():
            images = [read_image(path) for path in sorted(self.samples.iterdir())]
            fit = self._seeded["fitted_yolo"]
            fit("yolo26n", images, YOLO_SIZE, boxes_per_image=_BOXES_PER_IMAGE).save(file)
        return file

    def their_file(self, kind: str, name: str, **options: Any) -> Path:
        """Return Ultralytics' own export of that format, which it calls `name`."""
        if not (self.folder / name).exists():
            sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
            self._yolo(self.weights).export(format=kind, imgsz=list(YOLO_SIZE), **options)
        return self.folder / name

    def our_file(self, precision: Precision) -> Path:
        """Return our export of their ONNX file. INT8 is calibrated on the video."""
        file = self.folder / f"ours-{precision}.onnx"
        if not file.exists():
            options: dict[str, Any] = {}
            if precision == "int8":
                options = {"calib": self.video, "table": self.folder / "table.json"}
                if not self._bench.yolo:  # Seeded weights have no accuracy to protect.
                    options |= {"calib": self.samples, "max_drop": 100}
            export_model(self.their_file("onnx", "yolo.onnx"), file, precision=precision, **options)
        return file

    def enter(self, tool: Any, model: Path, **options: Any) -> Contestant:
        return Contestant(
            tool=tool,
            model=str(model),
            video=str(self.video),
            folder=str(self.folder),
            on_gpu=self._bench.on_gpu,
            **options,
        )

    def row(
        self,
        name: str,
        ours: Contestant,
        peer: Contestant,
        *,
        target: float,
        reference: Contestant | None = None,
    ) -> Row:
        """Time both in turn, each loaded and warm. Our boxes must be those of `reference`.

        That is the peer itself, unless it rounds more than we do.
        """
        ours_ms, peer_ms = self._runners.time(ours, peer, rounds=self._bench.rounds)
        found, expected = self._runners.boxes(ours), self._runners.boxes(reference or peer)
        return Row(
            name=f"YOLO26n, a frame of video: {name}",
            ours_ms=ours_ms / len(found),
            peer_ms=peer_ms / len(expected),
            target=(">=", target),
            **compare_runs(expected, found, Path(ours.model), seeded=not self._bench.yolo),
        )


def compare_runs(
    expected: Sequence[Any], found: Sequence[Any], model: Path, *, seeded: bool
) -> dict[str, Any]:
    """Return `Row.checked` or `Row.problem` for each frame's rows of box, score and label.

    Each side converts and resizes the decoder's frames in its own way, so FP16's limits apply to
    FP32 too. INT8 is a slightly different model, of which most boxes must stay.
    """
    if len(expected) != len(found):
        return {"problem": f"{len(found)} frames against the peer's {len(expected)}"}
    spec = read_spec(model)
    selection = replace(spec.decode.selection, score_thr=SCORE_THR)

    def detections(rows: Sequence[Any]) -> Detections:
        table = np.array(rows, np.float32).reshape(-1, 6)
        return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int), spec.classes)

    pairs = [
        (detections(theirs), detections(ours)) for theirs, ours in zip(expected, found, strict=True)
    ]
    if spec.precision == "int8":
        return _share_in_common(pairs, _LEAST_SEEDED if seeded else _LEAST_TRAINED)
    problems = [compare_detections(*pair, precision="fp16", selection=selection) for pair in pairs]
    if faults := [problem for problem in problems if problem]:
        return {"problem": f"{len(faults)} of {len(found)} frames, first: {faults[0]}"}
    if boxes := sum(map(len, found)):
        return {"checked": f"{boxes} boxes agree"}
    return {"problem": "there were no boxes to compare"}


def _share_in_common(
    pairs: Sequence[tuple[Detections, Detections]], least: float
) -> dict[str, Any]:
    """Of both sides' boxes, how many have one of their class in their place on the other side?"""
    matched = total = 0
    for theirs, ours in pairs:
        same = pairwise_iou(theirs.boxes, ours.boxes) >= _SAME_PLACE
        same &= theirs.labels[:, None] == ours.labels
        matched += int(same.any(axis=0).sum() + same.any(axis=1).sum())
        total += len(theirs) + len(ours)
    share = matched / max(total, 1)
    return {
        "checked"
        if share >= least
        else "problem": f"{share:.0%} of {total} boxes are on both sides"
    }


def against_ultralytics(bench: Bench) -> Iterator[Row]:
    with ExitStack() as stack:
        contest = Contest(bench, stack)
        yield from _gpu_rows(contest) if bench.on_gpu else _cpu_rows(contest)


def small_preset(bench: Bench) -> Iterator[Row]:
    """`retinanet-small` against YOLO26n. Both run in edgedet, at one size and with 80 classes.

    It has no INT8 row, as a MobileNet with seeded weights does not survive rounding.
    """
    with ExitStack() as stack:
        contest = Contest(bench, stack)
        frames = [frame.image for frame in sample_frames(contest.video, 4)]
        files = bench.export("small", "onnx", "fp32"), contest.our_file("fp32")
    for backend in ("onnxruntime", "openvino"):
        # Each one's seeded weights were fitted to frames of its own, and go wild on others.
        options: dict[str, Any] = {"threads": bench.threads, "backend": backend}
        with (
            Detector(files[0], score_thr=SCORE_THR, **options) as small,
            Detector(files[1], score_thr=SCORE_THR, **options) as yolo,
        ):
            ours_ms, peer_ms = bench.time(lambda _: small(bench.frames[0]), yolo, inputs=frames)
            sizes = {small.spec.preprocess.canvas, yolo.spec.preprocess.canvas}
            yield Row(
                name=f"small / YOLO26n: frame to boxes, FP32, {small.backend.name}",
                ours_ms=ours_ms,
                peer_ms=peer_ms,
                target=(">=", 1),
                problem=None if len(sizes) == 1 else f"the inputs differ: {sorted(sizes)}",
            )


def trained_int8(bench: Bench) -> Iterator[Row]:
    """Whole runs of a trained model in INT8, against itself in FP32 on ONNX Runtime.

    They take the path of the rows against Ultralytics, whose seeded weights allow no strict check.
    """
    assert bench.trained and bench.video
    (folder := bench.folder / f"trained-{bench.trained.stem}").mkdir(exist_ok=True)
    fp32, int8 = folder / "fp32.onnx", folder / "int8.onnx"
    if not int8.exists():
        export = partial(export_model, bench.trained, names=bench.names)
        export(fp32)
        export(
            int8, precision="int8", calib=bench.video, calib_images=32, table=folder / "table.json"
        )
    sides = Contestant(tool="edgedet", model="", video=str(bench.video), folder=str(folder))
    reference = replace(sides, model=str(fp32), backend="onnxruntime")
    with ExitStack() as stack:
        runners = Runners(stack)
        for backend in ("onnxruntime", "openvino"):
            ours = replace(sides, model=str(int8), backend=backend)
            ours_ms, peer_ms = runners.time(ours, reference, rounds=bench.rounds)
            expected, found = runners.boxes(reference), runners.boxes(ours)
            yield Row(
                name=f"{bench.trained.stem}, a frame of video: INT8, {backend} / FP32, onnxruntime",
                ours_ms=ours_ms / len(found),
                peer_ms=peer_ms / len(expected),
                target=(">=", 1),
                **compare_runs(expected, found, int8, seeded=False),
            )


def _cpu_rows(contest: Contest) -> Iterator[Row]:
    their_onnx = contest.enter("ultralytics", contest.their_file("onnx", "yolo.onnx"))
    fp32 = contest.enter("edgedet", contest.our_file("fp32"), backend="onnxruntime")
    yield contest.row("plain install, FP32 / ONNX Runtime", fp32, their_onnx, target=1.3)

    int8 = contest.enter("edgedet", contest.our_file("int8"), backend="openvino")
    yield contest.row("OpenVINO, INT8 / ONNX Runtime", int8, their_onnx, target=3)

    # Its default is BF16 where the CPU has that, so its FP32 boxes stay the reference.
    theirs = contest.enter("ultralytics", contest.their_file("openvino", "yolo_openvino_model"))
    yield contest.row("OpenVINO, INT8 / OpenVINO", int8, theirs, target=1.6, reference=their_onnx)
    yield contest.row(
        "the same, saving an annotated video",
        replace(int8, annotate=True),
        replace(theirs, annotate=True),
        target=2,
        reference=their_onnx,
    )


def _gpu_rows(contest: Contest) -> Iterator[Row]:
    """All in FP16. An imported model has no TorchScript form, so our plan meets both paths."""
    plan = contest.folder / "ours-fp16.plan"
    if not plan.exists():
        build_plan(contest.our_file("fp16"), plan)
    ours = contest.enter("edgedet", plan)
    eager = contest.enter("ultralytics", contest.weights)
    yield contest.row("a plan / PyTorch", ours, eager, target=2)

    file = contest.their_file("engine", "yolo.engine", device=0, quantize=16)
    engine = contest.enter("ultralytics", file)
    yield contest.row("a plan / TensorRT", ours, engine, target=2)
    yield contest.row(
        "the same, saving an annotated video",
        replace(ours, annotate=True),
        replace(engine, annotate=True),
        target=2,
    )
