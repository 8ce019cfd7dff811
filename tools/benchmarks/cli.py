"""Chooses the rows, runs them and reports."""

from __future__ import annotations

import argparse
import json
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from benchmarks import (
    command_rows,
    pipeline_rows,
    stage_rows,
    tracking_rows,
    training_rows,
    ultralytics_rows,
    workload_rows,
)
from benchmarks.bench import Bench
from benchmarks.measure import Row
from edgedet import __version__, output_kinds
from edgedet.analysis.profiling.sensors import Monitor
from edgedet.analysis.profiling.table import figure
from edgedet.engine.builder import builder_available
from edgedet.errors import EdgedetError
from edgedet.files import atomic_write, require_output

CPU, GPU = "cpu", "cuda"
# Name -> the devices on which it runs by default, and its function.
GROUPS: dict[str, tuple[tuple[str, ...], Callable[[Bench], Iterator[Row]]]] = {
    "start-up": ((CPU,), command_rows.start_up),
    "ultralytics": ((CPU, GPU), ultralytics_rows.against_ultralytics),
    "nano-int8": ((CPU,), pipeline_rows.small_int8),
    "small-preset": ((CPU,), ultralytics_rows.small_preset),
    "trained-int8": ((), ultralytics_rows.trained_int8),
    **{
        f"workloads-{size.lower()}": ((CPU,), partial(workload_rows.workloads, size=size))
        for size in ("240p", "4K")
    },
    "bare-onnx": ((CPU,), pipeline_rows.against_bare_onnx),
    "int8": ((CPU,), pipeline_rows.int8_against_torchvision),
    **{
        f"stock-{name}": ((GPU,), partial(pipeline_rows.against_stock, name=name))
        for name in ("nano", "r18", "r50")
    },
    "outside": ((GPU,), stage_rows.outside_the_network),
    "decode": ((CPU, GPU), stage_rows.decode_and_nms),
    "network": ((GPU,), stage_rows.network_against_plain),
    "torchvision": ((CPU, GPU), pipeline_rows.against_torchvision),
    "video-nano": ((CPU, GPU), partial(command_rows.video, name="nano")),
    "video-r50": ((GPU,), partial(command_rows.video, name="r50")),
    **{
        name: ((GPU,), partial(pipeline_rows.two_stage, name=name))
        for name in ("faster-rcnn", "cascade-rcnn")
    },
    "tracking": ((CPU,), tracking_rows.tracking),
    "training": ((CPU, GPU), training_rows.training_step),
}
_CPU_ONLY = {
    "bare-onnx",
    "int8",
    "nano-int8",
    "small-preset",
    "trained-int8",
    "workloads-240p",
    "workloads-4k",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if a row could not run or its boxes disagree. A missed target is only reported."""
    args = _parse(argv)
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.benchmark = True
    monitor = Monitor(on_gpu=False)
    monitor.sample()
    machine = {"cpu": monitor.conditions().device, "threads": args.threads}
    if args.device == GPU:
        machine["gpu"] = torch.cuda.get_device_name()
    machine |= {"edgedet": __version__, "torch": str(torch.__version__), "scale": args.scale}
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    print("\n| Ours / the peer | Ours, ms | Peer, ms | Speed-up | Target | Check |")
    print("| --- | --- | --- | --- | --- | --- |")
    rows: list[Row] = []
    failed: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            args.work_dir or Path(scratch),
            device=args.device,
            backend=args.backend,
            threads=args.threads,
            rounds=args.rounds,
            scale=args.scale,
            yolo=args.yolo,
            video=args.video,
            trained=args.trained,
            names=args.names,
        )
        for group in args.groups:
            _, measure = GROUPS[group]
            try:
                for row in measure(bench):
                    rows.append(row)
                    print(_line(row), flush=True)
            except Exception:  # The other groups are still worth their time on the machine.
                traceback.print_exc()
                failed.append(group)
    if failed:
        print(f"\nCould not run: {', '.join(failed)}")
    if args.json:
        results = [{**asdict(row), "value": row.value, "met": row.met} for row in rows]
        report = {"format": 1, "machine": machine, "rows": results, "failed": failed}
        with atomic_write(args.json, output_kinds.BENCHMARK) as temporary:
            temporary.write_text(json.dumps(report, indent=1) + "\n")
    return int(bool(failed) or any(row.problem for row in rows))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time edgedet and its peers, on seeded weights.")
    add = parser.add_argument
    add("groups", nargs="*", metavar="GROUP", help=f"default: the device's. {', '.join(GROUPS)}")
    add("--device", choices=(CPU, GPU), default=GPU if torch.cuda.is_available() else CPU)
    add("--backend", choices=("plan", "torchscript", "onnx"), help="default: the device's best")
    add("--threads", type=int, default=torch.get_num_threads(), help="CPU threads, for both sides")
    add("--rounds", type=int, default=5, help="turns that each side takes (default 5)")
    add("--scale", type=float, default=1.0, help="shrink the models' inputs, for a trial run")
    add("--work-dir", type=Path, help="keep the models here, and use those that are here")
    add("--yolo", type=Path, metavar="PT", help="Ultralytics' weights, in place of seeded ones")
    add("--video", type=Path, help="for ultralytics (default: a made one) and trained-int8")
    add("--trained", type=Path, metavar="MODEL", help="for trained-int8: what `export` can take")
    add("--names", help="that model's classes, as for `export`, if its file has none")
    add("--json", metavar="FILE", help="also write the rows here")
    args = parser.parse_intermixed_args(argv)
    on_gpu = args.device == GPU
    args.groups = args.groups or [name for name in GROUPS if args.device in GROUPS[name][0]]
    args.backend = args.backend or _best_backend(on_gpu)
    runnable = GROUPS.keys() - _CPU_ONLY if on_gpu else set(GROUPS)
    if unknown := set(args.groups) - runnable:
        parser.error(f"there is no group {min(unknown)} on {args.device}")
    if "trained-int8" in args.groups and not (args.trained and args.video):
        parser.error("trained-int8 needs --trained, and a --video of what that model detects")
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    if args.backend == ("onnx" if on_gpu else "plan"):
        parser.error(f"the back end {args.backend} does not run on {args.device}")
    if min(args.threads, args.rounds) < 1 or not 0.1 <= args.scale <= 1:
        parser.error("--threads and --rounds must be 1 or more, and --scale 0.1 to 1")
    if args.json:
        try:
            require_output(args.json, [], output_kinds.BENCHMARK)
        except EdgedetError as error:
            parser.error(str(error))
    return args


def _best_backend(on_gpu: bool) -> str:
    if not on_gpu:
        return "onnx"
    return "plan" if builder_available() else "torchscript"


def _line(row: Row) -> str:
    ratio = row.peer_ms is not None
    target = "-"
    if row.target:
        bound = f"{row.target[0]} {row.target[1]:.4g}{'x' if ratio else ' ms'}"
        target = f"{bound}: {'met' if row.met else 'MISSED'}"
    cells = [
        row.name,
        figure(row.ours_ms),
        "-" if row.peer_ms is None else figure(row.peer_ms),
        f"{row.value:.2f}x" if ratio else "-",
        target,
        f"DISAGREE: {row.problem}" if row.problem else row.checked,
    ]
    return f"| {' | '.join(cells)} |"
