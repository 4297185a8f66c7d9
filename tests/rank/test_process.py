"""The recorder inside a plain script, which it must not harm."""

import os
import signal
import socket
import time

import pytest

import nbflight
from tests.support.hangs import wait_for_finding
from tests.support.scripts import START, Scripts
from tests.support.waiting import wait_for


def suspects(job):
    return [(each["op"], each["culprits"]) for each in job.monitor().status()["diagnosis"]["findings"]]


def test_a_fork_exits_and_the_programs_own_faulthandler_timer_fires(tmp_path):
    code = """
import faulthandler
child = os.fork()
if not child:
    faulthandler.cancel_dump_traceback_later()
    os._exit(7)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
assert "IPython" not in sys.modules
faulthandler.dump_traceback_later(0.5, exit=True)
time.sleep(600)
"""
    with Scripts(tmp_path, START + code) as job:
        assert job.wait() == [1]
        assert "Timeout (0:00:00.5" in job.output()


def test_suspending_a_busy_rank_again_and_again_does_not_crash_it(tmp_path):
    """Each time it resumes, the GIL checker's timer has run out while Python code is running."""
    code = """
def descend(depth): return [descend(depth - 1) for _ in range(2)] if depth else None
print("busy")
while not os.path.exists("done"): descend(10)
"""
    with Scripts(tmp_path, START + code, NBFLIGHT_GIL_AFTER="0.012") as job:
        wait_for(lambda: "busy" in job.output())
        for _ in range(30):
            for number in (signal.SIGSTOP, signal.SIGCONT):
                os.kill(job.processes[0].pid, number)
                time.sleep(0.04)  # How long it stays so, not a wait for anything.
        (tmp_path / "done").touch()
        assert job.wait() == [0]


def test_exiting_with_operations_in_flight_is_clean(tmp_path):
    code = "works = [dist.all_reduce(torch.ones(100_000), async_op=True) for _ in range(50)]\n"
    with Scripts(tmp_path, START + code, 2) as job:
        assert job.wait() == [0, 0]


@pytest.mark.parametrize(
    "statement",
    [
        "dist.send(torch.ones(9), 1) if rank == 0 else dist.recv(torch.ones(2), 0)",
        "dist.all_to_all_single(torch.ones(4), torch.ones(4), [2, 2], [1, 3] if rank == 0 else [2, 2])",
    ],
    ids=["p2p", "all_to_all"],
)
def test_sizes_that_would_kill_gloo_raise_instead(tmp_path, statement):
    with Scripts(tmp_path, f"{START}{statement}\n", 2) as job:
        assert set(job.wait()) <= {1, -signal.SIGTERM}  # The monitor may end the rank that waits.
        assert "Sizes differ" in job.output(0) + job.output(1)


