"""The main path behind JupyterHub's proxy, and in Firefox."""

import getpass
import importlib.util
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import nbformat
import pytest

from nbflight import load
from tests.browser.driver import KERNEL, Notebook, checked_page, expect, press_abort, press_dump
from tests.browser.firefox import firefox
from tests.launch.support import free_port
from tests.support.browser import chromium
from tests.support.jupyter import OFFLINE, Server, jupyter_server, private_folders
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.full, pytest.mark.browser]
CELLS = {
    "start": "%load_ext nbflight\n%flight start -n 2 --stall-after 1",
    "hang": "%%ranks\nif rank == 0:\n    dist.barrier()",
    "next": "%%ranks\ntotal = torch.ones(1, device=device)\ndist.all_reduce(total)\ntotal.item()",
}


def hang_dump_abort_and_go_on(page, server):
    notebook = Notebook(page, server, "deployed", CELLS)
    notebook.run("start")
    notebook.begin("hang")
    view = notebook.view("start")
    expect(view.locator(".nbf-verdict")).to_contain_text("if rank == 0:")
    assert load(press_dump(view)).diagnose().findings[0].culprits == [1]
    assert notebook.is_running("hang")  # So the server has answered, and not the kernel.
    press_abort(view)
    notebook.await_end("hang")
    notebook.run("next")
    expect(notebook.output("next")).to_contain_text("2.0")
    notebook.shut_down()


class HubsServer(Server):
    def page_url(self, path):
        return self.url + path  # The hub's cookie stands for the token.


@pytest.fixture
def hub(tmp_path):
    if not (importlib.util.find_spec("jupyterhub") and shutil.which("configurable-http-proxy")):
        pytest.skip("needs JupyterHub and configurable-http-proxy")
    user, port, root = getpass.getuser(), free_port(), tmp_path / "work"
    root.mkdir()
    variables = os.environ | private_folders(tmp_path)
    settings = {
        "JupyterHub.bind_url": f"http://127.0.0.1:{port}/cluster/",
        "JupyterHub.hub_port": free_port(),
        "ConfigurableHTTPProxy.api_url": f"http://127.0.0.1:{free_port()}",
        "JupyterHub.authenticator_class": "dummy",
        "DummyAuthenticator.password": (password := os.urandom(16).hex()),
        "Authenticator.allowed_users": {user},
        "JupyterHub.spawner_class": "simple",
        "SimpleLocalProcessSpawner.home_dir_template": str(root),
        "Spawner.cmd": [str(Path(sys.executable).with_name("jupyter-labhub"))],
        "Spawner.args": ["--allow-root", "--LabApp.expose_app_in_browser=True", *OFFLINE],
        "Spawner.env_keep": list(variables),
        "Spawner.http_timeout": 120,
    }
    lines = [f"c.{name} = {value!r}" for name, value in settings.items()]
    (tmp_path / "jupyterhub_config.py").write_text("\n".join(lines))
    server = HubsServer(f"http://127.0.0.1:{port}/cluster/", "", root)

    def answers():
        with suppress(OSError):
            return server.request("hub/health", headers={})[0] == 200

    with subprocess.Popen([sys.executable, "-m", "jupyterhub"], cwd=tmp_path, env=variables) as process:
        try:
            wait_for(answers, "the hub", 120)
            yield server, user, password
        finally:
            process.terminate()


def test_jupyterhub(hub):
    front, user, password = hub
    server = HubsServer(f"{front.url}user/{user}/", "", front.root)
    with chromium() as browser, checked_page(browser, height=2000) as page:
        page.goto(front.url)
        page.get_by_label("Username").fill(user)
        page.get_by_label("Password").fill(password)
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url("**/lab*")
        assert server.request("nbflight/jobs", headers={})[0] == 403
        hang_dump_abort_and_go_on(page, server)


def test_firefox(tmp_path):
    sources = [nbformat.v4.new_code_cell(source) for source in CELLS.values()]
    nbformat.write(
        nbformat.v4.new_notebook(cells=sources, metadata={"kernelspec": KERNEL}), tmp_path / "a.ipynb"
    )
    with jupyter_server(tmp_path) as server, firefox() as tab:

        def run(index):
            tab.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {index}")
            tab.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")

        tab.open(server.page_url("lab/tree/a.ipynb"))
        tab.wait_until(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        )
        run(0)
        run(1)
        tab.wait_for_text(".nbf-view .nbf-verdict", "if rank == 0:")
        tab.wait_until("document.querySelector('.nbf-view canvas').width > 100")
        tab.click(".nbf-view button", "Dump")
        tab.wait_for_text(".nbf-view", "Dumped to")
        tab.click(".nbf-view button", "Abort")
        tab.click(".nbf-view button", "Abort all ranks")
        tab.wait_for_text(".jp-InputPrompt", "[2]")
        run(2)
        tab.wait_for_text(".jp-OutputArea-output", "] 2.0")
