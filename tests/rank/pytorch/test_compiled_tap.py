"""The compiled tap takes over from the second call at each place, so these programs all loop."""

import re
import textwrap

import pytest

import nbflight
from nbflight.protocol.states import OpFlag, OpState
from tests.support.hangs import wait_for_finding
from tests.support.scripts import START, Scripts
from tests.support.waiting import wait_for

COUNT_PYTHONS_CALLS = """
from nbflight.rank.pytorch.tap.calls import CallReader
read, in_python = CallReader.read, []
def counting(*arguments):
    in_python.append(1)
    return read(*arguments)
CallReader.read = counting
"""
# Gloo stands in for NCCL, and the CPU for its GPU.
AS_GPU = """
import ctypes, dataclasses, torch
from nbflight.recording import backends
from nbflight.rank.pytorch.private import c10d
from nbflight.rank.pytorch.tap import issuer, kernels
from nbflight.rank.pytorch.backends import groups
backends._KNOWN["gloo"] = dataclasses.replace(backends._KNOWN["gloo"], on_host=False, on_stream=True)
groups.issuer_for = lambda *given: issuer.CudaIssuer(issuer.CudaRecorder(*given), issuer.Router(*given[:2]))
look_up = kernels._look_up
kernels._look_up = lambda *given: (*look_up(*given)[:2], 0)
c10d.current_stream = lambda device: 7
"""
PROGRAM = """
import threading
import torch.distributed._functional_collectives as functional
def ones(*shape, **options): return torch.ones(shape, device=device, **options)
pair = dist.new_group([0, 1])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(10, 1).to(device))
def in_thread():
    for _ in range(3): dist.all_reduce(ones(9))
def everything(size, op, dtype, root):
    x = ones(size, dtype=dtype)
    dist.all_reduce(x, op)
    assert x[0] == (3 if op == dist.ReduceOp.SUM else 1)
    dist.broadcast(ones(2, 3), root)
    dist.all_gather([ones(2) for _ in range(3)], ones(2))
    dist.all_gather_into_tensor(ones(6), ones(2))
    dist.reduce_scatter_tensor(ones(2), ones(6))
    dist.all_reduce(ones(4), async_op=True).wait()
    assert functional.all_reduce(ones(7), "sum", dist.group.WORLD).sum() == 21
    for group in (None, pair)[: 2 if rank < 2 else 1]:
        dist.all_reduce(ones(5), group=group)
    model(ones(10)).sum().backward()
    if rank == 1:
        try: dist.all_gather_into_tensor(ones(6).long(), ones(1))
        except (RuntimeError, TypeError, ValueError): pass
    dist.barrier()
usual = 3, dist.ReduceOp.SUM, torch.float32, 0
for at, other in [*enumerate([4, dist.ReduceOp.MAX, torch.int64, 2])] * 4:
    everything(*usual[:at], other, *usual[at + 1 :])
thread = threading.Thread(target=in_thread, name="side"); thread.start(); thread.join()
ones(1).item()
print("in Python", len(in_python), "done", flush=True); time.sleep(600)
"""


def run(folder, code, **variables):
    """Rank 1's operations as they are stored, and how many of them the Python tap has read."""
    folder.mkdir()
    with Scripts(folder, code, 3, NBFLIGHT_ON_FAULT="report", **variables) as job:
        for rank in range(3):
            job.wait_for_output("done", rank)

        def ended():
            recording = nbflight.load(job.monitor().dump())
            return (recording.operations["state"] > OpState.STARTED).all() and recording

        recording = wait_for(ended, "the operations to end", 20)
        taps = {rank["tap"] for rank in job.monitor().status()["ranks"]}
    assert recording.diagnose().status == "healthy"
    return recording, taps, int(re.search(r"in Python (\d+)", job.output(1))[1])


def described(recording):
    rows = recording.operations[recording.operations["rank"] == 1]
    over = rows[rows["state"] == OpState.COMPLETED]
    assert (over["issued_ns"] <= over["ended_ns"]).all()
    assert ((over["issued_ns"] <= over["started_ns"]) | (over["started_ns"] == 0)).all()
    return [
        (
            recording.groups[row["group"]],
            recording.signatures[row["signature"]],
            [frame[1:] for frame in recording.stacks[row["stack"]]],
            *row[["id", "seq", "batch", "state"]].tolist(),
            int(row["flags"]) & ~OpFlag.DETACHED.value,  # It stays on one that ended before the wait.
            row["started_ns"] > 0 or row["state"] == OpState.FAILED,
            row["gpu_ns"] > 0,
        )
        for row in rows
    ]


