"""`infer` with tracks, lines, zones and filters."""

import json
import shutil
from pathlib import Path

import pytest
from media.clips import read_lines, scenes, write_clip
from support.toy import BLUE, GREEN, WHITE, toy_model, toy_scene

from edgedet import Detections, EdgedetError, infer, write_image
from edgedet.cli.main import main
from edgedet.media.frames import Frame
from edgedet.pipeline.events import EventSink
from edgedet.pipeline.json_lines import json_line
from edgedet.tracking.counts import Counts

DOOR = {"door": [64, 96, 64, 0]}
STORED = Path(__file__).parents[1] / "stored/version1.events.jsonl"


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "a.mp4", scenes(24))


@pytest.mark.parametrize("options", [[], ["--fps", "5"]])
def test_the_command_counts_each_source_alone(model, clip, capsys, options):
    shutil.copy(clip, "b.mp4")
    shapes = ["--line", "door=64,96,64,0", "--zone", "mat=36,0,84,0,84,96,36,96"]
    files = ["--events", "events.jsonl", "--json", "boxes.jsonl"]
    assert main(["infer", str(model), str(clip), "b.mp4", *shapes, *files, *options]) == 0
    events = [(e["event"], e["id"], Path(e["source"]).name) for e in read_lines("events.jsonl")]
    assert events == [(e, 1, f"{s}.mp4") for s in "ab" for e in ("enter", "cross", "exit")]
    assert {box["id"] for line in read_lines("boxes.jsonl") for box in line["detections"]} == {1}
    summary = capsys.readouterr().err
    assert "2 tracks\nLine door: 2 in (square 2), 0 out\nZone mat: 2 visits (square 2)" in summary


def test_a_shape_outside_any_file_stops_the_run_before_it_starts(detector, clip):
    write_clip("small.mp4", scenes(2, height=64))
    with pytest.raises(EdgedetError, match=r"outside the 128x64 frame of small\.mp4"):
        infer(detector, [clip, "small.mp4"], lines=DOOR, json_path="boxes.jsonl")
    assert [file.name for file in Path().iterdir()] == ["small.mp4"]


def test_events_follow_the_output_rule(detector, clip):
    Path("mine.jsonl").write_text('{"event": "party"}\n')
    with pytest.raises(EdgedetError, match=r"mine\.jsonl"):
        infer(detector, clip, lines=DOOR, events_path="mine.jsonl")
    shutil.copy(STORED, "events.jsonl")
    infer(detector, clip, lines={"unused": [2, 0, 2, 9]}, events_path="events.jsonl")
    assert Path("events.jsonl").read_text() == ""
    assert {file.name for file in Path().iterdir()} == {"mine.jsonl", "events.jsonl"}


def test_the_events_of_a_live_run_are_never_replaced(detector, clip):
    sink = EventSink("events.jsonl", live=True)
    sink.write_events(read_lines(STORED))
    sink.finish(complete=False)
    infer(detector, clip, lines=DOOR, events_path="events.jsonl")
    assert len(read_lines("events.previous.jsonl")) == 3


def test_only_live_frames_have_utc():
    image, found = toy_scene(8, 8), Detections([], [], [], ())
    assert "utc" not in json.loads(json_line(Frame(image, 0, 0, "a"), found))
    line = json_line(Frame(image, 0, 0, "a", utc=1.5), found, live=True)
    assert json.loads(line)["utc"] == "1970-01-01T00:00:01.500+00:00"


def test_stored_events_give_their_counts():
    counts = Counts().plus(map(json.loads, STORED.read_text().splitlines()))
    assert counts.crossed("door", "in") == counts.visited("table") == {"person": 1}
    assert counts.seconds_in("table") == 12.6


def test_classes_and_their_thresholds():
    model = toy_model("three.onnx", classes=("red", "green", "blue"))
    boxes = [(8, 8, 28, 28), (50, 50, 70, 70), (95, 8, 115, 28)]
    write_image("a.png", toy_scene(96, 128, boxes, [WHITE, GREEN, BLUE]))
    summary = infer(model, "a.png", classes="red,blue", score_thr="0.5,blue=1", progress=False)
    assert summary.detections == {"red": 1}
    assert "at a threshold of 0.5,blue=1" in str(summary)
    assert infer(model, "a.png", classes=["green"], track=True).detections == {"green": 1}
    with pytest.raises(EdgedetError, match="still images"):
        infer(model, "a.png", lines=DOOR)
