"""The live page in headless Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
expect.set_options(timeout=60_000)


@contextmanager
def browser_page(url):
    """On leaving, the page has raised no error, broken no rule of its policy, and asked nothing of another server."""
    asked, errors = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(viewport={"width": 1100, "height": 640})
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        page.goto(url)
        yield page
    assert not errors and all(each.startswith(url) for each in asked), (errors, asked)
