import random
import string
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from media.camera import free_port

from edgedet.cli.main import main
from edgedet.media.addresses import escape_login, redact, scrub


@pytest.mark.parametrize(
    "address",
    [
        "rtsp://admin:{}@camera:554/live",
        "RTSP://me@example.org:{}@camera/live",
        "rtsp:/admin:{}@camera/live",
        "admin:{}@camera/live",
        "http://camera/video.cgi?user=admin&password={}&channel=1",
        "rtspsrc location=rtsp://admin:{}@camera/live ! decodebin",
        "rtspsrc location=rtsp://camera:554/live user-id=admin user-pw={} ! decodebin",
    ],
)
@pytest.mark.parametrize("password", ["hunter2", "hun@ter2", "hun/ter#2?", "hun:ter2", "hun&ter"])
def test_passwords_are_hidden(address, password):
    shown = redact(address.format(password))
    assert "admin" not in shown and "hun" not in shown and "ter" not in shown
    assert "camera" in shown


@pytest.mark.parametrize(
    "address",
    [
        "rtsp://camera:554/a",
        "udp://[::1]:5000",
        "csi://0",
        "a b/photo@2x.png",
        "C:/a@b/c.mp4",
        "12:30 what?.mp4",
        "v4l2src device=/dev/video1 ! image/jpeg, width=640 ! jpegdec",
    ],
)
def test_an_address_with_no_password_is_unchanged(address):
    assert redact(address) == escape_login(address) == address


def test_any_password_typed_as_it_is_reaches_the_server_and_no_message():
    chance = random.Random(0)
    for _ in range(500):
        password = "".join(chance.choices(string.punctuation.replace("%", "") + " aé", k=6))
        url = f"rtsp://admin:{password}@camera:554/live"
        parts = urlsplit(escape_login(url))
        assert (unquote(parts.password), parts.hostname) == (password, "camera")
        assert redact(url) == "rtsp://camera:554/live"


@pytest.mark.parametrize("scheme", ["rtsp://", "http://", "rstp://", "rtsp:/", ""])
@pytest.mark.parametrize("order", [1, -1])
def test_a_failure_to_open_shows_no_password(scheme, order, model, capfd, caplog):
    address = f"{scheme}admin:hunter2@127.0.0.1:{free_port()}/live"
    assert main(["infer", *[str(model), address][::order], "--json", "b.jsonl"]) == 1
    message = capfd.readouterr().err
    assert message.startswith("error: ") and "hunter2" not in message + caplog.text


SHOWN = {
    "https://camera:8443/a/b.mjpg?jwt=SECRET": "https://camera:8443/a/b.mjpg",
    "http://camera/live?u=SECRET&p=SECRET#SECRET": "http://camera/live",
    "http://camera/live?SECRET": "http://camera/live",
    "http://camera?psw=SEC@RET": "http://camera",
    "http://SECRET@camera/live": "http://camera/live",
    "http://SEC/RET@camera/live": "http://***@camera/live",
    "rtsp://SECRET:12/SECRET@camera/live": "rtsp://***@camera/live",
    "rtsp://SECRET:SEC//RET@[::1]:554/live?u=SEC@RET.org&sid=SECRET": "rtsp://[::1]:554/live",
    "rtsp://SECRET:SEC ! RET@camera/live": "rtsp://camera/live",
    "rtsp://camera/user=SECRET_password=SEC@RET_channel=1.sdp": "rtsp://camera/user=***",
    "rtsp://SECRET:SECRET/live": "rtsp://***",
    "camera/live?sid=SECRET": "camera/live",
}


@pytest.mark.parametrize(("address", "shown"), SHOWN.items())
def test_only_the_scheme_host_port_and_path_are_shown(address, shown):
    assert redact(address) == shown
    assert redact(f"souphttpsrc location='{address}' cookies = SECRET ! jpegdec") == (
        f"souphttpsrc location={shown} cookies=*** ! jpegdec"
    )
    for form in (address, escape_login(address), Path(address), Path(address).absolute()):
        for text in (redact(str(form)), scrub(f"No {form}: {str(form)!r}", "a.mp4", address)):
            assert "SEC" not in text and "RET" not in text


def test_an_at_sign_in_the_query_does_not_move_the_host():
    url = "rtsp://admin:pw@camera/live?user=me@example.org"
    assert escape_login(url) == url


def test_the_pieces_of_a_value_that_gstreamer_quotes_are_hidden():
    pipeline = "rtspsrc latency=0 user-pw=hun!ter2 ! decodebin"
    assert scrub('no element "ter2" at 0', pipeline) == 'no element "***" at 0'
