"""What the monitor sees of a rank from outside."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import nbflight
from tests.monitor.support import listening_ports, monitors, restart_monitor
from tests.support.waiting import wait_for


def holder_stack(job, rank):
    return wait_for(
        lambda: nbflight.load(job.client.dump("probe.nbflight")).ranks[rank].stack,
        "the stack of the GIL's holder",
    )


def test_suspended_resumed_and_dead_as_a_zombie(start_job):
    job = start_job()
    os.kill(job.ranks[1].pid, signal.SIGSTOP)
    job.wait_for_states("running", "stopped")
    os.kill(job.ranks[1].pid, signal.SIGCONT)
    job.wait_for_states("running", "running")

    os.kill(job.ranks[1].pid, signal.SIGKILL)  # Nobody collects it, so it stays a zombie.
    job.wait_for_states("running", "dead")

    recording = nbflight.load(job.client.dump())
    assert recording.ranks[1].detail == "killed by SIGKILL"
    states = [change.state for change in recording.changes if change.rank == 1 and change.state != "gil"]
    assert (states[-1], "stopped" in states) == ("dead", True)
    assert listening_ports(monitors(job.folder)[0]) == []


@pytest.mark.parametrize(
    ("statement", "source"),
    [
        ("spin_with_gil()", "return 7**10**10"),
        ("in_thread(spin_with_gil); time.sleep(1000)", "return 7**10**10"),
        ("in_thread(hold_gil, 1000); hang()", "ctypes.PyDLL(None).sleep(seconds)"),
    ],
)
def test_the_line_that_holds_the_gil(start_job, statement, source):
    job = start_job(1)
    job.ranks[0].start(statement)
    job.wait_for_states("gil")
    assert holder_stack(job, 0)[0].source == source


def test_a_cell_that_holds_the_gil_has_its_name_and_source(start_job):
    job = start_job(1)
    cell = "x = 1\nctypes.PyDLL(None).sleep(1000)"
    job.ranks[0].start(
        f"session.begin_cell(7, 'hash.py', {cell!r}); exec(compile({cell!r}, 'hash.py', 'exec'))"
    )
    job.wait_for_states("gil")
    assert holder_stack(job, 0)[0] == ("<cell 7>", 2, "<module>", "ctypes.PyDLL(None).sleep(1000)")


def test_a_ring_that_was_seen_before_its_rank_had_a_heartbeat(start_job):
    job = start_job(1)
    job.ranks[0].do("thread = session._about['heartbeat_thread']; session.describe(heartbeat_thread=0)")
    restart_monitor(job)
    job.wait_for_states("running")
    job.ranks[0].start("session.describe(heartbeat_thread=thread); hold_gil(1000)")
    job.wait_for_states("gil")


def test_a_starved_rank_does_not_hold_the_gil(start_job):
    job = start_job(1)
    rank, cpu = job.ranks[0], {max(os.sched_getaffinity(0))}
    for thread in [thread.id for thread in psutil.Process(rank.pid).threads()]:
        os.sched_setaffinity(thread, cpu)
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    rank.start("while True: pass")
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)]
    try:
        for hog in hogs:
            os.sched_setaffinity(hog.pid, cpu)
        wait_for(lambda: job.client.status()["ranks"][0]["heartbeat_age_s"] > 1, "its heartbeat to go stale")
        assert job.states() == ["running"]
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
