"""One job of four real ranks in JupyterLab, under a base URL. Each test leaves it healthy."""

import re
import shutil

import pytest

from nbflight import load
from nbflight.job.registry import list_jobs
from tests.browser.driver import Notebook, checked_page, expect, from_palette, press_abort, press_dump
from tests.support.jupyter import jupyter_server, suspended_monitor
from tests.support.waiting import wait_for

pytestmark = pytest.mark.browser

CELLS = {
    "start": "%load_ext nbflight\n%flight start -n 4 --backend gloo",
    "train": """%%ranks
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
for step in range(5):
    model(torch.ones(8)).sum().backward()
kept = rank + 1
print("trained")""",
    "hang": """%%ranks
import time
while rank == 2:
    time.sleep(0.05)
dist.all_reduce(torch.ones(3))""",
    "next": """%%ranks
total = torch.tensor(kept)
dist.all_reduce(total)
print("total", total.item())""",
    # PyDLL keeps the GIL during the call, which here blocks until the test writes to the pipe.
    "gil": """import ctypes, os
os.mkfifo("release")
pipe = os.open("release", os.O_RDWR)
libc = ctypes.PyDLL(None)
libc.creat(b"holding", 0o600), libc.read(pipe, ctypes.create_string_buffer(1), 1)""",
    "replay": "%flight replay hang.nbflight",
}
VERDICT = re.compile(r"Rank 2 has not called all_reduce #\d+.*cell \d+, line [34].*cell \d+, line 5")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = ["--ServerApp.base_url=/user/ada/", "--JupyterNotebookApp.expose_app_in_browser=True"]
    with jupyter_server(
        tmp_path_factory.mktemp("lab"), *options, environment={"NBFLIGHT_STALL_AFTER": "2"}
    ) as server:
        yield server


@pytest.fixture(scope="module")
def notebook(browser, server):
    with checked_page(browser, height=2000) as page:
        notebook = Notebook(page, server, "train", CELLS)
        notebook.run("start")
        notebook.run("train")
        expect(notebook.output("train")).to_contain_text("trained")
        yield notebook


@pytest.fixture
def job(notebook, server):
    return next(job for job in list_jobs() if job.directory == server.root and job.running)


def test_a_hang_is_seen_clicked_dumped_aborted_and_replayed(notebook, server):
    view = notebook.view("start")
    expect(view.locator(".nbf-card")).to_have_text(
        [re.compile(rf"Rank {rank}.*\d\.\d sidle") for rank in range(4)]
    )
    expect(view.locator(".nbf-legend")).to_contain_text("all_reduce")

    notebook.begin("hang")
    expect(view.locator(".nbf-verdict")).to_contain_text(VERDICT)
    expect(view.locator(".nbf-card").first).to_contain_text("waiting in all_reduce")
    wait_for(lambda: list(server.root.glob("nbflight-dumps/*.nbflight")), "the automatic dump")

    view.get_by_label("Filter by operation").select_option("all_reduce")
    canvas = view.locator("canvas")
    canvas.click(position={"x": canvas.bounding_box()["width"] - 40, "y": 50})
    rows = view.locator(".nbf-details tr")
    expect(rows.nth(1)).to_contain_text("all_reduce(float32[3], sum)")
    expect(rows.nth(3)).to_contain_text("not called")
    expect(view.locator(".nbf-details .nbf-stack")).to_contain_text("dist.all_reduce(torch.ones(3))")

    canvas.press("a")  # It pans. The notebook would insert a cell.
    expect(view.get_by_role("button", name="Follow")).to_be_visible()
    assert len(notebook.save().cells) == len(CELLS)
    canvas.press("0")

    dump = press_dump(view)
    assert load(dump).diagnose().findings[0].culprits == [2]
    assert notebook.is_running("hang")
    press_abort(view)
    notebook.await_end("hang")
    expect(notebook.output("hang")).to_contain_text("Aborted")
    notebook.run("next")
    expect(notebook.output("next")).to_contain_text("total 10")
    expect(notebook.output("next")).not_to_contain_text("abort")
    expect(notebook.view("start").locator(".nbf-badge")).to_contain_text("Healthy")

    shutil.copy(dump, server.root / "hang.nbflight")
    notebook.run("replay")
    replay = notebook.view("replay")
    expect(replay.locator(".nbf-verdict")).to_contain_text(VERDICT)
    replay.get_by_label("Time", exact=True).fill("0")
    expect(replay.locator(".nbf-verdict")).not_to_have_attribute("data-tone", "fault")


def test_dump_works_while_the_notebook_kernel_holds_the_gil(notebook, server):
    notebook.begin("gil")
    wait_for((server.root / "holding").exists)
    try:
        assert load(press_dump(notebook.view("start"))).world_size == 4
        assert notebook.is_running("gil")
    finally:
        (server.root / "release").write_text("x")
    notebook.await_end("gil")


