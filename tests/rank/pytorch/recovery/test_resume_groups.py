"""Each way of making a group, before an abort and after it."""

import pytest

from tests.support.hangs import hang_and_abort, wait_for_finding
from tests.support.kernel import Notebook

pytestmark = pytest.mark.full

WAYS = {
    "reversed": "dist.new_group([2, 0], **({'sort_ranks': False} if torch.__version__ >= '2.13' else {}))",
    "local": "dist.new_group([0, 2], use_local_synchronization=True)",
    "both_devices": "dist.new_group([0, 2], backend='cpu:gloo,cuda:nccl')",
    "gloo_beside": "dist.new_group([0, 2], backend='gloo')",
    "options": "dist.new_group([0, 2], pg_options=dist.ProcessGroupNCCL.Options(True))",
    "split": "dist.split_group(split_ranks=[[0, 2]])",
}
WORKS = """
    %%ranks 0,2
    for place in {places}:
        x = torch.full([2], float(rank), device=place)
        dist.all_reduce(x, group=group)
        assert x.tolist() == [2, 2]
        dist.broadcast(x.fill_(rank), 2, group)
        assert x.tolist() == [2, 2]
        dist.send(x + 5, 2, group) if rank == 0 else dist.recv(x, 0, group)
        assert x[0].item() == (7 if rank else 2)
"""


@pytest.mark.parametrize("way", WAYS)
def test_a_group_works_on_and_can_be_made_again(ranks, backend, way):
    if backend != "nccl" and way not in ("reversed", "local"):
        pytest.skip("needs NCCL")
    make = f"%%ranks\ngroup = {WAYS[way]}"
    places = {"both_devices": "[device, 'cpu']", "gloo_beside": "['cpu']"}.get(way, "[device]")
    ranks.run(make)
    for _ in range(2):
        ranks.run(WORKS.format(places=places))
        error = hang_and_abort(ranks, "%%ranks\nif rank == 0: dist.all_reduce(x, group=group); x.cpu()")
        assert "Rank 2 never called all_reduce" in error
    ranks.run(WORKS.format(places=places))
    ranks.run(make)
    ranks.run(WORKS.format(places=places))
    assert ranks.monitor().status()["diagnosis"]["findings"] == []
    ranks.run("%%ranks 0,2\ndist.destroy_process_group(group)")


def test_a_split_group_is_one_though_its_ranks_name_it_differently_and_outlives_its_timeout(ranks, backend):
    if backend != "nccl":
        pytest.skip("only a world that is bound to a GPU is split")
    mesh = "%%ranks\nif rank != 1: dist.device_mesh.init_device_mesh('cuda', (1, 3))"
    assert "Rank 1 never called split_group" in hang_and_abort(ranks, mesh)
    # The name hashes how many groups a rank has, and rank 1 is not in the pair.
    ranks.run(
        """
        %%ranks
        pair, x = dist.new_group([0, 2]), torch.ones(1, device=device)
        group = dist.split_group(split_ranks=[[0, 1, 2]])
        dist.all_reduce(x, group=group); x.item()
        group.set_timeout(__import__("datetime").timedelta(seconds=5))
        """
    )
    cell = ranks.begin("%%ranks\nif rank != 2: dist.all_reduce(x, group=group)")
    finding = wait_for_finding(ranks.monitor(), "missing")
    assert (finding["culprits"], finding["waiting"]) == ([2], [0, 1])
    cell.wait_for_text("Watchdog caught collective operation timeout")
    assert ranks.monitor().abort()["stuck"] == []
    assert "not rebuilt" not in cell.wait().error
    ranks.run("%%ranks\ndist.all_reduce(x.fill_(1), group=group)\nassert x.item() == 3")
    ranks.run("%%ranks\ndist.destroy_process_group(group)")


def test_ranks_that_destroy_a_group_behind_its_hang_are_freed(ranks):
    ranks.run(
        "%%ranks\ngroup, x = dist.new_group(), torch.ones(1, device=device)\ndist.all_reduce(x, group=group)"
    )
    code = "%%ranks\nif rank: dist.all_reduce(x, group=group); dist.destroy_process_group(group)"
    assert "not rebuilt" not in hang_and_abort(ranks, code)
    ranks.run("%%ranks\ndist.all_reduce(x.fill_(1), group=group)\nassert x.item() == 3")
    ranks.run("%%ranks\ndist.all_reduce(x, group=group)\ndist.destroy_process_group(group)")


def test_a_checkpoint_is_saved_after_one_rank_left_it_out(ranks):
    save = "dcp.save({'x': torch.ones(4, device=device)}, checkpoint_id='saved')"
    ranks.run("%%ranks\nimport torch.distributed.checkpoint as dcp")
    assert "Rank 1 never called" in hang_and_abort(ranks, f"%%ranks\nif rank != 1: {save}")
    ranks.run(f"%%ranks\n{save}")
    assert (ranks.folder / "saved/.metadata").exists()


def test_a_mesh_is_made_again_after_a_restart(ranks):
    code = """
        %%ranks
        from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
        pair = dist.new_group([0, 1])
        if rank < 2:
            mesh = DeviceMesh.from_group(pair, device.type)
            x = distribute_tensor(torch.arange(6.0), mesh, [Shard(0)])
            assert (x * 2).full_tensor().sum() == 30
    """
    ranks.run(code)
    ranks.run("%flight restart 1")
    ranks.run(code)


def test_groups_that_pytorch_checks_in_detail_are_recorded_and_freed(tmp_path, backend):
    with Notebook(tmp_path, TORCH_DISTRIBUTED_DEBUG="DETAIL") as notebook:
        notebook.start_ranks(2, backend, "--stall-after 1")
        code = "%%ranks\nx = torch.ones(1, device=device)\ndist.all_reduce(x, async_op=True).wait()"
        notebook.run(code)
        assert "Rank 0 never called" in hang_and_abort(notebook, "%%ranks\nif rank: dist.all_reduce(x)")
        notebook.run(f"{code}\nassert x.item() == 2")
