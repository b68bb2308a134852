"""Launching the system's Chromium, for the tests and the benchmarks of the HTML report."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def launch_browser():
    executable = next(filter(None, map(shutil.which, BROWSER_NAMES)), None)
    if not executable:
        raise RuntimeError(f"none of {BROWSER_NAMES} is on the PATH: run `make browser`")
    with sync_playwright() as playwright:
        # Chromium's sandbox does not start as root.
        yield playwright.chromium.launch(
            executable_path=executable, chromium_sandbox=os.geteuid() != 0, args=["--disable-gpu"]
        )


def record_problems(page):
    """Return a list that receives each script error, console message and request of `page`."""
    problems = []

    def record_request(request):
        if not request.is_navigation_request():
            problems.append(request.url)

    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", record_request)
    return problems
