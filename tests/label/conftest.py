import pytest
from support.toy import GREEN, RED, toy_model, toy_scene

from edgedet import VideoWriter, label_dataset


def box_at(frame):
    """Where the clip's object is, or None in the stretches with none."""
    if 15 <= frame < 24 or 36 <= frame < 45:
        return None
    x, y = 8 + frame * 14 % 88, 8 + frame * 6 % 56
    return x, y, x + 24, y + 24


@pytest.fixture(scope="session")
def true_box():
    return box_at


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return toy_model(tmp_path_factory.mktemp("teacher") / "toy.onnx", classes=("car", "bus", "cat"))


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """30 s at 2 frames a second of one object, which the teacher calls car and bus by turns."""
    path = tmp_path_factory.mktemp("clip") / "road.mp4"
    with VideoWriter(path, fps=2) as video:
        for frame in range(60):
            boxes = [box_at(frame)] if box_at(frame) else []
            video.write(toy_scene(96, 128, boxes, [GREEN if frame % 2 else RED]))
    return path


@pytest.fixture(scope="session")
def label(clip, teacher):
    def run(output, source=clip, **options):
        defaults = {"teacher": teacher, "classes": "vehicle=car+bus", "images": 30}
        return label_dataset(source, output=output, progress=False, **defaults | options)

    return run


@pytest.fixture(scope="session")
def labelled(label, tmp_path_factory):
    """The clip's dataset. Tests change only a copy."""
    return label(tmp_path_factory.mktemp("labelled")).folder
