"""JupyterLab with files, with a kernel that is itself a rank, and with no server extension."""

import subprocess
import sys

import pytest

from nbflight import load
from nbflight.formats import nbflight_file
from nbflight.job import kinds
from nbflight.job.client import Client
from nbflight.job.registry import create_job
from nbflight.job.settings import Settings
from tests.browser.driver import Notebook, expect, from_palette, press_abort, press_dump
from tests.browser.hostile import MARKUP, NAME, check_every_pane, hostile_recording
from tests.monitor.support import Puppet
from tests.support.jupyter import jupyter_server

pytestmark = pytest.mark.browser

ENVIRONMENT = {"NBFLIGHT_STALL_AFTER": "2"}
JOIN = "dist.init_process_group('gloo', 'file://{folder}/store', rank={rank}, world_size=2)"
PEER = """
import time, nbflight
nbflight.record()
import torch, torch.distributed as dist
{join}
try:
    while True:
        time.sleep(0.05)
except nbflight.Aborted:
    dist.all_reduce(torch.tensor(40))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with jupyter_server(tmp_path_factory.mktemp("lab"), environment=ENVIRONMENT) as server:
        yield server


def test_a_double_click_opens_a_file_with_no_kernel_and_its_markup_stays_text(page, server):
    nbflight_file.write(hostile_recording(), server.root / f"{NAME}.nbflight")
    page.goto(server.page_url("lab/workspaces/files"))
    page.locator(".jp-DirListing-item", has_text="onerror").dblclick()
    view = page.locator(".nbf-panel .nbf-view")
    check_every_pane(view, expect)
    view.get_by_label("Time", exact=True).fill("0")
    expect(view.locator(".nbf-verdict")).not_to_have_attribute("data-tone", "fault")
    assert not [
        session for session in server.request("api/sessions")[1] if session["path"].endswith(".nbflight")
    ]

    content = (server.root / f"{NAME}.nbflight").read_bytes()
    page.evaluate("jupyterapp.shell.currentWidget.context.rename('renamed.nbflight')")
    page.evaluate("jupyterapp.commands.execute('docmanager:save-all').then(() => null)")
    page.evaluate("jupyterapp.shell.currentWidget.context.revert()")
    expect(view.locator(".nbf-verdict")).to_have_attribute("data-tone", "fault")
    view.get_by_label("Time", exact=True).fill("0")
    expect(view.locator(".nbf-caption")).to_contain_text("as of 0")
    expect(page.locator(".jp-Dialog")).to_have_count(0)
    assert (server.root / "renamed.nbflight").read_bytes() == content

    job = create_job(MARKUP, kinds.LAUNCHED, Settings(), world_size=2)
    try:
        page.get_by_title("nbflight jobs").click()
        page.locator(".nbf-job", has_text=MARKUP).click()
        expect(page.locator(".nbf-panel:visible .nbf-caption")).to_contain_text(MARKUP)
        assert page.locator(".injected").count() == 0
    finally:
        Client(job).stop()
    expect(page.locator(".nbf-panel:visible .nbf-notices")).to_contain_text("This job has ended")


def test_no_part_of_lab_calls_a_job_healthy_while_something_is_not_recorded(page, server, tmp_path):
    job = create_job("train.py", kinds.LAUNCHED, Settings(dump_prefix=f"{tmp_path}/"), world_size=1)
    rank = Puppet(job.path, 0, 1)
    try:
        rank.ready()
        rank.do("all_reduce(); session.limits.add('key', 'unrecorded', 'symmetric memory')")
        page.goto(server.page_url("lab/workspaces/limits"))
        page.get_by_title("nbflight jobs").click()
        entry = page.locator(".nbf-job", has_text=job.id)
        entry.click()
        badge = page.locator(".nbf-panel:visible .nbf-badge")
        for part in (entry, badge, page.locator(".nbf-status-item")):
            expect(part).to_contain_text("? inconclusive", ignore_case=True)

        rank.do("session.limits.end('key')")
        for part in (entry, badge):
            expect(part).to_contain_text("✓ healthy", ignore_case=True)
    finally:
        rank.kill()
        Client(job).stop()


@pytest.mark.full
def test_the_palette_never_acts_on_another_job_and_abort_says_that_its_dump_failed(page, server, tmp_path):
    (tmp_path / "taken").touch()
    first = create_job("train.py", kinds.LAUNCHED, Settings(dump_prefix=f"{tmp_path}/taken/"), world_size=2)
    second = create_job("train.py", kinds.LAUNCHED, Settings(dump_prefix=f"{tmp_path}/second/"), world_size=2)
    try:
        page.goto(server.page_url("lab/workspaces/palette"))
        page.get_by_title("nbflight jobs").click()
        page.locator(".nbf-job", has_text=first.id).click()
        panel = page.locator(".nbf-panel:visible")
        press_abort(panel)
        expect(panel).to_contain_text("Aborted. The dump was not written: cannot write")
        Client(first).stop()
        expect(panel).to_contain_text("This job has ended")

        for command in ("Dump", "Abort"):
            notice = page.locator(".jp-toast-message", has_text=f"({first.id}) has ended")
            expect(notice).to_have_count(0)
            from_palette(page, f"nbflight: {command} the Job")
            expect(notice.first).to_be_visible()
            page.mouse.move(0, 0)
        page.evaluate("jupyterapp.shell.currentWidget.close()")
        from_palette(page, "nbflight: Dump the Job")
        expect(page.locator(".jp-Dialog")).to_contain_text("Which job?")
        status = Client(second).status()
        assert (status["abort"], status["dumps"]) == (None, [])
    finally:
        for job in (first, second):
            Client(job).stop()


def test_a_kernel_that_is_itself_a_rank_is_dumped_and_freed_by_the_buttons(page, server, tmp_path):
    (tmp_path / "peer.py").write_text(PEER.format(join=JOIN.format(folder=tmp_path, rank=1)))
    cells = {
        "load": "%load_ext nbflight",
        "join": f"import torch, torch.distributed as dist\nkept = 2\n{JOIN.format(folder=tmp_path, rank=0)}",
        "hang": "dist.all_reduce(torch.ones(3))",
        "next": "total = torch.tensor(kept)\ndist.all_reduce(total)\nprint('total', total.item())",
    }
    notebook = Notebook(page, server, "own", cells)
    notebook.run("load")
    notebook.begin("join")
    view = page.locator(".nbf-view")
    expect(view).to_be_visible()  # The kernel has made the job, and so it is shown in this notebook.
    with subprocess.Popen([sys.executable, "peer.py"], cwd=tmp_path) as peer:
        try:
            notebook.await_end("join")
            notebook.begin("hang")
            expect(view.locator(".nbf-verdict")).to_contain_text("Rank 1 has not called all_reduce #1")
            assert load(press_dump(view)).diagnose().findings[0].waiting == [0]
            assert notebook.is_running("hang")
            press_abort(view)
            expect(notebook.output("hang")).to_contain_text("Aborted")
            notebook.await_end("hang")  # Until then, the kernel would drop the next cell.
            notebook.run("next")
            expect(notebook.output("next")).to_contain_text("total 42")
        finally:
            peer.kill()
    notebook.shut_down()


@pytest.mark.full
def test_without_the_server_extension_the_widget_updates_and_says_how_to_abort(page, tmp_path):
    cells = {
        # One cell, so that the kernel is busy before the widget can say a word.
        "hang": """%load_ext nbflight
%flight start -n 2 --backend gloo
code = "import time; dist.barrier() if rank else time.sleep(600)"
get_ipython().run_cell_magic("ranks", "", code)""",
    }
    option = "--ServerApp.jpserver_extensions={'nbflight.server': False}"
    with jupyter_server(tmp_path, option, environment=ENVIRONMENT) as server:
        assert server.request("nbflight/jobs")[0] == 404
        notebook = Notebook(page, server, "alone", cells)
        notebook.begin("hang")
        view = notebook.view("hang")
        expect(view.locator(".nbf-verdict")).to_contain_text("Rank 0 has not called barrier")
        expect(view.locator(".nbf-notices")).to_contain_text("not in the Jupyter server's")
        expect(view.locator(".nbf-notices")).to_contain_text("interrupt the kernel")
        page.get_by_role("button", name="Interrupt the kernel").click()
        notebook.await_end("hang")
        expect(view.locator(".nbf-badge")).to_contain_text("Healthy")
        assert load(press_dump(view)).world_size == 2
