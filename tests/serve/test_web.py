"""One running service with a password: its routes, its guards and its live socket."""

import asyncio
import io
import json
from base64 import b64encode
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from socket import create_connection
from urllib.parse import quote

import aiohttp
import pytest
from benchmarks.site_parts import Service, free_port, wait_for
from PIL import Image
from serve.sites import MIDDLE, walk
from support.toy import toy_model

from edgedet.serve.server import MAX_CONNECTIONS

ODD = 'a/b {c} "%<é>'
SHAPE = f"/api/cameras/{quote(ODD, safe='')}/lines/{quote(ODD, safe='')}"
ANONYMOUS = {"Authorization": ""}
READS = ["/api/site", "/api/events", "/api/events.csv", "/api/history", "/metrics"]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    toy_model(folder / "m.onnx")
    walk(folder / "a.mp4", back=True)
    gone = f"rtsp://admin:hunter2@127.0.0.1:{free_port()}/${{PATH_KEY}}?token=hunter2"
    site = {
        "model": "m.onnx",
        "backend": "onnxruntime",
        "cameras": {ODD: {"source": "a.mp4", "loop": True}, "gone": gone},
        "web": {"password": "sésame", "token": "t0ken", "hosts": ["cams.test"], "max_viewers": 2},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH_KEY", "hunter2")
        with Service(folder, site) as running:
            running.headers = {"Authorization": "Bearer t0ken"}
            wait_for(lambda: running.camera(ODD)["width"] and running.camera("gone")["reason"])
            yield running
            assert running.stop() == 0
            assert "Traceback" not in running.log.read_text()


def test_all_that_shows_or_changes_anything_needs_the_login(service):
    pictures = ["/api/events/1/snapshot.jpg", "/api/cameras/gone/picture.jpg", "/api/live"]
    for path in READS + pictures:
        assert service.ask(path, **ANONYMOUS)[0] == 401
    for method in ("PUT", "DELETE"):
        assert service.ask(SHAPE, method, {"points": MIDDLE}, **ANONYMOUS)[0] == 401
    assert json.loads(service.ask("/healthz", **ANONYMOUS)[1]) == {"status": "degraded"}
    assert service.get("/healthz")["cameras"] == {ODD: "up", "gone": "down"}
    basic = "Basic " + b64encode("anyone:sésame".encode()).decode()
    assert service.ask("/api/site", Authorization=basic)[0] == 200


def test_a_browser_logs_in_with_a_cookie(service):
    assert service.ask("/api/login", "POST", {"password": "wrong"})[0] == 401
    cookie = service.ask("/api/login", "POST", {"password": "sésame"})[2]["Set-Cookie"]
    assert "HttpOnly" in cookie
    assert "SameSite=Strict" in cookie
    value = cookie.split(";")[0]
    assert service.ask("/api/site", Cookie=value, **ANONYMOUS)[0] == 200
    assert service.ask("/api/site", Cookie=value.replace("=", "=9"), **ANONYMOUS)[0] == 401


def test_wrong_passwords_are_limited_for_each_address(service):
    connection = HTTPConnection("127.0.0.1", service.port, source_address=("127.0.0.2", 0))
    statuses = []
    for _ in range(21):  # A new minute may begin among them.
        connection.request("POST", "/api/login", '{"password": "wrong"}')
        with connection.getresponse() as answer:
            statuses.append((answer.status, answer.read())[0])
    connection.close()
    assert set(statuses) == {401, 429}
    assert service.ask("/api/site")[0] == 200


def test_another_sites_page_is_refused_even_with_the_login(service):
    foreign = [{"Host": "other.test"}, {"Sec_Fetch_Site": "cross-site"}]
    foreign += [{"Origin": each} for each in ("http://other.test", "http://127.0.0.1:1", "null")]
    for headers in foreign:
        for path in ("/api/site", "/api/live", "/healthz"):
            assert service.ask(path, **headers)[0] == 403
        assert service.ask(SHAPE, "PUT", {"points": MIDDLE}, **headers)[0] == 403
    for headers in ({"Origin": service.url}, {"Host": "cams.test", "Origin": "https://cams.test"}):
        status, _, answered = service.ask("/api/site", **headers)
        assert status == 200
        assert "frame-ancestors 'none'" in answered["Content-Security-Policy"]


def test_no_secret_appears_anywhere(service):
    assert wait_for(lambda: service.get("/api/events?event=camera_down"))[0]["camera"] == "gone"
    shown = [service.ask(path)[1] for path in READS]
    stored = [file.read_bytes() for file in (service.file.parent / "site.data").iterdir()]
    for text in [*shown, *stored, service.log.read_bytes()]:
        assert b"hunter2" not in text
        assert b"t0ken" not in text


def test_a_line_counts_once_it_is_set_and_its_name_stays_text(service):
    assert service.ask(SHAPE, "PUT", {"points": [MIDDLE[:2], MIDDLE[2:]]})[0] == 200
    wait_for(lambda: service.camera(ODD)["lines"][0]["in"])
    assert service.metric("edgedet_crossings_total", camera=ODD, line=ODD, direction="in") >= 1
    newest = service.get(f"/api/events?name={quote(ODD)}&limit=1")[0]
    assert Image.open(io.BytesIO(service.ask(newest["snapshot"])[1])).size == (128, 96)
    assert service.get("/api/history")["series"][0]["name"] == ODD
    assert json.loads(service.ask(SHAPE, "DELETE")[1])["lines"] == []


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "message"),
    [
        ("PUT", SHAPE, {"points": [[0, 0], [500, 9]]}, 400, "outside the 128x96 frame"),
        ("PUT", SHAPE, {"points": [[0, 0], [{}, None]]}, 400, "must be numbers"),
        ("PUT", SHAPE, [], 400, '"points"'),
        ("PUT", SHAPE + "%0A", {"points": MIDDLE}, 400, "one line"),
        ("PUT", SHAPE, {"points": [1] * 40_000}, 413, "size"),
        ("PUT", "/api/cameras/none/zones/a", {"points": MIDDLE}, 404, "no such camera"),
        ("DELETE", "/api/cameras/gone/zones/a", None, 404, "no such zone"),
        ("GET", "/api/cameras/gone/picture.jpg", None, 503, "no frame yet"),
        ("GET", "/api/events?since=yesterday", None, 400, "since must be"),
        ("GET", "/api/events?limit=10001", None, 400, "at most 10000"),
        ("GET", "/api/events?cam=a", None, 400, "Use camera"),
        ("GET", "/api/history?step=60&since=2000-01-01", None, 400, "2000 steps"),
        ("GET", "/static/..%2Froutes.py", None, 404, "no such file"),
    ],
)
def test_bad_requests_are_explained(service, method, path, body, status, message):
    answer = service.ask(path, method, body)
    assert answer[0] == status
    assert message in json.loads(answer[1])["error"]