def test_stale_data_and_a_lost_connection_are_said(notebook, job):
    notices = notebook.view("start").locator(".nbf-notices")
    with suspended_monitor(job):
        expect(notices).to_contain_text("stale")
    expect(notices).not_to_contain_text("stale")
    notebook.page.route("**/nbflight/jobs/**", lambda route: route.abort())
    expect(notices).to_contain_text("Connection lost")
    notebook.page.unroute("**/nbflight/jobs/**")
    expect(notices).not_to_contain_text("Connection lost")


@pytest.mark.full
def test_notebook_7_reaches_the_job_too(notebook, page, server, job):
    other = Notebook(
        page, server, "seven", {"attach": f"%load_ext nbflight\n%flight attach {job.id}"}, app="notebook"
    )
    other.run("attach")
    view = other.view("attach")
    assert load(press_dump(view)).world_size == 4
    expect(view).not_to_contain_text("cannot reach")
    from_palette(page, "nbflight: Show the Live View")
    expect(page.locator(".nbf-panel .nbf-card")).to_have_count(4)
    other.shut_down()


def test_the_timeline_follows_a_job_until_it_is_paused(notebook):
    notebook.begin("hang")
    view = notebook.view("start")
    expect(view.locator(".nbf-verdict")).to_contain_text(VERDICT)
    view.get_by_role("button", name="Pause").click()
    expect(view.get_by_role("button", name="Follow")).to_be_visible()
    span, card = view.locator(".nbf-span"), view.locator(".nbf-card .nbf-line").first
    paused = span.inner_text()
    for _ in range(2):
        expect(card).not_to_have_text(card.inner_text())
    assert span.inner_text() == paused
    view.get_by_role("button", name="Follow").click()
    expect(span).not_to_have_text(paused)
    press_abort(view)
    notebook.await_end("hang")


def test_the_cell_that_hangs_has_a_card_with_the_buttons(notebook, server):
    notebook.begin("hang")
    card = notebook.cell("hang").locator(".nbf-frame-of-card")
    expect(card).to_contain_text(VERDICT)
    before = set(server.root.glob("nbflight-dumps/*-dump.nbflight"))
    card.get_by_role("button", name="Dump", exact=True).dblclick()
    expect(card).to_contain_text("Dumped to")
    abort = card.get_by_role("button", name="Abort", exact=True)
    abort.click()
    expect(card.get_by_role("alertdialog")).to_contain_text("keep their variables")
    notebook.page.keyboard.press("Escape")
    expect(card.get_by_role("alertdialog")).to_have_count(0)
    expect(abort).to_be_focused()
    press_abort(card)
    notebook.await_end("hang")
    expect(abort).to_have_count(0)
    assert len(set(server.root.glob("nbflight-dumps/*-dump.nbflight")) - before) == 1


def test_the_sidebar_status_bar_and_palette_work_after_a_reload_in_mid_hang(notebook, job):
    page = notebook.page
    notebook.begin("hang")
    expect(page.locator(".nbf-status-item [data-status=fault]")).to_contain_text(VERDICT)
    wait_for(lambda: "has not called" in str(notebook.save().cells[0].outputs), "the verdict to be saved")
    page.reload()
    # The kernel cannot be asked for the widget.
    expect(notebook.cell("start").locator(".nbf-view .nbf-verdict")).to_contain_text(VERDICT)
    expect(notebook.cell("start").get_by_text("Loading widget")).to_be_hidden()

    page.get_by_title("nbflight jobs").click()
    page.locator(".nbf-job", has_text=job.id).click()
    panel = page.locator(".nbf-panel")
    expect(panel.locator(".nbf-verdict")).to_contain_text(VERDICT)
    expect(panel).to_be_focused()
    from_palette(page, "nbflight: Dump the Job")
    expect(page.locator(".jp-Dialog")).to_contain_text("Dumped to")
    page.get_by_role("button", name="Ok", exact=True).click()

    panel.get_by_text("Details", exact=False).first.click()
    panel.get_by_role("button", name=re.compile(r"^cell \d+, line 5$")).first.click()
    expect(notebook.cell("hang").locator(".cm-content")).to_be_focused()
    expect(page.locator("#jp-main-statusbar")).to_contain_text("Ln 5, Col 1")

    from_palette(page, "nbflight: Abort the Job")
    expect(page.locator(".jp-Dialog select")).to_contain_text(job.id)  # Its tab is no longer in front.
    page.get_by_role("button", name="Ok", exact=True).click()
    page.get_by_role("button", name="Abort all ranks").click()
    expect(page.locator(".jp-Dialog")).to_contain_text("Aborted.")
    page.get_by_role("button", name="Ok", exact=True).click()
    expect(page.locator(".nbf-status-item button")).not_to_have_attribute("data-status", "fault")
    notebook.await_kernel()
    notebook.run("next")
    expect(notebook.output("next")).to_contain_text("total 10")
    expect(notebook.output("next")).to_contain_text("The last abort's report")