@pytest.mark.parametrize("timing", ["1", "0"])
def test_both_taps_write_the_same_records(tmp_path, backend, timing):
    if timing == "0" and backend == "gloo":
        pytest.skip("it changes nothing without a GPU")
    variables = {"BACKEND": backend, "NBFLIGHT_TIMING": timing, "NBFLIGHT_CHECK_VALUES": timing}
    variables |= {"NBFLIGHT_SKIP_CHECKS": "same_data"}
    code = START + COUNT_PYTHONS_CALLS + PROGRAM
    compiled, taps, in_python = run(tmp_path / "compiled", code, NBFLIGHT_COMPILED="1", **variables)
    assert taps == {"compiled"}
    plain, taps, _ = run(tmp_path / "plain", code, NBFLIGHT_COMPILED="0", **variables)
    assert taps == {"Python, because NBFLIGHT_COMPILED is 0"}
    assert described(compiled) == described(plain)
    assert in_python < len(described(compiled)) / 3


@pytest.mark.parametrize("call", ["dist.all_reduce(x)", "dist.all_reduce(x, async_op=True).wait()"])
def test_a_hang_in_a_repeated_call_is_named_and_aborted(tmp_path, backend, call):
    code = f"""
        x = torch.ones(1, device=device)
        for attempt in range(2):
            try:
                for step in range(20):
                    if rank == 1 and step == 15 and not attempt: time.sleep(600)
                    x.fill_(1); {call}; assert x.item() == 3
            except nbflight.Aborted:
                print("aborted in step", step)
    """
    variables = {"BACKEND": backend, "NBFLIGHT_COMPILED": "1", "NBFLIGHT_ON_TIMEOUT": "abort"}
    with Scripts(tmp_path, START + textwrap.dedent(code), 3, NBFLIGHT_STALL_AFTER="2", **variables) as job:
        monitor = job.monitor()
        assert wait_for_finding(monitor, "missing", seq=17)["culprits"] == [1]
        assert monitor.abort()["stuck"] == []
        assert job.wait() == [0, 0, 0]
        assert "aborted in step 15" in job.output()


@pytest.mark.parametrize("compiled_ranks", [(0, 1), (0,), (1,)])
def test_a_repeated_call_on_gloo_still_refuses_another_size(tmp_path, compiled_ranks):
    """Both ranks have made both calls before, and they may have different taps."""
    choose = f"import os; os.environ['NBFLIGHT_COMPILED'] = str(int(os.environ['RANK']) in {compiled_ranks})"
    code = """
        for size in [4, 9, 4, 9, 4 if rank else 9]:
            dist.all_reduce(torch.ones(size))
    """
    # Otherwise the monitor may end the rank that waits, before that has raised.
    with Scripts(tmp_path, choose + START + textwrap.dedent(code), 2, NBFLIGHT_ON_FAULT="report") as job:
        assert job.wait() == [1, 1]
    assert "Sizes differ in all_reduce #6" in job.output(0) + job.output(1)


@pytest.mark.parametrize("timing", ["1", "0"])
def test_ends_are_read_from_events_and_a_stuck_operation_stays_open(tmp_path, fake_driver, timing):
    code = """
        from nbflight.rank import session
        recorder, x = session.active[0].recorder, torch.ones(1)
        rounds = set()  # Of the watchdog, each of which finishes some.
        while len(rounds) < 5:
            dist.all_reduce(x); rounds.add(recorder.finished)
        assert len(in_python) == 1
        ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "is_stuck").value = 1
        for _ in range(3): dist.all_reduce(x)
        print("done", flush=True); time.sleep(600)
    """
    variables = fake_driver | {"NBFLIGHT_TIMING": timing, "NBFLIGHT_COMPILED": "1"}
    program = AS_GPU + START + COUNT_PYTHONS_CALLS + textwrap.dedent(code)
    with Scripts(
        tmp_path, program, NBFLIGHT_STALL_AFTER="0.5", NBFLIGHT_BUFFER_SIZE="200000", **variables
    ) as job:
        job.wait_for_output("done")
        wait_for_finding(job.monitor(), "stalled")
        rows = nbflight.load(job.monitor().dump()).operations[1:]
    over, stuck = rows[:-3], rows[-3:]
    assert (over["state"] == OpState.COMPLETED).all()
    assert (stuck["state"] == OpState.SCHEDULED).all()
    assert (over["gpu_ns"] > 0).all() == (timing == "1")
    if timing == "1":
        assert (over["issued_ns"] <= over["started_ns"]).all()
        assert (over["started_ns"] + over["gpu_ns"] == over["ended_ns"]).all()


