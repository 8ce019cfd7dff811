"""The service's page, in Chromium."""

import csv
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
from media.clips import write_clip

import edgedet
from edgedet.data.scenes import Scene

pytest.importorskip("aiohttp")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

from benchmarks.site_parts import Service, wait_for  # noqa: E402

MODEL = Path(edgedet.__file__).parent / "assets/demo.onnx"
MARKUP = "<img src=x onerror=alert(1)>"
PATIENCE_MS = 90_000
PASSWORD = "a long password"
WIDTH, HEIGHT = 640, 360
NOTE_WATCHED = """
    const send = WebSocket.prototype.send;
    WebSocket.prototype.send = function (text) {
        window.watched = JSON.parse(text).watch ?? window.watched;
        send.call(this, text);
    };
"""


@pytest.fixture
def page():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )
        context = browser.new_context()
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()
        browser.close()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def on_screen(page, x, y):
    """Return where a pixel of the clip is on the screen."""
    page.locator("canvas").scroll_into_view_if_needed()
    box = page.locator("canvas").bounding_box()
    scale = box["width"] / WIDTH
    return box["x"] + x * scale, box["y"] + y * scale


def drag(page, start, end):
    page.mouse.move(*on_screen(page, *start))
    page.mouse.down()
    page.mouse.move(*on_screen(page, *end), steps=2)
    page.mouse.up()


def check_login(page):
    page.get_by_label("Password").fill("a wrong password")
    page.keyboard.press("Enter")
    expect(page.locator("#login .error")).to_have_text("The password is wrong.")
    expect(page.locator("#site")).to_be_hidden()
    page.get_by_label("Password").fill(PASSWORD)
    page.keyboard.press("Enter")
    expect(page.locator(".empty")).to_contain_text("No events yet")


def check_activity(page, service):
    """The counts must stand still."""
    crossed_in = service.camera("door")["lines"][0]["in"]
    for name, step in [("day", 3600), ("week", 86400), ("month", 86400)]:
        with page.expect_response(re.compile(f"/api/history.*step={step}")):
            page.select_option("[name=range]", name)
        expect(page.locator(".legend .in b")).to_have_text(str(crossed_in))

    page.locator("button.thumbnail").first.click()
    expect(page.locator("dialog img")).to_have_js_property("naturalWidth", WIDTH)
    press(page, "Close")

    press(page, "Filters")
    page.get_by_label("Kind").select_option(label="Zone exits")
    expect(page.get_by_text("No events match")).to_be_visible()
    page.get_by_label("Kind").select_option(label="Crossings in")
    expect(page.locator(".event-list .tag")).to_have_text(["in"] * min(crossed_in, 20))
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    rows = csv.DictReader(Path(download.value.path()).read_text().splitlines())
    assert [row["direction"] for row in rows] == ["in"] * crossed_in


def check_zone_editing(page, service):
    def wait_for_corners(*corners):
        expected = [[pytest.approx(list(corner), abs=1) for corner in corners]]
        wait_for(lambda: [zone["points"] for zone in service.camera("door")["zones"]] == expected)

    press(page, "Add zone")
    for corner in [(100, 40), (300, 40), (300, 140), (100, 40)]:
        page.mouse.click(*on_screen(page, *corner))
    press(page, "Save")
    expect(page.get_by_role("button", name="Done")).to_be_visible()
    drag(page, (260, 70), (310, 90))  # The whole zone.
    wait_for_corners((150, 60), (350, 60), (350, 160))
    drag(page, (250, 110), (150, 160))  # An edge's dot.
    wait_for_corners((150, 60), (350, 60), (350, 160), (150, 160))
    drag(page, (150, 60), (120, 30))  # A corner.
    wait_for_corners((120, 30), (350, 60), (350, 160), (150, 160))
    page.mouse.dblclick(*on_screen(page, 350, 60))
    wait_for_corners((120, 30), (350, 160), (150, 160))
    page.mouse.click(*on_screen(page, 120, 30))  # The keys then act on this corner.
    expect(page.locator("[data-type=corner]").first).to_be_focused()


def check_unseen_pictures_stop(page):
    watched = "names => String(Object.keys(window.watched)) === names"
    hide = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    for hidden, names in [(True, ""), (False, "door")]:
        page.evaluate(hide, hidden)
        wait_for(partial(page.evaluate, watched, names))
    page.set_viewport_size({"width": 400, "height": 400})
    page.locator("#about").scroll_into_view_if_needed()
    wait_for(partial(page.evaluate, watched, ""))


def check_logout_reaches_all_tabs(page, service):
    other = page.context.new_page()
    other.goto(service.url)
    expect(other.locator("canvas")).to_be_visible()
    press(page, "Log out")
    for tab in [page, other]:
        expect(tab.get_by_label("Password")).to_be_visible()
        expect(tab.locator("canvas")).to_have_count(0)


def test_an_owner_draws_counts_restarts_and_logs_out(page, tmp_path):
    scene = Scene(1, count=5)
    clip = write_clip(tmp_path / "a.mp4", [scene.frame(i / 5)[0] for i in range(30)], rate=5)
    site = {
        "model": str(MODEL),
        "cameras": {"door": {"source": str(clip), "loop": True}},
        "web": {"password": PASSWORD},
    }
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    with Service(tmp_path, site) as service:
        service.headers = {"Authorization": f"Bearer {PASSWORD}"}
        page.add_init_script(NOTE_WATCHED)
        page.goto(service.url)
        check_login(page)

        canvas = page.locator("canvas")
        canvas.evaluate("c => Object.defineProperty(c, 'picture', {get: () => c.toDataURL()})")
        for _ in range(3):  # The first change may be that from blank.
            shown = canvas.evaluate("canvas => canvas.picture")
            expect(canvas).not_to_have_js_property("picture", shown)

        press(page, "Add line")
        drag(page, (2, HEIGHT / 2), (WIDTH - 2, HEIGHT / 2))
        page.get_by_label("Name", exact=True).fill(MARKUP)
        page.keyboard.press("Enter")
        count = page.locator("[data-figure=in]")
        expect(count).to_have_text(re.compile(r"^[1-9]"))
        expect(page.locator(".event-list li").first).to_contain_text(f"crossed {MARKUP}")

        service.stop()
        expect(page.locator("#banner")).to_contain_text("Reconnecting")
        before = int(count.inner_text())
        write_clip(clip, [scene.frame(0)[0]] * 5, rate=5)  # Nothing crosses from now on.
        service.start()
        expect(page.locator("#banner")).to_be_hidden()
        page.reload()
        expect(page.locator(".labels span")).to_have_text(MARKUP)
        assert int(count.inner_text()) >= before > 0
        assert page.locator("img[src=x]").count() == 0

        check_activity(page, service)
        check_zone_editing(page, service)
        check_unseen_pictures_stop(page)
        check_logout_reaches_all_tabs(page, service)
    assert errors == []
