import shutil
import tempfile
from pathlib import Path

import pytest

from nbflight.job import kinds, registry
from nbflight.job.folder import JOURNAL
from nbflight.job.settings import Settings
from tests.monitor.support import Job, Puppet, monitors
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def root(monkeypatch, tmp_path):
    """Each test has its own jobs, and must leave no monitor once their folders have gone."""
    path = Path(tempfile.mkdtemp(prefix="nbf"))
    monkeypatch.setenv("NBFLIGHT_DIR", str(path))
    monkeypatch.chdir(tmp_path)
    yield path
    shutil.rmtree(path, ignore_errors=True)
    wait_for(lambda: not monitors(path), "the monitors to end")


@pytest.fixture
def puppets(root):
    started = []

    def start(job, ranks, world_size, **options):
        new = [Puppet(job, rank, world_size, **options) for rank in ranks]
        started.extend(new)
        for puppet in new:
            puppet.ready()
        return new

    yield start
    for puppet in started:
        puppet.kill()


@pytest.fixture
def start_job(puppets):
    started = []

    def start(world_size=2, kind=kinds.NOTEBOOK, timeout_s=600, abort_after=None, **settings):
        folder = registry.create_job(
            "test", kind, Settings(**{"stall_after": 0.5} | settings), world_size, abort_after
        )
        started.append(Job(folder, puppets(folder.path, range(world_size), world_size, timeout_s=timeout_s)))
        return started[-1]

    yield start
    for job in started:
        messages = job.folder.read(JOURNAL).get("messages", [])
        job.client.stop()
        assert not [message for message in messages if "the monitor met an error" in message["text"]]
