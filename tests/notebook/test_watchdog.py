"""The watchdog's dumps and aborts, and the black box, while real ranks are stuck in a real collective."""

import os
import shutil
import signal
from contextlib import contextmanager

import pytest

import nbflight
from nbflight.job import kinds
from nbflight.job.client import Client
from nbflight.job.py_spy import find_py_spy
from nbflight.job.registry import create_job
from nbflight.job.settings import Settings
from tests.monitor.support import Job, monitors, restart_monitor
from tests.support.hangs import wait_for_finding
from tests.support.kernel import Notebook
from tests.support.waiting import wait_for

SETUP = """
%%ranks
from datetime import timedelta
x = torch.ones(8, device=device)
def group_with(timeout):
    group = dist.new_group(group_desc=f"named by rank {rank}", timeout=timedelta(seconds=600 + rank))
    dist.all_reduce(x, group=group); x.cpu()
    group.set_timeout(timedelta(seconds=timeout))
    return group
"""
# On NCCL the copy blocks the rank inside the driver.
HANG = "%%ranks\nif rank != 1: dist.all_reduce(x, group={}); x.cpu()"


@pytest.fixture(scope="module")
def shared_notebook(backend, tmp_path_factory):
    settings = {"NBFLIGHT_PIPE": "p", "NBFLIGHT_DESYNC_REPORT": "1", "NBFLIGHT_DUMP_DEADLINE": "30"}
    with Notebook(tmp_path_factory.mktemp("watchdog"), **settings) as notebook:
        notebook.start_ranks(3, backend, "--stall-after 1")
        notebook.run(SETUP)
        yield notebook


@pytest.fixture
def job(ranks):
    return Job(ranks.jobs()[-1], [])


@contextmanager
def hanging(notebook, code):
    cell = notebook.begin(code)
    wait_for_finding(notebook.monitor(), "missing")
    yield cell
    assert notebook.monitor().abort()["stuck"] == []
    assert cell.wait().error_name == "Aborted"


def test_an_operation_keeps_the_timeout_that_it_was_issued_with(ranks, job):
    before = job.dumps("timeout")
    ranks.run("%%ranks\ngroup = group_with(3)")
    code = """
        %%ranks
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=900 + rank), group)
        if rank != 1:
            work = dist.all_reduce(x, group=group, async_op=True)
            group.set_timeout(timedelta(seconds=3))
            work.wait(); x.cpu()
    """
    with hanging(ranks, code):
        wait_for(lambda: (ranks.monitor().status()["ranks"][0]["waiting_s"] or 0) > 4, "a long wait")
        (finding,) = ranks.monitor().status()["diagnosis"]["findings"]
        assert (finding["culprits"], finding["waiting"]) == ([1], [0, 2])
        assert job.dumps("timeout") == before
    ranks.run("%%ranks\ndist.destroy_process_group(group)")


def test_a_timeout_gives_one_dump_of_all_ranks_and_a_desync_report(ranks, job, backend):
    ranks.run("%%ranks\ngroup = group_with(3)")
    cell = ranks.begin(HANG.format("group"))

    (path,) = wait_for(lambda: job.dumps("timeout") + job.dumps("error"), "the dump")

    recording = nbflight.load(path)
    assert [rank.recorded for rank in recording.ranks] == [True] * 3
    assert recording.diagnose().findings[0].culprits == [1]
    cell.wait_for_text("entered")
    if backend == "nccl":  # Only a Gloo group is broken by its timeout, and has to be rebuilt.
        assert "has passed its group's timeout of 3 s" in cell.text
        assert not cell.done
        ranks.monitor().abort()
    assert cell.wait().error_name == "Aborted"
    ranks.run("%%ranks\ngroup.set_timeout(timedelta(seconds=600))\ndist.all_reduce(x, group=group)")


