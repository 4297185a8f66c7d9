"""Dumps that nobody asked for, timeouts, policies, the heartbeat monitor, pipes and writers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import nbflight
from nbflight.cli import main
from nbflight.errors import FlightError
from nbflight.job import kinds
from nbflight.job.folder import PIPES
from nbflight.job.py_spy import find_py_spy
from nbflight.monitor.local.probes import GpuUse
from nbflight.notebook.output.printer import abort_lines
from tests.monitor.support import monitors
from tests.support.waiting import wait_for


def test_a_fault_is_dumped_once_and_a_new_one_again(start_job):
    job = start_job()
    for count in (1, 2):
        job.ranks[0].do("operation = issue()")
        job.finding("missing")
        wait_for(lambda count=count: len(job.dumps("fault")) >= count, "the dump")
        job.ranks[1].do("all_reduce()")
        job.ranks[0].do("session.recorder.finish(operation, OpState.COMPLETED)")
        wait_for(lambda: job.client.status()["diagnosis"]["status"] == "healthy", "the suspicion to go")
    assert [nbflight.load(path).diagnose().findings[0].seq for path in job.dumps("fault")] == [1, 2]


def test_a_suspicion_is_withdrawn_also_while_something_is_not_recorded(start_job):
    job = start_job(kind=kinds.LAUNCHED)
    job.ranks[1].do("session.limits.add('key', 'unrecorded', 'symmetric memory')")
    job.ranks[0].do("waiting = issue()")
    job.message("[missing, suspected]")
    job.ranks[1].do("all_reduce()")
    job.ranks[0].do("session.recorder.finish(waiting, OpState.COMPLETED)")
    assert job.message("withdrawn")
    assert job.client.status()["diagnosis"]["status"] == "inconclusive"


def test_a_silent_mismatch_outlasts_the_window_until_an_abort(start_job):
    job = start_job(3, buffer_size=64, on_fault="report")
    for rank, size in zip(job.ranks, (4, 4, 5), strict=True):
        rank.do(f"all_reduce({size})")
    assert job.finding("mismatch")["culprits"] == [2]
    for rank in job.ranks:
        rank.do("all_reduce(times=500)")

    assert [(found.kind, found.seq) for found in nbflight.load(job.client.dump()).diagnose().findings] == [
        ("mismatch", 1)
    ]
    assert job.finding("mismatch")["seq"] == 1
    job.client.abort()
    assert job.client.status()["diagnosis"]["status"] == "healthy"


def test_on_hang_abort_ends_a_proven_fault_at_once(start_job):
    job = start_job(kind=kinds.LAUNCHED, abort_after=600, stall_after=600)
    job.ranks[0].do("all_reduce(4)")
    job.ranks[1].start("all_reduce(5)")
    assert [rank.process.wait() for rank in job.ranks] == [-signal.SIGTERM] * 2
    assert nbflight.load(job.client.finish()).diagnose().findings[0].kind == "mismatch"


def test_on_hang_abort_waits_for_the_groups_timeout_by_default(start_job):
    job = start_job(kind=kinds.LAUNCHED, abort_after=0, stall_after=0.2, timeout_s=1.5, dump_deadline=0.2)
    job.ranks[0].start("hang()")
    assert job.ranks[1].process.wait() == -signal.SIGTERM
    recording = nbflight.load(job.client.finish())
    assert recording.job.taken_ns - recording.operations["issued_ns"][0] >= 1.5e9


def test_a_timeout_gives_one_dump_of_all_ranks_and_a_desync_report(start_job):
    job = start_job(3, timeout_s=1, stall_after=600, desync_report=True, dump_deadline=0.2)
    job.ranks[2].do("session.end_cell(None)")
    for rank in job.ranks[:2]:
        rank.start("hang()")

    assert "the world group [0-2]] all_reduce #1 has passed its group's timeout of 1 s" in job.message(
        "timeout of"
    )
    (path,) = wait_for(lambda: job.dumps("timeout"), "the dump")
    assert [rank.state for rank in nbflight.load(path).ranks] == ["running", "running", "idle"]
    assert job.message(job.client.desync().splitlines()[0])
    assert job.client.status()["abort"] is None


def test_policy_abort_frees_the_ranks_at_a_timeout(start_job):
    job = start_job(timeout_s=0.5, on_timeout="abort", dump_on_timeout=False)
    job.ranks[0].start("hang()")
    assert "has passed its group's timeout" in job.ranks[0].ask("caught")[0]
    assert job.dumps("timeout") == []


def test_policy_abort_frees_a_script_before_pytorchs_timeout_can_end_it(puppets):
    settings = {"NBFLIGHT_ON_TIMEOUT": "abort", "NBFLIGHT_DUMP_DEADLINE": "1000"}
    (rank,) = puppets("key", [0], 1, timeout_s=4000, environment=settings)
    rank.do("import nbflight.rank.recorder as it; it.time_ns = lambda: time.time_ns() - 3500 * 10**9")
    rank.start("hang()")
    assert "is about to pass its group's timeout" in rank.ask("caught")[0]


def test_policy_end_ends_the_ranks_at_an_nccl_error(start_job):
    job = start_job(on_timeout="end")
    job.ranks[1].do("session.report_error('NCCL error: remote process exited')")
    assert [rank.process.wait() for rank in job.ranks] == [-signal.SIGTERM] * 2
    assert job.message("NCCL error") == "[rank 1] NCCL error: remote process exited"
    assert len(job.dumps("error")) == 1
    job.wait_for_states("dead", "dead")


def test_policy_report_aborts_only_to_rebuild_a_broken_group(start_job):
    job = start_job()
    job.ranks[0].do("issue(); session.report_error('CUDA error: device-side assert triggered')")
    wait_for(lambda: job.dumps("error"), "the dump")
    assert job.client.status()["abort"] is None

    job.ranks[1].start("session.report_error('Timeout in group 0 (nccl2)', breaks_group=True)")
    wait_for(lambda: (job.client.status()["abort"] or {}).get("phase") == "done", "the abort")
    assert job.client.abort()["epoch"] == 2


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("block('poll')", "the watchdog itself is stuck"), ("hold_gil(1000)", "the GIL is held")],
)
def test_the_heartbeat_monitor_says_why_the_watchdog_stopped(start_job, statement, cause):
    job = start_job(1, heartbeat_timeout=1.5, on_timeout="end", dump_deadline=0.2)
    job.ranks[0].start(statement)
    assert cause in job.message("[rank 0] The watchdog has not run")
    assert job.ranks[0].process.wait() == -signal.SIGTERM
    assert wait_for(lambda: job.dumps("heartbeat"), "the dump")


def test_the_heartbeat_monitor_can_be_switched_off(start_job):
    job = start_job(1, heartbeat_timeout=0.2, monitoring=False)
    job.ranks[0].start("hold_gil(1000)")
    wait_for(lambda: job.client.status()["ranks"][0]["heartbeat_age_s"] > 1, "a long silence")
    assert job.client.status()["messages"] == []


def test_a_write_to_a_suspended_ranks_pipe_dumps_and_the_pipe_goes_with_the_job(start_job):
    job = start_job(pipe="pipes/p")
    pipe = Path("pipes/p1.pipe")
    wait_for(pipe.is_fifo, "the pipe")
    os.kill(job.ranks[1].pid, signal.SIGSTOP)
    pipe.write_text("1\n")
    (path,) = wait_for(lambda: job.dumps("pipe"), "the dump")
    assert "rank 1" in nbflight.load(path).job.reason
    job.client.stop()
    assert not pipe.exists()


def test_pytorchs_pipe_is_taken_over_and_its_prefix_is_used(puppets):
    variables = {"TORCH_NCCL_DEBUG_INFO_PIPE_FILE": "p", "TORCH_FR_DUMP_TEMP_FILE": "out/rank_"}
    (rank,) = puppets("key", [0], 1, environment=variables)
    assert rank.ask("__import__('os').environ.get('TORCH_NCCL_DEBUG_INFO_PIPE_FILE')") is None
    wait_for(Path("p0.pipe").is_fifo, "the pipe")
    Path("p0.pipe").write_text("1\n")
    wait_for(lambda: list(Path().glob("out/rank_*-001-pipe.nbflight")), "the dump")


def test_removing_a_job_spares_the_pipe_that_a_later_one_serves(start_job):
    earlier, later = start_job(1, pipe="p"), start_job(1, pipe="p")
    wait_for(lambda: earlier.folder.read(PIPES) and later.folder.read(PIPES), "the pipes")
    earlier.client.stop()
    wait_for(lambda: not monitors(earlier.folder), "its monitor to end")
    assert Path("p0.pipe").is_fifo()
    Path("p0.pipe").write_text("1\n")
    wait_for(lambda: later.dumps("pipe"), "the dump")


def test_dumps_that_overlap_are_whole_and_apart(start_job):
    job = start_job()
    for rank in job.ranks:
        rank.do("all_reduce(times=2000)")
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(job.client.dump, [None] * 6 + ["same.nbflight"] * 2))
    assert len(set(paths)) == 7
    assert {len(nbflight.load(path).operations) for path in paths} == {4000}


def test_a_dump_that_cannot_be_written_warns_and_abort_goes_on(start_job, capsys):
    Path("taken").touch()
    job = start_job(dump_prefix="taken/")
    with pytest.raises(FlightError, match="the dump was not written"):
        job.client.dump()
    result = job.client.abort()
    assert (result["dump"], result["stuck"]) == (None, [])
    assert result["dump_problem"].startswith("The dump was not written: cannot write")
    assert abort_lines(result)[1] == result["dump_problem"]
    assert main(["abort"]) == 0
    assert "The dump was not written" in capsys.readouterr().out
    assert job.message("Warning: the dump was not written")


def test_a_dump_writer_runs_once_for_each_dump_before_the_ranks_are_ended(start_job):
    job = start_job(kind=kinds.LAUNCHED, dump_deadline=30)
    job.ranks[0].do("import nbflight; log = open('written', 'a', buffering=1)")
    job.ranks[0].do("nbflight.register_dump_writer(lambda path: (time.sleep(0.3), print(path, file=log)))")
    job.ranks[1].do("import nbflight; nbflight.register_dump_writer(lambda path: 1 / 0)")
    job.ranks[1].do(
        "exec('try: nbflight.register_dump_writer(print)\\nexcept nbflight.FlightError as e: no = str(e)')"
    )
    assert "only one" in job.ranks[1].ask("no")

    paths = [job.client.dump(), job.client.abort()["dump"]]

    assert Path("written").read_text().split() == paths
    assert all(nbflight.load(path).world_size == 2 for path in paths)


@pytest.mark.skipif(not find_py_spy(), reason="needs py-spy")
@pytest.mark.parametrize("deadline", [60, 0.001])
def test_native_stacks_are_added_or_named_as_left_out(start_job, deadline):
    job = start_job(dump_deadline=deadline)
    job.ranks[0].start("hang()")
    job.ranks[1].start("hold_gil(1000)")
    wait_for(lambda: "PyDLL" in job.client.status()["verdict"], "the holder's line")

    recording = nbflight.load(job.client.dump())

    notes = " ".join(recording.job.notes)
    if "Permission" in notes or "not permitted" in notes:
        pytest.skip("py-spy may not trace here")
    if deadline < 1:
        assert "No native stack of rank" in notes
        assert "deadline" in notes
    else:
        assert "hold_gil" in [frame.function for frame in recording.ranks[1].native_stack], notes
        assert any(
            ".so" in frame.file or frame.file.endswith(".c") for frame in recording.ranks[1].native_stack
        )
    job.wait_for_states("running", "gil")


@pytest.mark.nccl
def test_gpu_use_is_read_by_uuid():
    pytest.importorskip("pynvml")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    gpus, properties = GpuUse(), torch.cuda.get_device_properties(0)
    use, total = wait_for(lambda: gpus.of(str(properties.uuid)), "a reading")
    assert 0 <= use <= 100
    assert total >= properties.total_memory
