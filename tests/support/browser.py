"""Fixtures for a page in Chromium, shared by the tests of the report and of the server."""

import os
import shutil

import pytest

CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture(scope="module")
def chromium():
    installed_paths = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    path = os.environ.get("PALATE_CHROMIUM") or next(installed_paths, None)
    if path is None:
        fail_or_skip = pytest.fail if os.environ.get("PALATE_REQUIRE_BROWSER") else pytest.skip
        fail_or_skip("Chromium is not installed, so the browser tests did not run")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=CHROMIUM_ARGUMENTS)
        yield browser
        browser.close()


@pytest.fixture
def page(chromium):
    """A page that records console errors and uncaught exceptions in `problems`, and URLs in `requested`."""
    page = chromium.new_page(viewport={"width": 1280, "height": 900})
    page.errors = []
    page.requested_urls = []

    def record_console_error(message):
        if message.type == "error":
            page.errors.append(message.text)

    page.on("console", record_console_error)
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("request", lambda request: page.requested_urls.append(request.url))
    yield page
    page.close()