def test_a_stuck_ranks_pipe_gives_a_dump_with_native_stacks_and_its_writer_gets_it(ranks, job):
    (ranks.folder / "copies").mkdir()
    code = """
        %%ranks
        import nbflight, shutil, time
        if rank == 0: nbflight.register_dump_writer(lambda path: shutil.copy(path, "copies"))
        if rank == 1: time.sleep(600)
        dist.all_reduce(x); x.cpu()
    """
    with hanging(ranks, code):
        (ranks.folder / "p2.pipe").write_text("1\n")
        (path,) = wait_for(lambda: job.dumps("pipe"), "the dump")
        wait_for(lambda: list(ranks.folder.glob("copies/*-pipe.nbflight")), "the writer's copy")
    recording = nbflight.load(path)
    assert recording.diagnose().findings[0].culprits == [1]
    notes = " ".join(recording.job.notes)
    if not find_py_spy() or "Permission" in notes or "not permitted" in notes:
        pytest.skip("the dump is right, but py-spy is missing or may not trace here")
    functions = [frame.function for frame in recording.ranks[1].native_stack]
    assert any("sleep" in function for function in functions), (functions, notes)


def test_a_monitor_that_is_killed_during_the_hang_comes_back_and_aborts(ranks, job):
    with hanging(ranks, HANG.format(None)):
        restart_monitor(job)
        assert wait_for_finding(ranks.monitor(), "missing")["culprits"] == [1]


@pytest.mark.parametrize("rest", ["", "while True: dist.all_reduce(x); x.cpu()"], ids=["last", "goes on"])
def test_a_mismatch_stops_its_cell_and_the_ranks_keep_their_variables(ranks, rest):
    cell = ranks.fail(f"%%ranks\nkept = rank\ndist.all_reduce(x.int() if rank == 2 else x.clone())\n{rest}")

    assert cell.error_name == "Aborted"
    assert "results cannot be trusted. Rank 2 called all_reduce" in cell.error
    assert cell.text.count("Fix: Cast to one dtype") == 1
    dump = ranks.monitor().status()["abort"]["dump"]
    assert nbflight.load(dump).diagnose().findings[0].culprits == [2]
    assert ranks.rank_values("kept") == [0, 1, 2]


def test_an_abort_that_fails_says_so_and_can_be_tried_again(ranks):
    ranks.run("""%%ranks 1
from nbflight.rank.session import active
active[0].status.set_abort({"epoch": 10**6, "phase": "no such phase", "moving": False})
""")
    cell = ranks.fail("%flight abort")
    assert "Aborted." not in cell.text
    assert "abort failed: the monitor met ValueError" in cell.error
    assert "`%flight abort` tries again" in cell.error

    # The rank writes a sound status as soon as it takes the order.
    wait_for(lambda: "Aborted." in ranks.begin("%flight abort").wait().text, "an abort to succeed")


def test_commands_do_not_fall_back_to_the_ranks_when_an_attached_job_has_ended(ranks, job):
    other, before = create_job("other.py", kinds.LAUNCHED, Settings(), 1), job.client.status()["abort"]
    ranks.run(f"%flight attach {other.id}")
    Client(other).stop()

    for command in ("abort", "dump"):
        refusal = ranks.fail(f"%flight {command}").error
        assert f"{other.id} (other.py) has ended; `%flight attach {job.folder.id}`" in refusal
    assert "Commands now go to this notebook's ranks" in ranks.run("%flight stop").text
    assert job.client.status()["abort"] == before
    assert job.folder.id in ranks.run("%flight status").text


def test_ranks_whose_folder_was_deleted_go_on_and_can_be_aborted(ranks, job):
    ranks.run("%%ranks\nkept = rank")
    shutil.rmtree(job.folder.path, ignore_errors=True)

    assert "already started" in ranks.fail("%flight start").error
    assert ranks.rank_values("kept") == [0, 1, 2]
    with hanging(ranks, HANG.format(None)):
        assert job.dumps("deleted")


def test_after_sigkill_of_everything_the_rings_hold_the_last_operation(notebook, backend):
    notebook.start_ranks(2, backend)
    code = "x = torch.ones(8, device=device)\nfor _ in range(50 - rank): dist.all_reduce(x)\nx.cpu()"
    notebook.begin(f"%%ranks\n{code}")
    wait_for_finding(notebook.monitor(), "missing")
    job = notebook.jobs()[-1]
    pids = [notebook.pid, *notebook.rank_pids(), *(monitor.pid for monitor in monitors(job))]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids[::-1]:
            os.kill(pid, number)
    wait_for(lambda: not job.running, "the job to count as crashed")

    finding = nbflight.load(job.path).diagnose().findings[0]
    assert (finding.kind, finding.culprits, finding.seq) == ("missing", [1], 51)  # The start made the first.
