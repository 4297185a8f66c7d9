"""The job's state is true, covers only what was seen, and loses no warning."""

import errno
import os
import signal

import pytest

from nbflight import load
from nbflight.job import ended_jobs, kinds, registry
from nbflight.job.client import Client
from nbflight.job.settings import Settings
from tests.monitor.support import restart_monitor
from tests.support.waiting import wait_for


def wait_for_level(job, level):
    return wait_for(lambda: (state := job.client.status())["headline"]["level"] == level and state, level)


def test_a_warning_stands_until_it_is_repaired_or_dismissed(start_job):
    job = start_job()
    job.client.recovered(
        {"report": ["All of it."], "differences": ["They differ."], "losses": ["It is lost."]}
    )
    restart_monitor(job)
    state = wait_for_level(job, "attention")
    assert (state["diagnosis"]["notices"], state["abort_report"]) == (
        ["They differ.", "It is lost."],
        ["All of it."],
    )
    assert "Healthy" not in state["verdict"]
    assert load(job.client.dump()).diagnose().status == "inconclusive"

    job.client.recovered({"report": None, "differences": [], "losses": []})
    assert job.client.status()["diagnosis"]["notices"] == ["It is lost."]
    job.client.dismiss()
    assert job.client.status()["headline"]["level"] == "healthy"


def test_a_rank_that_an_abort_could_not_free_is_named_until_it_comes_free(start_job):
    job = start_job(abort_wait=0.5)
    job.ranks[1].do("go = block('cut'); in_thread(set_when_file_exists, go, 'go')")
    assert [stuck["rank"] for stuck in job.client.abort()["stuck"]] == [1]
    job.client.dismiss()
    state = job.client.status()
    assert (state["headline"]["level"], state["can_dismiss"]) == ("attention", False)
    assert "could not free rank 1" in state["verdict"]
    (job.folder.directory / "go").touch()
    wait_for_level(job, "healthy")


def test_the_verdict_from_before_an_abort_is_kept(start_job):
    job = start_job()
    job.ranks[0].start("hang()")
    summary = job.finding("missing")["summary"]
    job.client.abort()
    state = wait_for_level(job, "healthy")
    assert state["last_fault"]["summary"].partition(" for ")[0] == summary.partition(" for ")[0]
    assert (state["last_fault"]["epoch"], state["epoch"]) == (0, 1)


def test_a_verdict_covers_only_the_ranks_that_it_saw(puppets):
    folder = registry.create_job("test", kinds.LAUNCHED, Settings(), 2)
    client = Client(folder)
    try:
        assert client.status()["headline"]["label"] == "Starting"
        puppets(folder.path, [0], 2)[0].do("all_reduce()")
        folder.note_failure_to_record(1, OSError(errno.ENOSPC, ""))
        state = wait_for(lambda: "No space left" in (it := client.status())["verdict"] and it)
        assert (state["diagnosis"]["status"], state["diagnosis"]["unseen"]) == ("inconclusive", [1])
        assert "cannot be reached" not in state["verdict"]
    finally:
        client.stop()


WORK = """
import pathlib, time
def tokenise():
    for number in range(10**9):
        if pathlib.Path("stuck").exists():
            time.sleep(600)
        time.sleep(0.02)
tokenise()
"""


def test_a_rank_that_makes_progress_is_only_waited_for_until_it_looks_stuck(start_job, tmp_path):
    job = start_job(stall_after=2)
    (tmp_path / "work.py").write_text(WORK)
    job.ranks[1].start("raised_in('work.py')")
    job.ranks[0].start("issue()")
    wait_for(
        lambda: (
            job.client.status()["diagnosis"]["waits"][:1]
            and "making progress" in job.client.status()["verdict"]
        )
    )
    state = wait_for(lambda: ((it := job.client.status())["ranks"][0]["waiting_s"] or 0) > 4 and it)
    assert state["headline"]["level"] == "waiting"
    assert "rank 1, which is at work.py:" in state["headline"]["text"]
    dumps = len(job.dumps("fault"))
    (tmp_path / "stuck").touch()
    assert job.finding("missing")["culprits"] == [1]
    wait_for(lambda: len(job.dumps("fault")) > dumps)


def kill(job):
    os.kill(job.ranks[1].pid, signal.SIGKILL)
    job.finding("dead")


ENDINGS = {
    "aborted": lambda job: (job.ranks[0].start("hang()"), job.finding("missing"), job.client.abort()),
    "interrupted": lambda job: job.client.seal("It received SIGTERM.", end=True),
    "crashed": kill,
    "finished": lambda job: [rank.do("session.close()") for rank in job.ranks],
}


@pytest.mark.parametrize("how", ENDINGS)
def test_a_job_that_has_ended_keeps_its_last_verdict_for_those_who_watch(start_job, how):
    job = start_job(kind=kinds.LAUNCHED)
    ended_jobs.subscribe()
    ENDINGS[how](job)
    job.client.finish()
    job.client.stop()
    (state,) = ended_jobs.recent()
    assert state["outcome"]["how"] == how
    assert "Healthy" not in state["verdict"]
    assert state["headline"]["level"] == ("fault" if how in ("aborted", "crashed") else "ended")
    kept = load(state["outcome"]["recording"]).diagnose()
    assert [it.kind for it in kept.findings] == [it["kind"] for it in state["diagnosis"]["findings"]]


def test_nothing_is_kept_of_a_job_that_nobody_watches(start_job, root):
    start_job().client.stop()
    wait_for(lambda: not list(root.iterdir()))


def test_a_long_collection_is_blamed_on_its_own_line(start_job, tmp_path):
    job = start_job()
    code = "import ctypes, gc\nclass Slow:\n    __del__ = ctypes.PyDLL(None).pause\n"
    code += "slow = Slow(); slow.itself = slow; del slow\ngc.collect()\nprint('the next line')\n"
    (tmp_path / "collect.py").write_text(code)
    job.ranks[1].start("raised_in('collect.py')")
    job.ranks[0].start("hang()")
    wait_for(lambda: "at collect.py:5;" in job.finding("gil")["summary"])
