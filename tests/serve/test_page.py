"""The service's page, in Chromium."""

import re
import shutil
from pathlib import Path

import pytest
from media.clips import write_clip

import edgedet
from edgedet.data.scenes import Scene

pytest.importorskip("aiohttp")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

from benchmarks.site_parts import Service  # noqa: E402

MODEL = Path(edgedet.__file__).parent / "assets/demo.onnx"
MARKUP = "<img src=x onerror=alert(1)>"
PATIENCE_MS = 90_000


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
        page = browser.new_page()
        page.set_default_timeout(PATIENCE_MS)
        yield page
        browser.close()


def test_a_drawn_line_counts_and_survives_a_restart(page, tmp_path):
    scene = Scene(1, count=5)
    clip = write_clip(tmp_path / "a.mp4", [scene.frame(i / 5)[0] for i in range(30)], rate=5)
    site = {
        "model": str(MODEL),
        "cameras": {"door": {"source": str(clip), "loop": True}},
        "web": {"password": "a long password"},
    }
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    with Service(tmp_path, site) as service:
        page.goto(service.url)
        page.get_by_label("Password").fill("a long password")
        page.keyboard.press("Enter")
        expect(page.locator(".empty")).to_contain_text("No events yet")

        canvas = page.locator("canvas")
        canvas.evaluate("c => Object.defineProperty(c, 'picture', {get: () => c.toDataURL()})")
        for _ in range(3):  # The first change may be that from blank.
            shown = canvas.evaluate("canvas => canvas.picture")
            expect(canvas).not_to_have_js_property("picture", shown)

        page.get_by_role("button", name="Add line").click()
        box = canvas.bounding_box()
        page.mouse.move(box["x"] + 2, box["y"] + box["height"] / 2)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] - 2, box["y"] + box["height"] / 2, steps=3)
        page.mouse.up()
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
    assert errors == []
