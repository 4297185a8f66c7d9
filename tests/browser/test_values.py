"""A warning about values in JupyterLab: in its cell, in the view, on the timeline and in the plot."""

import pytest

from tests.browser.driver import Notebook, expect
from tests.gallery.programs import PROGRAMS
from tests.support.jupyter import jupyter_server

pytestmark = [pytest.mark.browser, pytest.mark.full]


def test_a_nan_is_shown_once_plotted_and_dismissed(page, tmp_path):
    cells = {
        "start": "%load_ext nbflight\n%flight start -n 4 --backend gloo",
        "nan": PROGRAMS["first_nan"].cells[0],
    }
    with jupyter_server(tmp_path) as server:
        notebook = Notebook(page, server, "values", cells)
        notebook.run("start")
        notebook.run("nan")
        card = notebook.output("nan").locator(".nbf-card-verdict", has_text="NaN")
        expect(card).to_have_count(1)
        expect(card).to_contain_text("items [41, 45]")
        view = notebook.view("start")
        expect(view.locator(".nbf-badge")).to_contain_text("Warning")
        expect(view.locator('.nbf-card[data-role="warning"]')).to_contain_text("Rank 1")
        view.get_by_text("Rank 1 had NaN first").click()
        expect(view.locator(".nbf-series")).to_have_count(4)
        expect(view.locator('.nbf-series[data-rank="1"] .nbf-cross').first).to_contain_text("step 6")
        expect(view.locator('.nbf-series[data-rank="0"] .nbf-cross').first).to_contain_text("step 7")
        view.get_by_role("button", name="Dismiss").click()
        expect(view.locator(".nbf-verdict")).not_to_contain_text("NaN")
