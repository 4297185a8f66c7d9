"""What only NCCL does: its queues, its timeouts, its communicators and CUDA's failures."""

import pytest

import nbflight
from nbflight.protocol.states import OpState
from tests.conftest import needs_gpu
from tests.support.hangs import hang_and_abort
from tests.support.kernel import Notebook

pytestmark = [pytest.mark.nccl, needs_gpu]

SUM = "%%ranks\nx = torch.ones(1, device=device)\ndist.all_reduce(x)\nassert x.item() == 3"
RING = "[dist.P2POp(dist.isend, x, (rank + 1) % 3), dist.P2POp(dist.irecv, x + 1, (rank - 1) % 3)]"


@pytest.fixture(scope="module")
def shared_notebook(tmp_path_factory):
    # With this variable PyTorch would end a rank at a timeout.
    with Notebook(tmp_path_factory.mktemp("nccl"), TORCH_NCCL_DESYNC_DEBUG="1") as notebook:
        notebook.start_ranks(3, "nccl", "--stall-after 1")
        notebook.run("%%ranks\nimport os, time\nfrom datetime import timedelta")
        notebook.run(SUM)
        yield notebook


def test_a_graph_with_a_collective_is_reset_and_others_are_kept(ranks):
    ranks.run(
        """
        %%ranks
        plain, talking = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        x.add_(1)
        with torch.cuda.graph(talking): dist.all_reduce(x)
        with torch.cuda.graph(plain): x.add_(1)
        talking.replay()
        """
    )
    assert "capture them again" in hang_and_abort(ranks, "%%ranks\nif rank: dist.all_reduce(x)")
    ranks.run("%%ranks\nx.zero_(); plain.replay(); assert x.item() == 1")
    ranks.fail("%%ranks\ntalking.replay()")


def test_a_job_goes_on_when_a_rank_comes_after_the_timeout(ranks):
    ranks.run(
        "%%ranks\ngroup = dist.new_group(timeout=timedelta(seconds=3))\ndist.all_reduce(x, group=group)"
    )
    code = """
        %%ranks
        while rank == 2 and not os.path.exists("late"): time.sleep(0.05)
        for _ in range(3): dist.all_reduce(x, group=group); x.item()
    """
    cell = ranks.begin(code).wait_for_text("Watchdog caught collective operation timeout")
    (ranks.folder / "late").touch()
    assert cell.wait(30).reply["status"] == "ok", cell.error


def test_a_batch_that_pytorch_rejects_is_closed(ranks):
    code = f"%%ranks\nx = torch.ones(4, 4, device=device)[:, 0]\ndist.batch_isend_irecv({RING})"
    assert "dense" in ranks.fail(code).error
    ranks.run(SUM)
    assert ranks.monitor().abort()["stuck"] == []


def test_a_wait_that_runs_out_is_recorded_as_failed(ranks):
    cell = ranks.fail("%%ranks\nif rank: dist.all_reduce(x, async_op=True).wait(timedelta(seconds=2))")
    rows = nbflight.load(ranks.monitor().dump()).operations
    assert OpState.FAILED in [rows["state"][rows["rank"] == rank][-1] for rank in (1, 2)], cell.text
    assert ranks.monitor().abort()["stuck"] == []


def test_isends_that_cross_are_a_deadlock(ranks):
    ranks.run(
        """
        %%ranks 0,1
        mine, theirs = torch.ones(2, 1 << 24, device=device)
        for sender in (0, 1):
            dist.send(x, 1 - rank) if rank == sender else dist.recv(x, 1 - rank)
        """
    )
    code = "%%ranks 0,1\nfor work in [dist.isend(mine, 1 - rank), dist.irecv(theirs, 1 - rank)]: work.wait()"
    assert "Ranks 0, 1 wait for each other" in hang_and_abort(ranks, code, "deadlock")


def test_code_that_holds_a_raw_communicator_is_named(ranks):
    assert ranks.rank_values("os.environ['NCCL_NVLS_ENABLE']") == ["0"] * 3
    cell = ranks.run("%%ranks\nraw = dist.group.WORLD._get_backend(device)._comm_ptr()")
    assert f"raw communicator was taken at <cell {cell.number}>:2" in ranks.run("%flight abort").text
    assert "raw communicator" not in ranks.run("%flight abort").text


def test_after_a_device_side_assert_that_rank_alone_is_restarted(ranks):
    code = (
        "%%ranks\nkept = rank\nx[torch.tensor([9 * (rank == 2)], device=device)].item()\ndist.all_reduce(x)"
    )
    error = hang_and_abort(ranks, code, "raised")
    assert "CUDA has failed for good" in error
    assert "`%flight restart 2`" in error
    assert "free now" not in ranks.run("%%ranks 0\nkept").text
    ranks.run("%flight restart 2")
    assert ranks.rank_values("globals().get('kept')") == [0, 1, None]


def test_communicators_that_are_made_on_first_use(ranks):
    """Last, since it replaces the world by one that is bound to no device."""
    ranks.run(SUM)
    store = f"file://{ranks.folder}/store"
    ranks.run("%%ranks\ndist.destroy_process_group()")
    ranks.run(f"%%ranks\ndist.init_process_group('nccl', {store!r}, rank=rank, world_size=3)")
    batch = f"[work.wait() for work in dist.batch_isend_irecv({RING})]"
    hang_and_abort(ranks, f"%%ranks\nif rank != 2: {batch}")
    ranks.run("%%ranks 0,1\ndist.recv(x, 0) if rank else dist.send(x, 1)")
    ranks.run(f"%%ranks\n{batch}")
    hang_and_abort(ranks, "%%ranks\nif rank == 0: dist.recv(x, 2)")
    ranks.run("%%ranks 0,1\ndist.recv(x, 0) if rank else dist.send(x, 1)")
