"""What is left on disk after a time limit, an older crash, or the loss of the job's folder."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import nbflight
from nbflight.cli import main
from nbflight.job import kinds, registry
from nbflight.job.folder import DESCRIPTION, OVER
from nbflight.monitor import black_box
from tests.monitor.support import Job, monitors, restart_monitor
from tests.support.waiting import wait_for


@pytest.fixture
def script(puppets):
    ranks = puppets("key", range(2), 2, environment={"NBFLIGHT_STALL_AFTER": "600"})
    for rank in ranks:
        rank.do("all_reduce(times=3)")
    job = Job(registry.list_jobs()[0], ranks)
    job.wait_for_states("running", "running")
    return job


def dumps(label):
    return list(Path("nbflight-dumps").glob(f"*-{label}.nbflight"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_schedulers_signal_leaves_a_dump_while_the_ranks_use_their_grace_period(script, number):
    (monitor,) = monitors(script.folder)
    monitor.send_signal(number)

    (path,) = wait_for(lambda: dumps("signal"), "the dump")
    recording = nbflight.load(path)
    assert (len(recording.operations), recording.job.reason) == (6, f"The job received {number.name}.")
    assert script.states() == ["running", "running"]
    assert monitors(script.folder) == [monitor]


def test_sigterm_to_every_process_leaves_a_dump_and_no_process(script, root):
    for pid in [*(rank.pid for rank in script.ranks), monitors(script.folder)[0].pid]:
        os.kill(pid, signal.SIGTERM)
    wait_for(lambda: not monitors(root), "the monitor to end")
    shutil.rmtree(root)
    assert len(nbflight.load("nbflight-dumps").operations) == 6


def crashed_copies(script, count, **described):
    copies = [script.folder.path.with_name(f"crash{number}") for number in range(count)]
    for number, copy in enumerate(copies):
        copy.mkdir()
        (copy / OVER).touch()
        for ring in script.folder.path.glob("*.ring"):
            shutil.copy(ring, copy)
        description = script.folder.read(DESCRIPTION) | {"created_ns": number} | described
        (copy / DESCRIPTION).write_text(json.dumps(description))
    return copies


@pytest.mark.parametrize("directory", [".", "deleted since"])
def test_a_new_job_saves_older_crashes_before_it_removes_them(script, start_job, directory):
    copies = crashed_copies(script, black_box.KEPT_CRASHES + 2, directory=str(Path(directory).absolute()))
    start_job(0)

    wait_for(lambda: [copy.exists() for copy in copies] == [False] * 2 + [True] * black_box.KEPT_CRASHES)
    assert [len(nbflight.load(path).operations) for path in dumps("crash")] == [6, 6]
    assert not Path("deleted since").exists()


def test_a_crash_that_cannot_be_saved_is_kept(script, capsys):
    (copy,) = crashed_copies(script, 1)
    Path("nbflight-dumps").touch()
    assert main(["jobs", "--clean"]) == 0
    assert "Kept crash0, because its recording could not be saved" in capsys.readouterr().out
    assert len(nbflight.load(copy).operations) == 6


def test_a_deleted_folder_is_restored_well_enough_for_a_new_monitor(script, root):
    shutil.rmtree(root, ignore_errors=True)
    assert "is still watched" in script.message("was deleted")
    assert wait_for(lambda: dumps("deleted"), "the dump")
    assert (root.stat().st_mode & 0o777, len(monitors(root))) == (0o700, 1)

    restart_monitor(script)
    for rank in script.ranks:
        rank.do("all_reduce()")
    assert len(nbflight.load(script.client.dump()).operations) == 8
    assert script.client.abort()["stuck"] == []
    for rank in script.ranks:
        rank.process.stdin.close()
    wait_for(lambda: not monitors(root) and not list(root.iterdir()), "the job to go")


def test_on_hang_abort_ends_a_job_whose_folder_was_deleted(start_job):
    job = start_job(kind=kinds.LAUNCHED, abort_after=1)
    job.wait_for_states("running", "running")
    shutil.rmtree(job.folder.path, ignore_errors=True)
    job.ranks[0].start("hang()")
    assert [rank.process.wait() for rank in job.ranks] == [-signal.SIGTERM] * 2
    assert nbflight.load(job.client.finish()).diagnose().findings[0].culprits == [1]
