"""Reads MOTChallenge sequences, and scores a tracker on them with TrackEval."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from configparser import ConfigParser
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgedet import Detections, Tracker


@dataclass(frozen=True, kw_only=True)
class MotFrame:
    time: float
    found: Detections
    truth: np.ndarray  # (N, 9): the frame's rows of gt.txt.


def read_sequence(folder: Path, fps: float | None = None) -> list[MotFrame]:
    """Return a sequence's frames: all, or every n-th so that about `fps` a second are left."""
    info = ConfigParser()
    info.read(folder / "seqinfo.ini")
    rate, length = info.getfloat("Sequence", "frameRate"), info.getint("Sequence", "seqLength")
    found = np.loadtxt(folder / "det/det.txt", delimiter=",")
    truth = np.loadtxt(folder / "gt/gt.txt", delimiter=",")
    frames = []
    for number in range(1, length + 1, round(rate / fps) if fps else 1):
        rows = found[found[:, 0] == number]
        boxes = np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]])
        detections = Detections(boxes, rows[:, 6], np.zeros(len(rows), int), ["person"])
        time = (number - 1) / rate
        frames.append(MotFrame(time=time, found=detections, truth=truth[truth[:, 0] == number]))
    return frames


def hota(
    sequences: Sequence[Sequence[MotFrame]], make_tracker: Callable[[], Tracker] = Tracker
) -> list[float]:
    """Return each sequence's HOTA from 0 to 100 by MOT17's rules, and last that of all together."""
    from trackeval.datasets import MotChallenge2DBox
    from trackeval.metrics import HOTA

    # Its constructor wants the benchmark's folders. Its rules for what counts need only these.
    rules = MotChallenge2DBox.__new__(MotChallenge2DBox)
    rules.benchmark, rules.do_preproc = "MOT17", True
    rules.class_name_to_class_id = {
        "pedestrian": 1,
        "person_on_vehicle": 2,
        "static_person": 7,
        "distractor": 8,
        "reflection": 12,
    }
    rules.valid_class_numbers = list(range(1, 14))
    metric, results = HOTA(), {}
    for index, frames in enumerate(sequences):
        tracker = make_tracker()
        tracked = [tracker.update(frame.found, frame.time) for frame in frames]
        data = rules.get_preprocessed_seq_data(_raw_data(frames, tracked, rules), "pedestrian")
        results[index] = metric.eval_sequence(data)
    scored = [*results.values(), metric.combine_sequences(results)]
    return [100 * float(result["HOTA"].mean()) for result in scored]


def _raw_data(
    frames: Sequence[MotFrame], tracked: Sequence[Detections], rules: Any
) -> dict[str, Any]:
    """Return what TrackEval reads from a sequence's files. Its boxes are x, y, width, height."""
    truths = [frame.truth for frame in frames]
    corners = [found.boxes.astype(float) for found in tracked]
    boxes = [np.hstack([box[:, :2], box[:, 2:] - box[:, :2]]) for box in corners]
    return {
        "seq": "sequence",
        "num_timesteps": len(frames),
        "gt_ids": [truth[:, 1].astype(int) for truth in truths],
        "gt_dets": [truth[:, 2:6] for truth in truths],
        "gt_classes": [truth[:, 7].astype(int) for truth in truths],
        "gt_extras": [{"zero_marked": truth[:, 6].astype(int)} for truth in truths],
        "tracker_ids": [found.ids for found in tracked],
        "tracker_dets": boxes,
        "tracker_classes": [np.ones(len(found), int) for found in tracked],
        "tracker_confidences": [found.scores for found in tracked],
        "similarity_scores": [
            rules._calculate_similarities(truth[:, 2:6], box)
            for truth, box in zip(truths, boxes, strict=True)
        ],
    }
