"""The site file, and the command's options."""

import shutil
import subprocess

import pytest
from serve.sites import MIDDLE, walk
from support.toy import toy_model

from edgedet.cli.main import main
from edgedet.errors import EdgedetError
from edgedet.serve.site import read_site
from edgedet.tracking.geometry import Line, Zone

SMALLEST = """\
model: model.plan
cameras:
  door: {source: "rtsp://camera/live", lines: {entrance: [620, 432, 620, 0]}}
web: {port: 8080}
"""
START = "model: m\ncameras:\n  door:\n    source: rtsp://admin:hunter2@camera/live\n"


def read(folder, text, encoding="utf-8"):
    (folder / "site.yaml").write_bytes(text.encode(encoding))
    return read_site(folder / "site.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_smallest_file_is_safe_and_bounded(tmp_path, encoding):
    site = read(tmp_path, SMALLEST.replace("\n", "\r\n"), encoding)
    assert site.cameras[0].shapes == (Line("entrance", [620, 432, 620, 0]),)
    assert (site.web.host, site.web.port) == ("127.0.0.1", 8080)
    assert site.storage.folder == tmp_path / "site.data"
    assert (site.storage.events.days, site.storage.snapshots.megabytes) == (90, 500)


def test_values_stay_as_they_were_typed(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "k3y")
    monkeypatch.setenv("PORT", "9000")
    site = read(
        tmp_path,
        """
        model: m
        cameras:
          no: &shared
            source: rtsp://camera/${KEY}
            classes: [person, car]
            score_thr: {"*": 0.4, car: .6}
            zones: {1: [[0, 0], [9, 0], [9, 9]]}
          007: {<<: *shared, source: clips/a.mp4, fps: 5, loop: yes}
          usb: 0
        web: {host: 0.0.0.0, port: "${PORT}", password: 0123, token: "a$${b}"}
        """,
    )
    first, second, usb = site.cameras
    assert (first.name, first.source) == ("no", "rtsp://camera/k3y")
    assert "k3y" not in repr(site)
    assert (second.name, second.source) == ("007", str(tmp_path / "clips/a.mp4"))
    assert (second.fps, second.loop, second.classes) == (5, True, ("person", "car"))
    assert second.score_thr == {"*": 0.4, "car": 0.6}
    assert second.shapes == (Zone("1", [0, 0, 9, 0, 9, 9]),)
    assert usb.source == "0"
    assert (site.web.port, site.web.secrets) == (9000, ("0123", "a${b}"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (START + "    fsp: 5", "cameras.door.fsp is not a setting. Did you mean fps?"),
        (START + "    fps: 0", "cameras.door.fps must be a number"),
        (START + "    lines: {a: [1, 2, 3]}", "cameras.door.lines.a: The line 'a' has 3 numbers"),
        (START + "    score_thr: 40", "cameras.door.score_thr: "),
        (START + "    anchor: top", "cameras.door.anchor: "),
        (START + "  door: x", "Line 5 repeats the key door"),
        (START + "web: {host: 0.0.0.0}", "needs a password"),
        (START + "web:\n  password: #hunter2", "web.password is empty"),
        (START + "web:\n  password: *hunter2", "Line 6 is not valid YAML"),
        (START + "web:\n  password: ${UNSET_NAME}", "web.password needs the environment variable"),
        (START + "mqtt: {host: 'mqtt://a:hunter2@b'}", "mqtt.host must be only a name"),
        (START + "mqtt: {host: a, topic: a/#}", "mqtt.topic"),
        (START + "webhook: ftp://a:hunter2@b", "webhook.url must be"),
        (START + "storage: {events: {days: x}}", "storage.events.days must be a number"),
        ("model: m\ncameras: ['rtsp://a:hunter2@b']", "cameras must be a mapping"),
        ("model: m\ncameras: {a: {source: rtsp://a:x,hunter2@b}}", "cameras.a.(an address) is not"),
        ("model: m\ncameras: {a: {source: 'rtsp://a:hunter2@b}}", "Line 2 is not valid YAML"),
        ("model: m\ncameras: {a: {fps: 5}}", "cameras.a.source is missing"),
        ("model: m", "cameras must name"),
        ("cameras: {a: b}", "model is missing"),
    ],
)
def test_a_mistake_names_its_key_and_no_secret(tmp_path, text, message):
    with pytest.raises(EdgedetError) as raised:
        read(tmp_path, text)
    assert message in str(raised.value)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("classes: sqare", "cameras.a.classes: The model has no class 'sqare'"),
        ("score_thr: dog=0.5", "cameras.a.score_thr: The model has no class 'dog'"),
        (f"lines: {{b: {[2 * each for each in MIDDLE]}}}", "cameras.a: The line 'b' has the point"),
    ],
)
def test_what_does_not_fit_the_model_or_the_clip_stops_the_start(
    tmp_path, capsys, setting, message
):
    toy_model(tmp_path / "m.onnx")
    walk(tmp_path / "a.mp4")
    read(tmp_path, f"model: m.onnx\ncameras: {{a: {{source: a.mp4, {setting}}}}}")
    assert main(["serve", str(tmp_path / "site.yaml")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "site.data").exists()


def test_the_systemd_unit_quotes_its_path_and_holds_no_secret(tmp_path, capsys):
    (folder := tmp_path / "my 100% $ite").mkdir()
    read(folder, START)
    assert main(["serve", str(folder / "site.yaml"), "--systemd"]) == 0
    unit = capsys.readouterr().out
    assert f'serve "{tmp_path}/my 100%% $$ite/site.yaml"\n' in unit
    assert "hunter2" not in unit
    if shutil.which("systemd-analyze"):
        (file := tmp_path / "edgedet.service").write_text(unit)
        subprocess.run(["systemd-analyze", "verify", file], check=True)
