"""Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager

import pytest

PATIENCE_MS = 90_000  # Only ends a test that has failed.
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-pings"]


@contextmanager
def chromium():
    """Yields a browser. Playwright allows one of these at a time, so keep it no longer than a module."""
    playwright = pytest.importorskip("playwright.sync_api")
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("needs Chromium")
    playwright.expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=executable, args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def new_page(browser, width=1280, height=900, **options):
    with browser.new_context(viewport={"width": width, "height": height}, **options) as context:
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()