def test_a_torch_that_is_too_old_is_named_and_left_alone(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.4.1+cu121'\n")
    with Scripts(tmp_path, "import nbflight\nnbflight.record()\nimport torch\nprint('trained')") as job:
        assert job.wait() == [0]
        assert job.output().splitlines() == [
            "nbflight: torch 2.4.1+cu121 is not supported, so it is not recorded: it needs 2.11 or later. "
            "`nbflight doctor` checks this environment.",
            "trained",
        ]


def test_a_ring_that_cannot_be_written_costs_one_warning(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
    # Unrecorded, PyTorch can abort at exit if a thread of Gloo's still holds a tensor. This joins them.
    end = "dist.destroy_process_group()\nprint('trained')\n"
    with Scripts(tmp_path, limit + START + end) as job:
        assert job.wait() == [0]
        warning, last = job.output().splitlines()
        assert "is not recorded" in warning
        assert last == "trained"


def test_a_rank_that_ends_early_still_serves_the_operation_that_it_never_waited_for(tmp_path):
    code = """
if rank: time.sleep(2.5)  # Longer than a closing recorder waits for its callbacks.
dist.all_reduce(torch.ones(1), async_op=not rank)
"""
    with Scripts(tmp_path, START + code, 2) as job:
        assert job.wait() == [0, 0]


def test_a_rank_that_exits_with_an_operation_still_queued_is_blamed(tmp_path, backend):
    if backend != "nccl":
        pytest.skip("only a GPU has a queue")
    code = """
x = torch.ones(1, device=device)
dist.all_reduce(x); x.item()
while rank and not os.path.exists("go"): time.sleep(0.05)
dist.all_reduce(x)
if rank: x.item(); time.sleep(600)
"""
    quick = {"NBFLIGHT_STALL_AFTER": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
    with Scripts(tmp_path, START + code, 2, BACKEND=backend, **quick) as job:
        assert "Rank 0 exited before all_reduce #3" in job.wait_for_verdict("had not called it by then")
        (tmp_path / "go").touch()
        assert "Rank 0 exited before all_reduce #3" in job.wait_for_verdict("in it at")


def test_errors_that_a_program_can_handle_leave_its_groups_whole(tmp_path):
    code = """
from datetime import timedelta
from nbflight.rank import session
def fails(call, *arguments):
    try: call(*arguments)
    except RuntimeError: return True
assert fails(dist.all_gather, [torch.ones(1), torch.ones(2)], torch.ones(1 + rank))
side = dist.new_group()
if rank: dist.barrier(side)
work = dist.all_reduce(torch.ones(1), async_op=True)
if not rank:
    assert fails(work.wait, timedelta(milliseconds=10))
    dist.barrier(side)
work.wait()
assert session.active[0].status.fields["error"] == ""
"""
    with Scripts(tmp_path, START + code, 2) as job:
        assert job.wait() == [0, 0]


def test_a_wait_that_ends_the_program_blames_the_absent_rank(tmp_path):
    code = """
from datetime import timedelta
if rank: time.sleep(600)
dist.all_reduce(torch.ones(1), async_op=True).wait(timedelta(seconds=1.5))
"""
    with Scripts(tmp_path, START + code, 2, NBFLIGHT_STALL_AFTER="600") as job:
        assert wait_for_finding(job.monitor(), "missing")["culprits"] == [1]


def test_ranks_that_cannot_reach_their_store_are_still_connecting(tmp_path):
    code = START.replace('f"file://{os.getcwd()}/store"', '"env://"')
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(deaf.getsockname()[1])}
        variables |= {"TORCHELASTIC_USE_AGENT_STORE": "True"}  # So that rank 0 does not serve it.
        with Scripts(tmp_path, code, 2, NBFLIGHT_STALL_AFTER="0.25", **variables) as job:
            finding = wait_for_finding(job.monitor(), "stalled")
    assert finding["culprits"] == []
    assert "init_process_group" in finding["summary"]
    assert "still connecting" in finding["advice"]


def test_a_call_that_gloo_rejects_leaves_no_size_behind(tmp_path):
    code = """
try: dist.all_gather_into_tensor(torch.ones(3), torch.ones(1))
except RuntimeError: open(f"rejected{rank}", "w")
while not os.path.exists(f"rejected{1 - rank}"): time.sleep(0.01)
dist.all_gather_into_tensor(torch.ones(8), torch.ones(4))
"""
    with Scripts(tmp_path, START + code, 2) as job:
        assert job.wait() == [0, 0]


def test_a_thread_that_listens_for_a_message_does_not_hide_the_culprit(tmp_path):
    code = """
import threading
control = dist.new_group()
if rank: threading.Thread(target=dist.recv, args=(torch.ones(1), 0, control)).start()
while not os.path.exists(f"stop{rank}"): dist.all_reduce(torch.ones(3)); time.sleep(0.02)
time.sleep(600)
"""
    with Scripts(tmp_path, START + code, 3, NBFLIGHT_STALL_AFTER="1") as job:
        monitor = job.monitor()
        wait_for(
            lambda: (monitor.status()["ranks"] or [{"operations": 0}])[0]["operations"] > 80, "a long run"
        )
        (tmp_path / "stop2").touch()
        assert wait_for(lambda: suspects(job) == [("all_reduce", [2])], "rank 2 alone to be named")


def test_a_second_world_with_ranks_of_its_own_is_left_alone(tmp_path):
    code = """
from datetime import timedelta
from torch.distributed.distributed_c10d import _new_process_group_helper, _world, rendezvous
if rank:
    store, *_ = next(rendezvous(f"file://{os.getcwd()}/other", 2 - rank, 2))
    other, _ = _new_process_group_helper(
        2, 2 - rank, [], "gloo", store, group_name="other", timeout=timedelta(minutes=5)
    )
    _world.pg_group_ranks[other] = {0: 0, 1: 1}
    dist.all_reduce(torch.ones(1), group=other)
    dist.barrier()
time.sleep(600)
"""
    with Scripts(tmp_path, START + code, 3, NBFLIGHT_STALL_AFTER="0.5") as job:
        wait_for(lambda: suspects(job) == [("barrier", [0])], "rank 0 to be named")
        recording = nbflight.load(job.monitor().dump())
    assert {group.name for group in recording.groups} == {"init_process_group", "0"}
    assert "On ranks 1, 2, group other (a second world) is not recorded" in recording.diagnose().notes[0]


def test_a_group_that_gets_a_destroyed_ones_name_counts_on(tmp_path):
    code = """
for size in (1, 2):
    group = dist.new_group([0], use_local_synchronization=True)
    dist.all_reduce(torch.ones(size), group=group)
    dist.destroy_process_group(group)
print("done")
time.sleep(600)
"""
    with Scripts(tmp_path, START + code) as job:
        wait_for(lambda: "done" in job.output())
        rows = nbflight.load(job.monitor().dump()).operations
        assert len(set(rows[["group", "seq"]].tolist())) == len(rows) == 6


def test_a_peers_death_in_mid_collective_is_an_asynchronous_nccl_error(tmp_path, backend):
    if backend != "nccl":
        pytest.skip("Gloo's errors are raised in the call")
    code = """
x = torch.ones(1 << 20, device=device)
dist.all_reduce(x); x.sum().item(); dist.barrier()
if rank: os._exit(9)
time.sleep(1); dist.all_reduce(x); time.sleep(600)
"""
    quiet = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
    with Scripts(tmp_path, START + code, 2, BACKEND=backend, **quiet) as job:
        monitor = job.monitor()
        wait_for(lambda: "error" in [dump["label"] for dump in monitor.status()["dumps"]], "its dump", 50)
        assert any("NCCL error" in message["text"] for message in monitor.status()["messages"])
        assert wait_for_finding(monitor, "dead")["culprits"] == [1]


def test_an_error_in_a_loaders_worker_is_told_with_its_cause(tmp_path):
    code = """
if rank: dist.barrier()
options = dict(num_workers=1, multiprocessing_context="fork", collate_fn=lambda names: open(*names))
next(iter(torch.utils.data.DataLoader(["absent.png"], **options)))
"""
    with Scripts(tmp_path, START + code, 2) as job:
        job.wait()
        (dump, *_) = wait_for(lambda: sorted(tmp_path.glob("nbflight-dumps/*.nbflight")), "a dump")
        assert "No such file or directory" in nbflight.load(dump).ranks[0].detail
