"""A real browser, and the app to point it at."""

import os
import shutil
import urllib.parse

import pytest
from playwright.sync_api import sync_playwright

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if not path and not os.environ.get("CI"):
        pytest.skip("there is no browser on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path or "chromium", args=QUIET)


@pytest.fixture
def new_page(browser):
    """Every page must end with no script error, and no request to anywhere else."""
    contexts, faults = [], []

    def opened(address):
        contexts.append(browser.new_context(viewport={"width": 1280, "height": 800}))
        page = contexts[-1].new_page()
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda error: faults.append(error))
        own = ("file:", "data:", "blob:", "http://127.0.0.1:")
        page.on(
            "request", lambda request: request.url.startswith(own) or faults.append(request.url)
        )
        page.goto(address)
        return page

    yield opened
    for context in contexts:
        context.close()
    assert not faults


class App:
    def __init__(self, project):
        self.process = project.start("ui", "--no-browser")
        self.address = self.process.stdout.readline().strip()
        self.origin, _, self.token = self.address.partition("/?token=")

    def at(self, path, **query):
        return f"{self.origin}{path}?{urllib.parse.urlencode(query | {'token': self.token}, True)}"

    def kill(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture
def start_app(project):
    started = []
    yield lambda: started.append(App(project)) or started[-1]
    for app in started:
        if app.process.poll() is None:
            app.kill()
