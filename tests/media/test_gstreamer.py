import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from media.clips import scenes, shows, tag_rotation, write_clip

from edgedet.cli.main import main
from edgedet.errors import EdgedetError
from edgedet.media import gstreamer
from edgedet.media.sources import open_source

pytestmark = pytest.mark.skipif(not shutil.which("gst-launch-1.0"), reason="needs GStreamer")


def read(source):
    with open_source(source) as opened:
        return list(opened)


def test_a_finite_pipeline_gives_every_frame_with_its_time():
    caps = "'video/x-raw, width=(int)33, height=21, framerate=10/1'"
    frames = read(f"videotestsrc pattern=red num-buffers=30 ! {caps} ! appsink drop=true")
    assert [frame.time for frame in frames] == pytest.approx(np.arange(30) / 10)
    assert frames[-1].image.shape == (21, 33, 3) and (frames[-1].image == (0, 0, 255)).all()


def test_an_endless_pipeline_is_live():
    with open_source("videotestsrc is-live=true") as source:
        assert len(list(islice(source, 3))) == 3 and source.live


def test_a_pipeline_reads_a_file_and_does_not_overwrite_it(model, capfd):
    write_clip("a b.webm", scenes(5), codec="libvpx")
    pipeline = 'filesrc location="a b.webm" ! decodebin'
    assert [shows(frame.image, frame.index) for frame in read(pipeline)] == [True] * 5
    assert main(["infer", str(model), pipeline, "--json", "a b.webm"]) == 1
    assert "also an input" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("pipeline", "cause"),
    [
        ("videotestsrc ! nosuchelement", "no element"),
        ("videotestsrc ! nvnothing", "needs a Jetson"),
        ("filesrc location=none.mp4 ! decodebin", "not found"),
        ('videotestsrc name="a ! videoflip', "quote is not closed"),
        ("videotestsrc user-pw=hunter2", "no property"),
    ],
)
def test_a_bad_pipeline_names_the_cause(pipeline, cause):
    with pytest.raises(EdgedetError, match=cause) as caught:
        read(pipeline)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("converter", "from_pipeline"),
    [
        ("videoconvert", 20),
        ("videobalance brightness=0.1", 1),
        ("identity error-after=9", 8),
        ("nosuchelement", 0),
    ],
)
def test_the_jetson_path_with_software_elements(converter, from_pipeline, monkeypatch):
    """The CPU takes over from a pipeline that has wrong colours or fails, and no frame is lost."""
    images = [np.rot90(image) for image in scenes(20)]
    clip = write_clip("a [!] 映像.mp4", images, options={"preset": "ultrafast"})
    tag_rotation(clip, 90)
    delivered, read_pipeline = [], gstreamer.read_pipeline

    def counted(pipeline):
        for picture in read_pipeline(pipeline):
            delivered.append(picture)
            yield picture

    monkeypatch.setattr(gstreamer, "hardware_converter", lambda: converter)
    monkeypatch.setattr(gstreamer, "read_pipeline", counted)
    frames = read(clip)
    assert [frame.time for frame in frames] == pytest.approx(np.arange(20) / 25)
    assert all(shows(frame.image, frame.index) for frame in frames)
    assert len(delivered) == from_pipeline


def test_a_pipelines_pixels_are_made_square():
    caps = "video/x-raw,width=60,height=40,pixel-aspect-ratio=4/3"
    [frame] = read(f"videotestsrc num-buffers=1 ! {caps}")
    assert frame.image.shape == (40, 80, 3)


def test_an_element_is_found_whatever_version_its_plugin_declares(monkeypatch):
    assert gstreamer.has_element("videotestsrc") and not gstreamer.has_element("nosuchelement")
    # As GStreamer 1.20 answers for NVIDIA's plugin, which declares 1.14.
    program = Path("gst-inspect-1.0")
    program.write_text('#!/bin/sh\ncase "$*" in *--atleast-version=1.0*) exit 0;; esac; exit 1\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert gstreamer.has_element("nvv4l2decoder")


def test_a_stopped_pipeline_releases_its_source(monkeypatch):
    monkeypatch.setenv("GST_DEBUG", "GST_STATES:4")
    monkeypatch.setenv("GST_DEBUG_FILE", "states.log")
    monkeypatch.setenv("GST_DEBUG_NO_COLOR", "1")
    pictures = gstreamer.read_pipeline("videotestsrc is-live=true name=camera")
    next(pictures)
    pictures.close()
    assert "<camera> completed state change to NULL" in Path("states.log").read_text()
