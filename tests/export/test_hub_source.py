"""What counts as a hub model, and the licence on its card. None of it needs transformers."""

from pathlib import Path

import pytest

from edgedet.errors import EdgedetError
from edgedet.export.hub.source import hub_id, is_hub_model, read_licence


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "typed",
    [
        "rnus/best.pth",
        "rnus/best.pht",
        "runs/mnie",
        "./a/b",
        "/a/b",
        "a/b/c",
        "a/b/",
        "~/b",
        "b",
        "https://a/b",
        Path("a/b"),
    ],
)
def test_a_mistyped_path_is_no_id(typed):
    assert not is_hub_model(typed)


def test_ids_and_folders_are_known():
    assert hub_id("facebook/detr-resnet-50") == "facebook/detr-resnet-50"
    assert hub_id("me/detr_v1.5") == "me/detr_v1.5"
    assert hub_id("hf:runs/detr.final") == "runs/detr.final"
    Path("runs/config.json").write_text("{}")
    assert is_hub_model("runs") and hub_id("runs") is None


@pytest.mark.parametrize(
    ("card", "licence"),
    [
        (b"---\nlicense: apache-2.0\n---\n# A model", "apache-2.0"),
        (b"\xef\xbb\xbf---\r\nlicense: 'mit'\r\n---\r\ncaf\xe9", "mit"),
        (b"---\nlicense: other\nlicense_name: acme-1.0\n---", "acme-1.0"),
        (b"---\nlicense:\n- mit\n- cc-by-4.0\n---", "mit, cc-by-4.0"),
        (b"# No header\nlicense: mit", None),
    ],
)
def test_the_licence_comes_from_the_card(card, licence):
    Path("README.md").write_bytes(card)
    assert read_licence(Path()) == licence


def test_a_damaged_card_is_named():
    Path("README.md").write_text("---\nlicense: [mit\n---")
    with pytest.raises(EdgedetError, match="not valid YAML"):
        read_licence(Path())
