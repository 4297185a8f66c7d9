"""Which findings stop a job by default, and which do not."""

import os
import signal
import sys
import time

import pytest

import nbflight
from nbflight.job import kinds
from nbflight.job.exit_status import stops_for_fault
from nbflight.job.folder import JobFolder
from tests.launch.support import free_port
from tests.monitor.support import Job
from tests.support.waiting import wait_for

RAISE = "session.status.raised(ValueError('bad batch'))"


def job_of(ranks):
    return Job(JobFolder(ranks[0].ask("str(folder.path)")), ranks)


def disagree(job):
    for size, rank in enumerate(job.ranks, 4):
        rank.start(f"all_reduce({size})")


def stands_for(job, kind, seconds):
    """The monitor has seen the finding for that long, and has begun no abort."""
    job.finding(kind)
    since = time.monotonic()
    wait_for(lambda: job.client.status()["abort"] or time.monotonic() - since > seconds, "time to pass")
    return job.client.status()["abort"] is None


def test_a_mismatch_ends_a_script_after_the_dump(puppets):
    job = job_of(puppets("key", range(2), 2))
    disagree(job)
    assert [rank.process.wait() for rank in job.ranks] == [-signal.SIGTERM] * 2
    assert nbflight.load("nbflight-dumps").diagnose().findings[0].kind == "mismatch"


def test_a_mismatch_ends_the_ranks_of_every_host(puppets, root):
    link = {"NBFLIGHT_MONITOR": f"127.0.0.1:{free_port()}", "NBFLIGHT_SECRET": "a secret of some length"}
    hosts = [link | {"NBFLIGHT_DIR": str(root / name)} for name in ("near", "far")]
    job = job_of([puppets("key", [rank], 2, environment=host)[0] for rank, host in enumerate(hosts)])
    disagree(job)
    assert [rank.process.wait() for rank in job.ranks] == [-signal.SIGTERM] * 2


@pytest.mark.parametrize(("setting", "failed"), [("stop", True), ("report", False)])
def test_a_script_that_ends_before_the_next_poll_still_fails(puppets, setting, failed):
    variables = {"NBFLIGHT_POLL_INTERVAL": "5", "NBFLIGHT_ON_FAULT": setting}
    job = job_of(puppets("key", range(2), 2, environment=variables))
    job.wait_for_states("running", "running")
    for size, rank in enumerate(job.ranks, 4):
        # As a framework does that saves a checkpoint when it is preempted.
        rank.do("import signal; signal.signal(signal.SIGTERM, lambda *_: None)")
        rank.do(f"all_reduce({size})")
    for rank in job.ranks:
        rank.process.stdin.close()
    assert [rank.process.wait() for rank in job.ranks] == [int(failed)] * 2


def test_a_mismatch_aborts_a_notebooks_ranks_once(start_job):
    job = start_job()
    disagree(job)
    wait_for(lambda: (job.client.status()["abort"] or {}).get("phase") == "done", "the abort")
    for rank in job.ranks:
        assert "results cannot be trusted" in rank.ask("caught")[0]
        rank.do("all_reduce()")
    status = job.client.status(fresh=True)
    assert (status["abort"]["epoch"], status["diagnosis"]["status"]) == (1, "healthy")


@pytest.mark.parametrize("why", ["one is at a prompt", "they catch Aborted"])
def test_ranks_that_can_go_on_after_an_abort_are_not_ended(puppets, tmp_path, why):
    variables = {"NBFLIGHT_ON_TIMEOUT": "abort"}
    if why == "one is at a prompt":
        (tmp_path / "sitecustomize.py").write_text("import sys; sys.ps1 = '>>> '")
        variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    job = job_of(puppets("key", [0], 2, environment=variables) + puppets("key", [1], 2))
    disagree(job)
    wait_for(lambda: (job.client.status()["abort"] or {}).get("phase") == "done", "the abort")
    assert [len(rank.ask("caught")) for rank in job.ranks] == [1, 1]


@pytest.mark.parametrize("kind", [kinds.LAUNCHED, kinds.NOTEBOOK], ids=lambda kind: kind.name)
def test_the_setting_restores_watching_only(start_job, kind):
    job = start_job(kind=kind, on_fault="report")
    disagree(job)
    assert stands_for(job, "mismatch", 0.5)
    assert not stops_for_fault(job.client.status(), job.folder.settings)


def test_a_suspicion_ends_nothing(start_job):
    job = start_job(kind=kinds.LAUNCHED, abort_wait=0.1)
    job.ranks[0].start("hang()")
    assert stands_for(job, "missing", 1)


def test_a_proven_hang_is_left_standing_in_a_notebook(start_job):
    job = start_job(abort_wait=0.1)
    job.ranks[1].do(RAISE)
    job.ranks[0].start("hang()")
    assert stands_for(job, "raised", 1)


def test_a_death_that_nobody_waits_for_ends_nothing(start_job):
    job = start_job(kind=kinds.LAUNCHED, abort_wait=0.1)
    job.ranks[1].kill()
    assert stands_for(job, "dead", 1)


def test_an_operation_that_nobody_waits_for_ends_nothing(start_job):
    job = start_job(kind=kinds.LAUNCHED, abort_wait=0.1)
    job.ranks[0].do("from nbflight.rank.recorder import DETACHED; session.recorder.flag(issue(), DETACHED)")
    job.ranks[1].kill()
    wait_for(lambda: job.finding("dead")["waiting"] == [0], "the wait to be seen")
    assert stands_for(job, "dead", 1)


def test_a_proven_hang_ends_the_waiting_ranks_and_spares_the_one_that_raised(start_job):
    job = start_job(kind=kinds.LAUNCHED, abort_wait=0.5)
    job.ranks[1].do(RAISE)
    job.ranks[0].start("hang()")
    assert job.ranks[0].process.wait() == -signal.SIGTERM
    job.ranks[1].start("sys.exit(3)")
    assert job.ranks[1].process.wait() == 3
    assert nbflight.load(job.client.finish()).diagnose().findings[0].kind == "raised"


def test_ranks_that_the_launcher_restarts_are_watched_and_judged_anew(start_job, puppets):
    job = start_job(kind=kinds.LAUNCHED, abort_wait=0.2)
    for attempt in (1, 2):
        disagree(job)
        assert [rank.process.wait() for rank in job.ranks] == [-signal.SIGTERM] * 2
        variables = {"TORCHELASTIC_RESTART_COUNT": str(attempt)}
        job.ranks = puppets(job.folder.path, range(2), 2, environment=variables)
        status = job.client.status(fresh=True)
        assert status["job"]["attempt"] == attempt
        assert not stops_for_fault(status, job.folder.settings)
