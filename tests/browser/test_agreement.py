"""After any sequence of an impatient user's actions, every view says what the monitor does."""

import random

import pytest

from nbflight.job import kinds
from nbflight.job.client import Client
from nbflight.job.registry import create_job
from nbflight.job.settings import Settings
from tests.browser.driver import expect
from tests.monitor.support import Puppet
from tests.support.jupyter import jupyter_server
from tests.support.waiting import wait_for

pytestmark = pytest.mark.browser


class Job:
    def __init__(self, folder):
        settings = Settings(stall_after=0.5, abort_wait=1, dump_prefix=f"{folder}/")
        self.folder = create_job("train.py", kinds.NOTEBOOK, settings, 2)
        self.client = Client(self.folder)
        self.ranks = [Puppet(self.folder.path, rank, 2) for rank in range(2)]
        for rank in self.ranks:
            rank.ready()
        self.level = "healthy"
        self.has_warning = False

    def hang(self):
        if self.level != "fault":
            self.ranks[0].start("hang()")
            self.level = "fault"

    def abort(self):
        self.client.abort()
        self.level = "attention" if self.has_warning else "healthy"

    def warn(self):
        self.abort()
        self.client.recovered({"report": None, "differences": ["The replicas differ."], "losses": []})
        self.has_warning = True
        self.level = "attention"

    def end(self):
        self.client.stop()
        for rank in self.ranks:
            rank.kill()
        self.level = "fault" if self.level == "fault" else "ended"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with jupyter_server(tmp_path_factory.mktemp("lab")) as server:
        yield server


def open_tab(page, job):
    if not page.locator(".nbf-sidebar").is_visible():
        page.get_by_title("nbflight jobs").click()
    page.locator(".nbf-job", has_text=job.folder.id).click()


def check(page, jobs, running):
    for job in running:
        wait_for(lambda job=job: job.client.status()["headline"]["level"] == job.level, job.level)
    for job in jobs:
        open_tab(page, job)
        expect(page.locator(".nbf-job", has_text=job.folder.id)).to_have_attribute("data-status", job.level)
        panel = page.locator(f"#nbflight-job-{job.folder.id}")
        expect(panel.locator(".nbf-verdict")).to_have_attribute("data-level", job.level)
        expect(panel.get_by_role("button", name="Abort", exact=True)).to_have_count(int(job in running))
        title = page.locator(f'.lm-TabBar-tab[data-id="nbflight-job-{job.folder.id}"]')
        expect(title).to_contain_text("(live)" if job in running else "(stopped)")
    for level in [it for it in ("fault", "attention", "healthy") if it in {job.level for job in running}][:1]:
        expect(page.locator(".nbf-status-item button")).to_have_attribute("data-status", level)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in (1, 2))])
def test_every_view_agrees_with_the_monitor(page, server, seed):
    chance = random.Random(seed)
    jobs = [Job(server.root)]
    running = list(jobs)
    page.goto(server.page_url(f"lab/workspaces/seed{seed}"))
    actions = ["hang", "hang", "abort", "warn", "reload", "hide", "second", "end"]
    try:
        for action in chance.sample(actions, len(actions)):
            if action == "second" or not running:
                jobs.append(Job(server.root))
                running.append(jobs[-1])
            job = chance.choice(running)
            if action in ("hide", "end"):
                page.evaluate("jupyterapp.commands.execute('launcher:create').then(() => null)")
                job.hang()
                wait_for(lambda job=job: job.client.status()["headline"]["level"] == "fault")
            if action == "reload":
                page.reload()
                expect(page.locator("#jupyterlab-splash")).to_have_count(0)
                page.wait_for_function("window.jupyterapp?.restored")
            elif action not in ("second", "hide"):
                getattr(job, action)()
            if action == "end":
                running.remove(job)
            check(page, jobs, running)
    finally:
        for job in running:
            job.end()
