"""One contestant of the Ultralytics rows, in a process of its own.

Each then has its own libraries, settings and threads, as a user's program would. The argument is
a `Contestant` as JSON. Each line on stdin asks for one whole run, and is answered on stdout.
This file imports only the standard library, so that it can run outside its package.
"""

from __future__ import annotations

import atexit
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

SCORE_THR = 0.25  # Ultralytics' default.
YOLO_SIZE = (384, 640)


@dataclass(frozen=True, kw_only=True)
class Contestant:
    tool: Literal["edgedet", "ultralytics"]
    model: str
    video: str
    folder: str  # For its outputs.
    on_gpu: bool = False
    annotate: bool = False  # Whether it also saves a video with the boxes drawn.
    backend: str | None = None  # edgedet's, for an ONNX file.


def _edgedet(job: Contestant) -> tuple[Callable[[], object], Callable[[], list[Any]]]:
    """Return functions that make a whole run, and that give its boxes. It also writes JSON."""
    if not job.on_gpu:
        sys.modules["cv2"] = None  # type: ignore[assignment]  # No extra for CPUs has OpenCV.
    import edgedet

    device = "cuda" if job.on_gpu else "cpu"
    lines = Path(job.folder, f"boxes-{os.getpid()}.jsonl")
    detector = edgedet.Detector(job.model, score_thr=SCORE_THR, device=device, backend=job.backend)
    atexit.register(lines.unlink, missing_ok=True)
    output = Path(job.folder, "annotated.mp4") if job.annotate else None

    def run() -> None:
        edgedet.infer(
            detector, job.video, json_path=lines, output=output, score_thr=SCORE_THR, progress=False
        )

    def boxes() -> list[Any]:
        frames = [json.loads(line)["detections"] for line in lines.read_bytes().splitlines()]
        return [[[*row["box"], row["score"], row["label"]] for row in rows] for rows in frames]

    return run, boxes


def _ultralytics(job: Contestant) -> tuple[Callable[[], object], Callable[[], list[Any]]]:
    """The same for the peer, with its defaults, streaming and silent. It writes no JSON."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    from ultralytics import YOLO

    model: Any = YOLO(job.model, task="detect")
    found: list[Any] = []
    options: dict[str, Any] = {"device": 0, "quantize": 16} if job.on_gpu else {"device": "cpu"}
    if job.annotate:
        options |= {"save": True, "project": job.folder, "name": "annotated", "exist_ok": True}

    def run() -> None:
        results = model.predict(
            job.video, stream=True, imgsz=YOLO_SIZE, conf=SCORE_THR, verbose=False, **options
        )
        found[:] = [result.boxes.data.cpu() for result in results]

    return run, lambda: [rows.tolist() for rows in found]


def main() -> None:
    """Answer "run" with null, and "boxes" with each frame's rows of box, score and label."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not look like an answer.
    job = Contestant(**json.loads(sys.argv[1]))
    run, boxes = _edgedet(job) if job.tool == "edgedet" else _ultralytics(job)
    for line in sys.stdin:
        print(json.dumps(boxes() if line.strip() == "boxes" else run()), file=answers, flush=True)


if __name__ == "__main__":
    main()