@pytest.mark.parametrize("compiled", ["1", "0"])
@pytest.mark.parametrize("timing", ["1", "0"])
def test_no_event_is_queried_with_the_gil(tmp_path, fake_driver, timing, compiled):
    """The main thread can block the driver at any moment, and no abort could then begin."""
    code = """
        count = lambda name: ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), name).value
        for size in range(1, 100_000):
            for _ in range(3): dist.all_reduce(torch.ones(size))
            if count("queries") > 200: break
        print("with the GIL:", count("queries_with_gil"))
    """
    variables = fake_driver | {"NBFLIGHT_TIMING": timing, "NBFLIGHT_COMPILED": compiled}
    with Scripts(tmp_path, AS_GPU + START + textwrap.dedent(code), **variables) as job:
        assert job.wait() == [0]
        assert "with the GIL: 0" in job.output()


def test_an_asynchronous_end_is_its_own_whatever_else_the_rank_does(tmp_path, fake_driver):
    """The watchdog is too slow to take part, so that the program decides when it polls."""
    code = """
        from nbflight.rank import session
        own, x = session.active[0], torch.ones(1)
        is_stuck = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "is_stuck")
        calls = kernels.world.all_groups()[0].issuers["cpu"].calls
        for has_batch in (False, True):
            work = dist.all_reduce(x, async_op=True)
            calls.batch = [] if has_batch else None
            own.recorder.take_over()
            calls.batch = None
            work.wait(); own.poll(); own.poll()
            assert not own.recorder.all_open()

        for hangs in (False, True):
            if rank == 1 and hangs: time.sleep(600)
            work = dist.all_reduce(x, async_op=True)
            dist.all_reduce(x, group=alone[rank])
            is_stuck.value = hangs
            # As NCCL's wait, this one returns at once.
            kernels.native.wait(lambda _: True, lambda it: it.wait(), work) if hangs else work.wait()
        own.poll()
        print("open:", [each.counted.group.ranks for each in own.recorder.all_open()], flush=True)
        time.sleep(600)
    """
    groups = "alone = [dist.new_group([it]) for it in range(2)]"
    variables = {"NBFLIGHT_TIMING": "0", "NBFLIGHT_COMPILED": "1", "NBFLIGHT_WATCHDOG_INTERVAL": "1000"}
    with Scripts(
        tmp_path, AS_GPU + START + groups + textwrap.dedent(code), 2, **fake_driver, **variables
    ) as job:
        job.wait_for_output("open: ")
        assert "open: [(0, 1)]" in job.output()


def test_a_long_wait_on_gloo_is_made_once(tmp_path):
    """Each wait for a reduce_scatter copies its result, which counts as a change of the tensor."""
    code = """
        from nbflight.rank import session
        recorder, versions = session.active[0].recorder, set()
        for step in range(3):
            while rank == 1 and step == 2 and not os.path.exists("handed over"): time.sleep(0.01)
            if rank == 0 and step == 2:
                import threading
                def announce():
                    while not recorder.open: time.sleep(0.01)
                    open("handed over", "w").close()
                threading.Thread(target=announce).start()
            dist.reduce_scatter_tensor(output := torch.empty(1), torch.ones(2))
            versions.add(output._version)
        assert len(versions) == 1 and not recorder.all_open(), versions
    """
    with Scripts(tmp_path, START + textwrap.dedent(code), 2, NBFLIGHT_COMPILED="1") as job:
        assert job.wait() == [0, 0]
