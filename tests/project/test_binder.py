"""Binder's own set-up steps, in a clean environment."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.support.browser import chromium, new_page
from tests.support.jupyter import jupyter_server
from tests.support.kernel import REPOSITORY

MEMORY = 10**9


@pytest.mark.full
@pytest.mark.browser
@pytest.mark.timeout(900)
def test_binder_opens_on_the_replay_and_runs_it_without_torch(tmp_path):
    clone, environment = tmp_path / "clone", tmp_path / "environment"
    subprocess.run(["git", "clone", "--quiet", REPOSITORY, clone], check=True)
    wanted = (clone / "binder" / "runtime.txt").read_text().strip().replace("-", "")
    # A version manager can have a stand-in of that name for a Python that is not active.
    if (
        not shutil.which(wanted)
        or subprocess.run([wanted, "-m", "venv", environment], check=False).returncode
    ):
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    python = environment / "bin" / "python"
    variables = {
        "PATH": f"{python.parent}{os.pathsep}{os.defpath}",
        "PYTHONPATH": "",
        "JUPYTERLAB_WORKSPACES_DIR": str(tmp_path / "workspaces"),
        "JUPYTER_PATH": "",  # The extension must be the one that was installed.
    }
    subprocess.run(["binder/postBuild"], cwd=clone, env=os.environ | variables, check=True)
    assert not list(environment.glob("lib/*/site-packages/torch"))

    with (
        jupyter_server(clone, environment=variables, python=python) as server,
        chromium() as browser,
        new_page(browser) as page,
    ):
        page.goto(server.page_url("lab"))
        page.get_by_role("heading", name="Replay a hang").wait_for()
        page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Open files").click()
        chooser.value.set_files(clone / "notebooks" / "dumps" / "stuck_loader.nbflight")
        page.locator(".jp-Cell").last.get_by_text("Rank 3 has not called").first.wait_for()
        outputs = page.evaluate(
            "jupyterapp.shell.currentWidget.model.toJSON().cells.flatMap(c => c.outputs ?? [])"
        )
        assert not [output for output in outputs if output["output_type"] == "error"]
        assert page.locator(".js-plotly-plot").count() > 0
        processes = (each.info for each in psutil.process_iter(["cmdline", "memory_info"]))
        own = [each["memory_info"].rss for each in processes if (each["cmdline"] or [])[:1] == [str(python)]]
        assert len(own) == 2  # The server and the kernel.
        assert sum(own) < MEMORY
