import json
import os
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from media.clips import (
    difference,
    only_box,
    play,
    read_lines,
    scenes,
    square,
    tag_rotation,
    write_clip,
)
from support.toy import GREEN, toy_model, toy_scene

from edgedet.cli.main import main
from edgedet.detector import Detector
from edgedet.media.draw import draw_detections
from edgedet.media.images import read_image, write_image
from edgedet.media.infer import infer


@pytest.fixture
def run(model):
    return lambda *words: main(["infer", str(model), *map(str, words)])


@pytest.mark.parametrize("batch", [1, 3])
def test_each_box_lands_on_its_own_frame(batch):
    model, images = toy_model("toy.onnx", batch=batch), scenes(20)
    summary = infer(model, write_clip("a.mp4", images), output="b.mp4", json_path="b.jsonl")
    assert (summary.frames, summary.detections, summary.dropped) == (20, {"square": 20}, 0)
    played, lines = play("b.mp4")[0], read_lines("b.jsonl")
    with Detector(model) as detector:
        drawn = [draw_detections(image, detector(image)) for image in images]
    for index in range(20):
        assert only_box(lines[index]) == pytest.approx(square(index), abs=1)
        assert np.argmin([difference(played[index], image) for image in drawn]) == index
        assert difference(played[index], drawn[index]) < difference(played[index], images[index])


