"""``--on-finding``."""

import json
from pathlib import Path

from tests.monitor.support import is_running
from tests.support.waiting import wait_for


def heard():
    lines = Path("heard").read_text().splitlines() if Path("heard").exists() else []
    return [json.loads(line) for line in lines]


def test_it_runs_once_for_a_suspicion_and_once_when_that_is_withdrawn(start_job):
    job = start_job(on_finding="cat >> heard")
    job.ranks[0].do("waiting = issue()")
    (first,) = wait_for(heard, "the command")
    assert (first["kind"], first["culprits"], first["withdrawn"]) == ("missing", [1], False)
    assert first["job"]["id"] == job.folder.id
    job.client.status(fresh=True)

    job.ranks[1].do("all_reduce()")
    job.ranks[0].do("session.recorder.finish(waiting, OpState.COMPLETED)")

    wait_for(lambda: len(heard()) > 1, "the withdrawal")
    assert heard() == [first, first | {"withdrawn": True}]


def test_a_command_that_hangs_delays_nothing_and_ends_with_the_job(start_job):
    job = start_job(on_finding="echo $$ > heard; exec sleep 1000")
    job.ranks[0].start("hang()")
    (pid,) = wait_for(heard, "the command")
    assert job.client.abort()["stuck"] == []
    assert is_running(pid)
    job.client.stop()
    wait_for(lambda: not is_running(pid), "the command to end")


def test_a_command_that_fails_is_reported(start_job):
    job = start_job(on_finding="exit 3")
    job.ranks[0].start("hang()")
    wait_for(lambda: "command failed: exited with status 3" in str(job.client.status()["messages"]))
