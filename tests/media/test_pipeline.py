import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from threading import current_thread

import numpy as np
import pytest
from media.clips import read_lines, scenes, shows, square, tag_rotation, write_clip

from edgedet.media.decoding import VideoDecoder
from edgedet.media.images import write_image
from edgedet.media.sources import open_source
from edgedet.pipeline.json_lines import JsonSink
from edgedet.pipeline.protocols import Sink, Stage
from edgedet.pipeline.runner import Pipeline
from edgedet.pipeline.stages import Detect


class Diary(Sink):
    def __init__(self):
        self.entries, self.boxes = [], []

    def write(self, result):
        self.entries.append(f"{result.frame.source} {result.frame.index}")
        self.boxes.append(result.detections.boxes)

    def write_events(self, events):
        self.entries += [f"saw {event['frames']}" for event in events]

    def source_changed(self, change):
        self.entries.append(f"{change.source} {change.state}" + (" badly" if change.reason else ""))

    def finish(self, *, complete):
        self.entries.append("complete" if complete else "incomplete")


class CountFrames(Stage):
    frames = 0

    def process(self, result):
        self.frames += 1
        return result

    def finish(self):
        return [{"frames": self.frames}]


class Late(Detect):
    """Answers a batch late, as a stage that overlaps frames does."""

    batch_size, held = 2, ()

    def submit(self, frames):
        ready, self.held = self.held, super().submit(frames)
        return ready

    def drain(self):
        ready, self.held = self.held, ()
        return ready


def run(files, detection, stages=lambda _: [CountFrames()], max_frames=None):
    diary = Diary()
    with open_source(files) as source:
        Pipeline(source, detection, [diary], stages=stages).run(max_frames)
    return diary


@pytest.fixture
def conversions(monkeypatch):
    """The thread of each conversion to BGR."""
    threads, render = [], VideoDecoder._render

    def watched(*arguments):
        threads.append(current_thread().name)
        return render(*arguments)

    monkeypatch.setattr(VideoDecoder, "_render", watched)
    return threads


@pytest.mark.parametrize("detection", [Detect, Late])
def test_each_source_has_its_own_stages_and_ends_in_its_place(detection, detector):
    Path("b.mp4").touch()
    files = [write_clip("a.mp4", scenes(3)), "b.mp4", write_clip("c.mp4", scenes(2))]
    diary = run(files, detection(detector))
    assert diary.entries == [
        "a.mp4 0", "a.mp4 1", "a.mp4 2", "saw 3", "a.mp4 ended", "b.mp4 ended badly",
        "c.mp4 0", "c.mp4 1", "saw 2", "c.mp4 ended", "incomplete",
    ]  # fmt: skip
    assert np.allclose(np.vstack(diary.boxes), [square(n) for n in (0, 1, 2, 0, 1)], atol=1)


@pytest.mark.parametrize("detection", [Detect, Late])
@pytest.mark.parametrize(("limit", "last"), [(3, "incomplete"), (4, "complete")])
def test_stages_hear_the_end_of_a_limited_run(detection, limit, last, detector):
    diary = run(write_clip("a.mp4", scenes(4)), detection(detector), max_frames=limit)
    assert diary.entries[limit:] == [f"saw {limit}", "a.mp4 ended", last]


def test_a_dropped_frame_keeps_its_events(detector):
    class Mark(Stage):
        def process(self, result):
            return replace(result, events=({"frames": result.frame.index},))

    class DropFirst(Stage):
        def process(self, result):
            return result if result.frame.index else None

    diary = run(write_clip("a.mp4", scenes(2)), Detect(detector), lambda _: [Mark(), DropFirst()])
    assert diary.entries == ["saw 0", "a.mp4 1", "saw 1", "a.mp4 ended", "complete"]


def test_stages_change_during_a_run(detector):
    kept, diary = CountFrames(), Diary()

    class Editor(Sink):
        def write(self, result):
            if result.frame.index == 1:
                pipeline.replace_stages("a.mp4", [kept, CountFrames()])

    with open_source(write_clip("a.mp4", scenes(5))) as source:
        sinks = [diary, Editor()]
        pipeline = Pipeline(source, Detect(detector), sinks, stages=lambda _: [kept, CountFrames()])
        pipeline.run()
    assert [entry for entry in diary.entries if "saw" in entry] == ["saw 2", "saw 5", "saw 3"]


def test_detection_converts_no_whole_frame(detector, conversions):
    run(write_clip("a.mp4", scenes(3)), Detect(detector))
    assert conversions == []


def test_no_frame_is_converted_unless_a_part_asks(detector, conversions):
    class Blind(Detect):
        def prepare(self, frame):
            pass

        def submit(self, frames):
            return [detector(scenes(1)[0]) for _ in frames]

    tag_rotation(write_clip("a.mp4", scenes(3)), 90)
    with open_source("a.mp4") as source, closing(JsonSink("a.jsonl")) as sink:
        Pipeline(source, Blind(detector), [sink]).run()
    assert [(line["height"], line["width"]) for line in read_lines("a.jsonl")] == [(128, 96)] * 3
    assert not conversions


def test_an_image_can_be_asked_for_late_and_from_any_thread():
    with open_source(write_clip("a.mp4", scenes(24))) as source:
        items = [item for batch in source.read(4, lambda _: None) for item in batch]
    frames = items[:-1]
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(lambda frame: frame.image, frames))
    assert [shows(image, index) for index, image in enumerate(images)] == [True] * 24
    assert frames[0].image is images[0] and frames[0].picture.decoded.format.name == "yuv420p"
    assert shows(pickle.loads(pickle.dumps(frames[5])).image, 5)


def test_a_receiver_of_images_does_not_hold_the_decoders_pictures():
    with open_source(write_clip("a.mp4", scenes(2))) as source:
        assert [frame.picture for frame in source] == [None, None]


@pytest.mark.parametrize("padding", [b"", bytes(7)])
def test_motion_jpeg_named_as_a_photo_is_reported(padding):
    write_image("photo.jpg", scenes(1)[0])
    write_image("preview.jpg", scenes(1, 60, 64)[0])
    photo = Path("photo.jpg").read_bytes()
    Path("movie.jpg").write_bytes((photo + padding) * 3)
    Path("phone.jpg").write_bytes(photo + padding + Path("preview.jpg").read_bytes())
    with open_source(["photo.jpg", "movie.jpg", "phone.jpg"]) as source:
        assert len(list(source)) == 3
        [problem] = source.problems
    assert "movie.jpg holds Motion JPEG" in problem
    with open_source(Path("movie.jpg").rename("movie.mjpeg")) as source:
        assert len(list(source)) == 3 and not source.problems
