"""Debian's Chromium, driven by Playwright, and kept off the network."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from support.console import start_console
from support.programs import program
from support.rig import PATIENCE

_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    path = program("chromium", "chromium", "Debian")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_FLAGS) as browser:
        yield browser


@contextmanager
def browsing(rig, view, width=1280):
    """A page of a new console, on which no script may fail."""
    _, url = start_console(rig)
    with chromium() as browser:
        page, errors = browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        expect(page.get_by_role("heading", name="Tasks", exact=True)).to_be_visible()
        page.goto(f"{url.partition('#')[0]}#/{view}")
        yield page
        assert errors == []
