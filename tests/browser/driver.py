"""A notebook in JupyterLab or Notebook 7, as a user works it."""

import re
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
import pytest

from tests.support.browser import new_page
from tests.support.waiting import wait_for

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
KERNEL = {"name": "python3", "display_name": "Python 3"}
_PANEL = "jupyterapp.shell.currentWidget"


@contextmanager
def checked_page(browser, **options):
    """An error that escapes from one of nbflight's own scripts fails the test."""
    errors = []
    with new_page(browser, **options) as page:
        page.on("pageerror", errors.append)
        yield page
    ours = ("blob:", "file:", "labextensions/nbflight")
    assert not [error.stack for error in errors if any(place in (error.stack or "") for place in ours)]


class Notebook:
    """``cells`` maps a name of the test's choosing to each cell's source."""

    def __init__(self, page, server, name, cells, app="lab"):
        self.page, self.path, self._names = page, server.root / f"{name}.ipynb", list(cells)
        sources = [nbformat.v4.new_code_cell(source.strip()) for source in cells.values()]
        nbformat.write(nbformat.v4.new_notebook(cells=sources, metadata={"kernelspec": KERNEL}), self.path)
        route = f"lab/workspaces/{name}/tree" if app == "lab" else "notebooks"
        page.goto(server.page_url(f"{route}/{name}.ipynb"))
        self.await_kernel()

    def await_kernel(self):
        self.page.wait_for_function(
            f"window.jupyterapp && {_PANEL}?.sessionContext?.kernelDisplayStatus == 'idle'"
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def cell(self, name):
        return self.page.locator(
            f'.jp-Notebook .jp-Cell[data-windowed-list-index="{self._names.index(name)}"]'
        )

    def output(self, name):
        return self.cell(name).locator(".jp-OutputArea")

    def view(self, name):
        """Scrolls to it, since a notebook may take cells that are out of sight off the page."""
        self.page.evaluate(f"index => {{ {_PANEL}.content.scrollToItem(index) }}", self._names.index(name))
        return self.cell(name).locator(".nbf-view")

    def begin(self, name):
        self.page.evaluate(
            f"index => {{ {_PANEL}.content.activeCellIndex = index }}", self._names.index(name)
        )
        self.command("notebook:run-cell")
        self.page.evaluate("new Promise(requestAnimationFrame)")

    def run(self, name):
        self.begin(name)
        self.await_end(name)

    def await_end(self, name):
        expect(self.cell(name).locator(".jp-InputPrompt")).to_have_text(re.compile(r"\d"))

    def is_running(self, name):
        return "*" in self.cell(name).locator(".jp-InputPrompt").inner_text()

    def command(self, name):
        self.page.evaluate("name => { jupyterapp.commands.execute(name) }", name)

    def save(self):
        self.page.evaluate(f"{_PANEL}.context.save()")
        return nbformat.read(self.path, 4)

    def shut_down(self):
        self.page.evaluate(f"{_PANEL}.sessionContext.shutdown()")


def press_dump(view):
    """The path of the dump."""
    view.get_by_role("button", name="Dump", exact=True).click()
    return Path(view.get_by_text("Dumped to ").inner_text().removeprefix("Dumped to "))


def press_abort(view):
    view.get_by_role("button", name="Abort", exact=True).click()
    view.get_by_role("button", name="Abort all ranks").click()
    expect(view.get_by_text("Aborted.")).to_be_visible()


def from_palette(page, label):
    """JupyterLab shuts the palette whenever any command ends, its own background ones too, so try again."""

    def attempt():
        search = page.locator(".lm-CommandPalette-input")
        with suppress(playwright.TimeoutError):
            if not search.is_visible():
                page.keyboard.press("Control+Shift+C")
            search.fill(label, timeout=2000)
            page.locator(".lm-CommandPalette-item", has_text=label).click(timeout=4000, no_wait_after=True)
            return True
        return False

    wait_for(attempt, "the palette")
