"""What `infer` may replace, and what it keeps."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import onnx
import pytest
from media.clips import picture_of, play, read_lines, scenes, write_clip
from support.folders import contents
from support.toy import toy_model, toy_scene

from edgedet.cli.main import main
from edgedet.formats.model_file import read_spec
from edgedet.media import sources
from edgedet.media.images import read_image, write_image
from edgedet.media.infer import infer
from edgedet.media.inputs import Input
from edgedet.media.writer import FORMATS, VideoWriter
from edgedet.pipeline.outputs import plan_outputs
from edgedet.spec import ONNX_KEY


@pytest.fixture
def run(model):
    return lambda words: main(["infer", str(model), *words.split()])


@pytest.fixture
def photos():
    for index, image in enumerate(scenes(3)):
        write_image(f"in/{index}.png", image)


def test_json_followed_by_a_glob_keeps_the_first_video(run, capfd):
    write_clip("a.mp4", scenes(2))
    write_clip("b.mp4", scenes(2))
    before = contents()
    assert run("--json a.mp4 b.mp4") == 1
    assert "a.mp4 exists, and is not a list of detections" in capfd.readouterr().err
    assert contents() == before


def test_a_photograph_in_the_output_folder_stops_the_whole_run(run, photos, capfd):
    write_image("out/2.png", toy_scene(50, 50))
    before = contents()
    assert run("in -o out --json b.jsonl") == 1
    assert "2.png exists, and is not an annotated image" in capfd.readouterr().err
    assert contents() == before


@pytest.mark.parametrize("suffix", FORMATS)
def test_only_an_annotated_video_is_replaced(suffix, run, photos):
    assert run(f"in/0.png -o b{suffix}") == run(f"in -o b{suffix}") == 0
    assert len(play(f"b{suffix}")[0]) == 3 and sorted(os.listdir()) == [f"b{suffix}", "in"]

    with VideoWriter(f"mine{suffix}") as video:
        video.write(scenes(1)[0])
    before = contents()
    assert run(f"in -o mine{suffix}") == run(f"in --json b{suffix}") == 1
    assert contents() == before


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv"])
def test_a_converted_copy_of_an_annotated_video_is_the_users(suffix, run, photos):
    assert run(f"in -o b{suffix}") == 0
    with av.open(f"b{suffix}") as ours, av.open(f"copy{suffix}", "w") as copy:
        copy.metadata.update(ours.metadata)
        stream = copy.add_stream_from_template(ours.streams.video[0])
        for packet in ours.demux():
            if packet.size:
                packet.stream = stream
                copy.mux(packet)
    assert run(f"in -o copy{suffix}") == 1


def test_a_frame_limit_keeps_the_whole_earlier_result(run):
    write_clip("a.mp4", scenes(5))
    words = "a.mp4 -o b.mp4 --json b.jsonl"
    assert run(words) == run(f"{words} --max-frames 1") == 0
    assert [len(read_lines(name)) for name in ("b.jsonl", "b.previous.jsonl")] == [1, 5]
    assert [len(play(name)[0]) for name in ("b.mp4", "b.previous.mp4")] == [1, 5]
    before = contents()
    assert run(f"{words} --max-frames 1") == 0
    assert contents() == before


@pytest.mark.parametrize("limit", [5, 6])
def test_a_frame_limit_that_leaves_nothing_out_is_a_complete_run(limit, run):
    write_clip("a.mp4", scenes(5))
    assert run("a.mp4 --json b.jsonl --score-thr 1") == 0
    assert run(f"a.mp4 --json b.jsonl --max-frames {limit}") == 0
    assert sorted(os.listdir()) == ["a.mp4", "b.jsonl"]


@pytest.mark.parametrize(("extra", "status"), [("--max-frames 2", 0), ("", 1)])
def test_an_incomplete_run_on_images_keeps_the_earlier_ones(extra, status, run, photos):
    assert run("in -o out") == 0
    earlier = contents("out")
    if not extra:
        Path("in/2.png").write_text("not a picture")
    assert run(f"in -o out --score-thr 1 {extra}") == status
    now = contents("out")
    assert [now[n] for n in ("0.previous.png", "1.previous.png", "2.png")] == [
        earlier[n] for n in ("0.png", "1.png", "2.png")
    ]
    assert np.array_equal(read_image("out/0.png"), read_image("in/0.png"))


def test_a_complete_run_on_a_folder_leaves_only_its_own_files(run, photos):
    write_clip("in/3.mp4", scenes(2))
    write_clip("in/4.mp4", scenes(2))
    assert run("in -o out") == 0
    earlier = contents("out")
    write_image("in/0.previous.png", scenes(1)[0])
    assert run("in -o out --score-thr 1") == 0
    now = contents("out")
    assert set(now) == set(os.listdir("in"))
    assert all(now[name] != earlier[name] for name in earlier)


def test_a_live_recording_is_never_replaced(run, photos, monkeypatch):
    def camera(*_, **__):
        for index, image in enumerate(scenes(2) * 50):
            yield picture_of(image, index / 25, 1 / 25)

    monkeypatch.setattr(sources, "read_stream", camera)
    outputs = "-o b.mp4 --json b.jsonl"
    assert run(f"test://camera {outputs} --max-frames 1") == 0
    recorded = contents()
    assert read_lines("b.jsonl")[0]["live"] is True
    assert run(f"in {outputs}") == run(f"in {outputs} --score-thr 1") == 0
    assert {name: data for name, data in contents().items() if "previous" in name} == {
        "b.previous.mp4": recorded["b.mp4"],
        "b.previous.jsonl": recorded["b.jsonl"],
    }


def test_files_of_one_name_are_planned_in_linear_work():
    def calls(count):
        paths = [f"{count}/{number}/a.jpg" for number in range(count)]
        for path in map(Path, paths):
            path.parent.mkdir(parents=True)
            path.touch()
        inputs, events = [Input("image", path, path) for path in paths], []
        sys.setprofile(lambda *_: events.append(None))
        try:
            targets = plan_outputs("out", None, inputs, "model.onnx")
        finally:
            sys.setprofile(None)
        assert [t.name for t in targets.values()][:3] == ["a.jpg", "a-2.jpg", "a-3.jpg"]
        assert len(set(targets.values())) == count
        return len(events)

    assert calls(400) < 4.4 * calls(100)


def test_a_numbered_name_does_not_take_that_of_another_source():
    paths = ["x/a.jpg", "x/A-2.jpg", "y/a.jpg", "y/a-3.jpg"]
    for path in paths:
        write_image(path, toy_scene(8, 8))
    targets = plan_outputs("out", None, [Input("image", p, p) for p in paths], "model.onnx")
    assert [t.name for t in targets.values()] == ["a.jpg", "A-2.jpg", "a-3.jpg", "a-3-2.jpg"]


def test_cameras_that_differ_in_their_secrets_get_a_file_each_with_none_in_its_name():
    path = "long/" * 15
    addresses = [f"rtsp://hunter{n}@127.0.0.1/{path}?jwt=hunter{n}" for n in range(2)]
    with sources.open_source(addresses) as opened:
        targets = plan_outputs("out", None, opened.inputs, "model.onnx")
    assert len(set(targets.values())) == 2 and "hunter" not in str(targets)


def test_the_threshold_is_the_models_own_unless_one_is_given(model, photos, capfd):
    graph = onnx.load(model)
    strict = replace(read_spec(model), best_threshold=0.999)
    onnx.helper.set_model_props(graph, {ONNX_KEY: strict.to_json()})
    onnx.save(graph, "strict.onnx")
    assert main(["infer", "strict.onnx", "in"]) == 0
    assert "0 detections at a threshold of 0.999" in capfd.readouterr().err
    assert infer("strict.onnx", "in", score_thr=0.5).detections.total() == 3
    assert infer(model, "in").score_thr == 0.3


def test_frames_that_reach_the_box_limit_are_reported(caplog):
    boxes = [(8, 8, 24, 24), (56, 8, 72, 24), (100, 60, 116, 76)]
    for count in (1, 3):
        write_image(f"in/{count}.png", toy_scene(96, 128, boxes[:count]))
    model = toy_model("two.onnx", max_per_img=2)
    summary = infer(model, "in", progress=False)
    for text in (str(summary), caplog.text):
        assert "1 frame reached the limit of 2 boxes" in text
        assert "model.test_cfg.max_per_img=4" in text
    assert infer(model, "in", score_thr=1).capped == 0