def test_the_line_format(capfd):
    model = toy_model("toy.onnx", classes=("a", '車 "[b]"'))
    write_clip("a.mp4", [toy_scene(96, 128, [square(0)], [GREEN]), toy_scene(96, 128)])
    assert main(["infer", "--json", "-", str(model), "a.mp4"]) == 0
    first, second = map(json.loads, capfd.readouterr().out.splitlines())
    box, score = pytest.approx(square(0), abs=1), pytest.approx(0.9, abs=0.1)
    assert first["detections"] == [{"box": box, "score": score, "label": 1, "name": '車 "[b]"'}]
    assert second == {
        "frame": 1, "time": 0.04, "source": "a.mp4", "width": 128, "height": 96, "detections": []
    }  # fmt: skip


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotated_clips_come_out_upright(degrees, run):
    images = scenes(3)
    tag_rotation(write_clip("a.mp4", [np.rot90(i, degrees // 90) for i in images]), degrees)
    assert run("a.mp4", "-o", "b.mp4", "--json", "b.jsonl") == 0
    line = read_lines("b.jsonl")[2]
    assert (line["height"], line["width"]) == (96, 128)
    assert only_box(line) == pytest.approx(square(2), abs=1)
    saved = play("b.mp4")[0][2]
    assert saved.shape == (96, 128, 3) and saved[34:46, 20:32].min() > 200


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(
    "timing",
    [{"rate": Fraction(30000, 1001)}, {"times_ms": [500, 540, 550, 900, 940, 2500, 2540, 2580]}],
)
def test_timestamps_and_duration_are_kept(timing, suffix, run):
    _, times, _ = play(write_clip("a.mp4", scenes(8), options={"bf": "0"}, **timing))
    assert run("a.mp4", "-o", f"b.{suffix}", "--json", "b.jsonl") == 0
    assert [line["time"] for line in read_lines("b.jsonl")] == pytest.approx(times, abs=1e-6)
    _, saved, duration = play(f"b.{suffix}")
    assert saved == pytest.approx(times, abs=1e-3)
    assert duration == pytest.approx(2 * times[-1] - times[-2], abs=2e-3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_uneven_gaps_are_kept_when_frames_state_wrong_durations(name, run):
    times_ms = np.cumsum([0, *np.random.default_rng(0).integers(10, 300, 39)]).tolist()
    assert run(write_clip(name, scenes(40), times_ms=times_ms), "-o", "b.mp4") == 0
    assert play("b.mp4")[1] == pytest.approx(np.array(times_ms) / 1000, abs=1e-4)


def test_a_bad_file_in_a_folder_is_reported_and_the_rest_run(run, caplog):
    names = ["1 [a].PNG", "3 写真.jpg", os.fsdecode(b"4 \xe9.png")]
    for name, image in zip(names, scenes(3), strict=True):
        write_image(f"in/{name}", image)
    Path("in/2.jpg").write_text("not a picture")
    Path("in/5.mp4").touch()
    write_clip("in/6.mkv", scenes(2))
    write_clip("in/6.mov", scenes(3))
    assert run("in", "-o", "out", "--json", "b.jsonl") == 1
    assert "in/2.jpg is not an image" in caplog.text and "in/5.mp4 is empty" in caplog.text
    lines = read_lines("b.jsonl")
    assert [line["source"] for line in lines[:3]] == [f"in/{name}" for name in names]
    assert [line["frame"] for line in lines] == [0, 1, 2, 0, 1, 0, 1, 2]
    assert set(os.listdir("out")) == {*names, "6.mp4", "6-2.mp4"}
    assert [len(play(f"out/{name}")[0]) for name in ("6.mp4", "6-2.mp4")] == [2, 3]


def test_images_make_an_image_or_a_video(run, detector):
    images = scenes(3)
    for index, image in enumerate(images):
        write_image(f"in/{index}.png", image)
    assert run("in/1.png", "-o", "b.png") == run("in", "-o", "b.mp4") == 0
    assert np.array_equal(read_image("b.png"), draw_detections(images[1], detector(images[1])))
    assert play("b.mp4")[1] == pytest.approx([0, 0.04, 0.08])


def test_threshold_and_frame_limit(run, detector):
    clip = write_clip("a.mp4", scenes(5))
    assert run(clip, "--score-thr", 1, "--max-frames", 3, "--json", "b.jsonl") == 0
    assert [line["detections"] for line in read_lines("b.jsonl")] == [[]] * 3
    assert not infer(detector, clip, score_thr=1).detections


def test_a_cut_video_keeps_its_frames_and_the_earlier_result(run, caplog):
    clip = write_clip("a.mkv", scenes(60), muxer={"cluster_time_limit": "200"})
    assert run(clip, "--json", "b.jsonl") == 0
    os.truncate(clip, clip.stat().st_size * 7 // 10)
    assert run(clip, "--json", "b.jsonl", "-o", "b.mp4") == 1
    assert "a.mkv is cut" in caplog.text
    assert 10 < len(read_lines("b.jsonl")) == len(play("b.mp4")[0]) < 60
    assert len(read_lines("b.previous.jsonl")) == 60


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("none.mp4 -o b.mp4", "does not exist"),
        ("empty.mp4 -o b.mp4 --json b.jsonl", "is empty"),
        ("notes.txt -o b.mp4 --json b.jsonl", "notes.txt"),
        ("toy.onnx --json b.jsonl", "toy.onnx"),
        ("hollow", "no images or videos"),
        ("a.mp4 -o a.mp4", "also an input"),
        ("a.mp4 -o link.mp4", "also an input"),
        ("a.mp4 --json a.mp4", "also an input"),
        ("a.mp4 --json toy.onnx", "also an input"),
        ("in -o in", "also an input"),
        ("a.mp4 -o b.mp4 --json b.mp4", "two outputs"),
        ("a.mp4 -o rtsp://me:pw@127.0.0.1/out", "Cannot write to an address"),
        ("a.mp4 -o b.xyz", "Cannot write .xyz"),
        ("a.mp4 -o b.jpg", "only one image"),
        ("a.mp4 a.mp4 -o b.mp4", "only one source"),
        ("a.mp4 --json notes.txt/b.jsonl", "Cannot write"),
        ("a.mp4 --json in", "is a folder"),
        ("a.mp4 --score-thr 30", "0 to 1"),
        ("a.mp4 --score-thr nan", "0 to 1"),
        ("a.mp4 --max-frames 0", "at least 1"),
    ],
)
def test_bad_input_gets_a_short_error_and_changes_nothing(words, cause, model, capfd):
    shutil.copy(model, "toy.onnx")
    Path("link.mp4").symlink_to(write_clip("a.mp4", scenes(2)))
    write_image("in/a.png", scenes(1)[0])
    Path("empty.mp4").touch()
    Path("notes.txt").write_text("Some words.\n" * 500)
    Path("hollow").mkdir()

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = contents()
    assert main(["infer", "toy.onnx", *words.split()]) == 1
    message = capfd.readouterr().err
    assert cause in message and len(message.splitlines()) <= 3
    assert contents() == before
