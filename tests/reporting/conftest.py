import shutil

import pytest
from playwright.sync_api import sync_playwright

import planc
from tests.support import chain

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="session")
def deep_report():
    """Two thousand layers."""
    return planc.report(chain(*[2] * 2000))


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    """Open a report, or a page's text, offline. A script error, console message or further request fails the test."""
    faults, path = [], tmp_path / "report.html"

    def open_page(report, measure=False, **options):
        path.write_text(report if isinstance(report, str) else report.html(measure=measure), "utf-8")
        page = browser.new_page(offline=True, **options)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not faults