def test_pictures_are_made_only_for_viewers_and_a_stalled_one_holds_up_nobody(service):
    async def picture(socket):
        while (message := await socket.receive(60)).type == aiohttp.WSMsgType.TEXT:
            pass
        end = 4 + int.from_bytes(message.data[:4], "big")
        assert Image.open(io.BytesIO(message.data[end:])).size == (128, 96)
        return json.loads(message.data[4:end])

    async def watch():
        async with aiohttp.ClientSession(service.url, headers=service.headers) as session:
            stalled, quick = [await session.ws_connect("/api/live") for _ in range(2)]
            for socket in (stalled, quick):
                assert (await socket.receive_json())["type"] == "site"
                await socket.send_json({"watch": {ODD: 640}})
            assert (await (await session.ws_connect("/api/live")).receive()).data == 1013
            await picture(stalled)
            seen = []
            for _ in range(6):
                seen.append(await picture(quick))
                await quick.send_json({"ack": ODD})
            await stalled.send_json({"ack": ODD})
            assert (await picture(stalled))["frame"] >= seen[-1]["frame"]
            return seen

    assert service.metric("edgedet_pictures_encoded_total") == 0
    seen = asyncio.run(watch())
    assert len({each["frame"] for each in seen}) == 6
    assert seen[-1]["boxes"][0]["box"][1::2] == pytest.approx([30, 50], abs=1)
    wait_for(lambda: service.metric("edgedet_viewers") == 0)
    encoded = service.metric("edgedet_pictures_encoded_total")
    frames = service.metric("edgedet_frame_delay_seconds_count")
    wait_for(lambda: service.metric("edgedet_frame_delay_seconds_count") > frames + 3)
    assert service.metric("edgedet_pictures_encoded_total") == encoded


def test_connections_past_the_limit_are_closed_and_the_service_goes_on(service):
    with ExitStack() as stack:
        address = ("127.0.0.1", service.port)
        for _ in range(MAX_CONNECTIONS + 1):
            last = stack.enter_context(create_connection(address, 20))
        assert last.recv(1) == b""

    def answers():
        with suppress(ConnectionError):
            return service.ask("/healthz")[0] == 200

    wait_for(answers)
