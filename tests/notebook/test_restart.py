"""Ranks that an abort cannot free."""

import os

import pytest

from tests.support.hangs import hang_and_abort
from tests.support.waiting import wait_for

HOLD_GIL = "import ctypes; ctypes.PyDLL(None).pthread_mutex_lock(mutex := ctypes.create_string_buffer(64)); \
ctypes.PyDLL(None).pthread_mutex_lock(mutex)"
FAULTS = {
    "dead": ("os.write(2, b'last words\\n'); os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL"),
    "gil": (HOLD_GIL, "holds the GIL"),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_lost_rank_is_named_and_restarted_alone(ranks, kind):
    fault, why = FAULTS[kind]
    ranks.run("%%ranks\nimport os, signal\nkept = rank")
    cell = ranks.begin(f"%%ranks\nif rank == 1:\n    {fault}\ndist.barrier()").wait_for_text(f"[{kind}")
    ranks.monitor().abort()
    assert "`%flight restart 1` replaces it, which loses its variables" in cell.wait().error
    assert why in cell.error
    assert kind != "dead" or "last words" in cell.text

    assert why in ranks.fail("%%ranks\n1").error
    ranks.run("%%ranks 0,2\nsaved = kept")
    assert "Restarted rank 1" in ranks.run("%flight restart 1").text
    assert ranks.rank_values("globals().get('saved')") == [0, None, 2]


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("stopped", "os.kill(os.getpid(), signal.SIGSTOP)"), ("gil", "re.match('(a*)*b', 'a' * 99)")],
    ids=["suspended", "regex"],
)
def test_a_rank_that_a_signal_can_free_keeps_its_variables(ranks, kind, fault):
    ranks.run("%%ranks\nimport os, re, signal\nkept = rank")
    error = hang_and_abort(ranks, f"%%ranks\nif rank == 1: {fault}\ndist.barrier()", kind)
    assert "restart" not in error
    assert "could not" not in error
    assert ranks.rank_values("kept") == [0, 1, 2]


@pytest.mark.full
def test_a_rank_that_comes_free_late_needs_no_restart(ranks):
    """Its C call holds the GIL and ignores signals, until the test writes to a pipe."""
    os.mkfifo(ranks.folder / "release")
    code = """
        %%ranks
        import ctypes, os
        kept = rank
        if rank == 1: ctypes.PyDLL(None).system(b"cat release")
        dist.barrier()
    """
    cell = ranks.begin(code).wait_for_text("[gil")
    assert [each["rank"] for each in ranks.monitor().abort()["stuck"]] == [1]
    assert "If rank 1 comes free later, the next cell goes on" in cell.wait().error
    (ranks.folder / "release").write_text("")
    wait_for(lambda: ranks.monitor().status()["ranks"][1]["state"] == "idle")
    assert "Every rank is free now" in ranks.run("%%ranks\ndist.barrier()").text
    assert ranks.rank_values("kept") == [0, 1, 2]


def test_a_rank_that_wakes_after_its_peers_were_aborted_is_not_trusted(ranks, backend):
    """Its watchdog sees an operation end at that moment, as it can over NVLink, with wrong values."""
    if backend != "nccl":
        pytest.skip("only a GPU runs queued work")
    code = """
        %%ranks
        import ctypes
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3).to(device))
        x = torch.ones(1, device=device)
        own = torch.zeros(1, device=device, requires_grad=True)
        own.grad, optimizer = x, torch.optim.SGD([own], 0.1)
        dist.all_reduce(x); optimizer.step(); torch.cuda._sleep(1); x.item()
        if rank == 1: torch.cuda._sleep(1 << 30)
        dist.all_reduce(x); optimizer.step()
        if rank == 1: ctypes.PyDLL(None).system(b"cat late")
        dist.barrier()
    """
    os.mkfifo(ranks.folder / "late")
    cell = ranks.begin(code).wait_for_text("[gil")
    ranks.monitor().abort()
    cell.wait()
    (ranks.folder / "late").write_text("")
    wait_for(lambda: ranks.monitor().status()["ranks"][1]["state"] == "idle")
    assert "aborted before this one had saved its tensors" in ranks.run("%%ranks\ndel model").text
    assert "could not undo a step of `optimizer`" in ranks.fail("%%ranks 1\noptimizer.step()").error
    ranks.run("%%ranks 0,2\noptimizer.step()")
    ranks.run("%%ranks\ndel own, optimizer")


def test_a_rank_whose_kernel_never_ends_is_named_and_restarted_alone(ranks, backend):
    if backend != "nccl":
        pytest.skip("only a GPU has kernels")
    ranks.run("%%ranks\nkept = torch.full((1,), rank, device=device)")
    cell = ranks.begin("%%ranks\ntorch.cuda._sleep(1 << 50 if rank == 1 else 1)\ndist.barrier()")
    cell.wait_for_text("A dump was kept")
    assert [stuck["rank"] for stuck in ranks.monitor().abort()["stuck"]] == [1]
    assert "never ends" in cell.wait().error
    ranks.run("%flight restart 1")
    assert ranks.rank_values("int(globals().get('kept', -1))") == [0, -1, 2]


@pytest.mark.full
def test_a_restarted_rank_0_gets_the_trained_model_back(ranks):
    build = "net = torch.nn.Linear(3, 3).to(device); optimizer = torch.optim.Adam(net.parameters())"
    wrap = "model = torch.nn.parallel.DistributedDataParallel(net, init_sync={})"
    step = "model(torch.rand(2, 3, device=device)).sum().backward(); optimizer.step()"
    ranks.run(f"%%ranks\n{build}\n{wrap.format(True)}\n{step}")
    state = "(net.weight.tolist(), optimizer.state[net.weight]['exp_avg'].tolist())"
    before = ranks.rank_values(state)
    assert "`model` is missing on rank 0" in ranks.run("%flight restart 0").text
    ranks.run(f"%%ranks\nif rank == 0: {build}\n{wrap.format(False)}")
    ranks.run("%flight repair --from 1")
    assert ranks.rank_values(state) == before
    ranks.run(f"%%ranks\n{step}")
    assert len(set(ranks.rank_values("net.weight.sum().item()"))) == 1


@pytest.mark.full
def test_a_restarted_rank_is_recorded_though_its_predecessor_was_not(ranks):
    ranks.run("%%ranks 1\nimport nbflight.rank.session as s\ns.active[0].recorder.switch_off(OSError())")
    wait_for(lambda: "Recording is off on rank 1" in ranks.monitor().status()["verdict"])
    ranks.run("%flight restart 1")
    assert "Rank 1 never called" in hang_and_abort(ranks, "%%ranks\nif rank != 1: dist.barrier()")


def test_a_rank_that_destroyed_the_world_is_restarted(ranks):
    error = hang_and_abort(ranks, "%%ranks\ndist.destroy_process_group() if rank == 1 else dist.barrier()")
    assert "`%flight restart 1`" in error
    ranks.run("%flight restart 1")
