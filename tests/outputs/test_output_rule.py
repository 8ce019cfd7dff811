"""The rule for outputs by itself, with no command around it."""

import gzip
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from PIL import Image
from support.folders import contents

from edgedet import files
from edgedet.errors import EdgedetError
from edgedet.files import atomic_write, require_folder, require_output, require_outputs
from edgedet.media.images import IMAGE_SUFFIXES, read_image, writable_format, write_image
from edgedet.media.writer import VideoWriter
from edgedet.output_kinds import ANNOTATED_IMAGE, PLOT

PIXELS = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)


def write(name, text, kind=PLOT):
    with atomic_write(name, kind) as temporary:
        temporary.write_text(text)


@pytest.mark.parametrize("suffix", sorted(filter(writable_format, IMAGE_SUFFIXES)))
def test_a_mark_changes_no_pixel_and_goes_when_the_picture_is_edited(suffix):
    plain, marked = Path(f"plain{suffix}"), Path(f"marked{suffix}")
    write_image(plain, PIXELS)
    with atomic_write(marked, ANNOTATED_IMAGE) as temporary:
        write_image(temporary, PIXELS)
    assert np.array_equal(read_image(marked), read_image(plain))
    assert ANNOTATED_IMAGE.recognises(marked)
    assert not ANNOTATED_IMAGE.recognises(plain) and not PLOT.recognises(marked)
    with Image.open(marked) as image:
        image.verify()
    with Image.open(marked) as image:
        image.rotate(180).save(plain, image.format)
    assert not ANNOTATED_IMAGE.recognises(plain)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_ffmpeg_reads_a_marked_picture_as_one_frame(name):
    with atomic_write(name, ANNOTATED_IMAGE) as temporary:
        write_image(temporary, PIXELS)
    with av.open(name) as container:
        assert len(list(container.decode(video=0))) == 1


def test_marked_drawings_and_archives_are_still_sound():
    write("a.svg", "<svg/>")
    with atomic_write("a.svgz", PLOT) as temporary:
        temporary.write_bytes(gzip.compress(b"<svg/>"))
    with atomic_write("a.zip", PLOT) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr("a", "text")
    assert all(PLOT.recognises(file) for file in Path().iterdir())
    assert ElementTree.parse("a.svg").getroot().tag == "svg"
    assert ElementTree.fromstring(gzip.decompress(Path("a.svgz").read_bytes())).tag == "svg"
    with zipfile.ZipFile("a.zip") as archive:
        assert archive.read("a") == b"text" and b"a plot" in archive.comment


def test_an_empty_file_a_device_and_a_moved_result_may_be_written():
    Path("empty.pdf").touch()
    write("a.pdf", "earlier")
    os.rename("a.pdf", "moved.pdf")
    require_outputs([(name, PLOT) for name in ("empty.pdf", "moved.pdf", os.devnull, os.devnull)])
    write("moved.pdf", "new")
    write("empty.pdf", "new")
    assert {name: data[:3] for name, data in contents().items()} == {
        "empty.pdf": b"new",
        "moved.pdf": b"new",
    }


def test_a_file_that_arrives_during_the_work_is_kept():
    require_output("a.pdf", [], PLOT)
    Path("a.pdf").write_text("mine")
    write("a.pdf", "new")
    assert Path("a.previous.pdf").read_text() == "mine"
    assert Path("a.pdf").read_text().startswith("new")


def test_a_link_is_judged_and_replaced_by_its_target():
    Path("mine.pdf").write_text("mine")
    Path("link.pdf").symlink_to("mine.pdf")
    with pytest.raises(EdgedetError, match="is not a plot"):
        require_output("link.pdf", [], PLOT)
    os.remove("mine.pdf")
    write("link.pdf", "new")
    assert Path("link.pdf").is_symlink() and PLOT.recognises(Path("mine.pdf"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("file/a.png", "file is not a folder"),
        ("locked/deep/a.png", "locked is read-only"),
        ("https://me:hunter2@127.0.0.1/a.png?key=hunter2", "an address"),
        (Path("https://me:hunter2@127.0.0.1/a.png"), "an address"),
    ],
)
def test_a_place_that_cannot_be_written_is_refused(name, cause, monkeypatch):
    Path("file").write_text("mine")
    Path("locked").mkdir()
    monkeypatch.setattr(os, "access", lambda path, _: Path(path).name != "locked")  # Also as root.
    for require in (require_folder, lambda path: require_output(path, [], PLOT)):
        with pytest.raises(EdgedetError, match=cause) as raised:
            require(name)
        assert "hunter2" not in str(raised.value)


def test_a_failure_keeps_the_earlier_result_and_leaves_nothing_else():
    write("a.pdf", "earlier")
    before = contents()
    with pytest.raises(RuntimeError, match="other"), atomic_write("a.pdf", PLOT) as temporary:
        temporary.write_text("half")
        raise RuntimeError("some other fault")
    assert contents() == before


def test_a_video_inside_an_atomic_write_leaves_nothing_when_it_fails():
    with (
        pytest.raises(KeyboardInterrupt),
        atomic_write("a.mp4", PLOT) as temporary,
        VideoWriter(temporary) as video,
    ):
        video.write(PIXELS)
        raise KeyboardInterrupt
    assert not os.listdir()


def test_only_what_a_killed_write_left_is_cleared():
    for name in (".last.0123abcd.tmp.pth", ".last.my-notes.tmp.pth", ".other.0123abcd.tmp.pth"):
        Path(name).touch()
    files.remove_temporaries(Path("last.pth"))
    assert sorted(os.listdir()) == [".last.my-notes.tmp.pth", ".other.0123abcd.tmp.pth"]


def test_the_rule_needs_only_the_standard_library():
    program = "import sys; old = {*sys.modules}; import edgedet.files; print(*{*sys.modules} - old)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"edgedet"}
