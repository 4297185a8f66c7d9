"""The abort sequence, as the monitor leads it."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import nbflight
from nbflight.job import kinds
from tests.monitor.support import restart_monitor
from tests.support.waiting import wait_for


def phase(job):
    return (job.client.status()["abort"] or {}).get("phase")


def test_abort_dumps_frees_and_tells_the_finding(start_job):
    job = start_job()
    job.ranks[0].start("hang()")
    finding = job.finding("missing")

    result = job.client.abort("the test asked")

    assert (result["epoch"], result["phase"], result["stuck"]) == (1, "done", [])
    assert nbflight.load(result["dump"]).diagnose().findings[0].culprits == finding["culprits"] == [1]
    for rank in job.ranks:
        (reason,) = rank.ask("caught")
        assert reason.startswith("The test asked. Rank 1")
    assert job.client.status()["diagnosis"]["status"] == "healthy"


def test_a_rescue_outlasts_abort_wait_and_a_second_abort_joins(start_job):
    job = start_job(abort_wait=2)
    job.ranks[1].do("go = block('rescue'); in_thread(set_when_file_exists, go, 'go')")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(job.client.abort)
        wait_for(lambda: phase(job) == "hold", "the hold, and an answer during it")
        held_at = time.monotonic()
        second = pool.submit(job.client.abort)
        wait_for(lambda: time.monotonic() - held_at > 3, "abort_wait to pass")
        assert (phase(job), first.done(), second.done()) == ("hold", False, False)
        (job.folder.directory / "go").touch()
    assert first.result() == second.result()
    assert (first.result()["epoch"], first.result()["stuck"]) == (1, [])


def test_a_suspended_rank_is_continued_and_those_that_cannot_be_freed_are_named(start_job):
    job = start_job(4, abort_wait=2)
    job.ranks[0].start("hang()")
    job.ranks[1].start("deadlock_with_gil()")
    os.kill(job.ranks[2].pid, signal.SIGSTOP)
    job.ranks[3].kill()
    job.client.rank_ended(3, -signal.SIGKILL)
    job.wait_for_states("running", "gil", "stopped", "dead")

    stuck = {entry["rank"]: entry["why"] for entry in job.client.abort()["stuck"]}

    assert sorted(stuck) == [1, 3]
    assert "holds the GIL" in stuck[1]
    assert "SIGKILL" in stuck[3]
    wait_for((job.folder.directory / "aborted-2").exists, "the resumed rank to find its orders")


def test_a_new_monitor_finishes_the_abort_and_keeps_the_epoch(start_job):
    job = start_job()
    job.ranks[1].do("go = block('rescue'); in_thread(set_when_file_exists, go, 'go')")
    with ThreadPoolExecutor() as pool:
        aborting = pool.submit(job.client.abort)
        wait_for(lambda: phase(job) == "hold", "the hold")
        restart_monitor(job)
        assert phase(job) == "hold"
        (job.folder.directory / "go").touch()
    assert (aborting.result()["epoch"], aborting.result()["stuck"]) == (1, [])

    (job.folder.path / "journal.json").unlink()  # As on a full disk. The rings' orders still tell.
    restart_monitor(job)
    assert job.client.abort()["epoch"] == 2


def test_abort_ends_the_ranks_of_a_run_with_term_and_then_kill(start_job):
    job = start_job(kind=kinds.LAUNCHED, abort_wait=1)
    job.ranks[1].do("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    job.ranks[0].start("hang()")
    job.finding("missing")

    result = job.client.abort()

    assert [rank.process.wait() for rank in job.ranks] == [-signal.SIGTERM, -signal.SIGKILL]
    assert nbflight.load(result["dump"]).diagnose().findings[0].kind == "missing"
    assert job.client.abort() == result


def test_an_abort_that_meets_an_error_is_reported_as_failed_and_can_be_tried_again(start_job):
    job = start_job()
    job.ranks[1].do("session.status.set_abort({'epoch': 1})")  # No rank leaves out the phase.

    with pytest.raises(nbflight.FlightError, match="the abort failed: the monitor met KeyError"):
        job.client.abort()

    # The rank writes a sound status as soon as it takes the order.
    wait_for(lambda: not job.client.call("abort", reason="again")["error"], "an abort to succeed")
    assert job.client.status()["abort"]["stuck"] == []
